"""Isotonic regression, one class against the rest (Zadrozny and Elkan 2002)."""

import numpy as np
from sklearn.isotonic import IsotonicRegression

from skprobe.calibrators.one_vs_rest import CurveCalibrator


class IsotonicCalibrator(CurveCalibrator):
    """Map each class's probability through an increasing curve, then floor and renormalise the results.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    References
    ----------
    Zadrozny and Elkan (2002), "Transforming classifier scores into accurate multiclass probability estimates".
    https://doi.org/10.1145/775047.775151
    """

    def _fit_curve(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
        fitted = IsotonicRegression().fit(scores, is_positive, weights)
        return np.array([fitted.X_thresholds_, fitted.y_thresholds_])
