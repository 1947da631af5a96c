"""Is a response right? Probe scaling and its rivals, on SciQ (Welbl et al. 2017) and TriviaQA (Joshi et al. 2017).

The questions, and LLaMA-30B's responses, are LitCab's (Liu et al. 2024). The rows are extracted, and probe scaling is
fitted and applied, by the commands. If the work folder holds a file `sciq_responses.csv`, with the columns question,
response and correct, its responses are scored in place of newly generated ones.
"""

import csv
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neural_network import MLPClassifier
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.public.workspace import Workspace
from extract.references import matches_reference
from skprobe import Activations, load_cache
from skprobe.storage.cache.layout import block_key, schema_to_json
from skprobe.storage.cache.writer import CacheWriter
from skprobe.terminal.progress import say

PROMPT = "Q: What gas do plants take in?\nA: carbon dioxide\nQ: {question}\nA:"

_LITCAB = "launchnlp/LitCab"
_LLAMA_30B = (
    "sciq/testLLaMA-30b-GPTQtemperature_1topp_1.0_num_demos_15_answers.1.reeval.semantic_uncertainty."
    "gpt4_correctness.jsonl"
)
_MAX_TOKENS = 12
_N_SAMPLES = 5
_N_SAMPLED_ROWS = 200  # Sampling is slow, so agreement is measured on the first test rows alone.
_QUESTIONS_PER_BATCH = 20
_N_RESAMPLES = 500
_OURS = "probe scaling"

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


def _sciq_by_llama(workspace: Workspace) -> Table:
    """Return LLaMA-30B's responses, each with its probability by that model."""
    table = []
    for entry in map(json.loads, workspace.source(_LITCAB, _LLAMA_30B).read_text(encoding="utf-8").splitlines()):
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
    Run("sciq_by_llama", "HuggingFaceTB/SmolLM2-135M-Instruct", _sciq_by_llama, (500,)),
]


class Split(NamedTuple):
    """The hold-out or the test rows of a run, with their cache."""

    table: Table
    cache: Path
    X: Activations
    y: np.ndarray


def _command(*arguments: object) -> float:
    """Run `python -m` with these arguments, and return the seconds of processor time that it took."""
    before = os.times()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=sys.stderr)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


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
        flags = ["--response-column", "response"] if "response" in table[0] else ["--generate", str(_MAX_TOKENS)]
        flags += ["--label-column", "correct"] if "correct" in table[0] else ["--reference-column", "reference"]
        seconds = _command("extract", f"hf:{run.model}", path, "-o", cache, "--prompt", PROMPT, *flags)
        cache.with_suffix(".seconds").write_text(str(seconds))
    X, y = load_cache(cache)
    assert y is not None
    return Split(table, cache, X, y)


def write_cache(X: Activations, y: np.ndarray, blocks: list[str], path: Path) -> None:
    """Write some rows and blocks of a cache as a cache of their own, since the commands take whole files."""
    provenance = X.schema.provenance
    pooling = [entry for entry in provenance.pooling or () if entry["name"] in blocks]
    sizes = {name: X.schema.block_sizes[name] for name in blocks}
    schema = replace(X.schema, block_sizes=sizes, provenance=replace(provenance, pooling=pooling))
    rows = {block_key(name): X.stored(name) for name in [*blocks, None]}
    rows |= {"labels": y, "groups": np.asarray(X.groups, bytes)}
    datasets = {key: [list(values.shape[1:]), values.dtype.str] for key, values in rows.items()}
    header = schema_to_json(schema) | {"n_rows": len(X), "datasets": datasets, "job": ""}
    with closing(CacheWriter.create(path, header)) as writer:
        writer.append(rows)
        writer.finish()


def _probe_scaling(holdout: Split, n_rows: int, test: Split) -> np.ndarray:
    """Return the test rows' probabilities, from the commands with their defaults."""
    stem = holdout.cache.with_name(f"{holdout.cache.stem}-{n_rows}")
    rows, calibrator, predictions = (Path(f"{stem}{end}") for end in (".h5", "-calibrator.h5", "-predictions.npz"))
    write_cache(holdout.X[:n_rows], holdout.y[:n_rows], holdout.X.block_names, rows)
    _command("skprobe", "fit", rows, "-o", calibrator, "--force")
    predictions.unlink(missing_ok=True)
    _command("skprobe", "predict", calibrator, test.cache, "-o", predictions)
    with np.load(predictions) as arrays:
        return arrays["probabilities"][:, 1]


