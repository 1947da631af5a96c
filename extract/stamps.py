"""Tell cheaply whether an Extractor's arguments still hold what they held: objects, their weights, and files."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from skprobe.calibrators.pipelines import steps_of
from skprobe.common.extras import is_instance
from skprobe.network.fingerprints import fingerprint

_PLAIN = (str, int, float, bool, type(None))
_MAY_NAME_FILES = {"model", "weights", "tokenizer", "transform", "like", "prompt", "answers", "classes", "keep_classes"}


def stamp(arguments: Mapping[str, Any]) -> list[Any]:
    """It holds objects by their ids, so keep the arguments alive for as long as it is compared."""
    return [(_stamp(value), _files(value) if name in _MAY_NAME_FILES else None) for name, value in arguments.items()]


def weights_digests(model: Any) -> list[str]:
    """Of a model object. It reads every weight, and so sees even the writes through `.data` that `stamp` cannot."""
    return [fingerprint(module) for module in _modules(model)]


def _stamp(value: Any) -> Any:
    if isinstance(value, (*_PLAIN, os.PathLike)):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | Mapping):
        return [_stamp(item) for item in (value.items() if isinstance(value, Mapping) else value)]
    if modules := list(_modules(value)):
        return [_module_stamp(part) for module in modules for part in module.modules()]
    if hasattr(value, "coef_"):
        return value.coef_.tobytes(), _stamp(value.intercept_), _stamp(value.classes_)
    return id(value), [getattr(step, "schema_", None) for step in steps_of(value)]


def _module_stamp(module: nn.Module) -> Any:
    settings = [value for name, value in vars(module).items() if type(value) in _PLAIN and name != "training"]
    tensors = (*module._parameters.values(), *module._buffers.values())
    return id(module), settings, [_tensor_stamp(tensor) for tensor in tensors if tensor is not None]


def _tensor_stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """torch counts the writes to a tensor, unless it was made in inference mode."""
    address = tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)
    return address, 0 if tensor.is_inference() else tensor._version


def _modules(model: Any) -> Iterator[nn.Module]:
    if isinstance(model, nn.Module):
        yield model
    elif is_instance(model, "transformers.pipelines", "Pipeline"):
        yield model.model
    elif isinstance(model, list | tuple):
        for part in model:
            yield from _modules(part)


def _files(value: Any) -> list[tuple[Any, ...]]:
    """Of the file or the folder that an argument names, alone or as in hf:FOLDER and FILE.py:FACTORY."""
    if not isinstance(value, str | os.PathLike):
        return []
    text = os.fspath(value)
    paths = [os.path.expanduser(part) for part in (text, text.partition(":")[2], text.rpartition(":")[0])]
    paths += [entry.path for path in paths if os.path.isdir(path) for entry in os.scandir(path)]
    found = {path: os.stat(path) for path in paths if os.path.isfile(path)}
    return sorted((path, status.st_size, status.st_mtime_ns, status.st_ino) for path, status in found.items())
