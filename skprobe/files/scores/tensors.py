"""Read the scores and labels that torch.save or safetensors wrote. No code in the file is run."""

from __future__ import annotations

import math
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from skprobe.files.compression import check_archive, check_archive_checksums, check_expansion

if TYPE_CHECKING:
    import torch

SUFFIXES = (".pt", ".pth", ".safetensors")

_MAX_DEPTH = 16
_MAX_FIELDS = 4  # A tuple may hold logits, labels, predictions and ids. A longer sequence is taken for batches.
_HOW_TO_SAVE = "Save them as tensors: torch.save({'logits': logits, 'labels': labels}, PATH)."


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in a file by name, with lists of batches joined.

    The arrays of a tuple are named by their positions, or "labels". A file of one array gives it an empty name.
    """
    content = _load(path)
    _check_size(path, content)
    arrays = {}
    for name, array in _named_arrays(content).items():
        if array is not None and array.ndim and array.dtype.kind in "biufU":
            arrays[name] = array
    if not arrays:
        raise ValueError(
            f"{path} holds no array of scores or labels, or batches that do not fit together. {_HOW_TO_SAVE}"
        )
    return arrays


def _load(path: Path) -> object:
    import safetensors.torch
    import torch

    try:
        check_archive(path)
        check_archive_checksums(path)  # torch.load does not check them.
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or save it again.") from error
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_harmless_globals()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in many ways.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise ValueError(
                f"{path} holds a {refused[1]}, and loading that could run any code. {_HOW_TO_SAVE}"
            ) from error
        raise ValueError(f"{path} is damaged, or holds no tensors. {_HOW_TO_SAVE}") from error


def _harmless_globals() -> list[Any]:
    """Return what a file may name besides tensors: numpy's arrays and numbers, and a defaultdict."""
    dtype_classes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    constructors = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    # A defaultdict is loaded as a plain dict. Its factory is never needed, so a stand-in does for that too.
    names = ["collections.defaultdict", "builtins.list", "builtins.dict", "builtins.int", "builtins.float"]
    stand_ins = [(_empty_dict, name) for name in names]
    return [np.ndarray, np.dtype, *dtype_classes, *constructors, *stand_ins]


def _empty_dict(factory: object = None) -> dict[object, object]:
    return {}


def _check_size(path: Path, content: object) -> None:
    """Refuse content that expands too far. A small file may hold a huge view of one number, or one batch many times."""
    known_sizes: dict[int, int] = {}

    def size(value: Any, depth: int) -> int:
        if hasattr(value, "shape"):
            return math.prod(value.shape) * value.dtype.itemsize
        if not isinstance(value, Mapping | list | tuple):
            return 8
        if depth > _MAX_DEPTH:
            raise ValueError(f"{path} is nested too deeply for scores. {_HOW_TO_SAVE}")
        if id(value) not in known_sizes:
            items = list(value.values() if isinstance(value, Mapping) else value)
            # In an array, each text takes 4 bytes for each character of the longest.
            longest_text = max((len(item) for item in items if isinstance(item, str)), default=0)
            own_size = 8 + 4 * longest_text * len(items)
            known_sizes[id(value)] = own_size + sum(size(item, depth + 1) for item in items)
        return known_sizes[id(value)]

    check_expansion(path, size(content, 0))


def _named_arrays(content: object) -> dict[str, np.ndarray | None]:
    """Return the arrays in a dict, a tuple, a list of batches of either, or a single tensor."""
    if _is_sequence(content) and all(isinstance(batch, Mapping) for batch in content):
        content = {key: [batch.get(key) for batch in content] for key in content[0]}
    if isinstance(content, Mapping):
        return {str(key): _as_array(value) for key, value in content.items()}
    if not _is_sequence(content):
        return {"": _as_array(content)}
    if all(map(_is_tuple_of_fields, content)) and len(set(map(len, content))) == 1:
        return _name_fields([_as_array(list(batches)) for batches in zip(*content, strict=True)])
    if _is_tuple_of_fields(content):
        return _name_fields([_as_array(field) for field in content])
    return {"": _as_array(content)}


def _is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_tuple_of_fields(value: object) -> bool:
    """Tell whether a value is like (logits, labels). In a list of batches, all the items are of one kind."""
    if not _is_sequence(value) or len(value) > _MAX_FIELDS:
        return False
    kinds = set()
    for item in value:
        array = _as_array(item)
        if array is None or not array.ndim:
            return False
        kinds.add((array.shape[1:], _has_fractions(array)))
    return len(kinds) > 1


def _has_fractions(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not (array == np.round(array)).all()


def _name_fields(fields: list[np.ndarray | None]) -> dict[str, np.ndarray | None]:
    """Name the fields of a tuple by their positions. If just one has no fractions, it is the labels."""
    names = [str(index) for index in range(len(fields))]
    whole = [index for index, array in enumerate(fields) if array is not None and not _has_fractions(array)]
    if len(whole) == 1:
        names[whole[0]] = "labels"
    return dict(zip(names, fields, strict=True))


def _as_array(value: Any) -> np.ndarray | None:
    """Return one array from a tensor, or from a list of batches or rows. Return None for anything else."""
    if hasattr(value, "detach"):
        return _tensor_as_array(value)
    if isinstance(value, np.ndarray | np.generic | float | int | str):
        return np.asarray(value)
    if not _is_sequence(value):
        return None
    parts = [part for part in map(_as_array, value) if part is not None]
    shapes = {part.shape for part in parts}
    if len(parts) < len(value) or len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        return None
    if len(shapes) == 1 and parts[0].ndim <= 1:
        stacked = np.stack(parts)
        # Vectors of one length are rows if they hold scores, and otherwise batches of labels.
        if stacked.ndim == 1 or _has_fractions(stacked):
            return stacked
    return np.concatenate(parts)


def _tensor_as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_floating_point() and tensor.element_size() < 4:  # numpy has no bfloat16.
        tensor = tensor.float()
    return tensor.numpy(force=True)
