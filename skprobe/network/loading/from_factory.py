"""FILE.py:FACTORY: the user's function returns the model, or the model and its transform or tokenizer."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.factories import call_factory
from skprobe.network.loading.from_keras import load_keras_weights
from skprobe.network.loading.from_object import from_object, is_composite
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.own_transforms import UsersFunction, add_transform, title_of
from skprobe.network.loading.preprocessors import add_preprocessor
from skprobe.network.loading.weights import load_state


def from_factory(spec: str, checkpoint: Checkpoint | None) -> LoadedModel:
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
        load_keras_weights(model, checkpoint.path)
    elif checkpoint is not None:
        load_state(unwrapped(model), checkpoint.state_for(unwrapped(model)), checkpoint.path)
    loaded = from_object(model)
    loaded.source_digest = digest
    if prepare is not None:
        _add_preprocessing(loaded, prepare, spec)
    return loaded


def _add_preprocessing(loaded: LoadedModel, prepare: Any, spec: str) -> None:
    own = UsersFunction.of_factory(prepare, spec)
    kinds = {type(module) for module in loaded.module.modules()}
    loaded.prepare_image = None
    if hasattr(prepare, "pad_token") or hasattr(prepare, "to_json_string"):
        add_preprocessor(loaded, prepare)
    elif kinds & {nn.Embedding, nn.EmbeddingBag} and nn.Conv2d not in kinds:
        loaded.tokenize = _OwnTokenizer(own, next(iter(inspect.signature(loaded.module.forward).parameters)))
        loaded.preprocessing = {"kind": "tokenizer function", "function": title_of(prepare)}
    else:
        add_transform(loaded, own, f"The transform of {spec}")


@dataclass
class _OwnTokenizer:
    own: UsersFunction
    first_argument: str

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        batch = self.own.function(texts) if pairs is None else self.own.function(texts, pairs)
        named = batch if isinstance(batch, Mapping) else {self.first_argument: batch}
        return {key: torch.as_tensor(value) for key, value in named.items()}
