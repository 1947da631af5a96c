"""alpha="auto": let the probes in as far as the hold-out set's evidence carries them."""

import math

import numpy as np

from skprobe.calibrators.beta import Point, Score, newton, penalties

# n * alpha is the precision of a normal prior on each probe's weight. The weakest has a deviation of about
# 0.3, since the weights of well-scaled logits sum to about 1. So no hold-out set gets an unpenalised fit.
_PRECISIONS = (10, 30, 100, 300, 1000, 3000)
# The expected optimism of a fit counts this many times, which leans to temperature scaling in close calls.
_CAUTION = 2


def choose_penalty(
    score: Score, temperature: Point, clusters: np.ndarray, n_rows: float
) -> tuple[float, Point]:
    """The alpha with the best estimate of the loss on new rows, and its fit. It may be infinite.

    The estimate is Takeuchi's: the hold-out loss plus the optimism that fitting causes. It needs no folds.
    """
    spread = _spread(temperature, clusters)
    best = (temperature.loss, math.inf, temperature)
    point = temperature
    for precision in _PRECISIONS:
        alpha = precision / n_rows
        point = newton(score, point, alpha, tolerance=1e-3 / n_rows)
        optimism = max(
            _optimism(point, _spread(point, clusters), alpha), _optimism(temperature, spread, alpha)
        )
        best = min(best, (point.loss + _CAUTION * optimism, alpha, point), key=lambda entry: entry[0])
        if point.loss + optimism > best[0] or temperature.loss - point.loss > 50 * optimism:
            break  # A stronger penalty can only lose, or has next to nothing to save.
    return best[1], best[2]


def _spread(point: Point, clusters: np.ndarray) -> np.ndarray:
    """The covariance of the gradient. Copies of a row, and rows of a group, vary together."""
    sums = np.array([np.bincount(clusters, gradients) for gradients in point.row_gradients])
    return sums @ sums.T


def _optimism(point: Point, spread: np.ndarray, alpha: float) -> float:
    """How much more the loss at `point` flatters than it does for the last weight alone."""
    hessian = point.hessian + np.diag(penalties(alpha, len(point.beta)))
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale[scale == 0] = 1
    hessian, spread = hessian / np.outer(scale, scale), spread / np.outer(scale, scale)
    return max(0.0, float(np.trace(np.linalg.pinv(hessian, hermitian=True) @ spread) - spread[-1, -1]))
