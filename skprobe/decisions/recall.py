"""Screening: a threshold on the probability of the positive classes that flags at least a given share of their rows.

The threshold is an order statistic of the positive rows' scores, which gives a distribution-free tolerance bound
(Wilks, 1941). Rows that tie with it are flagged, so ties only raise the recall.
"""

import math

import numpy as np
from scipy.special import bdtr, expit, logit

# The threshold's log-odds are lowered by this much, so that rounding cannot move the rows that tie with it below it.
_SLACK = 1e-3
_MIN_THRESHOLD = 1e-30  # float32 cannot hold much smaller probabilities, so a lower threshold flags every row.
_MAX_THRESHOLD = 1 - 1e-9


def flag_threshold(
    proba: np.ndarray,
    targets: np.ndarray,
    positive: np.ndarray,
    min_recall: float,
    confidence: float,
    *,
    by_class: bool = False,
) -> float:
    """Return the lowest flagged probability of the `positive` columns together. It is 0 if positives are too few.

    The rows must be independent, and the model that gave `proba` must not have seen them. `targets` holds the column
    of each row's label. With `by_class`, `confidence` is the chance that all positive classes reach the recall at once.
    """
    scores = proba[:, positive].sum(axis=1)
    bounded_together = positive[:, None] if by_class else [positive]
    level = (1 - confidence) / len(bounded_together)
    limits = [tolerance_limit(scores[np.isin(targets, columns)], min_recall, level) for columns in bounded_together]
    return with_slack(min(limits))


def with_slack(limit: float) -> float:
    """Return a threshold so far below the probability `limit` that rounding cannot cross it, or 0 if that is tiny."""
    if limit < _MIN_THRESHOLD:
        return 0.0
    return float(expit(logit(min(limit, _MAX_THRESHOLD)) - _SLACK))


def flagged(proba: np.ndarray, positive: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether the probability of the `positive` columns together reaches the threshold, for each row."""
    return proba[:, positive].sum(axis=1) >= threshold


def rows_for_recall(min_recall: float, confidence: float = 0.9, n_bounds: int = 1) -> int:
    """Return the fewest positive rows that give a threshold. Each of `n_bounds` classes needs this many.

    >>> rows_for_recall(0.95)
    45
    """
    return math.ceil(math.log((1 - confidence) / n_bounds) / math.log(min_recall))


def tolerance_limit(scores: np.ndarray, min_recall: float, level: float) -> float:
    """Return the highest score that a share `min_recall` of new scores reach, except with chance `level`, or else 0."""
    # The score with k others below it is too high only if at most k scores fell in the lowest 1 - min_recall.
    chances = bdtr(np.arange(len(scores)), len(scores), 1 - min_recall)
    valid = np.sort(scores)[chances <= level]
    return float(valid.max(initial=0))
