"""Whether a difference is more than noise: over the rows of one test set, and over many runs."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from skprobe.messages import listing


def paired_interval(
    differences: np.ndarray, clusters: np.ndarray, weights: np.ndarray | None = None, level: float = 0.95
) -> tuple[float, float, float]:
    """The mean of row-by-row differences, and the ends of its t interval. Rows of a cluster count as one."""
    shares = np.full(len(differences), 1 / len(differences)) if weights is None else weights / weights.sum()
    mean = float(shares @ differences)
    count = int(clusters.max()) + 1
    if count < 2 or not np.isfinite(mean):
        return mean, -np.inf, np.inf
    error = np.sqrt(np.square(np.bincount(clusters, shares * (differences - mean))).sum() * count / (count - 1))
    margin = float(stats.t.ppf((1 + level) / 2, count - 1) * error)
    return mean, mean - margin, mean + margin


def wilcoxon_holm(scores: Mapping[str, ArrayLike], baseline: str = "temperature") -> dict[str, dict[str, float]]:
    """Test each method against a baseline over many runs: Wilcoxon's signed ranks, with Holm's correction.

    Parameters
    ----------
    scores : dict (or DataFrame) of method to array of shape (n_runs,)
        One metric, with the runs in the same order for every method.
    baseline : str

    Returns
    -------
    dict of method to dict
        "median_difference" from the baseline, the two-sided "p_value", and "p_holm", which allows for the
        number of methods.

    Examples
    --------
    >>> wilcoxon_holm({"temperature": [3, 4, 5, 6, 7, 8], "probe": [2, 2, 2, 2, 2, 2]})
    {'probe': {'median_difference': -3.5, 'p_value': 0.03125, 'p_holm': 0.03125}}
    """
    runs = {name: np.asarray(values, np.float64) for name, values in scores.items()}
    if baseline not in runs:
        raise ValueError(f"The baseline {baseline!r} is not among the methods {listing(runs)}. Name it with baseline=.")
    reference = runs.pop(baseline)
    results = {}
    for name, values in runs.items():
        if values.ndim != 1 or values.shape != reference.shape or not len(values):
            raise ValueError(
                f"{name!r} has {values.size} runs and {baseline!r} has {reference.size}. Give a score for each."
            )
        differences = values - reference
        if np.isnan(differences).any():
            raise ValueError(
                f"Run {np.argmax(np.isnan(differences))} of {name!r} cannot be compared: NaN. Leave it out."
            )
        p_value = float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0
        results[name] = {"median_difference": float(np.median(differences)), "p_value": p_value}
    adjusted = 0.0
    for rank, result in enumerate(sorted(results.values(), key=lambda result: result["p_value"])):
        adjusted = min(1.0, max(adjusted, (len(results) - rank) * result["p_value"]))
        result["p_holm"] = adjusted
    return results
