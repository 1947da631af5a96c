"""The questions and models of each run, and the commands that extract its rows and apply probe scaling to them.

The questions, and LLaMA-30B's responses, are LitCab's (Liu et al. 2024). If the work folder holds a file
`sciq_responses.csv`, with the columns question, response and correct, its responses are scored in place of new ones.
"""

import csv
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.public.commands import run_command
from benchmarks.public.workspace import Workspace
from skprobe import Activations, load_cache
from skprobe.storage.cache.layout import block_key, schema_to_json
from skprobe.storage.cache.writer import CacheWriter

PROMPT = "Q: What gas do plants take in?\nA: carbon dioxide\nQ: {question}\nA:"
MAX_TOKENS = 12

_LITCAB = "launchnlp/LitCab"
_LLAMA_30B = (
    "testLLaMA-30b-GPTQtemperature_1topp_1.0_num_demos_15_answers.1.reeval.semantic_uncertainty.gpt4_correctness.jsonl"
)

Table = list[dict[str, str]]


def _litcab_questions(workspace: Workspace, path: str, n_rows: int) -> Table:
    """Return the first questions of a file in which each is followed by its reference and an empty line."""
    entries = workspace.source(_LITCAB, path).read_text(encoding="utf-8").strip().split("\n\n")
    pairs = [entry.split("\n") for entry in entries[:n_rows]]
    return [{"question": question, "reference": reference} for question, reference in pairs]


def _sciq(workspace: Workspace) -> Table:
    ready = workspace.work / "sciq_responses.csv"
    if not ready.exists():
        return _litcab_questions(workspace, "sciq/train.txt", 3000)
    with ready.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _triviaqa(workspace: Workspace) -> Table:
    return _litcab_questions(workspace, "triviaqa/test.txt", 1000)


def _by_llama(folder: str, workspace: Workspace) -> Table:
    """Return LLaMA-30B's responses to a data set's first questions, each with its probability by that model."""
    lines = workspace.source(_LITCAB, f"{folder}/{_LLAMA_30B}").read_text(encoding="utf-8").splitlines()
    table = []
    for entry in map(json.loads, lines[:1000]):
        row = {"question": entry["question"], "response": entry["answer"][0], "reference": entry["gold_answer"]}
        table.append(row | {"probability": str(np.prod(entry["scores"][0]))})
    return table


@dataclass(frozen=True)
class Run:
    """One table of questions and one model. The first rows are the hold-out set, and the others the test set."""

    name: str
    model: str
    table: Callable[[Workspace], Table]
    holdout_sizes: tuple[int, ...]


RUNS = [
    Run("sciq", "HuggingFaceTB/SmolLM2-360M-Instruct", _sciq, (300, 1000, 2000)),
    Run("triviaqa", "HuggingFaceTB/SmolLM2-135M-Instruct", _triviaqa, (500,)),
    Run("sciq_by_llama", "HuggingFaceTB/SmolLM2-135M-Instruct", partial(_by_llama, "sciq"), (500,)),
    Run("triviaqa_by_llama", "HuggingFaceTB/SmolLM2-135M-Instruct", partial(_by_llama, "triviaqa"), (500,)),
]


class Split(NamedTuple):
    """The hold-out or the test rows of a run, with their cache."""

    table: Table
    cache: Path
    X: Activations
    y: np.ndarray


def extracted(workspace: Workspace, run: Run, split: str) -> Split:
    """Return the split "holdout" or "test". Its cache is made if need be, and the time that this took is kept."""
    table = run.table(workspace)
    n_holdout = max(run.holdout_sizes)
    table = table[:n_holdout] if split == "holdout" else table[n_holdout:]
    cache = workspace.cache(f"responses-{run.name}", split)
    if not cache.exists():
        path = cache.with_suffix(".jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in table), encoding="utf-8")
        flags = ["--response-column", "response"] if "response" in table[0] else ["--generate", str(MAX_TOKENS)]
        flags += ["--label-column", "correct"] if "correct" in table[0] else ["--reference-column", "reference"]
        seconds = run_command(workspace, "extract", f"hf:{run.model}", path, "-o", cache, "--prompt", PROMPT, *flags)
        cache.with_suffix(".seconds").write_text(str(seconds))
    X, y = load_cache(cache)
    assert y is not None
    return Split(table, cache, X, y)


def _write_cache(X: Activations, y: np.ndarray, path: Path) -> None:
    """Write some rows of a cache as a cache of their own, since the commands take whole files."""
    rows = {block_key(name): X.stored(name) for name in [*X.block_names, None]}
    rows |= {"labels": y, "groups": np.asarray(X.groups, bytes)}
    datasets = {key: [list(values.shape[1:]), values.dtype.str] for key, values in rows.items()}
    header = schema_to_json(X.schema) | {"n_rows": len(X), "datasets": datasets, "job": ""}
    with closing(CacheWriter.create(path, header)) as writer:
        writer.append(rows)
        writer.finish()


def probe_scaling(workspace: Workspace, holdout: Split, n_rows: int, test: Split) -> tuple[np.ndarray, float]:
    """Return the test rows' probabilities from the commands with their defaults, and the seconds that `fit` took."""
    stem = holdout.cache.with_name(f"{holdout.cache.stem}-{n_rows}")
    rows, calibrator, predictions = (Path(f"{stem}{end}") for end in (".h5", "-calibrator.h5", "-predictions.npz"))
    _write_cache(holdout.X[:n_rows], holdout.y[:n_rows], rows)
    seconds = run_command(workspace, "skprobe", "fit", rows, "-o", calibrator, "--force")
    predictions.unlink(missing_ok=True)
    run_command(workspace, "skprobe", "predict", calibrator, test.cache, "-o", predictions)
    with np.load(predictions) as arrays:
        return arrays["probabilities"][:, 1], seconds
