"""Spline calibration (Gupta et al. 2021), one class against the rest."""

import numpy as np
from scipy.interpolate import CubicSpline

from skprobe.calibrators.one_vs_rest import CurveCalibrator


class SplineCalibrator(CurveCalibrator):
    """Corrects each class's probability by the slope of a spline through its cumulative error."""

    def _fit_curve(self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> np.ndarray:
        values, groups = np.unique(scores, return_inverse=True)
        shares = weights / weights.sum()
        edges = np.r_[0, np.bincount(groups, shares).cumsum()]
        error = np.r_[0, np.bincount(groups, shares * (hits - scores)).cumsum()]
        ranks = np.linspace(0, 1, 513)
        basis = CubicSpline(np.linspace(0, 1, 6), np.eye(6), bc_type="natural")
        heights = np.linalg.lstsq(basis(ranks), np.interp(ranks, edges, error), rcond=None)[0]
        kept = np.unique(np.searchsorted(edges[1:-1], ranks))
        return np.array([values[kept], values[kept] + basis((edges[kept] + edges[kept + 1]) / 2, 1) @ heights])
