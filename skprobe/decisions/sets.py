"""Split conformal prediction sets, from probabilities of shape (n_rows, n_classes)."""

import math
from fractions import Fraction

import numpy as np

SCORES = ("probability", "adaptive")


def set_scores(proba: np.ndarray, score: str = "probability") -> np.ndarray:
    """Return the nonconformity score of each class in each row. A class with a lower score enters the set sooner.

    The score "probability" is 1 - p. The score "adaptive" is the total probability of the more probable classes.

    >>> set_scores(np.array([[0.25, 0.5, 0.25]]), "adaptive")
    array([[0.5, 0. , 0.5]])
    """
    if score == "probability":
        return 1 - proba
    order = np.argsort(-proba, axis=1)
    descending = np.take_along_axis(proba, order, axis=1)
    # A class that ties with the one before it gets zero here, and then that class's score from the running maximum.
    is_below_previous = descending[:, 1:] < descending[:, :-1]
    total_before = np.zeros_like(descending)
    total_before[:, 1:] = np.where(is_below_previous, descending[:, :-1].cumsum(axis=1), 0)
    total_before = np.maximum.accumulate(total_before, axis=1)
    scores = np.empty_like(descending)
    np.put_along_axis(scores, order, total_before, axis=1)
    return scores


def set_thresholds(
    proba: np.ndarray, targets: np.ndarray, coverage: float, *, by_class: bool = False, score: str = "probability"
) -> np.ndarray:
    """Return the highest score at which each class is in a set, or infinity where there are too few rows.

    The rows must be independent, and the model that gave `proba` must not have seen them. `targets` holds the column
    of each row's label.
    """
    n_rows, n_classes = proba.shape
    label_scores = set_scores(proba, score)[np.arange(n_rows), targets]
    if by_class:
        return np.array([_conformal_quantile(label_scores[targets == column], coverage) for column in range(n_classes)])
    return np.full(n_classes, _conformal_quantile(label_scores, coverage))


def prediction_sets(proba: np.ndarray, thresholds: np.ndarray, score: str = "probability") -> np.ndarray:
    """Return whether each class is in each row's set, as booleans of the shape of `proba`."""
    return set_scores(proba, score) <= thresholds


def rows_for_coverage(coverage: float) -> int:
    """Return the fewest rows that give a finite threshold.

    >>> rows_for_coverage(0.95)
    19
    """
    exact = _as_exact_decimal(coverage)
    return math.ceil(exact / (1 - exact))


def _conformal_quantile(scores: np.ndarray, coverage: float) -> float:
    """Return the score of rank ceil((n + 1) * coverage) among n scores, or infinity if there is no such rank."""
    rank = math.ceil((len(scores) + 1) * _as_exact_decimal(coverage))
    if rank > len(scores):
        return math.inf
    return float(np.partition(scores, rank - 1)[rank - 1])


def _as_exact_decimal(value: float) -> Fraction:
    """Return the decimal number that the user wrote.

    In binary, 0.9 is a little more than nine tenths, which could cost a whole rank.
    """
    return Fraction(str(value))
