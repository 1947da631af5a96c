"""Split conformal prediction sets, from arrays of probabilities of shape (n_rows, n_classes)."""

import math
from fractions import Fraction

import numpy as np

SCORES = ("probability", "adaptive")


def set_scores(proba: np.ndarray, score: str = "probability") -> np.ndarray:
    """How ill each class fits its row: 1 - p, or if adaptive, the total of the classes that are more probable.

    >>> set_scores(np.array([[0.25, 0.5, 0.25]]), "adaptive")
    array([[0.5, 0. , 0.5]])
    """
    if score == "probability":
        return 1 - proba
    order = np.argsort(-proba, axis=1)
    ranked = np.take_along_axis(proba, order, axis=1)
    ahead = np.zeros_like(ranked)
    is_lower = ranked[:, 1:] < ranked[:, :-1]  # Tied classes share the score of the first of them.
    ahead[:, 1:] = np.where(is_lower, ranked[:, :-1].cumsum(axis=1), 0)
    scores = np.empty_like(ranked)
    np.put_along_axis(scores, order, np.maximum.accumulate(ahead, axis=1), axis=1)
    return scores


def set_thresholds(
    proba: np.ndarray, targets: np.ndarray, coverage: float, *, by_class: bool = False, score: str = "probability"
) -> np.ndarray:
    """The highest score that a set admits, for each class. It is infinite where the rows are too few.

    The rows must be independent, and new to whatever gave `proba`. `targets` holds the column of each one's label.
    """
    n_rows, n_classes = proba.shape
    of_labels = set_scores(proba, score)[np.arange(n_rows), targets]
    if by_class:
        return np.array([_conformal_quantile(of_labels[targets == column], coverage) for column in range(n_classes)])
    return np.full(n_classes, _conformal_quantile(of_labels, coverage))


def prediction_sets(proba: np.ndarray, thresholds: np.ndarray, score: str = "probability") -> np.ndarray:
    """Booleans of the shape of `proba`."""
    return set_scores(proba, score) <= thresholds


def rows_for_coverage(coverage: float) -> int:
    """The fewest rows that give a finite threshold.

    >>> rows_for_coverage(0.95)
    19
    """
    return math.ceil(_as_written(coverage) / (1 - _as_written(coverage)))


def _conformal_quantile(scores: np.ndarray, coverage: float) -> float:
    rank = math.ceil((len(scores) + 1) * _as_written(coverage))
    return math.inf if rank > len(scores) else float(np.partition(scores, rank - 1)[rank - 1])


def _as_written(share: float) -> Fraction:
    """In binary, 0.9 is a little more than nine tenths, which could cost a whole rank."""
    return Fraction(str(share))
