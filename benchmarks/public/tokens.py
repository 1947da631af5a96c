"""dslim/bert-base-NER on the test file of CoNLL-2003 (Tjong Kim Sang and De Meulder 2003), through the commands."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special, stats

from benchmarks.public.commands import run_command
from benchmarks.public.markdown import markdown_table
from benchmarks.public.workspace import Workspace
from skprobe import Activations, load_cache
from skprobe.labels.entities import find_entities

NETWORK = "hf:dslim/bert-base-NER"

_NAME = "conll2003"
_METHODS = {"temperature": "temperature", "matrix": "matrix", "probe": "linear probes", "memory": "memory probes"}
_SPLITS = ("holdout", "test")
_RUN = 200  # Runs of this many sentences alternate as hold-out and test rows, so few articles are in both.
_RESAMPLES = 400
_HEADER = [
    "method",
    "NLL",
    "change",
    "entity F1",
    "entities' accuracy",
    "their mean score minus that",
    "the same, if the score is a product",
]


@dataclass(frozen=True)
class _Sums:
    """One method's totals, with an entry for each test sentence."""

    loss: np.ndarray
    words: np.ndarray
    true: np.ndarray  # The number of true entities.
    predicted: np.ndarray
    right: np.ndarray
    score: np.ndarray  # Of the predicted entities. As in the pipeline, one has the lowest of its words' probabilities.
    product: np.ndarray  # The same, with the product of its words' probabilities.


def markdown(workspace: Workspace) -> str:
    """Fit each method on the hold-out set, and return its test scores with 95% intervals over sentences."""
    holdout, test = (_cache(workspace, split) for split in _SPLITS)
    X, y = load_cache(test)
    assert y is not None
    sums = {"uncalibrated": _sums(X, y, special.softmax(np.asarray(X.logits, float), axis=1))}
    for method, title in _METHODS.items():
        calibrator = workspace.work / f"{_NAME}-{method}-calibrator.h5"
        predictions = workspace.work / f"{_NAME}-{method}.npz"
        run_command(workspace, "skprobe", "fit", holdout, "--method", method, "-o", calibrator, "--force")
        run_command(workspace, "skprobe", "predict", calibrator, test, "-o", predictions)
        with np.load(predictions) as file:
            assert file["classes"].tolist() == X.class_names
            sums[title] = _sums(X, y, file["probabilities"])
    rows = [[title, *_cells(own, sums["temperature"])] for title, own in sums.items()]
    return markdown_table(_HEADER, rows)


def _cache(workspace: Workspace, split: str) -> Path:
    """Return the cache of a split. If it is missing, write the split as a CoNLL file and extract that."""
    path = workspace.cache(_NAME, split)
    if not path.exists():
        text = workspace.source("israelcamp/T5-For-NER", "data/conll2003/test.txt").read_text(encoding="utf-8")
        sentences = [part for part in text.strip().split("\n\n") if not part.startswith("-DOCSTART-")]
        own = [part for number, part in enumerate(sentences) if _SPLITS[number // _RUN % 2] == split]
        workspace.work.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".txt").write_text("\n\n".join(own) + "\n", encoding="utf-8")
        run_command(workspace, "extract", NETWORK, path.with_suffix(".txt"), "-o", path)
    return path


def _sums(X: Activations, y: np.ndarray, proba: np.ndarray) -> _Sums:
    _, sentences = np.unique(X.row_ids, return_inverse=True)
    tags = np.array(X.class_names)
    true = set(find_entities(tags[y], sentences))
    predicted = find_entities(tags[proba.argmax(axis=1)], sentences)

    def by_sentence(rows: list[int] | slice, values: object = 1) -> np.ndarray:
        owners = sentences[rows]
        return np.bincount(owners, np.broadcast_to(np.asarray(values, float), owners.shape), sentences.max() + 1)

    starts = [entity.start for entity in predicted]
    confidences = proba.max(axis=1)
    return _Sums(
        loss=by_sentence(slice(None), -np.log(proba[np.arange(len(y)), y])),
        words=by_sentence(slice(None)),
        true=by_sentence([entity.start for entity in true]),
        predicted=by_sentence(starts),
        right=by_sentence(starts, [entity in true for entity in predicted]),
        score=by_sentence(starts, [confidences[start:stop].min() for _, start, stop in predicted]),
        product=by_sentence(starts, [confidences[start:stop].prod() for _, start, stop in predicted]),
    )


def _cells(own: _Sums, baseline: _Sums) -> list[str]:
    def cell(numerators: np.ndarray, denominators: np.ndarray, form: Callable[[float, float], str]) -> str:
        draws = np.random.default_rng(0).integers(len(numerators), size=(_RESAMPLES, len(numerators)))
        error = np.std(numerators[draws].sum(axis=1) / denominators[draws].sum(axis=1), ddof=1)
        return form(numerators.sum() / denominators.sum(), stats.norm.ppf(0.975) * error)

    plain = "{:.4f} ± {:.4f}".format
    change = cell(own.loss - baseline.loss, baseline.loss, lambda value, margin: f"{value:+.1%} ± {100 * margin:.1f}")
    return [
        cell(own.loss, own.words, plain),
        "" if own is baseline else change,
        cell(2 * own.right, own.true + own.predicted, plain),
        cell(own.right, own.predicted, plain),
        cell(own.score - own.right, own.predicted, "{:+.4f} ± {:.4f}".format),
        cell(own.product - own.right, own.predicted, "{:+.4f} ± {:.4f}".format),
    ]
