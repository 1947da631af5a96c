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
    "last layer": "LastLayerCalibrator",
    "probe": "ProbeScalingCalibrator",
    "memory": "ProbeScalingCalibrator",
}
NEED_BLOCKS = ("last layer", "probe", "memory")
KEEP_TOP = ("uncalibrated", "temperature")  # These never change a prediction.
PROBES = {"linear": "LinearProbes", "memory": "MemoryProbes", "mlp": "MLPProbes", "neighbors": "NeighborProbes"}


def make_calibrator(name: str) -> Any:
    check_choice("The method", name, METHODS)
    options = {"probes": make_probes("linear,memory")} if name == "memory" else {}
    return getattr(skprobe, METHODS[name])(**options)


def method_name(calibrator: Any) -> str:
    """Its short name if it has one, or else that of its class."""
    kind = type(calibrator).__name__
    probes = getattr(calibrator, "probes", None)
    if isinstance(probes, list | tuple) and [getattr(part, "kind", None) for part in probes] == ["linear", "memory"]:
        return "memory"
    return next((name for name, known in METHODS.items() if known == kind), kind)


def make_probes(names: str) -> list[Any]:
    """From short names with commas between them."""
    kinds = [name.strip().lower() for name in names.split(",")]
    for kind in kinds:
        check_choice("Each kind of probe", kind, PROBES)
    return [getattr(skprobe, PROBES[kind])() for kind in dict.fromkeys(kinds)]
