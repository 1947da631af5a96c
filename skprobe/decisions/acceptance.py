"""Selective prediction: confidence thresholds that bound the error rate of the accepted rows, by Learn-then-Test.

Each candidate threshold gets an exact binomial test, in order from strict to lenient. The allowed chance of a wrong
bound, 1 - confidence, is divided among a few of the candidates. A test that passes hands its part on to the next
candidate, and a test that fails loses its part (Wiens's fallback procedure). Neither the candidates nor their parts
depend on the data. So the bound holds even if the probabilities are not calibrated, or if the error rate does not
fall as the confidence rises.
"""

import math

import numpy as np
from scipy.special import bdtr, expit, logit

# A candidate threshold t stands for the odds of an error (1 - t) / t. Candidates are listed by the logarithm of the
# ratio of those odds to the odds of max_error. Adding half a step keeps them away from round probabilities.
_STEP = 0.05
_LOG_ODDS_RATIOS = np.arange(-30, 15, _STEP) + _STEP / 2

# This maps each odds ratio at which testing starts to its part of 1 - confidence. The ratio 1 gets the largest part:
# with calibrated probabilities, many rows pass it, and their error rate is well below max_error. The lowest ratios
# are for overconfident models.
_STARTS = {1e-4: 0.02, 0.01: 0.03, 0.3: 0.1, 1: 0.55, 3: 0.2, 10: 0.1}


def acceptance_thresholds(
    proba: np.ndarray, targets: np.ndarray, max_error: float, confidence: float = 0.9, *, by_class: bool = False
) -> np.ndarray:
    """Return the lowest accepted probability for each predicted class, or infinity where nothing can be accepted.

    The rows must be independent, and the model that gave `proba` must not have seen them. `targets` holds the column
    of each row's label. With `by_class`, `confidence` is the chance that the bounds of all classes hold at once.
    """
    n_classes = proba.shape[1]
    top_proba = proba.max(axis=1)
    predicted = proba.argmax(axis=1)
    is_wrong = predicted != targets
    if not by_class:
        return np.full(n_classes, _lowest_valid_threshold(top_proba, is_wrong, max_error, 1 - confidence))
    level_per_class = (1 - confidence) / n_classes
    thresholds = np.empty(n_classes)
    for column in range(n_classes):
        rows = predicted == column
        thresholds[column] = _lowest_valid_threshold(top_proba[rows], is_wrong[rows], max_error, level_per_class)
    return thresholds


def accepted(proba: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return whether each row's top probability reaches the threshold of its predicted class."""
    return proba.max(axis=1) >= thresholds[proba.argmax(axis=1)]


def rows_for_error(max_error: float, confidence: float = 0.9, n_bounds: int = 1) -> int:
    """Return how many confident rows, none of them wrong, are needed before any row can be accepted.

    If each of `n_bounds` classes has a bound of its own, every class needs this many.

    >>> rows_for_error(0.01)
    289
    """
    level = max(_STARTS.values()) * (1 - confidence) / n_bounds
    return math.ceil(math.log(level) / math.log1p(-max_error))


def _lowest_valid_threshold(top_proba: np.ndarray, is_wrong: np.ndarray, max_error: float, total_level: float) -> float:
    """Return the most lenient candidate that passes its test, or infinity if none passes.

    `total_level` is the significance level of all the tests together.
    """
    candidates = expit(-logit(max_error) - _LOG_ODDS_RATIOS)
    n_accepted = _count_at_least(top_proba, candidates)
    n_wrong = _count_at_least(top_proba[is_wrong], candidates)
    p_values = bdtr(n_wrong, n_accepted, max_error)  # The binomial distribution function.

    parts = np.zeros(len(candidates))
    start_indices = _LOG_ODDS_RATIOS.searchsorted(np.log(list(_STARTS)))
    parts[start_indices] = list(_STARTS.values())

    threshold = math.inf
    level = 0.0
    for candidate, p_value, part in zip(candidates.tolist(), p_values.tolist(), parts.tolist(), strict=True):
        level += part * total_level
        if p_value < level:
            threshold = candidate
        else:
            level = 0.0
    return threshold


def _count_at_least(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return, for each limit, how many values are at or above it."""
    return len(values) - np.sort(values).searchsorted(limits)