def _likelihood_scores(split: Split) -> dict[str, np.ndarray]:
    """Return the usual scores from the probabilities of a response's tokens. Each is higher for a likelier one."""
    mean, least, first, end, entropy = -split.X.block("statistics")[:, [0, 2, 4, 6, 1]].T
    total = log_expit(split.X.stored(None)[:, 1])
    return {
        "log-probability": total,
        "log-probability without the end": total - end,
        "mean log-probability": mean,
        "least likely token": least,
        "first token": first,
        "mean entropy": entropy,
    }


def _with_platt(holdout_scores: np.ndarray, y: np.ndarray, test_scores: np.ndarray) -> np.ndarray:
    return LogisticRegression(C=1e6).fit(holdout_scores[:, None], y).predict_proba(test_scores[:, None])[:, 1]


def _one_layer_probe(model: PreTrainedModel, layer: int, holdout: Split, n_rows: int, test: Split) -> np.ndarray:
    """Return the probabilities of SAPLMA (Azaria and Mitchell 2023), with the network that TruthTorchLM gives it.

    It reads one layer at the response's last token. TruthTorchLM takes the last layer after the model's final norm,
    and any other layer gets that norm here too.
    """
    with torch.no_grad():
        blocks = [torch.from_numpy(split.X.block(f"layers.{layer}.last")) for split in (holdout, test)]
        holdout_features, test_features = (model.get_decoder().norm(block).numpy() for block in blocks)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe = MLPClassifier((256, 128, 64), random_state=0).fit(holdout_features[:n_rows], holdout.y[:n_rows])
    return probe.predict_proba(test_features)[:, 1].astype(np.float64)


@torch.no_grad()
def _samples(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: list[str]) -> list[list[str]]:
    """Sample answers to each question at temperature 1. They share its prompt's pass, and each stops at its end."""
    prompts = tokenizer([PROMPT.format(question=text) for text in questions], padding=True, return_tensors="pt")
    mask = prompts["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    result = model(prompts["input_ids"], mask, positions, use_cache=True, logits_to_keep=1)
    cache_name = next(name for name in result if name != "logits")
    cache = result[cache_name]
    cache.batch_repeat_interleave(_N_SAMPLES)
    mask = mask.repeat_interleave(_N_SAMPLES, dim=0)
    logits = result.logits[:, -1].repeat_interleave(_N_SAMPLES, dim=0)

    written: list[list[int]] = [[] for _ in mask]
    unfinished = torch.arange(len(mask))
    for step in range(1, _MAX_TOKENS + 1):
        tokens = torch.multinomial(logits.softmax(dim=1), 1)
        goes_on = []
        for sample, token in zip(unfinished.tolist(), tokens[:, 0].tolist(), strict=True):
            written[sample].append(token)
            goes_on.append(token != tokenizer.eos_token_id and "\n" not in tokenizer.decode([token]))
        kept = torch.tensor(goes_on).nonzero()[:, 0]
        if step == _MAX_TOKENS or len(kept) == 0:
            break
        unfinished = unfinished[kept]
        cache.batch_select_indices(kept)
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        logits = model(tokens[kept], mask, mask.sum(1, keepdim=True) - 1, **{cache_name: cache}).logits[:, -1]
    texts = [text.partition("\n")[0].strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)]
    return [texts[start : start + _N_SAMPLES] for start in range(0, len(texts), _N_SAMPLES)]


def _agreement(model: PreTrainedModel, test: Split) -> tuple[np.ndarray, float]:
    """Return the share of samples that agree with each of the first test responses, and the seconds for each."""
    questions = [row["question"] for row in test.table[:_N_SAMPLED_ROWS]]
    path = test.cache.with_suffix(".samples.json")
    if not path.exists():
        say(f"Making {path}")
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
        torch.manual_seed(0)
        started = time.process_time()
        by_length = sorted(questions, key=len)
        samples: dict[str, list[str]] = {}
        for start in range(0, len(questions), _QUESTIONS_PER_BATCH):
            batch = by_length[start : start + _QUESTIONS_PER_BATCH]
            samples.update(zip(batch, _samples(model, tokenizer, batch), strict=True))
        path.write_text(json.dumps({"samples": samples, "seconds": time.process_time() - started}))
    kept = json.loads(path.read_text())
    responses = [row["response"] for row in test.table] if test.X.responses is None else test.X.responses.tolist()
    shares = []
    for question, response in zip(questions, responses, strict=False):
        samples = kept["samples"][question]
        shares.append(np.mean([matches_reference(s, response) or matches_reference(response, s) for s in samples]))
    return np.array(shares), kept["seconds"] / len(questions)


