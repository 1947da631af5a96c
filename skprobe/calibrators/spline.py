"""Spline calibration (Gupta et al. 2021), one class against the rest."""

import numpy as np
from scipy.interpolate import CubicSpline

from skprobe.calibrators.one_vs_rest import CurveCalibrator
from skprobe.calibrators.temperature_solver import inverse_temperature

_KNOTS = 6  # This is the paper's number.
_POINTS = 257  # About fifty points between knots are enough to trace a cubic, and they limit the size of a curve.
_TIED = 1e-12  # Rounding may separate the scores of equal rows, but by a smaller fraction than this.


class SplineCalibrator(CurveCalibrator):
    """Fit a temperature, then correct each class's probability by the slope of a spline through its cumulative error.

    The published method has no temperature. However, a class's errors are concentrated in the rows where it is most
    probable, and evenly spaced knots cannot follow them there. The splines alone therefore hardly lower the log loss.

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

    def _fit_curve(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
        order = scores.argsort()
        scores = scores[order]
        is_positive = is_positive[order]
        weights = weights[order]

        # Each distinct score covers an interval of ranks in proportion to its weight, so ties may be in any order.
        is_last_of_ties = np.r_[np.diff(scores) > _TIED * scores[1:], True]
        distinct_scores = scores[is_last_of_ties]
        edges = np.r_[0, weights.cumsum()[is_last_of_ties]] / weights.sum()
        cumulative_error = np.r_[0, (weights * (is_positive - scores)).cumsum()[is_last_of_ties]] / weights.sum()

        # Fit the spline by least squares to the cumulative error, as a function of the rank.
        ranks = np.linspace(0, 1, _POINTS)
        basis = CubicSpline(np.linspace(0, 1, _KNOTS), np.eye(_KNOTS), bc_type="natural")
        heights = np.linalg.lstsq(basis(ranks), np.interp(ranks, edges, cumulative_error), rcond=None)[0]

        # The correction of a score is the spline's slope in the middle of that score's interval.
        kept = np.unique(np.searchsorted(edges[1:-1], ranks))
        slopes = basis((edges[kept] + edges[kept + 1]) / 2, nu=1) @ heights
        return np.array([distinct_scores[kept], distinct_scores[kept] + slopes])
