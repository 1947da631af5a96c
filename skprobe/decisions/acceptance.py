"""Accept or review: a least confidence that bounds the error rate of accepted rows, by Learn-then-Test.

Each candidate threshold is an exact binomial test, from strict to lenient. A test that passes hands its share of
1 - confidence on to the next, and one that fails loses it (Wiens's fallback procedure). The candidates and their
shares depend on no row, so the bound needs neither calibrated probabilities nor errors that fall with confidence.
"""

import math

import numpy as np
from scipy.special import bdtr, expit, logit

_STEP = 0.05
# A candidate's odds of an error against those of max_error, as logarithms. Half steps keep clear of round numbers.
_OFFSETS = np.arange(-30, 15, _STEP) + _STEP / 2
# Where testing starts, as such ratios of odds, with each start's share. If probabilities are calibrated, the rows
# that pass the ratio 1 err well below max_error, and are many. The lowest starts serve overconfident models.
_STARTS = {1e-4: 0.02, 0.01: 0.03, 0.3: 0.1, 1: 0.55, 3: 0.2, 10: 0.1}


def acceptance_thresholds(
    proba: np.ndarray, targets: np.ndarray, max_error: float, confidence: float = 0.9, *, by_class: bool = False
) -> np.ndarray:
    """The least probability at which each predicted class is accepted. It is infinite where nothing can be.

    The rows must be independent, and new to whatever gave `proba`. `targets` holds the column of each one's label.
    By class, `confidence` is that of all the classes' bounds holding at once.
    """
    n_classes = proba.shape[1]
    top = proba.max(axis=1)
    predicted = proba.argmax(axis=1)
    is_wrong = predicted != targets
    if not by_class:
        return np.full(n_classes, _threshold(top, is_wrong, max_error, 1 - confidence))
    members = (predicted == column for column in range(n_classes))
    return np.array(
        [_threshold(top[rows], is_wrong[rows], max_error, (1 - confidence) / n_classes) for rows in members]
    )


def accepted(proba: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """One boolean a row."""
    return proba.max(axis=1) >= thresholds[proba.argmax(axis=1)]


def rows_for_error(max_error: float, confidence: float = 0.9, n_bounds: int = 1) -> int:
    """How many confident rows without an error it takes to accept any, for each of `n_bounds` classes.

    >>> rows_for_error(0.01)
    289
    """
    level = max(_STARTS.values()) * (1 - confidence) / n_bounds
    return math.ceil(math.log(level) / math.log1p(-max_error))


def _threshold(top: np.ndarray, is_wrong: np.ndarray, max_error: float, budget: float) -> float:
    candidates = expit(-logit(max_error) - _OFFSETS)
    p_values = bdtr(_count_at_least(top[is_wrong], candidates), _count_at_least(top, candidates), max_error)
    shares = np.zeros(len(candidates))
    shares[_OFFSETS.searchsorted(np.log(list(_STARTS)))] = list(_STARTS.values())
    threshold = math.inf
    level = 0.0
    for candidate, p_value, share in zip(candidates.tolist(), p_values.tolist(), shares.tolist(), strict=True):
        level += share * budget
        if p_value < level:
            threshold = candidate
        else:
            level = 0.0
    return threshold


def _count_at_least(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return len(values) - np.sort(values).searchsorted(limits)
