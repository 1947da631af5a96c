"""Read a checkpoint as its trainer saved it, in one file or in a folder of shards, without running any code from it.

A file of `torch.save` is read by torch's own restricted unpickler. Trainers store other objects beside the weights,
such as arguments and optimisers. For each class that they are known to store, the unpickler is given an inert
`_StandIn`, which only remembers what the object would have been built from.
"""

import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors
import torch
from torch import nn

from skprobe.messages import listing, option
from skprobe.network.loading.record import Record, read_record
from skprobe.network.loading.weights import State, choose_weights
from skprobe.provenance import JSON

_HOW_TO_SAVE = "Save the weights alone, with torch.save(model.state_dict(), PATH) or as safetensors."
_UNREADABLE = "is damaged, or is neither safetensors nor a torch checkpoint"

# `save_pretrained` writes one of these files: all the weights, or an index of their shards.
_UNSHARDED_NAMES = ("model.safetensors", "pytorch_model.bin")
_SAVE_PRETRAINED_NAMES = (*_UNSHARDED_NAMES, *(f"{name}.index.json" for name in _UNSHARDED_NAMES))
# These entries of a config.json are read. Its image_size is not, because that stays at the architecture's default
# whatever size the training used.
_CONFIG_ENTRIES = ("id2label", "label_names", "pretrained_cfg")
_MAX_DEPTH = 4  # A state dict is looked for under at most this many nested keys.

# The classes and functions that get a stand-in.
_NUMPY_BUILDERS = [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")
]
_BUILTINS = ["bool", "bytes", "dict", "float", "frozenset", "getattr", "int", "list", "range", "slice", "str", "tuple"]
_KNOWN_NAMES = {
    *_NUMPY_BUILDERS,
    *(f"builtins.{name}" for name in _BUILTINS),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace", "functools.partial"),
    *("collections.defaultdict", "collections.deque", "pathlib.PosixPath", "pathlib.WindowsPath"),
}
# So does anything from these packages, which provide settings, optimisers, schedules, metrics and random states.
_KNOWN_PACKAGES = {
    *("accelerate", "datetime", "decimal", "easydict", "fractions", "jsonargparse", "lightning", "lightning_fabric"),
    *("munch", "numpy", "omegaconf", "pathlib", "pytorch_lightning", "timm", "torch", "torchmetrics", "torchvision"),
    *("transformers", "typing", "uuid", "yacs"),
}
_DICT_SUBCLASSES = {"defaultdict", "AttributeDict", "EasyDict", "CfgNode", "Munch"}


class _Contents(NamedTuple):
    """The objects to search for weights and for settings. In a file of `torch.save` they are the same object."""

    weights: Any
    settings: object


@dataclass
class Checkpoint:
    """A checkpoint, which is read when it is first needed."""

    path: Path  # This is a file, even if the user named a folder.
    # The name of the weights to take. After `state_for`, it names those that were taken, if there was a choice.
    key: str | None = None
    earlier_key: str | None = None  # The name of the weights that an earlier extraction took.

    @classmethod
    def at(cls, weights: Path, key: str | None = None, earlier_key: str | None = None) -> Self:
        """Return the checkpoint in a file, or in a folder that `save_pretrained` wrote."""
        if not weights.exists():
            raise FileNotFoundError(f"The weights {weights} do not exist. Give the path of the checkpoint.")
        path = _weights_file_in(weights) if weights.is_dir() else weights
        return cls(path, key, earlier_key)

    def beside(self, name: str) -> Path | None:
        """Return the file of this name if `save_pretrained` wrote one together with these weights."""
        path = self.path.with_name(name)
        return path if self.path.name in _SAVE_PRETRAINED_NAMES and path.is_file() else None

    @cached_property
    def record(self) -> Record:
        """What the checkpoint records of its images and classes."""
        config_path = self.beside("config.json")
        if config_path is None:
            return read_record(self._contents.settings)
        config = {key: value for key, value in _read_json(config_path).items() if key in _CONFIG_ENTRIES}
        return read_record({"metadata": self._contents.settings, "config": config})

    @cached_property
    def tables(self) -> dict[str, State]:
        """Every mapping in the file that holds tensors, under the keys that lead to it, joined by dots."""
        content = self._contents.weights
        tables = dict(_tables_in(content, ()))
        values = [value for table in tables.values() for value in table.values()]
        has_weights = any(torch.is_tensor(value) and value.dim() > 0 for value in values)
        top_level = content.values() if isinstance(content, Mapping) else [content]
        if not has_weights and any(map(_is_pickled_model, top_level)):
            raise ValueError(f"{self.path} holds a pickled model, and loading that could run any code. {_HOW_TO_SAVE}")
        if not tables:
            found = f"the keys {listing(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
            raise ValueError(f"{self.path} holds {found}, and no state dict. {_HOW_TO_SAVE}")
        return tables

    def state_for(self, model: nn.Module) -> State:
        """Return the model's weights under the model's own keys, wherever the file keeps them."""
        state, self.key = choose_weights(self.tables, model, self.path, self.key, self.earlier_key)
        return state

    @cached_property
    def _contents(self) -> _Contents:
        if self.path.name.endswith(".index.json"):
            return _read_shards(self.path)
        return _read_file(self.path)


