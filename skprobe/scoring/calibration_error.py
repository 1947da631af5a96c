"""How far scores are from the frequency of hits: over bins, under a kernel, and cumulatively."""

from numbers import Integral

import numpy as np
from scipy import ndimage, optimize, special

from skprobe.messages import check_choice


def assign_bins(scores: np.ndarray, weights: np.ndarray, n_bins: int, strategy: str) -> tuple[np.ndarray, np.ndarray]:
    """Each score's bin, and the n_bins + 1 edges. Bins are closed on the left, and 1.0 is in the last."""
    if not isinstance(n_bins, Integral) or n_bins < 1:
        raise ValueError(f"n_bins must be a whole number of at least 1; got {n_bins!r}.")
    check_choice("strategy", strategy, ["uniform", "quantile"])
    inner = np.arange(1, n_bins) / n_bins
    if strategy == "quantile":  # Equal scores share a bin, so some bins may be empty.
        order = np.argsort(scores)
        mass = np.cumsum(weights[order])
        inner = scores[order][np.searchsorted(mass, inner * mass[-1] * (1 + 1e-12), side="right")]
    return np.searchsorted(inner, scores, side="right"), np.r_[0.0, inner, 1.0]


def binned_error(
    scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, n_bins: int, strategy: str, debiased: bool
) -> float:
    bins = assign_bins(scores, weights, n_bins, strategy)[0]
    gaps = np.abs(np.bincount(bins, weights * (hits - scores)))
    if debiased:
        # Noise widens each gap. Take off what a second dose of the same noise would add, on average.
        noise = np.sqrt(np.bincount(bins, weights * scores * np.maximum(1 - scores, 0)) * _row_weight(weights))
        z = gaps / np.maximum(noise, 1e-150)
        gaps = 2 * gaps - (noise * np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2) + gaps * special.erf(z / np.sqrt(2)))
    return max(0.0, float(gaps.sum() / weights.sum()))


def noise_floor(scores: np.ndarray, n_bins: int = 15) -> float:
    """The mean ECE that these scores would show if they were perfectly calibrated, from 100 seeded draws."""
    random = np.random.default_rng(0)
    bins = assign_bins(scores, np.ones(len(scores)), n_bins, "uniform")[0]
    draws = (np.bincount(bins, (random.random(len(scores)) < scores) - scores) for _ in range(100))
    return float(np.mean([np.abs(gaps).sum() for gaps in draws]) / len(scores))


def smooth_error(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> float:
    """The error under a Gaussian kernel, reflected at 0 and 1, whose width equals that error."""
    cells = 2000
    residuals = np.bincount(np.minimum(scores * cells, cells - 1).astype(int), weights * (hits - scores), cells)

    def error(width: float) -> float:
        return float(np.abs(ndimage.gaussian_filter1d(residuals, width * cells, mode="reflect")).sum() / weights.sum())

    narrowest = 1 / cells
    if error(narrowest) <= narrowest:
        return error(narrowest)
    return error(optimize.brentq(lambda width: error(width) - width, narrowest, error(narrowest) + 1e-6, xtol=1e-7))


def cumulative_error(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> float:
    """The Kolmogorov-Smirnov error. Equal scores enter together, so the order of rows does not matter."""
    steps = np.bincount(np.unique(scores, return_inverse=True)[1], weights * (scores - hits))
    return float(np.abs(np.cumsum(steps)).max() / weights.sum())


def _row_weight(weights: np.ndarray) -> float:
    """The weight of one row: 1 for counts, and less where the weights are scaled too small to be counts."""
    return min(1.0, float(weights @ weights / weights.sum()))
