"""Solve for the temperature, which most methods start from."""

import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED
from skprobe.common.arrays import row_chunks
from skprobe.rows.identity import counted_rows


def inverse_temperature(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """The 1 / T >= 0 of least NLL, for logits whose largest in each row is zero.

    At the optimum the expected logit equals the label's mean logit. That is one increasing equation.
    """
    shares = weights / weights.sum()
    of_label = logits[np.arange(len(logits)), targets]
    if not (shares @ of_label) < 0:
        # With no errors the optimum is infinite. By the rule of succession, expect one in n + 2 rows.
        runner_up = np.concatenate(
            [np.partition(logits[rows], -2, axis=1)[:, -2] for rows in row_chunks(*logits.shape)]
        )
        of_label = np.where(runner_up > MASKED, runner_up, 0) / (counted_rows(weights) + 2)
    target = float(shares @ of_label)
    if target == 0:
        return 1.0
    if shares @ _unmasked_means(logits) >= target * (1 + 1e-12):
        return 0.0
    start = float(shares[of_label < 0].sum()) / -target  # In the logits' own unit, whatever that is.
    return _solve(logits, shares, target, start)


def _unmasked_means(logits: np.ndarray) -> np.ndarray:
    if logits.min() > MASKED:
        return logits @ np.full(logits.shape[1], 1 / logits.shape[1])
    return logits.mean(axis=1, where=logits > MASKED)


def _solve(logits: np.ndarray, shares: np.ndarray, target: float, inverse: float) -> float:
    """Newton's method on the logarithm of both sides, kept inside a bracket of the root."""
    low, high = 0.0, math.inf
    for _ in range(200):
        mean, variance = _moments(logits, shares, inverse)
        low, high = (inverse, high) if mean < target else (low, inverse)
        step = -mean / variance * math.log(mean / target) if mean < 0 < variance else -math.inf
        if abs(step) <= 1e-5 * inverse:  # The error after this step is about its square.
            return inverse + step
        inverse = min(max(inverse + step, inverse / 8), inverse * 8)
        if not low < inverse < high:
            inverse = math.sqrt(low * high)
    warnings.warn("The temperature did not converge. Look for extreme logits.", ConvergenceWarning, stacklevel=2)
    return inverse


def _moments(logits: np.ndarray, shares: np.ndarray, inverse: float) -> tuple[float, float]:
    """The mean and variance of a row's logits under softmax(inverse * logits), averaged over the rows."""
    mean = variance = 0.0
    ones = np.ones(logits.shape[1])
    for rows in row_chunks(len(logits), len(ones), 2**15):  # Small enough to stay in the processor's cache.
        z = logits[rows]
        terms = np.maximum(z * inverse, -700)  # numpy's exp is slow where it underflows.
        total = np.exp(terms, out=terms) @ ones
        first = np.multiply(terms, z, out=terms) @ ones / total
        second = np.multiply(terms, z, out=terms) @ ones / total
        mean += shares[rows] @ first
        variance += shares[rows] @ (second - first**2)
    return float(mean), float(variance)