def _weights_file_in(folder: Path) -> Path:
    for name in _SAVE_PRETRAINED_NAMES:
        if (folder / name).is_file():
            return folder / name
    if (folder / "adapter_config.json").is_file():
        raise ValueError(f"{folder} is an adapter. Name it as the model, and drop {option('weights')}.")
    names = sorted(path.name for path in folder.iterdir())
    raise FileNotFoundError(
        f"The folder {folder} has no {' or '.join(_UNSHARDED_NAMES)}. Give the checkpoint itself. "
        f"The folder holds {listing(names)}."
    )


def _read_json(path: Path) -> JSON:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: it is not a JSON object. Save the checkpoint again.") from error


def _read_shards(index: Path) -> _Contents:
    """Return the weights of all the files that an index lists. Only files in the index's own folder are read."""
    shards = sorted(set(_read_json(index).get("weight_map", {}).values()))
    paths = [index.with_name(Path(shard).name) for shard in shards]
    missing = [path.name for path in paths if not path.is_file()]
    if missing:
        raise FileNotFoundError(f"{index.parent} lacks the shards {listing(missing)}. Copy the whole folder.")
    weights = {}
    for path in paths:
        weights.update(_read_file(path).weights)
    return _Contents(weights, settings={})


def _read_file(path: Path) -> _Contents:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Such a file starts with a length of 8 bytes and a JSON header.
    if not is_safetensors:
        content = _unpickle(path)
        return _Contents(content, settings=content)
    try:
        with safetensors.safe_open(path, "pt") as stored:
            keys = stored.keys()
            return _Contents({key: stored.get_tensor(key) for key in keys}, settings=stored.metadata() or {})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_UNREADABLE}. {_HOW_TO_SAVE}") from error


def _tables_in(content: object, keys: tuple[str, ...]) -> Iterator[tuple[str, State]]:
    """Yield each mapping in `content` that holds a tensor, with its dotted name. `keys` lead to `content` itself."""
    members: dict[str, Any]
    if isinstance(content, Mapping):
        members = {str(key): value for key, value in content.items()}
        if any(map(torch.is_tensor, members.values())):
            yield ".".join(keys), members
    elif isinstance(content, list | tuple):
        members = {str(index): value for index, value in enumerate(content) if isinstance(value, Mapping)}
    else:
        return
    if len(keys) < _MAX_DEPTH:
        for key, value in members.items():
            yield from _tables_in(value, (*keys, key))


def _unpickle(path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_stand_ins_for(path)):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in many ways.
        raise ValueError(f"{path} {_why_unreadable(error)}. {_HOW_TO_SAVE}") from error


def _why_unreadable(error: Exception) -> str:
    """Restate torch's error. Its own text advises the user to load the file unsafely."""
    refused = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return f"holds {refused[1]!r}, a pickled model or other Python object, and loading that could run any code"
    if "torchscript" in str(error).lower():
        return "is a TorchScript archive, whose hidden layers cannot be read"
    if re.search(r"Unsupported operand 149|pickle protocol", str(error)):
        return "was saved with a pickle protocol that torch cannot read safely"
    return _UNREADABLE


def _stand_ins_for(path: Path) -> list[Any]:
    """Return a stand-in class for each known name in the file, in the form that `safe_globals` takes."""
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    else:
        names = list(_KNOWN_NAMES)  # torch cannot list the names in its format from before version 1.6.
    known = [name for name in names if name in _KNOWN_NAMES or name.partition(".")[0] in _KNOWN_PACKAGES]
    return [(type("StandIn", (_StandIn,), {"name": name}), name) for name in known]


class _StandIn:
    """The description of an object that the file would have built."""

    name: str  # The full name of the class or function. Each name has a subclass of its own.
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> Any:
        # torch's unpickler puts items only into built-in containers, so those stand in for other containers.
        short_name = cls.name.rpartition(".")[2]
        if short_name in _DICT_SUBCLASSES:
            return OrderedDict()
        if short_name == "deque":
            return []
        stand_in = super().__new__(cls)
        stand_in.arguments = arguments
        return stand_in

    def __setstate__(self, state: object) -> None:
        self.state = state

    def to_plain(self) -> object:
        """Return the number, text, list or mapping that the object held, or None if it held no setting.

        The members of a list or a mapping may still be stand-ins.
        """
        if self.name in _NUMPY_BUILDERS:
            return self._numpy_values()
        if self.name.endswith("Namespace"):
            return self.state
        if self.name.startswith("omegaconf.") and isinstance(self.state, Mapping):
            return self.state.get("_content", self.state.get("_val"))
        return None

    def _numpy_values(self) -> object:
        try:
            if self.name.endswith("scalar"):
                shape = ()
                dtype, data = self.arguments
            else:
                _, shape, dtype, _, data = self.state
            if isinstance(data, list):  # It is an array of objects.
                return data
            if isinstance(dtype, _StandIn):
                byte_order = dtype.state[1]
                dtype = np.dtype(byte_order + dtype.arguments[0])
            return np.frombuffer(data, dtype).reshape(shape).tolist()
        except (TypeError, ValueError):  # It holds records or dates, or is empty. None of those is a setting.
            return None


def _is_pickled_model(value: object) -> bool:
    return isinstance(value, _StandIn) and isinstance(value.state, Mapping) and "_parameters" in value.state
