"""Plan a sequence of tests of confidence thresholds: which thresholds to try, and where testing starts.

A plan decides how many rows can be accepted, and never whether the bound holds. That is because it is made without
the rows that are tested. It comes from the calibrator's own rows, or else assumes calibrated probabilities.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc, expit, logit

# A candidate threshold t stands for the odds of an error (1 - t) / t. Candidates are listed by the logarithm of the
# ratio of those odds to the odds of max_error. Adding half a step keeps them away from round probabilities.
_STEP = 0.05
_LOG_ODDS_RATIOS = np.arange(-30, 15, _STEP) + _STEP / 2

# Without rows to plan on, this maps each odds ratio at which testing starts to its part of the significance level.
# The ratio 1 gets the largest part: with calibrated probabilities, many rows pass it, and their error rate is well
# below max_error. The lowest ratios are for overconfident models, and the highest for underconfident ones.
_FIXED_STARTS = {1e-4: 0.02, 0.01: 0.03, 0.3: 0.1, 1: 0.55, 3: 0.18, 10: 0.08, 30: 0.02, 100: 0.01, 1e4: 0.01}
_EVEN_STARTS = dict.fromkeys(np.geomspace(1e-3, 1e2, 16).tolist(), 1.0)
MAIN_PART = max(_FIXED_STARTS.values())

# The next three were chosen on synthetic scores and on 20 Newsgroups. The first two are parts of the level.
_PLANNED_PART = 0.9  # This goes to the candidate that is the most likely to pass.
_SPREAD_PART = 0.05  # This is spread over all the planning rows' scores. The fixed starts share what is left.
_PRIOR_PRECISION = (0.3, 1.0)  # How firmly the intercept and the slope of the error curve are held at 0 and 1.

_MIN_PLANNING_ROWS = 20
_N_QUANTILES = 50
_MIN_GAP = 1e-3  # Log-odds that are closer than this count as tied, as float32 may not keep their order.
_MAX_LOG_ODDS = 30
_N_NEWTON_STEPS = 25


class Sequence(NamedTuple):
    """Candidate thresholds from strict to lenient, and the part of the significance level that each starts with."""

    candidates: np.ndarray
    parts: np.ndarray


def planned_sequence(
    confidences: np.ndarray, is_wrong: np.ndarray, max_error: float, rows_per_row: float, *, start_everywhere: bool
) -> Sequence:
    """Return the sequence for rows like the planning rows, which have these top probabilities and errors.

    `rows_per_row` is the number of rows that will be tested for each planning row. `start_everywhere` is for a caller
    that may have to stop at a strict threshold, and cannot know at which. Half of the level is then spread evenly.
    """
    candidates = expit(-logit(max_error) - _LOG_ODDS_RATIOS)
    if len(confidences) < _MIN_PLANNING_ROWS:
        parts = _parts_at_ratios(candidates, max_error, _FIXED_STARTS)
        spread = _parts_at_ratios(candidates, max_error, _EVEN_STARTS)
    else:
        log_odds = logit(confidences).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        quantiles = expit(_cuts_below_quantiles(log_odds))
        candidates = np.unique(np.concatenate([candidates, quantiles]))[::-1]
        best_start = _most_likely_to_pass(quantiles, log_odds, is_wrong, max_error, rows_per_row)
        planned = _parts_at(candidates, np.array([best_start]), np.ones(1))
        spread = _parts_at(candidates, quantiles, np.ones(len(quantiles)))
        fixed = _parts_at_ratios(candidates, max_error, _FIXED_STARTS)
        parts = _PLANNED_PART * planned + _SPREAD_PART * spread + (1 - _PLANNED_PART - _SPREAD_PART) * fixed
    if start_everywhere:
        parts = (parts + spread) / 2
    return Sequence(candidates, parts)


def _most_likely_to_pass(
    thresholds: np.ndarray, log_odds: np.ndarray, is_wrong: np.ndarray, max_error: float, rows_per_row: float
) -> float:
    """Return the threshold whose test has the lowest p-value, if the tested rows have the expected counts."""
    is_accepted = expit(log_odds) >= thresholds[:, None]
    n_accepted = rows_per_row * is_accepted.sum(axis=1)
    n_wrong = rows_per_row * (is_accepted @ _chances_of_error(log_odds, is_wrong))
    # This is the binomial distribution function, for counts that need not be whole numbers.
    p_values = betainc(n_accepted - n_wrong, n_wrong + 1, 1 - max_error)
    return float(thresholds[p_values.argmin()])


def _parts_at_ratios(candidates: np.ndarray, max_error: float, starts: dict[float, float]) -> np.ndarray:
    """Return the parts of the candidates, where `starts` maps odds ratios to their weights."""
    thresholds = expit(-logit(max_error) - np.log(list(starts)))
    return _parts_at(candidates, thresholds, np.array(list(starts.values())))


def _parts_at(candidates: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return parts that sum to one, where each weight goes to the first candidate at or below its start."""
    indices = np.searchsorted(-candidates, -starts).clip(max=len(candidates) - 1)
    return np.bincount(indices, weights, len(candidates)) / weights.sum()


def _cuts_below_quantiles(log_odds: np.ndarray) -> np.ndarray:
    """Return a threshold just below each of some quantiles. It is midway to the next value, and never on a tie."""
    ascending = np.sort(log_odds)
    is_gap = np.diff(ascending) > _MIN_GAP
    midpoints = (ascending[1:] + ascending[:-1])[is_gap] / 2
    cuts = np.concatenate([[ascending[0] - 1], midpoints])
    quantiles = np.quantile(ascending, np.arange(_N_QUANTILES) / _N_QUANTILES, method="lower")
    return cuts[cuts.searchsorted(quantiles) - 1]


def _chances_of_error(log_odds: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    """Return each row's chance of an error, from a logistic regression that is pulled towards the stated confidence.

    A few hundred rows have too few errors among the confident ones to count them directly.
    """
    features = np.column_stack([np.ones(len(log_odds)), -log_odds])
    prior_mean = np.array([0.0, 1.0])
    precision = np.diag(_PRIOR_PRECISION)
    coefficients = np.zeros(2)  # Newton's method is steady from here, where the curvature is at its greatest.
    for _ in range(_N_NEWTON_STEPS):
        chances = expit(features @ coefficients)
        gradient = features.T @ (chances - is_wrong) + precision @ (coefficients - prior_mean)
        hessian = (features.T * chances * (1 - chances)) @ features + precision
        coefficients -= np.linalg.solve(hessian, gradient)
    return expit(features @ coefficients)
