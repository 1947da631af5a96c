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
PROBES = {"linear": "LinearProbes", "mlp": "MLPProbes", "neighbors": "NeighborProbes"}
_FROZEN = "The probes are frozen, so they cannot learn from train=. Leave out one or the other."


def make_calibrator(name: str) -> Any:
    check_choice("The method", name, METHODS)
    return getattr(skprobe, METHODS[name])()


def make_probes(names: str) -> list[Any]:
    """From short names with commas between them."""
    kinds = [name.strip().lower() for name in names.split(",")]
    for kind in kinds:
        check_choice("Each kind of probe", kind, PROBES)
    return [getattr(skprobe, PROBES[kind])() for kind in dict.fromkeys(kinds)]


def with_trained_probes(calibrator: Any, X: Any, y: Any) -> Any:
    """A copy of a ProbeScalingCalibrator, or its Pipeline, whose probes are trained on these rows and frozen."""
    from sklearn.base import clone
    from sklearn.frozen import FrozenEstimator
    from sklearn.pipeline import Pipeline

    from skprobe.calibrators.probing import ready_probes
    from skprobe.probes.base import BaseProbes

    if isinstance(calibrator, Pipeline):
        *steps, (last, final) = clone(calibrator).steps
        for place, (name, step) in enumerate(steps):
            if isinstance(step, FrozenEstimator) and isinstance(step.estimator, BaseProbes):
                raise ValueError(_FROZEN)
            if hasattr(step, "fit"):
                steps[place] = name, FrozenEstimator(step.fit(X, y))
                if isinstance(step, BaseProbes):
                    return Pipeline([*steps, (last, final)])
                X = step.transform(X)
        return Pipeline([*steps, (last, with_trained_probes(final, X, y))])
    kinds = ready_probes(calibrator)
    if any(isinstance(kind, FrozenEstimator) for kind in kinds):
        raise ValueError(_FROZEN)
    frozen = [FrozenEstimator(kind.fit(X, y)) for kind in kinds]
    return clone(calibrator).set_params(probes=frozen if len(frozen) > 1 else frozen[0])
