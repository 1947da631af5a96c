"""Find the temperature with the lowest negative log-likelihood (NLL).

Most calibrators start from this temperature, and the diagnostics that every calibrator runs need it too.
"""

import math

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED
from skprobe.common.arrays import row_chunks
from skprobe.messages import warn
from skprobe.rows.identity import counted_rows

_MAX_STEPS = 200


def inverse_temperature(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Return the 1 / T >= 0 with the lowest NLL. The largest logit of each row must be zero.

    At the optimum, the mean logit that the softmax expects equals the mean logit of the labels. The expected logit
    rises with 1 / T, so this equation has one root.
    """
    normalised_weights = weights / weights.sum()
    label_logits = logits[np.arange(len(logits)), targets]
    has_errors = normalised_weights @ label_logits < 0
    if not has_errors:
        # The optimum is infinite. By Laplace's rule of succession, expect the second class to win once in n + 2 rows.
        label_logits = _second_logits(logits) / (counted_rows(weights) + 2)
    mean_label_logit = float(normalised_weights @ label_logits)
    if mean_label_logit == 0:
        return 1.0  # The logits are all tied or masked, so the temperature has no effect.
    if normalised_weights @ _unmasked_means(logits) >= mean_label_logit * (1 + 1e-12):
        return 0.0  # A label's logit is no higher than an average logit, so a uniform prediction is best.
    error_rate = float(normalised_weights[label_logits < 0].sum())
    start = error_rate / -mean_label_logit  # This first guess follows the scale of the logits.
    return _solve(logits, normalised_weights, mean_label_logit, start)


def _second_logits(logits: np.ndarray) -> np.ndarray:
    """Return the second largest logit of each row, or zero where all classes but one are masked."""
    parts = [np.partition(logits[rows], -2, axis=1)[:, -2] for rows in row_chunks(*logits.shape)]
    second = np.concatenate(parts)
    return np.where(second > MASKED, second, 0)


def _unmasked_means(logits: np.ndarray) -> np.ndarray:
    """Return the mean of each row's logits, leaving out the masked ones."""
    if logits.min() > MASKED:
        return logits @ np.full(logits.shape[1], 1 / logits.shape[1])
    return logits.mean(axis=1, where=logits > MASKED)


def _solve(logits: np.ndarray, normalised_weights: np.ndarray, mean_label_logit: float, start: float) -> float:
    """Return the inverse temperature at which the expected logit equals `mean_label_logit`.

    This is Newton's method on the logarithm of both sides. The root is kept between `low` and `high`.
    """
    inverse = start
    low = 0.0
    high = math.inf
    for _ in range(_MAX_STEPS):
        mean, variance = _moments(logits, normalised_weights, inverse)
        if mean < mean_label_logit:
            low = inverse
        else:
            high = inverse
        step = -math.inf  # If the softmax is saturated, go down as far as one step may.
        if mean < 0 < variance:
            step = -mean / variance * math.log(mean / mean_label_logit)
        if abs(step) <= 1e-5 * inverse:  # The error after this step is about the square of the step.
            return inverse + step
        inverse = min(max(inverse + step, inverse / 8), inverse * 8)
        if not low < inverse < high:
            inverse = math.sqrt(low * high)
    warn("The search for the temperature did not converge. Check the logits for extreme values.", ConvergenceWarning)
    return inverse


def _moments(logits: np.ndarray, normalised_weights: np.ndarray, inverse: float) -> tuple[float, float]:
    """Return the mean and variance of a row's logits under softmax(inverse * logits), averaged over the rows."""
    mean = 0.0
    variance = 0.0
    ones = np.ones(logits.shape[1])  # A product with ones is a quicker way to sum short rows.
    for rows in row_chunks(len(logits), len(ones), 2**15):  # A chunk of this size stays in the processor's cache.
        z = logits[rows]
        terms = np.maximum(z * inverse, -700)  # numpy's exp is slow where it underflows.
        np.exp(terms, out=terms)
        total = terms @ ones
        terms *= z
        first_moment = terms @ ones / total
        terms *= z
        second_moment = terms @ ones / total
        mean += normalised_weights[rows] @ first_moment
        variance += normalised_weights[rows] @ (second_moment - first_moment**2)
    return float(mean), float(variance)
