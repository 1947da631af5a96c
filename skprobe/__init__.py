"""Probe scaling: calibrate a neural network from its hidden layers, inside scikit-learn."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skprobe.activations import Activations
    from skprobe.blockwise import Blockwise
    from skprobe.cache.reader import load_cache
    from skprobe.calibrators.isotonic import IsotonicCalibrator
    from skprobe.calibrators.matrix import MatrixScalingCalibrator
    from skprobe.calibrators.platt import PlattCalibrator
    from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
    from skprobe.calibrators.spline import SplineCalibrator
    from skprobe.calibrators.temperature import TemperatureCalibrator
    from skprobe.calibrators.uncalibrated import Uncalibrated
    from skprobe.evaluation.compare import compare
    from skprobe.evaluation.significance import wilcoxon_holm
    from skprobe.network.serving import CalibratedModel
    from skprobe.plots import ProbeContributionDisplay, ReliabilityDisplay, RiskCoverageDisplay
    from skprobe.probes.linear import LinearProbes
    from skprobe.probes.mlp import MLPProbes
    from skprobe.probes.neighbors import NeighborProbes
    from skprobe.saving import load, save

__version__ = "0.1.0"

__all__ = [
    "Activations",
    "Blockwise",
    "CalibratedModel",
    "IsotonicCalibrator",
    "LinearProbes",
    "MLPProbes",
    "MatrixScalingCalibrator",
    "NeighborProbes",
    "PlattCalibrator",
    "ProbeContributionDisplay",
    "ProbeScalingCalibrator",
    "ReliabilityDisplay",
    "RiskCoverageDisplay",
    "SplineCalibrator",
    "TemperatureCalibrator",
    "Uncalibrated",
    "compare",
    "load",
    "load_cache",
    "save",
    "wilcoxon_holm",
]

# Each name is imported on first use, so that `import skprobe` and `--help` pay for no heavy dependency.
_HOMES = {
    "Activations": "activations",
    "Blockwise": "blockwise",
    "IsotonicCalibrator": "calibrators.isotonic",
    "LinearProbes": "probes.linear",
    "MatrixScalingCalibrator": "calibrators.matrix",
    "PlattCalibrator": "calibrators.platt",
    "ProbeScalingCalibrator": "calibrators.probe_scaling",
    "ProbeContributionDisplay": "plots",
    "ReliabilityDisplay": "plots",
    "RiskCoverageDisplay": "plots",
    "SplineCalibrator": "calibrators.spline",
    "TemperatureCalibrator": "calibrators.temperature",
    "Uncalibrated": "calibrators.uncalibrated",
    "load_cache": "cache.reader",
    "NeighborProbes": "probes.neighbors",
    "MLPProbes": "probes.mlp",
    "CalibratedModel": "network.serving",
    "load": "saving",
    "save": "saving",
    "wilcoxon_holm": "evaluation.significance",
    "compare": "evaluation.compare",
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module("skprobe.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module 'skprobe' has no attribute {name!r}")
    return getattr(import_module(f"skprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "metrics"]
