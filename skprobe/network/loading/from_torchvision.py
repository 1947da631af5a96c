"""Load torchvision:NAME. NAME.WEIGHTS asks for other weights than the default, and NAME.NONE for none."""

import difflib
import re
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from torch import nn

from skprobe.common.extras import require
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.labels.model_names import own_names
from skprobe.messages import listing, option, warn
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.replaced import load_into_named
from skprobe.network.loading.weights import resize_heads
from skprobe.preprocessing import as_stored
from skprobe.provenance import Provenance

if TYPE_CHECKING:
    from torchvision.models import WeightsEnum


def from_torchvision(
    name: str, checkpoint: Checkpoint | None, size: tuple[int, int] | None, earlier: Provenance
) -> LoadedModel:
    """Build torchvision's classifier or segmentation network with the checkpoint's weights, or else its published ones.

    `size` is that of the images, and `earlier` is the provenance of an extraction to repeat.
    """
    architecture, _, version = name.lower().partition(".")
    published = _published_weights(architecture, "DEFAULT" if version in ("", "none") else version.upper())
    if version == "none" and checkpoint is None:
        raise ValueError(f"torchvision:{name} has no weights. Give your checkpoint as {option('weights')}.")
    categories = published.meta["categories"]
    n_classes = len(categories)
    is_segmenter = architecture in _segmenters()
    if checkpoint is None:
        model = _download(name, architecture, published)
    else:
        options: dict[str, int | None] = {}
        if architecture.startswith("vit_"):
            options["image_size"] = (size or checkpoint.record.size or published.meta["min_size"])[0]
        elif architecture in ("googlenet", "inception_v3"):
            options |= _inception_options(architecture, version, checkpoint, earlier)
        elif is_segmenter:
            options |= _segmenter_options(checkpoint)
        model = require("torchvision").models.get_model(architecture, weights=None, **options)
        state = checkpoint.state_for(model)
        n_classes = resize_heads(model, state, n_classes)
        load_into_named(model, state, checkpoint.path, "torchvision.models.get_model", architecture, options)

    loaded = LoadedModel(model.eval(), preprocessor=_preprocessor(published))
    if is_segmenter:
        loaded.task = "pixels"
    if n_classes == len(categories):
        loaded.class_names, loaded.class_aliases = own_names(categories)
    if not getattr(model, "transform_input", True):
        loaded.transform_input = False
    return loaded


def _published_weights(architecture: str, version: str) -> "WeightsEnum":
    """Return torchvision's description of some weights, with their transform and classes. Nothing is downloaded."""
    models = require("torchvision").models
    known = models.list_models(module=models) + _segmenters()
    if architecture not in known:
        close = difflib.get_close_matches(architecture, known, n=5) or known
        raise ValueError(
            f"torchvision has no image classifier {architecture!r}, and no such segmentation network. "
            f"It has: {listing(close)}."
        )
    versions = models.get_model_weights(architecture).__members__
    if version not in versions:
        raise ValueError(f"torchvision's {architecture} has no weights {version!r}. It has: {listing(versions)}.")
    return versions[version]


def _segmenters() -> list[str]:
    """Return the names of torchvision's networks for semantic segmentation."""
    models = require("torchvision").models
    return models.list_models(module=models.segmentation)


def _segmenter_options(checkpoint: Checkpoint) -> dict[str, bool | None]:
    """Return the options that build a segmentation network for a checkpoint, and download no weights for it."""
    has_auxiliary_head = any("aux_classifier." in key for table in checkpoint.tables.values() for key in table)
    return {"weights_backbone": None, "aux_loss": has_auxiliary_head}


def _download(name: str, architecture: str, published: "WeightsEnum") -> nn.Module:
    try:
        with redirect_stdout(sys.stderr):  # torch announces a download on stdout, which is for a command's results.
            return require("torchvision").models.get_model(architecture, weights=published)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"The weights of torchvision:{name} could not be downloaded ({error}). Check the connection, or fetch "
            f"{published.url} and give that file as {option('weights')}."
        ) from error


def _preprocessor(published: "WeightsEnum") -> ImagePreprocessor:
    transform = published.transforms()
    record = {"kind": "torchvision", "interpolation": transform.interpolation.value}
    for key in ("resize_size", "crop_size", "mean", "std"):
        record[key] = getattr(transform, key, None)  # The transform of a segmentation network has no crop.
    return ImagePreprocessor(transform, as_stored(record))


def _inception_options(architecture: str, version: str, checkpoint: Checkpoint, earlier: Provenance) -> dict[str, bool]:
    """Return the options that build a GoogLeNet or an Inception as it was trained.

    torchvision turns `transform_input` on only with its own weights, and a state dict does not show whether it was on.
    """
    keys = [key.lower() for table in checkpoint.tables.values() for key in table]
    has_auxiliary_heads = any(re.search(r"(^|\.)aux(\d|logits)\.", key) for key in keys)
    transform_input = _known_transform_input(version, checkpoint, earlier)
    if transform_input is None:
        # With its own weights, torchvision drops GoogLeNet's auxiliary heads. One that has them started from scratch.
        transform_input = not (architecture == "googlenet" and has_auxiliary_heads)
        warn(
            f"The checkpoint does not say whether its {architecture} had transform_input, and {transform_input} is "
            f"assumed. Write torchvision:{architecture}.NONE if it was trained from scratch (False), or "
            f"torchvision:{architecture}.IMAGENET1K_V1 if it was tuned from torchvision's weights (True)."
        )
    return {"transform_input": transform_input, "aux_logits": has_auxiliary_heads, "init_weights": False}


def _known_transform_input(version: str, checkpoint: Checkpoint, earlier: Provenance) -> bool | None:
    """Return `transform_input` as the model's name, the earlier extraction or the checkpoint gives it, or None."""
    before = earlier.transforms_input
    if version:
        named = version != "none"
        if before is not None and named != before:
            raise ValueError(
                f"The earlier extraction had transform_input={before}. Name the model as it did: {earlier.model}."
            )
        return named
    if before is not None:
        return before
    return checkpoint.record.transform_input
