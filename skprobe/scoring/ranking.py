"""How well probabilities order rows: AUC, and risk against coverage."""

import numpy as np


def exact_auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one; a tie counts half.

    Only the positives are sorted, which at 1,000 classes is many times quicker than `roc_auc_score`.
    """
    order = np.argsort(scores[positive])
    ranked = scores[positive][order]
    mass = np.r_[0.0, np.cumsum(weights[positive][order])]
    negatives = scores[~positive]
    their_weights = weights[~positive]
    beaten = mass[np.searchsorted(ranked, negatives, "left")] + mass[np.searchsorted(ranked, negatives, "right")]
    return 1 - float(their_weights @ beaten / (2 * mass[-1] * their_weights.sum()))


def risk_coverage(
    confidence: np.ndarray, hits: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each threshold, highest first: the share of rows at or above it, their error rate, and itself."""
    used = weights > 0
    thresholds, levels = np.unique(-confidence[used], return_inverse=True)
    kept = np.cumsum(np.bincount(levels, weights[used]))
    return kept / kept[-1], np.cumsum(np.bincount(levels, (weights * (1 - hits))[used])) / kept, -thresholds


def area_under(coverage: np.ndarray, risk: np.ndarray) -> float:
    return float(np.diff(coverage, prepend=0.0) @ risk)
