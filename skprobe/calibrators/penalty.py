"""alpha="auto": a prior keeps the probes' weights small, and the hold-out set's evidence loosens it.

n * alpha is the precision of a normal prior on each probe's weight. So few rows mean a large alpha, and a
result close to temperature scaling.
"""

import numpy as np

from skprobe.calibrators.beta import Point, Score, newton, penalties
from skprobe.rows.identity import effective_rows

# The weights of well-scaled probes sum to under a half, however many there are. A precision in proportion to
# their number also keeps the harm of useless probes from growing with it. Chosen on draws of hold-out rows.
_PRECISION_PER_PROBE = 30
_PRIOR_COUNT = 4  # The prior counts as much as this many well-measured weights.


def choose_penalty(
    score: Score, temperature: Point, weights: np.ndarray, keys: np.ndarray, clusters: np.ndarray
) -> tuple[float, Point]:
    """The alpha, by MacKay's evidence update from the prior, and a beta close to its optimum."""
    n_rows = effective_rows(keys, weights) / _design_effect(temperature, score.shares, keys, clusters)
    depth = len(temperature.beta)
    precision = prior = float(_PRECISION_PER_PROBE * (depth - 1))
    point = temperature
    for _ in range(3):
        point = newton(score, point, precision / n_rows, tolerance=1e-2 / n_rows)
        measured = _measured_weights(point, precision / n_rows)
        precision = (_PRIOR_COUNT + measured) / (_PRIOR_COUNT / prior + point.beta[:-1] @ point.beta[:-1])
    return float(precision / n_rows), point


def _measured_weights(point: Point, alpha: float) -> float:
    """How many of the probes' weights the data settle, rather than the penalty."""
    scale = np.sqrt(np.abs(np.diag(point.hessian)) + penalties(alpha, len(point.beta)))
    scale[scale == 0] = 1
    hessian = (point.hessian + np.diag(penalties(alpha, len(point.beta)))) / np.outer(scale, scale)
    left_to_penalty = alpha * np.diag(np.linalg.pinv(hessian, hermitian=True)) / scale**2
    return float(np.clip(1 - left_to_penalty[:-1], 0, 1).sum())


def _design_effect(point: Point, shares: np.ndarray, keys: np.ndarray, clusters: np.ndarray) -> float:
    """How many rows of a group are worth one independent row, judged by how their gradients agree."""
    centred = point.row_gradients[:-1] - point.gradient[:-1, None] * shares
    within, apart = (
        sum(np.square(np.bincount(units, gradients)).sum() for gradients in centred)
        for units in (clusters, np.unique(keys, return_inverse=True)[1])
    )
    return max(1.0, float(within / apart)) if apart else 1.0
