"""The calibrators by their short names, as `compare` and the command line take them."""

from typing import Any, NamedTuple

import skprobe
from skprobe.messages import check_choice


class Traits(NamedTuple):
    calibrator: str  # The name of its class.
    title: str  # What the advice calls it.
    complexity: int  # Of two methods that the data cannot tell apart, the lower is recommended.
    probes: tuple[str, ...] = ()  # Its kinds, if they are not the calibrator's default.
    needs_blocks: bool = False
    keeps_top: bool = False  # It never changes a prediction.
    is_rival: bool = False  # It has probes, but the verdict is not on it.
    caveat: str = ""  # What to know before shipping it.


METHODS = {
    "uncalibrated": Traits("Uncalibrated", "the network as it is", complexity=0, keeps_top=True),
    "temperature": Traits("TemperatureCalibrator", "temperature scaling", complexity=1, keeps_top=True),
    "platt": Traits("PlattCalibrator", "Platt scaling", complexity=2),
    "isotonic": Traits("IsotonicCalibrator", "isotonic regression", complexity=5),
    "spline": Traits("SplineCalibrator", "spline calibration", complexity=4),
    "matrix": Traits("MatrixScalingCalibrator", "matrix scaling", complexity=3),
    "last layer": Traits(
        "LastLayerCalibrator", "a refitted last layer", complexity=6, needs_blocks=True, is_rival=True
    ),
    "probe": Traits("ProbeScalingCalibrator", "probe scaling", complexity=7, needs_blocks=True),
    "memory": Traits(
        "ProbeScalingCalibrator",
        "probe scaling with memory probes",
        complexity=7,
        probes=("linear", "memory"),
        needs_blocks=True,
        is_rival=True,
        caveat="Its file will hold projections of your rows, with their labels.",
    ),
}
NEED_BLOCKS = tuple(name for name, traits in METHODS.items() if traits.needs_blocks)
KEEP_TOP = tuple(name for name, traits in METHODS.items() if traits.keeps_top)
PROBES = {"linear": "LinearProbes", "memory": "MemoryProbes", "mlp": "MLPProbes", "neighbors": "NeighborProbes"}


def traits_of(name: str) -> Traits:
    """A method of the user's own counts as more complex than any of these."""
    most = max(traits.complexity for traits in METHODS.values())
    return METHODS.get(name, Traits(name, f"the method {name!r}", complexity=most + 1))


def make_calibrator(name: str) -> Any:
    check_choice("The method", name, METHODS)
    traits = METHODS[name]
    options = {"probes": make_probes(",".join(traits.probes))} if traits.probes else {}
    return getattr(skprobe, traits.calibrator)(**options)


def method_name(calibrator: Any) -> str:
    """Its short name if it has one, or else that of its class."""
    class_name = type(calibrator).__name__
    probes = getattr(calibrator, "probes", None)
    kinds = tuple(getattr(part, "kind", None) for part in probes) if isinstance(probes, list | tuple) else ()
    by_probes = [name for name, traits in METHODS.items() if kinds and traits.probes == kinds]
    by_class = [name for name, traits in METHODS.items() if traits.calibrator == class_name]
    return [*by_probes, *by_class, class_name][0]


def make_probes(names: str) -> list[Any]:
    """From short names with commas between them."""
    kinds = [name.strip().lower() for name in names.split(",")]
    for kind in kinds:
        check_choice("Each kind of probe", kind, PROBES)
    return [getattr(skprobe, PROBES[kind])() for kind in dict.fromkeys(kinds)]
