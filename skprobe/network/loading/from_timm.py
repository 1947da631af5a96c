"""Load timm:NAME, and read what a timm model tells of its preprocessing and its classes."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.common.extras import require
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.transforms import takes_grey_images
from skprobe.labels.model_names import Names, imagenet_names, own_names
from skprobe.messages import listing, option
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.record import Record, without_default_crop
from skprobe.network.loading.replaced import load_into_named
from skprobe.network.loading.weights import State
from skprobe.preprocessing import as_stored

TimmModel = Any  # timm's models are torch modules with attributes such as `pretrained_cfg`, but share no base class.

# Options of `timm.create_model` that start like this would load other files, so they are never taken from a checkpoint.
_FILE_OPTIONS = ("pretrained", "checkpoint", "cache", "model_name")


def from_timm(name: str, checkpoint: Checkpoint | None, size: tuple[int, int] | None = None) -> LoadedModel:
    """Build a timm model with the checkpoint's weights, or else its published ones. `size` is that of its images."""
    timm = require("timm")
    if ":" not in name and "/" in name:
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=5)
        raise ValueError(f"timm has no model {name!r}. The nearest are: {listing(close)}.")
    model = _published(name, size) if checkpoint is None else _fine_tuned(name, checkpoint, size)
    if not model.num_classes:
        raise ValueError(
            f"timm:{name} has no classification head. Name a classifier, or give the checkpoint of one as "
            f"{option('weights')}."
        )
    return described_by_timm(model.eval())


def described_by_timm(model: TimmModel) -> LoadedModel:
    """Return a timm model with its transform for evaluation and its class names."""
    settings = _data_settings(model)
    transform = require("timm").data.create_transform(**settings, is_training=False)
    if settings["input_size"][0] == 1:
        transform.transforms.insert(0, require("torchvision").transforms.Grayscale())
    preprocessor = ImagePreprocessor(transform, as_stored({"kind": "timm", **settings}))
    names, aliases = _class_names(model)
    return LoadedModel(model, class_names=names, class_aliases=aliases, preprocessor=preprocessor)


def _published(name: str, size: tuple[int, int] | None) -> TimmModel:
    model = _create(name, pretrained=True)
    options = _size_options(model, size)
    return _create(name, pretrained=True, **options) if options else model


def _fine_tuned(name: str, checkpoint: Checkpoint, size: tuple[int, int] | None) -> TimmModel:
    """Build the model as it was trained, and load the checkpoint. This also completes `checkpoint.record`."""
    options = _training_options(checkpoint.record)
    model = _create(name, **options)
    state = checkpoint.state_for(model)
    changes = _shape_options(model, state) | _size_options(model, size or checkpoint.record.size)
    if changes:
        options |= changes
        model = _create(name, **options)
    load_into_named(model, state, checkpoint.path, "timm.create_model", name, options)
    checkpoint.record = _with_training_defaults(checkpoint.record, model)
    if "img_size" in changes:
        checkpoint.record = without_default_crop(checkpoint.record)
    return model


def _create(name: str, **options: object) -> TimmModel:
    try:
        return require("timm").create_model(name, **options)
    except Exception as error:  # Each release of the hub's client has its own errors.
        raise OSError(
            f"timm could not load {name!r}: {str(error).rstrip('.')}. Check the name and the connection, or give a "
            f"checkpoint as {option('weights')}."
        ) from error


def _training_options(record: Record) -> dict[str, Any]:
    """Return the options of timm's train.py that change the logits, and that the weights need not show."""
    args = record.timm_args or {}
    options = {"global_pool": args.get("gp"), "bn_eps": args.get("bn_eps")}
    if isinstance(args.get("model_kwargs"), dict):
        options |= args["model_kwargs"]
    return {key: value for key, value in options.items() if value is not None and not key.startswith(_FILE_OPTIONS)}


def _shape_options(model: TimmModel, state: State) -> dict[str, int]:
    """Return the numbers of classes and of input channels in the checkpoint, where they differ from the model's."""
    options = {}
    own_state = model.state_dict()
    for option_name, config_key, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layers = model.pretrained_cfg.get(config_key) or []
        if isinstance(layers, str):
            layers = [layers]
        keys = [f"{layer}.weight" for layer in layers]
        key = next((key for key in keys if key in state and state[key].dim() > axis), None)
        if key is None:
            continue
        count = state[key].shape[axis]
        if key not in own_state or own_state[key].shape[axis] != count:
            options[option_name] = count
    return options


def _size_options(model: TimmModel, size: tuple[int, int] | None) -> dict[str, Any]:
    """Return the option `img_size` if the model takes only one size of image, and that size is not `size`."""
    config = model.pretrained_cfg
    if size is None or not config.get("fixed_input_size") or size == tuple(config["input_size"][1:]):
        return {}
    return {"img_size": size[0] if size[0] == size[1] else size}


def _with_training_defaults(record: Record, model: TimmModel) -> Record:
    """Fill in the settings that timm's train.py left unset. It took them from the model name that it was given."""
    if record.timm_args is None:
        return record
    timm = require("timm")
    trained_name = str(record.timm_args.get("model"))
    config = None
    if "." in trained_name and trained_name in timm.list_pretrained(f"{model.pretrained_cfg.get('architecture')}.*"):
        config = timm.models.get_pretrained_cfg(trained_name).to_dict()
    settings = _data_settings(model, config)
    defaults = {name: settings[name] for name in ("mean", "std", "crop_pct", "crop_mode", "interpolation")}
    defaults["size"] = tuple(settings["input_size"][1:])
    return replace(record, **{name: value for name, value in defaults.items() if getattr(record, name) is None})


def _data_settings(model: TimmModel, config: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return timm's settings for images, corrected for a model that was built for another size or for grey images."""
    settings = require("timm").data.resolve_model_data_config(model, pretrained_cfg=config)
    patch_embedding = getattr(model, "patch_embed", None)
    size = getattr(patch_embedding, "img_size", None)
    if isinstance(size, tuple) and not hasattr(patch_embedding, "backbone"):
        settings["input_size"] = (settings["input_size"][0], *size)
    if takes_grey_images(model):
        settings["input_size"] = (1, *settings["input_size"][1:])
        for name in ("mean", "std"):  # timm's data loader averages each of these for grey images.
            settings[name] = (round(float(np.mean(settings[name])), 7),)
    return settings


def _class_names(model: TimmModel) -> Names:
    """Return the class names and their aliases from the model's config, if the config matches the model's head."""
    config = model.pretrained_cfg
    labels = config.get("label_names")
    if isinstance(labels, dict):
        by_column = {int(column): label for column, label in labels.items()}
        labels = [by_column.get(column, column) for column in range(max(by_column, default=-1) + 1)]
    if labels:
        if len(labels) != model.num_classes:
            return None, None
        return own_names([str(label) for label in labels])
    subset = require("timm").data.infer_imagenet_subset(model)
    if not subset or config.get("num_classes") != model.num_classes:
        return None, None
    return imagenet_names(subset)
