"""Build a model, with its own preprocessing and class names, from the way that a command names it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from skprobe.network.loading.from_adapter import from_adapter, is_adapter
from skprobe.network.loading.from_factory import from_factory
from skprobe.network.loading.from_keras import from_keras
from skprobe.network.loading.from_object import from_object
from skprobe.network.loading.from_timm import from_timm
from skprobe.network.loading.from_torchvision import from_torchvision
from skprobe.network.loading.from_transformers import Precision, from_transformers
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import add_preprocessor

_LOADERS = {"timm": from_timm, "torchvision": from_torchvision, "keras": from_keras}
_FORMS = "timm:NAME, torchvision:NAME, hf:NAME, a model's FOLDER, FILE.py:FACTORY or keras:FILE.keras"


def load_model(
    spec: Any,
    weights: str | os.PathLike[str] | None = None,
    *,
    tokenizer: Any = None,
    language_model: Precision | None = None,
) -> LoadedModel:
    """The model that `spec` names or is, with the checkpoint `weights` and `tokenizer` in place of its own.

    With `language_model`, a transformers name means the model that predicts tokens, loaded in that precision.
    """
    loaded = _named_or_built(spec, weights, language_model)
    if tokenizer is not None:
        add_preprocessor(loaded, tokenizer)
    return loaded


def _named_or_built(spec: Any, weights: str | os.PathLike[str] | None, language_model: Precision | None) -> LoadedModel:
    if not isinstance(spec, str | os.PathLike):
        if weights is not None:
            raise ValueError("weights is for a model given by name. Load them into your model before you pass it.")
        return from_object(spec)
    spec = os.fspath(spec)
    checkpoint = None if weights is None else Path(weights).expanduser()
    if checkpoint is not None and not checkpoint.is_file():
        raise FileNotFoundError(f"The weights {weights} are not a file. Give the path of the checkpoint itself.")
    return dataclasses.replace(_load(spec, checkpoint, language_model), spec=spec)


def _load(spec: str, checkpoint: Path | None, language_model: Precision | None) -> LoadedModel:
    kind, _, name = spec.partition(":")
    if kind == "hf" and name:
        return _from_hugging_face(name, checkpoint, language_model)
    if kind in _LOADERS and name:
        return _LOADERS[kind](name, checkpoint)
    if spec and os.path.isdir(os.path.expanduser(spec)):
        return _from_hugging_face(spec, checkpoint, language_model)
    if ".py:" in spec or spec.endswith(".py"):
        return from_factory(spec, checkpoint)
    hint = ""
    if spec.endswith(".keras"):
        hint = f" Try keras:{spec}."
    elif spec.endswith((".pt", ".pth", ".ckpt", ".bin", ".safetensors")):
        hint = " A checkpoint holds only weights: name its architecture, and pass the file as --weights."
    raise ValueError(f"{spec!r} does not name a model. Write {_FORMS}.{hint}")


def _from_hugging_face(name: str, checkpoint: Path | None, language_model: Precision | None) -> LoadedModel:
    name = os.path.expanduser(name)
    return (from_adapter if is_adapter(name) else from_transformers)(name, checkpoint, language_model)
