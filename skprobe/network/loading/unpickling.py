"""Read what torch.save wrote beside the weights, without building any object that the file names.

torch's own restricted reader does the work. Each class that trainers are known to store is given to it as an inert
stand-in, which only remembers its arguments, and `plain` reads numbers and settings out of those.
"""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

SAVE = "Save the weights alone, with torch.save(model.state_dict(), PATH) or as safetensors."

_NUMPY = [f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")]
_BUILTINS = ["bool", "bytes", "dict", "float", "frozenset", "getattr", "int", "list", "range", "slice", "str", "tuple"]
_USUAL = {
    *_NUMPY,
    *(f"builtins.{name}" for name in _BUILTINS),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace", "functools.partial"),
    *("collections.defaultdict", "collections.deque", "pathlib.PosixPath", "pathlib.WindowsPath"),
}
# Anything of these packages is bookkeeping: settings, optimisers, schedules, metrics and random states.
_PACKAGES = {
    *("accelerate", "datetime", "decimal", "easydict", "fractions", "jsonargparse", "lightning", "lightning_fabric"),
    *("munch", "numpy", "omegaconf", "pathlib", "pytorch_lightning", "timm", "torch", "torchmetrics", "torchvision"),
    *("transformers", "typing", "uuid", "yacs"),
}
# torch's reader puts items only into the built-in containers, so those stand in for their subclasses.
_DICTS = {"defaultdict", "AttributeDict", "EasyDict", "CfgNode", "Munch"}


class StandIn:
    """What the file would have built: the name of a class or function, its arguments and the object's state."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        title = cls.name.rpartition(".")[2]
        if title in _DICTS:
            return OrderedDict()
        if title == "deque":
            return []
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickled(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_stand_ins(path)):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in many ways.
        raise ValueError(f"{path} {_cause(error)}. {SAVE}") from error


def _stand_ins(path: Path) -> list[Any]:
    # The format from before torch 1.6 cannot be asked what it names.
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _USUAL
    known = [name for name in named if name in _USUAL or name.partition(".")[0] in _PACKAGES]
    return [(type("StandIn", (StandIn,), {"name": name}), name) for name in known]


def _cause(error: Exception) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and named:
        return f"holds {named[1]!r}, a pickled model or other Python object, and loading that could run any code"
    if "torchscript" in str(error).lower():
        return "is a TorchScript archive, which cannot be tapped"
    if re.search(r"Unsupported operand 149|pickle protocol", str(error)):
        return "was saved with a pickle protocol that torch cannot read safely"
    return "is damaged, or is neither safetensors nor a torch checkpoint"


def is_pickled_model(value: Any) -> bool:
    return isinstance(value, StandIn) and isinstance(value.state, Mapping) and "_parameters" in value.state


def plain(value: Any) -> Any:
    """A number, text, list or mapping for what stands for one, and None for other stand-ins. It goes one level deep."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if not isinstance(value, StandIn):
        return value
    if value.name in _NUMPY:
        return _from_numpy(value)
    if value.name.endswith("Namespace"):
        return value.state
    if value.name.startswith("omegaconf.") and isinstance(value.state, Mapping):
        return value.state.get("_content", value.state.get("_val"))
    return None


def _from_numpy(value: StandIn) -> Any:
    try:
        if value.name.endswith("scalar"):
            shape = ()
            kind, data = value.arguments
        else:
            _, shape, kind, _, data = value.state
        if isinstance(data, list):  # An array of objects.
            return data
        dtype = np.dtype(kind.state[1] + kind.arguments[0]) if isinstance(kind, StandIn) else kind
        return np.frombuffer(data, dtype).reshape(shape).tolist()
    except (TypeError, ValueError):  # Records, dates or an empty array, none of which is a setting.
        return None
