"""timm:NAME, and what a timm model tells of itself."""

import difflib
from pathlib import Path
from typing import Any

from skprobe.common.extras import require
from skprobe.messages import listing
from skprobe.network.loading.images import as_json
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import Names, imagenet_names, own_names
from skprobe.network.loading.weights import load_state, read_state, without_prefixes


def from_timm(name: str, checkpoint: Path | None) -> LoadedModel:
    timm = require("timm")
    if ":" not in name and "/" in name:
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=5)
        raise ValueError(f"timm has no model {name!r}. The nearest are: {listing(close)}.")
    if checkpoint is None:
        model = _create(name, pretrained=True)
    else:
        model = _create(name)
        state = without_prefixes(read_state(checkpoint), model)
        heads = model.pretrained_cfg.get("classifier") or ()
        keys = [f"{head}.weight" for head in ([heads] if isinstance(heads, str) else heads)]
        n_classes = next((len(state[key]) for key in keys if key in state), model.num_classes)
        if n_classes != model.num_classes:
            model = _create(name, num_classes=n_classes)
        load_state(model, state, checkpoint)
    if not model.num_classes:
        raise ValueError(f"timm:{name} has no classification head. Name a classifier, or give one with --weights.")
    return described_by_timm(model.eval())


def _create(name: str, **options: Any) -> Any:
    try:
        return require("timm").create_model(name, **options)
    except Exception as error:  # Each release of the hub's client has its own errors.
        raise OSError(
            f"timm could not load {name!r}: {str(error).rstrip('.')}. Check the name and the connection, or give a "
            "checkpoint with --weights."
        ) from error


def described_by_timm(model: Any) -> LoadedModel:
    data = require("timm").data
    settings = data.resolve_model_data_config(model)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)  # It may be built for another size.
    if isinstance(size, tuple) and not hasattr(model.patch_embed, "backbone"):
        settings["input_size"] = (settings["input_size"][0], *size)
    names, aliases = _names(model)
    return LoadedModel(
        model,
        class_names=names,
        class_aliases=aliases,
        prepare_image=data.create_transform(**settings, is_training=False),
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
