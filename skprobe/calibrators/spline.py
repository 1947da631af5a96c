"""Spline calibration (Gupta et al. 2021), one class against the rest."""

import numpy as np
from scipy.interpolate import CubicSpline

from skprobe.calibrators.one_vs_rest import CurveCalibrator
from skprobe.calibrators.tempering import inverse_temperature

_KNOTS = 6  # The paper's.
_POINTS = 257  # Some fifty between knots: enough to trace a cubic, and it bounds a curve's size.
_TIED = 1e-12  # Rounding may part the scores of equal rows, but by a smaller fraction than this.


class SplineCalibrator(CurveCalibrator):
    """Temperature scaling, then each class's probability plus the slope of a spline through its cumulative error.

    The published method has no temperature. But a class's errors crowd into the top of its ranks, where even knots
    cannot follow them, so the splines alone leave the NLL about where it was.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    inverse_temperature_ : float
        The curves act on ``softmax(inverse_temperature_ * logits)``.
    curves_ : list of arrays of shape (2, n_points)
        For each logit column, that probability and the calibrated one, at up to 257 points.
    floor_ : float
        The calibrated values are clipped to ``[floor_, 1]``, then renormalised.

    References
    ----------
    Gupta et al. (2021), "Calibration of neural networks using splines". https://arxiv.org/abs/2006.12800
    """

    stored = ("inverse_temperature_",)

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self.inverse_temperature_ = inverse_temperature(logits, targets, weights)
        super().fit_logits(logits, targets, weights)

    def _fit_curve(self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # Each distinct score spans ranks in proportion to its weight, so the order of tied rows cannot matter.
        order = scores.argsort()
        scores, hits, weights = scores[order], hits[order], weights[order]
        last = np.r_[np.diff(scores) > _TIED * scores[1:], True]
        values = scores[last]
        edges = np.r_[0, weights.cumsum()[last]] / weights.sum()
        error = np.r_[0, (weights * (hits - scores)).cumsum()[last]] / weights.sum()
        ranks = np.linspace(0, 1, _POINTS)
        basis = CubicSpline(np.linspace(0, 1, _KNOTS), np.eye(_KNOTS), bc_type="natural")
        heights = np.linalg.lstsq(basis(ranks), np.interp(ranks, edges, error), rcond=None)[0]
        kept = np.unique(np.searchsorted(edges[1:-1], ranks))
        slopes = basis((edges[kept] + edges[kept + 1]) / 2, nu=1) @ heights
        return np.array([values[kept], values[kept] + slopes])
