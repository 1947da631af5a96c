"""Spell out a transform of torchvision, timm or transformers as steps, where it is made of the usual parts."""

from typing import Any

import torch
from PIL import Image

from skprobe.network.loading.images import PlainImage, ProcessedImage, as_json
from skprobe.network.loading.steps import (
    Prepare,
    Step,
    Steps,
    are_alike,
    center_crop,
    normalize,
    resize,
    tidied,
    trial_rows,
)

_FIRST = {"step": "channels_first"}
_UNIT = {"step": "divide", "by": 255}
_NO_EFFECT = ("RGB", "Identity", "ToPureTensor")


def steps_of(prepare: Prepare) -> list[Step] | None:
    """None if it is opaque. Steps are only given once they have made what it makes of trial images."""
    if isinstance(prepare, Steps):
        return prepare.steps
    try:
        steps = as_json({"steps": tidied(_translated(prepare))})["steps"]
    except (LookupError, AttributeError, TypeError, ValueError):  # A part or a setting that has no step.
        return None
    return steps if are_alike(trial_rows(prepare), trial_rows(Steps(steps))) else None


def _translated(part: Any) -> list[Step]:
    if hasattr(part, "__wrapped__"):
        return _translated(part.__wrapped__)
    if isinstance(part, PlainImage):
        return _of_plain(part)
    if isinstance(part, ProcessedImage):
        return _of_processor(part.describe())
    if type(part).__module__.partition(".")[0] not in ("torch", "torchvision", "timm"):
        raise LookupError(part)
    name = type(part).__name__
    if name in ("Compose", "Sequential"):
        return [step for inner in getattr(part, "transforms", part) for step in _translated(inner)]
    return [] if name in _NO_EFFECT else _PARTS[name](part)


def _interpolation(part: Any) -> str:
    mode = getattr(part.interpolation, "value", part.interpolation)
    return mode if isinstance(mode, str) else Image.Resampling(mode).name.lower()


def _of_resize(part: Any) -> list[Step]:
    if part.max_size is not None:
        raise LookupError(part)
    return [resize(part.size, _interpolation(part))]


def _of_preset(part: Any) -> list[Step]:
    geometry = [resize(part.resize_size, _interpolation(part)), center_crop(part.crop_size)]
    return [*geometry, _UNIT, normalize(part.mean, part.std), _FIRST]


def _of_cast(part: Any) -> list[Step]:
    if part.dtype != torch.float32:
        return []
    return [{"step": "divide", "by": 255 if getattr(part, "scale", True) else 1}]


_PARTS: dict[str, Any] = {
    "ImageClassification": _of_preset,
    "Resize": _of_resize,
    "ResizeKeepRatio": lambda part: [
        resize(part.size, _interpolation(part), {0: "resize_to_cover", 1: "resize_to_fit"}[part.longest])
    ],
    "CenterCrop": lambda part: [center_crop(part.size)],
    "CenterCropOrPad": lambda part: [center_crop(part.size, part.fill)],
    "Grayscale": lambda part: [{"step": "grey", "channels": part.num_output_channels}],
    "Normalize": lambda part: [normalize(part.mean, part.std)],
    **dict.fromkeys(["ToTensor", "MaybeToTensor"], lambda part: [_UNIT, _FIRST]),
    **dict.fromkeys(["ToImage", "PILToTensor", "MaybePILToTensor"], lambda part: [_FIRST]),
    **dict.fromkeys(["ToDtype", "ConvertImageDtype"], _of_cast),
}


def _of_plain(plain: PlainImage) -> list[Step]:
    steps: list[Step] = [{"step": "grey", "channels": 1}] if plain.grey else []
    if plain.size is not None:
        steps.append(resize(plain.size, "bilinear"))
    steps.append({"step": "divide", "by": 255 // plain.maximum})
    return steps if plain.channels_last else [*steps, _FIRST]


def _of_processor(settings: dict[str, Any]) -> list[Step]:
    steps = _processor_resize(settings) if settings.get("do_resize") else []
    if settings.get("do_center_crop"):
        steps.append(center_crop([settings["crop_size"][side] for side in ("height", "width")], rounding="down"))
    steps.append({"step": "divide", "by": round(1 / settings["rescale_factor"], 4) if settings["do_rescale"] else 1})
    if settings.get("do_normalize"):
        steps.append(normalize(settings["image_mean"], settings["image_std"]))
    return [*steps, _FIRST]


def _processor_resize(settings: dict[str, Any]) -> list[Step]:
    interpolation = Image.Resampling(settings["resample"]).name.lower()
    size = settings["size"]
    if "shortest_edge" not in size:
        return [resize([size["height"], size["width"]], interpolation)]
    side = size["shortest_edge"]
    if "crop_pct" not in settings:
        return [resize(side, interpolation)]
    if side >= 384:  # ConvNeXt's processor, which ResNets use too, crops only smaller images.
        return [resize([side, side], interpolation)]
    return [resize(int(side / settings["crop_pct"]), interpolation), center_crop(side, rounding="down")]
