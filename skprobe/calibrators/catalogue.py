"""The short names of the calibrators and probes, which `compare` and the command line accept."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import skprobe
from skprobe.messages import check_choice
from skprobe.tasks import Task

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


class Traits(NamedTuple):
    """What a comparison and the command line need to know about a method."""

    calibrator: str  # The name of the class.
    title: str  # What a sentence of advice calls the method.
    complexity: int  # If the data cannot tell two methods apart, the one with the lower value is recommended.
    probes: tuple[str, ...] = ()  # The kinds of probe, if they are not the calibrator's default.
    needs_blocks: bool = False
    keeps_top: bool = False  # Whether the method never changes a predicted class.
    is_rival: bool = False  # Whether the method has probes, but is not the one that a comparison's verdict is about.
    caveat: str = ""  # What a user should know before deploying the method.
    uses_both_sets: bool = False  # Whether its probes learn from the training set and the hold-out set together.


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
_MULTILABEL = "MultiLabelCalibrator"  # Its option `method` takes these names, and "memory" is "probe" with more probes.
MULTILABEL_METHODS = {
    "uncalibrated": METHODS["uncalibrated"]._replace(calibrator=_MULTILABEL),
    "temperature": METHODS["temperature"]._replace(calibrator=_MULTILABEL),
    "pooled": Traits(_MULTILABEL, "pooled Platt scaling", complexity=2),
    "platt": Traits(_MULTILABEL, "Platt scaling for each label", complexity=3),
    "isotonic": Traits(_MULTILABEL, "isotonic regression for each label", complexity=5),
    "probe": METHODS["probe"]._replace(calibrator=_MULTILABEL),
    "memory": METHODS["memory"]._replace(calibrator=_MULTILABEL),
}
NEED_BLOCKS = tuple(name for name, traits in METHODS.items() if traits.needs_blocks)
KEEP_TOP = tuple(name for name, traits in METHODS.items() if traits.keeps_top)
PROBES = {"linear": "LinearProbes", "memory": "MemoryProbes", "mlp": "MLPProbes", "neighbors": "NeighborProbes"}


def methods_for(task: Task) -> dict[str, Traits]:
    """Return the built-in methods for the rows of a task, by name."""
    return MULTILABEL_METHODS if task == "multilabel" else METHODS


def both_sets_methods(task: Task) -> dict[str, Traits]:
    """Return the methods that are fitted with `train=`: for each method with probes, one such as "probe both"."""
    return {
        f"{name} both": traits._replace(title=f"{traits.title} from both sets", is_rival=True, uses_both_sets=True)
        for name, traits in methods_for(task).items()
        if traits.needs_blocks
    }


METHOD_NAMES = tuple(METHODS | MULTILABEL_METHODS | both_sets_methods("classes"))  # These are the methods of any task.


def traits_of(name: str, task: Task = "classes") -> Traits:
    """Return the traits of a method. A method of the user's own counts as more complex than all built-in ones."""
    methods = methods_for(task) | both_sets_methods(task)
    if name in methods:
        return methods[name]
    highest = max(traits.complexity for traits in METHODS.values())
    return Traits(name, f"the method {name!r}", complexity=highest + 1)


def make_calibrator(name: str, task: Task = "classes") -> BaseEstimator:
    """Return an unfitted calibrator for the short name of a method."""
    methods = methods_for(task) | both_sets_methods(task)
    check_choice(f"For the task {task!r}, the method" if name in METHOD_NAMES else "The method", name, methods)
    traits = methods[name]
    calibrator_class = getattr(skprobe, traits.calibrator)
    if traits.probes:
        return calibrator_class(probes=make_probes(",".join(traits.probes)))
    if traits.calibrator == _MULTILABEL:
        return calibrator_class(method=name.removesuffix(" both"))
    return calibrator_class()


def method_name(calibrator: BaseEstimator) -> str:
    """Return the calibrator's short name, or the name of its class if it has none."""
    probes = getattr(calibrator, "probes", None)
    if isinstance(probes, list | tuple) and probes:
        kinds = tuple(getattr(estimator, "kind", None) for estimator in probes)
        for name, traits in METHODS.items():
            if traits.probes == kinds:
                return name
    class_name = type(calibrator).__name__
    if class_name == _MULTILABEL:
        return str(calibrator.method)
    for name, traits in METHODS.items():
        if traits.calibrator == class_name:
            return name
    return class_name


def make_probes(names: str) -> list[BaseEstimator]:
    """Return unfitted probes for short names that are separated by commas. A repeated name counts once."""
    kinds = [name.strip().lower() for name in names.split(",")]
    for kind in kinds:
        check_choice("Each kind of probe", kind, PROBES)
    return [getattr(skprobe, PROBES[kind])() for kind in dict.fromkeys(kinds)]
