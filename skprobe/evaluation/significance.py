"""Tests of whether a difference between methods is more than noise: over the rows of one set, and over many runs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from skprobe.common.statistics import effective_sample_size
from skprobe.messages import listing
from skprobe.scoring.calibration_error import design_effect, wilson_interval

MIN_CLUSTERS = 20  # The log loss is so skewed that an interval over fewer rows or groups cannot be trusted.
MIN_GROUPS = 10  # Fewer groups say so little about how groups vary that no interval is shown at all.


class Interval(NamedTuple):
    """A mean, and the two ends of its confidence interval."""

    mean: float
    low: float
    high: float


def has_few_groups(clusters: np.ndarray) -> bool:
    """Tell whether the rows are tied into so few groups that no figure of them has an interval."""
    return int(clusters.max()) + 1 < min(MIN_GROUPS, len(clusters))


def paired_interval(
    differences: np.ndarray, clusters: np.ndarray, weights: np.ndarray | None = None, level: float = 0.95
) -> Interval:
    """Return the weighted mean of row-by-row differences, with a t interval from cluster-robust standard errors.

    `clusters` numbers each row's cluster from zero. There is no interval, and its ends are NaN, if the mean is not
    finite, if there is one row, or if the rows are tied into fewer than MIN_GROUPS groups.
    """
    if weights is None:
        weights = np.ones(len(differences))
    normalised_weights = weights / weights.sum()
    mean = float(normalised_weights @ differences)
    n_clusters = int(clusters.max()) + 1
    if n_clusters < 2 or has_few_groups(clusters) or not np.isfinite(mean):
        return Interval(mean, np.nan, np.nan)
    cluster_residuals = np.bincount(clusters, normalised_weights * (differences - mean))
    standard_error = np.sqrt(np.square(cluster_residuals).sum() * n_clusters / (n_clusters - 1))
    margin = float(stats.t.ppf((1 + level) / 2, n_clusters - 1) * standard_error)
    return Interval(mean, mean - margin, mean + margin)


def share_interval(hits: np.ndarray, clusters: np.ndarray, weights: np.ndarray) -> Interval:
    """Return the weighted share of hits, with a 95% Wilson interval that allows for clusters. Without weight, NaN."""
    if not weights.any():
        return Interval(np.nan, np.nan, np.nan)
    share = float(np.average(hits, weights=weights))
    n_effective = effective_sample_size(weights / weights.sum()) / design_effect(weights * (hits - share), clusters)
    low, high = np.clip(wilson_interval(np.array(share), np.array(n_effective)), 0, 1)
    return Interval(share, float(low), float(high))


def wilcoxon_holm(scores: Mapping[str, ArrayLike], baseline: str = "temperature") -> dict[str, dict[str, float]]:
    """Test each method against a baseline over many runs, by Wilcoxon's signed-rank test with Holm's correction.

    Parameters
    ----------
    scores : dict (or DataFrame) of method to array of shape (n_runs,)
        The values of one metric, with the runs in the same order for every method.
    baseline : str
        The method that all others are compared with.

    Returns
    -------
    dict of method to dict
        Each has the "median_difference" from the baseline, the two-sided "p_value", and "p_holm", which is the
        p-value corrected for the number of methods.

    Examples
    --------
    >>> wilcoxon_holm({"temperature": [3, 4, 5, 6, 7, 8], "probe": [2, 2, 2, 2, 2, 2]})
    {'probe': {'median_difference': -3.5, 'p_value': 0.03125, 'p_holm': 0.03125}}
    """
    runs = {name: np.asarray(values, np.float64) for name, values in scores.items()}
    if baseline not in runs:
        raise ValueError(
            f"The baseline {baseline!r} is not among the methods {listing(runs)}. Choose one of them with baseline=."
        )
    baseline_values = runs.pop(baseline)
    results = {}
    for name, values in runs.items():
        if values.ndim != 1 or values.shape != baseline_values.shape or not len(values):
            raise ValueError(
                f"{name!r} has {values.size} runs and {baseline!r} has {baseline_values.size}. Give every method a "
                "flat list with one score for each run."
            )
        differences = values - baseline_values
        if np.isnan(differences).any():
            run = np.argmax(np.isnan(differences))
            raise ValueError(f"In run {run}, the score of {name!r} minus the baseline's is NaN. Leave that run out.")
        p_value = float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0
        results[name] = {"median_difference": float(np.median(differences)), "p_value": p_value}

    # Holm's correction multiplies the smallest of m p-values by m, the next by m - 1, and so on, and keeps their order.
    corrected = 0.0
    for rank, result in enumerate(sorted(results.values(), key=lambda result: result["p_value"])):
        corrected = max(corrected, (len(results) - rank) * result["p_value"])
        result["p_holm"] = min(1.0, corrected)
    return results
