"""Three measures of calibration error: over bins, under a kernel, and cumulative.

In every function, `scores` holds each row's predicted probability of some event, and `hits` is 1 where it happened.
"""

from numbers import Integral

import numpy as np
from scipy import ndimage, optimize, special

from skprobe.messages import check_choice

_N_NOISE_DRAWS = 100
_Z = 1.959964  # The normal quantile for a 95% interval.
_N_GRID_CELLS = 2000  # The kernel is applied on a grid of this many cells between 0 and 1.


def assign_bins(scores: np.ndarray, weights: np.ndarray, n_bins: int, strategy: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each score's bin, and the n_bins + 1 edges. Bins are closed on the left, and 1.0 is in the last.

    Equal scores always share a bin, so even with the strategy "quantile" some bins may be empty.
    """
    if not isinstance(n_bins, Integral) or n_bins < 1:
        raise ValueError(f"n_bins must be a whole number of at least 1; got {n_bins!r}.")
    check_choice("strategy", strategy, ["uniform", "quantile"])
    inner_edges = np.arange(1, n_bins) / n_bins
    if strategy == "quantile":
        order = np.argsort(scores)
        cumulative_weights = np.cumsum(weights[order])
        # The small margin keeps rounding from moving an edge that falls exactly between two rows.
        weight_below_edges = inner_edges * cumulative_weights[-1] * (1 + 1e-12)
        inner_edges = scores[order][np.searchsorted(cumulative_weights, weight_below_edges, side="right")]
    return np.searchsorted(inner_edges, scores, side="right"), np.r_[0.0, inner_edges, 1.0]


def binned_error(
    scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, n_bins: int, strategy: str, debiased: bool
) -> float:
    """Return the expected calibration error (ECE): the weighted mean over bins of |mean score - share of hits|."""
    bins, _ = assign_bins(scores, weights, n_bins, strategy)
    gaps = np.abs(np.bincount(bins, weights * (hits - scores)))
    if debiased:
        # Sampling noise widens each gap. Subtract what adding the same noise once more would add, on average.
        variances = np.bincount(bins, weights * scores * np.maximum(1 - scores, 0)) * _weight_of_one_row(weights)
        gaps = 2 * gaps - _folded_normal_mean(gaps, np.sqrt(variances))
    return max(0.0, float(gaps.sum() / weights.sum()))


def noise_floor(scores: np.ndarray, n_bins: int = 15) -> float:
    """Return the mean ECE that these scores would show if they were perfectly calibrated, by a seeded simulation."""
    random = np.random.default_rng(0)
    bins, _ = assign_bins(scores, np.ones(len(scores)), n_bins, "uniform")
    total_gaps = []
    for _ in range(_N_NOISE_DRAWS):
        hits = random.random(len(scores)) < scores
        total_gaps.append(np.abs(np.bincount(bins, hits - scores)).sum())
    return float(np.mean(total_gaps) / len(scores))


def chance_limit(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, clusters: np.ndarray, n_bins: int) -> float:
    """Return the ECE that perfectly calibrated scores would exceed in only about one set of rows in twenty.

    Each bin's gap is taken to be normal. The limit is two standard deviations above the mean of their absolute sum.
    """
    bins, _ = assign_bins(scores, weights, n_bins, "uniform")
    residuals = weights * (hits - scores)
    bin_means = np.bincount(bins, residuals)[bins] / np.bincount(bins)[bins]
    inflation = design_effect(residuals - bin_means, clusters)
    variances = inflation * np.bincount(bins, weights**2 * scores * np.maximum(1 - scores, 0))
    mean = np.sqrt(2 / np.pi * variances).sum()
    deviation = np.sqrt((1 - 2 / np.pi) * variances.sum())
    return float((mean + 2 * deviation) / weights.sum())


def design_effect(residuals: np.ndarray, clusters: np.ndarray) -> float:
    """Return the factor, at least 1, by which a sum of residuals varies more because a cluster's rows are alike."""
    if not residuals.any():
        return 1.0
    return max(1.0, float(np.square(np.bincount(clusters, residuals)).sum() / np.square(residuals).sum()))


def wilson_interval(rate: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% Wilson interval of a rate in n rows. Unlike the normal interval, it has a width at a rate of 1."""
    centre = (n * rate + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * np.sqrt(n * rate * (1 - rate) + _Z**2 / 4) / (n + _Z**2)
    return centre - margin, centre + margin


def smooth_error(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> float:
    """Return the smooth ECE: the error under a Gaussian kernel, reflected at 0 and 1, whose width equals that error."""
    cells = np.minimum(scores * _N_GRID_CELLS, _N_GRID_CELLS - 1).astype(int)
    residuals = np.bincount(cells, weights * (hits - scores), _N_GRID_CELLS)

    def error_at(width: float) -> float:
        smoothed = ndimage.gaussian_filter1d(residuals, width * _N_GRID_CELLS, mode="reflect")
        return float(np.abs(smoothed).sum() / weights.sum())

    # The error falls as the kernel widens, so the narrowest kernel bounds the search.
    min_width = 1 / _N_GRID_CELLS
    max_error = error_at(min_width)
    if max_error <= min_width:
        return max_error
    width = optimize.brentq(lambda width: error_at(width) - width, min_width, max_error + 1e-6, xtol=1e-7)
    return error_at(width)


def cumulative_error(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov error. Equal scores enter together, so the order of the rows does not matter."""
    _, score_ranks = np.unique(scores, return_inverse=True)
    steps = np.bincount(score_ranks, weights * (scores - hits))
    return float(np.abs(np.cumsum(steps)).max() / weights.sum())


def _folded_normal_mean(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return the mean of |x| for a normal x with this mean and standard deviation."""
    z = mean / np.maximum(deviation, 1e-150)
    return deviation * np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2) + mean * special.erf(z / np.sqrt(2))


def _weight_of_one_row(weights: np.ndarray) -> float:
    """Return 1 if the weights can be counts of rows, and a typical weight if they are too small to be counts."""
    return min(1.0, float(weights @ weights / weights.sum()))