def _with_interval(statistic: Callable[[np.ndarray], float], n_rows: int, sign: str = "") -> str:
    """Return a statistic of the test rows, and 1.96 standard errors from resampling them."""
    resamples = np.random.default_rng(0).integers(n_rows, size=(_N_RESAMPLES, n_rows))
    half_width = 1.96 * np.std([statistic(rows) for rows in resamples])
    return f"{statistic(np.arange(n_rows)):{sign}.3f} ± {half_width:.3f}".replace("0.", ".")


def _figures(y: np.ndarray, scores: np.ndarray, ours: np.ndarray, are_probabilities: bool = True) -> list[str]:
    """Return the cells for a method's AUROC, for its difference from probe scaling's, and for its NLL."""

    def auroc(rows: np.ndarray) -> float:
        return float(roc_auc_score(y[rows], scores[rows]))

    def difference(rows: np.ndarray) -> float:
        return auroc(rows) - float(roc_auc_score(y[rows], ours[rows]))

    return [
        _with_interval(auroc, len(y)),
        "" if np.array_equal(scores, ours) else _with_interval(difference, len(y), "+"),
        f"{log_loss(y, scores):.3f}".removeprefix("0") if are_probabilities else "",
    ]


def _rows(workspace: Workspace, run: Run) -> Iterator[list[str]]:
    """Yield the cells of each row of a run's part of the table."""
    holdout = extracted(workspace, run, "holdout")
    test = extracted(workspace, run, "test")
    say(f"{run.name}: {holdout.y.mean():.1%} of the hold-out responses are right, and {test.y.mean():.1%} of the test")
    model = AutoModelForCausalLM.from_pretrained(run.model).float()
    depth = model.config.num_hidden_layers
    layers = sorted(int(name.split(".")[1]) for name in holdout.X.block_names if name.endswith(".last"))
    middle = min(layers, key=lambda layer: abs(layer - 5 / 8 * depth))  # SAPLMA's paper found 20 of 32 the best.
    holdout_scores = _likelihood_scores(holdout)
    test_scores = _likelihood_scores(test)

    for n_rows in run.holdout_sizes:
        y = holdout.y[:n_rows]
        best = max(holdout_scores, key=lambda name: roc_auc_score(y, holdout_scores[name][:n_rows]))
        methods = {_OURS: _probe_scaling(holdout, n_rows, test)}
        for name in dict.fromkeys([best, "log-probability"]):
            label = f"best likelihood score: {name}" if name == best else name
            methods[label] = _with_platt(holdout_scores[name][:n_rows], y, test_scores[name])
        if "probability" in test.table[0]:
            writers = [np.log([float(row["probability"]) for row in split.table]) for split in (holdout, test)]
            methods["the writer's own log-probability"] = _with_platt(writers[0][:n_rows], y, writers[1])
        for layer in (depth, middle):
            methods[f"SAPLMA, layer {layer} of {depth}"] = _one_layer_probe(model, layer, holdout, n_rows, test)
        for name, probabilities in methods.items():
            yield [run.name, f"{n_rows:,}", f"{len(test.y):,}", name, *_figures(test.y, probabilities, methods[_OURS])]

    shares, seconds = _agreement(model, test)
    sampled = slice(len(shares))
    on_sampled = {
        _OURS: methods[_OURS],
        f"best likelihood score: {best}": test_scores[best],
        "agreement of five": shares,
    }
    for name, scores in on_sampled.items():
        figures = _figures(test.y[sampled], scores[sampled], methods[_OURS][sampled], are_probabilities=False)
        yield [run.name, f"{n_rows:,}", f"first {len(shares)}", name, *figures]
    extracting = float(test.cache.with_suffix(".seconds").read_text()) / len(test.y)
    work = "scoring" if test.X.responses is None else "generating and scoring"
    yield [run.name, "", "", f"seconds a response: {extracting:.2f} for {work}, {seconds:.2f} for sampling", "", "", ""]


def markdown(workspace: Workspace) -> str:
    """Return the table of every run. Caches and samples that the work folder holds are used again."""
    header = ["responses", "hold-out rows", "test rows", "method", "AUROC", f"minus {_OURS}'s", "NLL"]
    rows = [header, ["---"] * len(header), *(row for run in RUNS for row in _rows(workspace, run))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
