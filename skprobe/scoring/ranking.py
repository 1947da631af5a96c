"""Measures of how well probabilities rank rows: the area under the ROC curve, and risk against coverage."""

import numpy as np


def exact_auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Return the chance that a positive row has a higher score than a negative one. A tie counts as a half.

    Only the positive rows are sorted, which with 1,000 classes is many times quicker than `roc_auc_score`.
    """
    order = np.argsort(scores[is_positive])
    positive_scores = scores[is_positive][order]
    cumulative_weights = np.r_[0.0, np.cumsum(weights[is_positive][order])]
    negative_scores = scores[~is_positive]
    negative_weights = weights[~is_positive]
    # For each negative row, these are the weights of the positive rows with a lower score, and with no higher one.
    below = cumulative_weights[np.searchsorted(positive_scores, negative_scores, "left")]
    at_or_below = cumulative_weights[np.searchsorted(positive_scores, negative_scores, "right")]
    misranked = negative_weights @ (below + at_or_below) / (2 * cumulative_weights[-1] * negative_weights.sum())
    return 1 - float(misranked)


def risk_coverage(
    confidence: np.ndarray, hits: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coverage, the risk and the threshold, for each distinct confidence from the highest down.

    The coverage is the share of rows at or above the threshold, and the risk is their error rate.
    """
    has_weight = weights > 0
    negated_thresholds, ranks = np.unique(-confidence[has_weight], return_inverse=True)
    error_weights = weights * (1 - hits)
    covered = np.cumsum(np.bincount(ranks, weights[has_weight]))
    wrong = np.cumsum(np.bincount(ranks, error_weights[has_weight]))
    return covered / covered[-1], wrong / covered, -negated_thresholds


def area_under(coverage: np.ndarray, risk: np.ndarray) -> float:
    """Return the area under a risk-coverage curve (AURC), which is drawn as steps from a coverage of zero."""
    return float(np.diff(coverage, prepend=0.0) @ risk)
