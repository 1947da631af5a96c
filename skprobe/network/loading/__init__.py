"""Load a model, with its own preprocessing and class names, from its name or from an object."""

import os
from pathlib import Path

from skprobe.images.choosing import RecordedImageSettings, choose_image_preprocessor
from skprobe.images.options import ImageOptions
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.translation import trial_outputs
from skprobe.messages import option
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
from skprobe.network.loading.preprocessors import (
    from_tokenizer_option,
    from_transform_option,
    user_transform,
    with_text_settings,
)
from skprobe.network.loading.record import Record
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.provenance import Provenance
from skprobe.tasks import Task

_FORMS = "timm:NAME, torchvision:NAME, hf:NAME, a model's FOLDER, FILE.py:FACTORY or keras:FILE.keras"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def load_model(
    spec: object,
    weights: str | os.PathLike[str] | None = None,
    *,
    task: Task | None = None,
    weights_key: str | None = None,
    tokenizer: object = None,
    max_length: int | None = None,
    images: ImageOptions | None = None,
    earlier: Provenance | None = None,
    language_model: Precision | None = None,
) -> LoadedModel:
    """Return the model that `spec` names or is. `weights`, `tokenizer`, `max_length` and `images` replace its own.

    `earlier` is the provenance of an extraction whose choice of weights and whose preprocessing are to be repeated.
    If `language_model` is given, a name of transformers means the model that predicts tokens, in that precision.
    Without a `task`, it is that of `earlier`, or else the one that the model names for itself.
    """
    if task is None and earlier is not None:
        task = earlier.known_task
    images = images or ImageOptions()
    checkpoint = _open_checkpoint(spec, weights, weights_key, earlier or Provenance())
    if isinstance(spec, str | os.PathLike):
        name = os.fspath(spec)
        loaded = _load_by_name(name, checkpoint, language_model, images, earlier or Provenance(), task)
        loaded.spec = name
    else:
        loaded = from_object(spec)
    loaded.task = task or loaded.task
    if tokenizer is not None:
        loaded.preprocessor = from_tokenizer_option(tokenizer, loaded.module)
    recorded = None if earlier is None else earlier.preprocessing
    loaded.preprocessor = with_text_settings(loaded.preprocessor, max_length, recorded)
    if earlier is not None:
        loaded.earlier_prompt = earlier.prompt

    record = None
    if checkpoint is not None and not isinstance(loaded.module, KerasNetwork):
        record = checkpoint.record
    loaded.preprocessor = _with_image_settings(loaded, images, record, earlier)
    if record is not None and language_model is None:
        loaded.recorded_classes = record.classes
    if checkpoint is not None and checkpoint.key is not None:
        loaded.weights_key = checkpoint.key
    return loaded


def _open_checkpoint(
    spec: object, weights: str | os.PathLike[str] | None, key: str | None, earlier: Provenance
) -> Checkpoint | None:
    if weights is None:
        if key is not None:
            raise ValueError(
                f"{option('weights_key')} chooses within a checkpoint. Give the checkpoint as {option('weights')}."
            )
        return None
    if not isinstance(spec, str | os.PathLike):
        raise ValueError("weights is for a model given by name. Load them into your model before you pass it.")
    return Checkpoint.at(Path(weights).expanduser(), key, earlier.weights_key)


def _load_by_name(
    spec: str,
    checkpoint: Checkpoint | None,
    language_model: Precision | None,
    images: ImageOptions,
    earlier: Provenance,
    task: Task | None,
) -> LoadedModel:
    size = _expected_image_size(images, earlier)
    library, _, name = spec.partition(":")
    if library == "hf" and name:
        return _from_hugging_face(name, checkpoint, language_model, size, earlier, task)
    if library == "timm" and name:
        return from_timm(name, checkpoint, size)
    if library == "torchvision" and name:
        return from_torchvision(name, checkpoint, size, earlier)
    if library == "keras" and name:
        return from_keras(name, None if checkpoint is None else checkpoint.path)
    if spec and os.path.isdir(os.path.expanduser(spec)):
        return _from_hugging_face(spec, checkpoint, language_model, size, earlier, task)
    if ".py:" in spec or spec.endswith(".py"):
        return from_factory(spec, checkpoint)
    message = f"{spec!r} does not name a model. Write {_FORMS}."
    if spec.endswith(".keras"):
        message += f" Try keras:{spec}."
    elif spec.endswith(_CHECKPOINT_SUFFIXES):
        message += f" A checkpoint holds only weights: name its architecture, and pass the file as {option('weights')}."
    raise ValueError(message)


def _from_hugging_face(
    name: str,
    checkpoint: Checkpoint | None,
    language_model: Precision | None,
    size: tuple[int, int] | None,
    earlier: Provenance,
    task: Task | None,
) -> LoadedModel:
    name = os.path.expanduser(name)
    if is_adapter(name):
        return from_adapter(name, checkpoint, language_model, earlier.fingerprint)
    return from_transformers(name, checkpoint, language_model, size, task)


def _expected_image_size(images: ImageOptions, earlier: Provenance) -> tuple[int, int] | None:
    """Return the height and the width of the images that the model will get, if these are known before it is built.

    A vision transformer must be built for that size.
    """
    if images.image_size is not None:
        return images.image_size
    shape: list[int] = []
    if earlier.inputs:
        shape = earlier.inputs[0]["shape"]
    elif images.transform is not None:
        outputs = trial_outputs(user_transform(images.transform))
        shape = list(outputs[0].shape) if outputs else []
    if len(shape) != 3:
        return None
    return shape[1], shape[2]


def _with_image_settings(
    loaded: LoadedModel, images: ImageOptions, record: Record | None, earlier: Provenance | None
) -> Preprocessor | None:
    """Return the model's preprocessor, changed by what the user, the checkpoint and `earlier` say about images."""
    own = loaded.preprocessor
    if own is not None and not isinstance(own, ImagePreprocessor):
        if images.given:
            kind = "texts" if isinstance(own, TextPreprocessor) else "features"
            raise ValueError(f"{option(images.given[0])} is for images, and the model takes {kind}. Drop it.")
        return own
    if images.transform is not None:
        own = from_transform_option(images.transform, loaded.module, own)
    recorded = None if record is None else _recorded_image_settings(record)
    return choose_image_preprocessor(loaded.module, own, images, recorded, earlier)


def _recorded_image_settings(record: Record) -> RecordedImageSettings:
    return RecordedImageSettings(
        size=record.size,
        mean=record.mean,
        std=record.std,
        resize=record.resize,
        crop_pct=record.crop_pct,
        crop_mode=record.crop_mode,
        interpolation=record.interpolation,
        lacks_resize=record.lacks_resize,
        ignored=record.ignored,
    )
