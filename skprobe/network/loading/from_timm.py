"""timm:NAME, and what a timm model tells of itself."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from skprobe.common.extras import require
from skprobe.messages import listing
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.images import as_json
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import Names, imagenet_names, own_names
from skprobe.network.loading.record import Record, without_default_crop
from skprobe.network.loading.replaced import load_into_named
from skprobe.network.loading.weights import State

_NOT_FROM_FILES = ("pretrained", "checkpoint", "cache", "model_name")  # These would load other files.


def from_timm(name: str, checkpoint: Checkpoint | None, size: tuple[int, int] | None = None) -> LoadedModel:
    timm = require("timm")
    if ":" not in name and "/" in name:
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=5)
        raise ValueError(f"timm has no model {name!r}. The nearest are: {listing(close)}.")
    model = _published(name, size) if checkpoint is None else _fine_tuned(name, checkpoint, size)
    if not model.num_classes:
        raise ValueError(f"timm:{name} has no classification head. Name a classifier, or give one with --weights.")
    return described_by_timm(model.eval())


def _published(name: str, size: tuple[int, int] | None) -> Any:
    model = _create(name, pretrained=True)
    options = _size_options(model, size)
    return _create(name, pretrained=True, **options) if options else model


def _fine_tuned(name: str, checkpoint: Checkpoint, size: tuple[int, int] | None) -> Any:
    options = _training_options(checkpoint.record)
    model = _create(name, **options)
    state = checkpoint.state_for(model)
    if changes := _shape_options(model, state) | _size_options(model, size or checkpoint.record.size):
        model = _create(name, **options | changes)
    load_into_named(model, state, checkpoint.path, "timm.create_model", name, options | changes)
    checkpoint.record = _with_defaults(checkpoint.record, model)
    if "img_size" in changes:
        checkpoint.record = without_default_crop(checkpoint.record)
    return model


def _training_options(record: Record) -> dict[str, Any]:
    """Those of timm's train.py that change the logits, and that the weights need not show."""
    args = record.timm_args or {}
    more = args.get("model_kwargs")
    options = {"global_pool": args.get("gp"), "bn_eps": args.get("bn_eps"), **(more if isinstance(more, dict) else {})}
    return {key: value for key, value in options.items() if value is not None and not key.startswith(_NOT_FROM_FILES)}


def _shape_options(model: Any, state: State) -> dict[str, Any]:
    options = {}
    for option, layers, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        names = model.pretrained_cfg.get(layers) or ()
        keys = [f"{name}.weight" for name in ([names] if isinstance(names, str) else names)]
        key = next((key for key in keys if key in state and state[key].dim() > axis), None)
        own = model.state_dict().get(key)
        if key is not None and (own is None or own.shape[axis] != state[key].shape[axis]):
            options[option] = state[key].shape[axis]
    return options


def _size_options(model: Any, size: tuple[int, int] | None) -> dict[str, Any]:
    config = model.pretrained_cfg
    if size is None or not config.get("fixed_input_size") or size == tuple(config["input_size"][1:]):
        return {}
    return {"img_size": size[0] if size[0] == size[1] else size}


def _with_defaults(record: Record, model: Any) -> Record:
    """What timm's train.py leaves unset, it takes from the model under the name that it was given."""
    if record.timm_args is None:
        return record
    timm = require("timm")
    trained = str(record.timm_args.get("model"))
    is_tagged = "." in trained and trained in timm.list_pretrained(f"{model.pretrained_cfg.get('architecture')}.*")
    config = timm.models.get_pretrained_cfg(trained).to_dict() if is_tagged else None
    settings = _settings(model, config)
    defaults = {name: settings[name] for name in ("mean", "std", "crop_pct", "crop_mode", "interpolation")}
    defaults["size"] = tuple(settings["input_size"][1:])
    return replace(record, **{name: value for name, value in defaults.items() if getattr(record, name) is None})


def _create(name: str, **options: Any) -> Any:
    try:
        return require("timm").create_model(name, **options)
    except Exception as error:  # Each release of the hub's client has its own errors.
        raise OSError(
            f"timm could not load {name!r}: {str(error).rstrip('.')}. Check the name and the connection, or give a "
            "checkpoint with --weights."
        ) from error


def _settings(model: Any, config: dict[str, Any] | None = None) -> dict[str, Any]:
    settings = require("timm").data.resolve_model_data_config(model, pretrained_cfg=config)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)  # It may be built for another size.
    if isinstance(size, tuple) and not hasattr(model.patch_embed, "backbone"):
        settings["input_size"] = (settings["input_size"][0], *size)
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is not None and first.in_channels == 1:  # timm's loader then averages each statistic.
        settings["input_size"] = (1, *settings["input_size"][1:])
        settings |= {name: (round(float(np.mean(settings[name])), 7),) for name in ("mean", "std")}
    return settings


def described_by_timm(model: Any) -> LoadedModel:
    settings = _settings(model)
    transform = require("timm").data.create_transform(**settings, is_training=False)
    if settings["input_size"][0] == 1:
        transform.transforms.insert(0, require("torchvision").transforms.Grayscale())
    names, aliases = _names(model)
    return LoadedModel(
        model,
        class_names=names,
        class_aliases=aliases,
        prepare_image=transform,
        preprocessing=as_json({"kind": "timm", **settings}),
    )


def _names(model: Any) -> Names:
    config = model.pretrained_cfg
    labels = config.get("label_names")
    if isinstance(labels, dict):
        by_column = {int(column): label for column, label in labels.items()}
        labels = [by_column.get(column, column) for column in range(max(by_column, default=-1) + 1)]
    if labels:
        return own_names([str(label) for label in labels]) if len(labels) == model.num_classes else (None, None)
    subset = require("timm").data.infer_imagenet_subset(model)
    return imagenet_names(subset) if subset and config.get("num_classes") == model.num_classes else (None, None)
