"""FILE.py:FACTORY: the user's function returns the model, or the model and its transform or tokenizer."""

import inspect
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.factories import call_factory
from skprobe.network.loading.from_keras import load_keras_weights
from skprobe.network.loading.from_object import from_object, is_composite
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import add_preprocessor
from skprobe.network.loading.weights import load_state, read_state, without_prefixes

# What differs between processes and machines in a repr: addresses, the module of a class, and paths.
_UNSTABLE = re.compile(r" at 0x[0-9a-fA-F]+|(?<=<)(?:\w+\.)+|(?<=['\"])(?:[A-Za-z]:)?[/\\][^'\"]*")


def from_factory(spec: str, checkpoint: Path | None) -> LoadedModel:
    result, digest = call_factory(spec)
    if is_composite(result) and checkpoint is None:
        return replace(from_object(result), source_digest=digest)
    model, prepare = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not (isinstance(model, nn.Module) or is_keras(model)) or not (prepare is None or callable(prepare)):
        parts = result if isinstance(result, tuple | list) else [result]
        raise TypeError(
            f"{spec} returned {', '.join(type(part).__name__ for part in parts)}; it must return a "
            "torch.nn.Module, or that and its transform or tokenizer."
        )
    if checkpoint is not None and is_keras(model):
        load_keras_weights(model, checkpoint)
    elif checkpoint is not None:
        load_state(unwrapped(model), without_prefixes(read_state(checkpoint), unwrapped(model)), checkpoint)
    loaded = from_object(model)
    loaded.source_digest = digest
    if prepare is not None:
        _add_preprocessing(loaded, prepare, spec)
    return loaded


def _add_preprocessing(loaded: LoadedModel, prepare: Any, spec: str) -> None:
    path, _, function = spec.rpartition(":")
    own = _UsersFunction(prepare, f"{Path(path).expanduser().resolve()}:{function}")
    kinds = {type(module) for module in loaded.module.modules()}
    loaded.prepare_image = None
    if hasattr(prepare, "pad_token") or hasattr(prepare, "to_json_string"):
        add_preprocessor(loaded, prepare)
    elif kinds & {nn.Embedding, nn.EmbeddingBag} and nn.Conv2d not in kinds:
        loaded.tokenize = _OwnTokenizer(own, next(iter(inspect.signature(loaded.module.forward).parameters)))
        loaded.preprocessing = {"kind": "tokenizer function", "function": _title(prepare)}
    else:
        loaded.prepare_image = _OwnTransform(own)
        effect = _effect(loaded.prepare_image, spec)
        loaded.preprocessing = {"kind": "transform", "transform": _title(prepare), **effect}


def _title(function: Any) -> str:
    return " ".join(_UNSTABLE.sub("", getattr(function, "__name__", None) or repr(function)).split())


def _effect(transform: "_OwnTransform", spec: str) -> dict[str, Any]:
    """What it makes of a fixed image, which tells apart two functions of one name."""
    ramp = Image.linear_gradient("L")
    before = torch.get_rng_state()
    try:
        row = transform(Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")])).double()
    except Exception as error:  # It is the user's code.
        raise ValueError(
            f"The transform of {spec} failed on a 256 x 256 image: {error}. It must take an RGB PIL image and "
            "return a tensor."
        ) from error
    if not torch.equal(before, torch.get_rng_state()):
        raise ValueError(f"The transform of {spec} is random. Return the one for evaluation, without augmentation.")
    return {"shape": list(row.shape), "range": [round(float(value), 2) + 0.0 for value in (row.min(), row.max())]}


@dataclass
class _UsersFunction:
    """It always pickles: a worker that cannot be sent the function calls the factory for its own."""

    function: Any
    spec: str

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            importable = b"_factory_" not in pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError):
            importable = False
        return (_UsersFunction, (self.function, self.spec)) if importable else (_rebuilt, (self.spec,))


def _rebuilt(spec: str) -> _UsersFunction:
    return _UsersFunction(call_factory(spec)[0][1], spec)


@dataclass
class _OwnTransform:
    own: _UsersFunction

    def __call__(self, image: Image.Image) -> torch.Tensor:
        row = self.own.function(image)
        if not isinstance(row, torch.Tensor | np.ndarray):
            raise TypeError(f"it returned {type(row).__name__}")
        return row.as_subclass(torch.Tensor) if isinstance(row, torch.Tensor) else torch.tensor(row.copy())


@dataclass
class _OwnTokenizer:
    own: _UsersFunction
    first_argument: str

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        batch = self.own.function(texts) if pairs is None else self.own.function(texts, pairs)
        named = batch if isinstance(batch, Mapping) else {self.first_argument: batch}
        return {key: torch.as_tensor(value) for key, value in named.items()}
