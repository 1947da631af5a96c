"""Find the steps of a transform of torchvision, timm or transformers, and compare transforms on trial images.

A transform whose steps cannot be found is called opaque.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from skprobe.images.steps import ImageStep, canonical, center_crop, channels_first, divide, grey, normalize, resize
from skprobe.images.transforms import PlainTransform, ProcessorTransform, StepsTransform
from skprobe.preprocessing import JSON, as_stored

TrialOutputs = list[NDArray[np.float64]]

_TRIAL_SIZES = ((83, 60), (47, 71), (334, 301))  # These are wide, tall and large, with odd margins to round.

# How far two transforms may differ, in grey levels out of 255. torch resizes 8-bit tensors with other roundings than
# Pillow does. Those errors are small and cancel out, so their mean with its sign is smaller still.
_MAX_WORST_ERROR = 2.1
_MAX_MEAN_ERROR = 0.4
_MAX_BIAS = 0.1


def steps_of(transform: Callable[[Image.Image], Any]) -> list[ImageStep] | None:
    """Return the steps of a transform, or None if it is opaque.

    The steps are returned only if they give the same pixels as the transform on the trial images.
    """
    if isinstance(transform, StepsTransform):
        return transform.steps
    try:
        steps = as_stored({"steps": canonical(_translate(transform))})["steps"]
    except (LookupError, AttributeError, TypeError, ValueError):  # It has a part or a setting that no step matches.
        return None
    if not outputs_agree(trial_outputs(transform), trial_outputs(StepsTransform(steps))):
        return None
    return steps


def trial_outputs(transform: Callable[[Image.Image], Any]) -> TrialOutputs | None:
    """Return what a transform makes of three images of noise, a black image and a white image.

    The result is None if the transform fails on them, or if it draws random numbers from torch.
    """
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _TRIAL_SIZES]
    images += [Image.new("RGB", _TRIAL_SIZES[0], colour) for colour in ("black", "white")]
    with torch.random.fork_rng(devices=[]):
        random_state = torch.get_rng_state()
        try:
            outputs = [torch.as_tensor(transform(image)).double().numpy() for image in images]
        except Exception:  # It may be the user's code, which need not take images of every size.
            return None
        is_random = not torch.equal(random_state, torch.get_rng_state())
    return None if is_random else outputs


def common_shape(outputs: TrialOutputs | None) -> tuple[int, ...] | None:
    """Return the shape that all of a transform's trial outputs have, or None if they have no single shape."""
    shapes = {output.shape for output in outputs or ()}
    return shapes.pop() if len(shapes) == 1 else None


def outputs_agree(first: TrialOutputs | None, second: TrialOutputs | None) -> bool:
    """Tell whether the trial outputs of two transforms are the same, apart from rounding."""
    if first is None or second is None:
        return False
    *_, black, white = first
    grey_level = np.abs(white - black).max() / 255
    for one, other in zip(first, second, strict=True):
        if one.shape != other.shape:
            return False
        errors = one - other
        is_close = (
            np.abs(errors).max() <= _MAX_WORST_ERROR * grey_level
            and np.abs(errors).mean() <= _MAX_MEAN_ERROR * grey_level
            and abs(errors.mean()) <= _MAX_BIAS * grey_level
        )
        if not is_close:
            return False
    return True


def _translate(transform: Any) -> list[ImageStep]:
    """Return the steps that a transform's classes and settings stand for. Raise LookupError for an unknown part."""
    transform = inspect.unwrap(transform)
    if isinstance(transform, PlainTransform):
        return _translate_plain(transform)
    if isinstance(transform, ProcessorTransform):
        return _translate_processor(transform.record())
    library = type(transform).__module__.partition(".")[0]
    if library not in ("torch", "torchvision", "timm"):
        raise LookupError(transform)
    # Classes are matched by name, which covers both versions of torchvision's transforms and imports neither.
    match type(transform).__name__:
        case "Compose" | "Sequential":
            parts = getattr(transform, "transforms", transform)
            return [step for part in parts for step in _translate(part)]
        case "ImageClassification":  # This is the preset that comes with torchvision's weights.
            return [
                resize(transform.resize_size, _interpolation(transform)),
                center_crop(transform.crop_size),
                divide(255),
                normalize(transform.mean, transform.std),
                channels_first(),
            ]
        case "SemanticSegmentation":  # This preset has no crop.
            resizing = [resize(transform.resize_size, _interpolation(transform))] if transform.resize_size else []
            return [*resizing, divide(255), normalize(transform.mean, transform.std), channels_first()]
        case "Resize" if transform.max_size is None:
            return [resize(transform.size, _interpolation(transform))]
        case "ResizeKeepRatio":
            name = {0: "resize_to_cover", 1: "resize_to_fit"}[transform.longest]
            return [resize(transform.size, _interpolation(transform), name)]
        case "CenterCrop":
            return [center_crop(transform.size)]
        case "CenterCropOrPad":
            return [center_crop(transform.size, transform.fill)]
        case "Grayscale":
            return [grey(transform.num_output_channels)]
        case "Normalize":
            return [normalize(transform.mean, transform.std)]
        case "ToTensor" | "MaybeToTensor":
            return [divide(255), channels_first()]
        case "ToImage" | "PILToTensor" | "MaybePILToTensor":
            return [channels_first()]
        case "ToDtype" | "ConvertImageDtype" if transform.dtype == torch.float32:
            return [divide(255 if getattr(transform, "scale", True) else 1)]
        case "ToDtype" | "ConvertImageDtype" | "RGB" | "Identity" | "ToPureTensor":
            return []
    raise LookupError(transform)


def _interpolation(transform: Any) -> str:
    """Return the name of a transform's interpolation, which it may hold as an enum, a name or Pillow's number."""
    mode = getattr(transform.interpolation, "value", transform.interpolation)
    return mode if isinstance(mode, str) else Image.Resampling(mode).name.lower()


def _translate_plain(plain: PlainTransform) -> list[ImageStep]:
    steps = []
    if plain.grey:
        steps.append(grey(1))
    if plain.size is not None:
        steps.append(resize(plain.size, "bilinear"))
    steps.append(divide(255 // plain.maximum))
    if not plain.channels_last:
        steps.append(channels_first())
    return steps


def _translate_processor(settings: JSON) -> list[ImageStep]:
    """Return the steps for the settings of an image processor of transformers."""
    steps = []
    if settings.get("do_resize"):
        steps += _translate_processor_resize(settings)
    if settings.get("do_center_crop"):
        size = settings["crop_size"]
        steps.append(center_crop([size["height"], size["width"]], rounding="down"))
    steps.append(divide(round(1 / settings["rescale_factor"], 4) if settings["do_rescale"] else 1))
    if settings.get("do_normalize"):
        steps.append(normalize(settings["image_mean"], settings["image_std"]))
    return [*steps, channels_first()]


def _translate_processor_resize(settings: JSON) -> list[ImageStep]:
    interpolation = Image.Resampling(settings["resample"]).name.lower()
    size = settings["size"]
    if "shortest_edge" not in size:
        return [resize([size["height"], size["width"]], interpolation)]
    side = size["shortest_edge"]
    if "crop_pct" not in settings:
        return [resize(side, interpolation)]
    if side >= 384:  # ConvNeXt's processor, which ResNets use too, crops only for smaller sizes.
        return [resize([side, side], interpolation)]
    return [resize(int(side / settings["crop_pct"]), interpolation), center_crop(side, rounding="down")]
