"""torchvision:NAME, or torchvision:NAME.WEIGHTS for other weights than the default, or NAME.NONE for none."""

import difflib
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from skprobe.common.extras import require
from skprobe.messages import listing, warn
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.images import as_json
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import own_names
from skprobe.network.loading.replaced import load_into_named
from skprobe.network.loading.weights import resize_heads
from skprobe.provenance import Provenance


def from_torchvision(
    name: str, checkpoint: Checkpoint | None, size: tuple[int, int] | None, earlier: Provenance
) -> LoadedModel:
    models = require("torchvision").models
    architecture, _, version = name.lower().partition(".")
    published = _published(models, architecture, "DEFAULT" if version in ("", "none") else version.upper())
    if version == "none" and checkpoint is None:
        raise ValueError(f"torchvision:{name} has no weights. Give your checkpoint with --weights (weights=).")
    categories = published.meta["categories"]
    n_classes = len(categories)
    if checkpoint is None:
        try:
            with redirect_stdout(sys.stderr):
                model = models.get_model(architecture, weights=published)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"The weights of torchvision:{name} could not be downloaded ({error}). Check the connection, or "
                f"fetch {published.url} and give that file with --weights."
            ) from error
    else:
        options = _options(architecture, published, size or checkpoint.record.size)
        if architecture in ("googlenet", "inception_v3"):
            options = _inception_options(architecture, version, checkpoint, earlier)
        model = models.get_model(architecture, weights=None, **options)
        state = checkpoint.state_for(model)
        n_classes = resize_heads(model, state, n_classes)
        load_into_named(model, state, checkpoint.path, "torchvision.models.get_model", architecture, options)
    names, aliases = own_names(categories) if n_classes == len(categories) else (None, None)
    transform = published.transforms()
    settings = {key: getattr(transform, key) for key in ("resize_size", "crop_size", "mean", "std")}
    return LoadedModel(
        model.eval(),
        class_names=names,
        class_aliases=aliases,
        prepare_image=transform,
        preprocessing=as_json({"kind": "torchvision", "interpolation": transform.interpolation.value, **settings}),
        transform_input=None if getattr(model, "transform_input", True) else False,
    )


def _published(models: Any, architecture: str, version: str) -> Any:
    classifiers = models.list_models(module=models)
    if architecture not in classifiers:
        close = difflib.get_close_matches(architecture, classifiers, n=5) or classifiers
        raise ValueError(f"torchvision has no image classifier {architecture!r}. It has: {listing(close)}.")
    versions = models.get_model_weights(architecture).__members__
    if version not in versions:
        raise ValueError(f"torchvision's {architecture} has no weights {version!r}. It has: {listing(versions)}.")
    return versions[version]


def _options(architecture: str, published: Any, size: tuple[int, int] | None) -> dict[str, Any]:
    if not architecture.startswith("vit_"):
        return {}
    return {"image_size": published.meta["min_size"][0] if size is None else size[0]}


def _inception_options(architecture: str, version: str, checkpoint: Checkpoint, earlier: Provenance) -> dict[str, Any]:
    """torchvision turns `transform_input` on only with its own weights, and a state dict does not show it."""
    keys = [key.lower() for table in checkpoint.tables.values() for key in table]
    has_auxiliary = any(re.search(r"(^|\.)aux(\d|logits)\.", key) for key in keys)
    named = None if not version else version != "none"
    before = earlier.transforms_input
    if None not in (named, before) and named != before:
        raise ValueError(f"The extraction had transform_input={before}. Name the model as then: {earlier.model}.")
    transforms = next((said for said in (named, before, checkpoint.record.transform_input) if said is not None), None)
    if transforms is None:
        # With its own weights, torchvision also drops GoogLeNet's auxiliary heads.
        transforms = not (architecture == "googlenet" and has_auxiliary)
        warn(
            f"The checkpoint does not say whether its {architecture} had transform_input, and {transforms} is assumed. "
            f"Write torchvision:{architecture}.NONE if it was trained from scratch (False), or "
            f"torchvision:{architecture}.IMAGENET1K_V1 if it was tuned from torchvision's weights (True)."
        )
    return {"transform_input": transforms, "aux_logits": has_auxiliary, "init_weights": False}
