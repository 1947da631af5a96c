"""Score every method on the test responses, and write the table."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import log_loss, roc_auc_score
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.public.clock import timed
from benchmarks.public.markdown import markdown_table
from benchmarks.public.responses import rivals
from benchmarks.public.responses.runs import RUNS, Run, Split, extracted, probe_scaling
from benchmarks.public.workspace import Workspace
from skprobe.terminal.progress import say

_N_RESAMPLES = 500
_OURS = "probe scaling"
_HEADER = [
    "run",
    "hold-out rows",
    "test rows",
    "method",
    "AUROC",
    f"AUROC minus {_OURS}'s",
    "NLL",
    "fit",
    "time for a response",
]


def markdown(workspace: Workspace) -> str:
    """Return the table of every run. Caches and samples that the work folder holds are used again."""
    rows = [row for run in RUNS for row in _rows(workspace, run)]
    return markdown_table(_HEADER, rows)


def _rows(workspace: Workspace, run: Run) -> Iterator[list[str]]:
    """Yield the cells of each row of a run's part of the table."""
    holdout = extracted(workspace, run, "holdout")
    test = extracted(workspace, run, "test")
    say(f"{run.name}: {holdout.y.mean():.1%} of the hold-out responses are right, and {test.y.mean():.1%} of the test")
    model = AutoModelForCausalLM.from_pretrained(run.model).float()
    extracting = float(test.cache.with_suffix(".seconds").read_text()) / len(test.y)

    for n_rows in run.holdout_sizes:
        results = {_OURS: probe_scaling(workspace, holdout, n_rows, test)}
        for name, fit in _rival_fits(model, holdout, n_rows, test).items():
            results[name] = timed(fit)
        ours, _ = results[_OURS]
        for name, (probabilities, seconds) in results.items():
            figures = _aurocs(test.y, probabilities, ours)
            nll = f"{log_loss(test.y, probabilities):.3f}".removeprefix("0")
            costs = [f"{seconds:.2g} s", f"{extracting:.2f} s"]
            yield [run.name, f"{n_rows:,}", f"{len(test.y):,}", name, *figures, nll, *costs]

    shares, sampling = rivals.agreement(model, test)
    figures = _aurocs(test.y[: len(shares)], shares, ours[: len(shares)])
    yield [run.name, "", f"first {len(shares)}", "agreement of five", *figures, "", "", f"{sampling:.2f} s"]


def _rival_fits(
    model: PreTrainedModel, holdout: Split, n_rows: int, test: Split
) -> dict[str, Callable[[], np.ndarray]]:
    """Return a function for each rival, which fits it on the first hold-out rows and gives the test probabilities."""
    y = holdout.y[:n_rows]
    holdout_scores = {name: scores[:n_rows] for name, scores in rivals.likelihood_scores(holdout).items()}
    test_scores = rivals.likelihood_scores(test)
    best = max(holdout_scores, key=lambda name: roc_auc_score(y, holdout_scores[name]))
    fits: dict[str, Callable[[], np.ndarray]] = {}
    fits[f"best likelihood score: {best}"] = partial(rivals.with_platt, holdout_scores[best], y, test_scores[best])
    if "probability" in test.table[0]:
        of_holdout, of_test = (np.log([float(row["probability"]) for row in each.table]) for each in (holdout, test))
        fits["the writer's own log-probability"] = partial(rivals.with_platt, of_holdout[:n_rows], y, of_test)

    depth = model.config.num_hidden_layers
    layers = sorted(int(name.split(".")[1]) for name in holdout.X.block_names if name.endswith(".last"))
    middle = min(layers, key=lambda layer: abs(layer - 5 / 8 * depth))  # SAPLMA's paper found 20 of 32 the best.
    for layer in (depth, middle):
        fits[f"SAPLMA, layer {layer} of {depth}"] = partial(rivals.one_layer_probe, model, layer, holdout, n_rows, test)
    return fits


def _aurocs(y: np.ndarray, scores: np.ndarray, ours: np.ndarray) -> list[str]:
    """Return the cells for a method's AUROC, and for its difference from probe scaling's on the same rows."""

    def auroc(rows: np.ndarray) -> float:
        return float(roc_auc_score(y[rows], scores[rows]))

    def difference(rows: np.ndarray) -> float:
        return auroc(rows) - float(roc_auc_score(y[rows], ours[rows]))

    if np.array_equal(scores, ours):
        return [_with_interval(auroc, len(y)), ""]
    return [_with_interval(auroc, len(y)), _with_interval(difference, len(y), "+")]


def _with_interval(statistic: Callable[[np.ndarray], float], n_rows: int, sign: str = "") -> str:
    """Return a statistic of the test rows, and 1.96 standard errors from resampling them."""
    resamples = np.random.default_rng(0).integers(n_rows, size=(_N_RESAMPLES, n_rows))
    with warnings.catch_warnings(action="ignore", category=UndefinedMetricWarning):
        values = [statistic(rows) for rows in resamples]
    half_width = 1.96 * np.nanstd(values)  # A resample without a right response has no AUROC.
    return f"{statistic(np.arange(n_rows)):{sign}.3f} ± {half_width:.3f}".replace("0.", ".")
