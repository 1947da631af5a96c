"""The results as one Markdown table, with 95% intervals from resampling the test rows."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import stats

from benchmarks.public.caches import BOTH, MIRRORED
from benchmarks.public.markdown import markdown_table
from benchmarks.public.runs import BASELINE, Result
from skprobe.metrics import accuracy, brier_score, expected_calibration_error

PROBE_SPLITS = {
    "holdout": "hold-out set",
    "train": "training set",
    BOTH: "both sets",
    MIRRORED: "training set, mirrored",
}
_NEAREST_SHARE = 0.15
_RESAMPLES = 400  # A standard error from these is good to about 4%.
_HEADER = [
    "network",
    "method",
    "learns from",
    "NLL",
    "change",
    f"change without the nearest {_NEAREST_SHARE:.0%}",
    "accuracy",
    "Brier",
    "ECE",
    "fit",
    "serve",
]


def markdown(results: Iterable[Result]) -> str:
    return markdown_table(_HEADER, map(_cells, results))


def _cells(result: Result) -> list[str]:
    labels = result.labels
    every_row = np.arange(len(labels))
    outcome = result.outcome
    losses = -outcome.log_proba[every_row, labels]
    baseline_losses = -result.baseline[every_row, labels]
    proba = np.exp(outcome.log_proba)

    def change(rows: np.ndarray) -> str:
        value, margin = _estimate(lambda drawn: losses[drawn].mean() / baseline_losses[drawn].mean() - 1, rows)
        return f"{value:+.1%} ± {100 * margin:.1f}"

    def score(statistic: Callable[[np.ndarray], float]) -> str:
        value, margin = _estimate(statistic, every_row)
        return f"{value:.4f} ± {margin:.4f}"

    def metric(function: Callable[..., float]) -> str:
        return score(lambda drawn: function(labels[drawn], proba[drawn]))

    return [
        f"`{result.network}`",
        result.method,
        PROBE_SPLITS[result.split],
        score(lambda drawn: losses[drawn].mean()),
        "" if result.method == BASELINE else change(every_row),
        "" if result.distances is None else change(_far_rows(result.distances)),
        *map(metric, (accuracy, brier_score, expected_calibration_error)),
        f"{np.format_float_positional(outcome.fit_seconds, precision=2, fractional=False, trim='-')} s",
        f"{outcome.serving_ratio:.2f}x",
    ]


def _far_rows(distances: np.ndarray) -> np.ndarray:
    return np.argsort(distances, kind="stable")[round(_NEAREST_SHARE * len(distances)) :]


def _estimate(statistic: Callable[[np.ndarray], float], rows: np.ndarray) -> tuple[float, float]:
    """The statistic of these rows, and half the width of its interval.

    It is the normal interval, since resampling inflates ECE, and so its percentiles may all lie above the estimate.
    """
    draws = np.random.default_rng(0).choice(rows, (_RESAMPLES, len(rows)))
    error = np.std([statistic(drawn) for drawn in draws], ddof=1)
    return statistic(rows), float(stats.norm.ppf(0.975) * error)
