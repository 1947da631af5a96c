"""Build a model, with its own preprocessing and class names, from the way that a command names it."""

import os
from pathlib import Path
from typing import Any

from skprobe.images.options import ImageOptions
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.from_adapter import from_adapter, is_adapter
from skprobe.network.loading.from_factory import from_factory
from skprobe.network.loading.from_keras import from_keras
from skprobe.network.loading.from_object import from_object
from skprobe.network.loading.from_timm import from_timm
from skprobe.network.loading.from_torchvision import from_torchvision
from skprobe.network.loading.from_transformers import Precision, from_transformers
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.own_transforms import OwnTransform, given_transform
from skprobe.network.loading.preparing import settle_images
from skprobe.network.loading.preprocessors import add_preprocessor
from skprobe.network.loading.steps import trial_rows
from skprobe.provenance import Provenance

_FORMS = "timm:NAME, torchvision:NAME, hf:NAME, a model's FOLDER, FILE.py:FACTORY or keras:FILE.keras"


def load_model(
    spec: Any,
    weights: str | os.PathLike[str] | None = None,
    *,
    weights_key: str | None = None,
    tokenizer: Any = None,
    images: ImageOptions | None = None,
    earlier: Provenance | None = None,
    language_model: Precision | None = None,
) -> LoadedModel:
    """The model that `spec` names or is, with the checkpoint `weights`, `tokenizer` and `images` in place of its own.

    `earlier` is the provenance of an extraction, whose choice of weights and whose preprocessing are repeated.
    With `language_model`, a transformers name means the model that predicts tokens, loaded in that precision.
    """
    images = images or ImageOptions()
    checkpoint = _checkpoint(spec, weights, weights_key, earlier or Provenance())
    if isinstance(spec, str | os.PathLike):
        size = images.image_size or _size_of(images.transform, earlier or Provenance())
        loaded = _load(os.fspath(spec), checkpoint, language_model, size, earlier or Provenance())
        loaded.spec = os.fspath(spec)
    else:
        loaded = from_object(spec)
    if tokenizer is not None:
        add_preprocessor(loaded, tokenizer)
    record = None if checkpoint is None or isinstance(loaded.module, KerasNetwork) else checkpoint.record
    settle_images(loaded, images, record, earlier)
    if record is not None and language_model is None:
        loaded.recorded_classes = record.classes
    if checkpoint is not None and checkpoint.key is not None:
        loaded.weights_key = checkpoint.key
    return loaded


def _checkpoint(
    spec: Any, weights: str | os.PathLike[str] | None, key: str | None, earlier: Provenance
) -> Checkpoint | None:
    if weights is None:
        if key is not None:
            raise ValueError("--weights-key (weights_key=) chooses within a checkpoint. Give that as --weights.")
        return None
    if not isinstance(spec, str | os.PathLike):
        raise ValueError("weights is for a model given by name. Load them into your model before you pass it.")
    return Checkpoint.at(Path(weights).expanduser(), key, earlier.weights_key)


def _size_of(transform: Any, earlier: Provenance) -> tuple[int, int] | None:
    """Of the images that the model will get. A vision transformer is built for one."""
    shapes = [entry["shape"] for entry in (earlier.inputs or [])[:1]]
    if transform is not None and not shapes:
        shapes = [list(row.shape) for row in trial_rows(OwnTransform(given_transform(transform))) or ()]
    return (shapes[0][1], shapes[0][2]) if shapes and len(shapes[0]) == 3 else None


def _load(
    spec: str,
    checkpoint: Checkpoint | None,
    language_model: Precision | None,
    size: tuple[int, int] | None,
    earlier: Provenance,
) -> LoadedModel:
    kind, _, name = spec.partition(":")
    if kind == "hf" and name:
        return _from_hugging_face(name, checkpoint, language_model, size)
    if kind == "timm" and name:
        return from_timm(name, checkpoint, size)
    if kind == "torchvision" and name:
        return from_torchvision(name, checkpoint, size, earlier)
    if kind == "keras" and name:
        return from_keras(name, None if checkpoint is None else checkpoint.path)
    if spec and os.path.isdir(os.path.expanduser(spec)):
        return _from_hugging_face(spec, checkpoint, language_model, size)
    if ".py:" in spec or spec.endswith(".py"):
        return from_factory(spec, checkpoint)
    hint = ""
    if spec.endswith(".keras"):
        hint = f" Try keras:{spec}."
    elif spec.endswith((".pt", ".pth", ".ckpt", ".bin", ".safetensors")):
        hint = " A checkpoint holds only weights: name its architecture, and pass the file as --weights."
    raise ValueError(f"{spec!r} does not name a model. Write {_FORMS}.{hint}")


def _from_hugging_face(
    name: str, checkpoint: Checkpoint | None, language_model: Precision | None, size: tuple[int, int] | None
) -> LoadedModel:
    name = os.path.expanduser(name)
    if is_adapter(name):
        return from_adapter(name, checkpoint, language_model)
    return from_transformers(name, checkpoint, language_model, size)
