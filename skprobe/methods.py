"""The calibrators by their short names, as `compare` and the command line take them."""

from typing import Any

import skprobe
from skprobe.messages import check_choice

METHODS = {
    "uncalibrated": "Uncalibrated",
    "temperature": "TemperatureCalibrator",
    "platt": "PlattCalibrator",
    "isotonic": "IsotonicCalibrator",
    "spline": "SplineCalibrator",
    "matrix": "MatrixScalingCalibrator",
    "probe": "ProbeScalingCalibrator",
}
PROBES = {"linear": "LinearProbes"}


def make_calibrator(name: str) -> Any:
    check_choice("The method", name, METHODS)
    return getattr(skprobe, METHODS[name])()


def with_trained_probes(calibrator: Any, X: Any, y: Any) -> Any:
    """A copy of a ProbeScalingCalibrator whose probes are trained on these rows, and frozen."""
    from sklearn.base import clone
    from sklearn.frozen import FrozenEstimator

    from skprobe.calibrators.probing import unfitted_probes

    if isinstance(calibrator.probes, FrozenEstimator):
        raise ValueError("The probes are frozen, so they cannot learn from train=. Leave out one or the other.")
    return clone(calibrator).set_params(probes=FrozenEstimator(unfitted_probes(calibrator).fit(X, y)))
