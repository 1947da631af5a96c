"""Calibration error over bins of confidence."""

from numbers import Integral

import numpy as np


def binned_error(scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, n_bins: int = 15) -> float:
    """Bins are closed on the left, and 1.0 is in the last."""
    if not isinstance(n_bins, Integral) or n_bins < 1:
        raise ValueError(f"n_bins must be a whole number of at least 1; got {n_bins!r}.")
    bins = np.searchsorted(np.arange(1, n_bins) / n_bins, scores, side="right")
    return float(np.abs(np.bincount(bins, weights * (hits - scores))).sum() / weights.sum())
