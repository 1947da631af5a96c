"""Scores and labels that torch.save or safetensors wrote. No code in the file is run."""

import math
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.files.packing import check_archive, check_expansion

SUFFIXES = (".pt", ".pth", ".safetensors")

_MOST_DEPTH = 16
_MOST_FIELDS = 4  # Logits, labels, predictions and ids. A longer sequence is of batches.
_SAVE = "Save them as tensors: torch.save({'logits': logits, 'labels': labels}, PATH)."


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Whole arrays, with batches joined. A tuple's have their places as names, or "labels"; a lone one has none."""
    content = _load(path)
    _check_size(path, content)
    if _is_sequence(content) and all(isinstance(batch, Mapping) for batch in content):
        content = {key: [batch.get(key) for batch in content] for key in content[0]}
    if isinstance(content, Mapping):
        arrays = {str(key): _joined(value) for key, value in content.items()}
    elif _is_sequence(content) and all(map(_is_fields, content)) and len(set(map(len, content))) == 1:
        arrays = _named([_joined(list(batches)) for batches in zip(*content, strict=True)])
    elif _is_fields(content):
        arrays = _named([_joined(field) for field in content])
    else:
        arrays = {"": _joined(content)}
    found = {
        name: array
        for name, array in arrays.items()
        if array is not None and array.ndim and array.dtype.kind in "biufU"
    }
    if not found:
        raise ValueError(f"{path} holds no array of scores or labels, or batches that do not fit together. {_SAVE}")
    return found


def _load(path: Path) -> Any:
    import safetensors.torch
    import torch

    kinds = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    makers = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    check_archive(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        allowed: list[Any] = [np.ndarray, np.dtype, *kinds, *makers]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in many ways.
        name = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        cause = f"holds a {name[1]}, and loading that could run any code" if name else "is damaged, or holds no tensors"
        raise ValueError(f"{path} {cause}. {_SAVE}") from error


def _check_size(path: Path, content: Any) -> None:
    """A small file may hold a huge view of one number, or the same batch a million times."""
    known: dict[int, int] = {}

    def size(value: Any, depth: int) -> int:
        if hasattr(value, "shape"):
            return math.prod(value.shape) * value.dtype.itemsize
        if not isinstance(value, Mapping | list | tuple):
            return 8
        if depth > _MOST_DEPTH:
            raise ValueError(f"{path} is nested too deeply for scores. {_SAVE}")
        if id(value) not in known:
            items = list(value.values() if isinstance(value, Mapping) else value)
            longest = max((len(item) for item in items if isinstance(item, str)), default=0)
            known[id(value)] = 8 + 4 * longest * len(items) + sum(size(item, depth + 1) for item in items)
        return known[id(value)]

    check_expansion(path, size(content, 0))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_fields(value: Any) -> bool:
    """Whether it is such as (logits, labels), as opposed to a list of batches or of numbers."""
    if not _is_sequence(value) or len(value) > _MOST_FIELDS:
        return False
    arrays = [_joined(item) for item in value]
    if any(array is None or not array.ndim for array in arrays):
        return False
    kinds = {(array.shape[1:], _is_scores(array)) for array in arrays if array is not None}
    return len(kinds) > 1


def _is_scores(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not (array == np.round(array)).all()


def _named(fields: list[np.ndarray | None]) -> dict[str, np.ndarray | None]:
    others = [place for place, array in enumerate(fields) if array is not None and not _is_scores(array)]
    return {"labels" if others == [place] else str(place): array for place, array in enumerate(fields)}


def _joined(value: Any) -> np.ndarray | None:
    """One array, from a tensor or from a list of batches or rows. None if it is anything else."""
    if hasattr(value, "detach"):
        tensor = value.detach().to_dense()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16.
        return (tensor.dequantize() if tensor.is_quantized else tensor.float() if is_narrow else tensor).numpy(
            force=True
        )
    if isinstance(value, np.ndarray | np.generic | float | int | str):
        return np.asarray(value)
    if not _is_sequence(value):
        return None
    parts = [part for item in value if (part := _joined(item)) is not None]
    shapes = {part.shape for part in parts}
    if len(parts) < len(value) or len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        return None
    is_rows = len(shapes) == 1 and (not parts[0].ndim or (parts[0].ndim == 1 and _is_scores(np.stack(parts))))
    return np.stack(parts) if is_rows else np.concatenate(parts)
