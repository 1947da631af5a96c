"""Transforms: functions from an RGB PIL image to one row of a model's input. All of them pickle."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from skprobe.common.modules import modules_of
from skprobe.images.steps import ImageStep
from skprobe.preprocessing import JSON, as_stored

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

ImageTransform = Callable[[Image.Image], Tensor]

# Pixels stay a PIL image until a step needs an array, which has the shape (height, width, channels).
_Pixels = Image.Image | NDArray[Any]

_PROCESSOR_SETTINGS = {"size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std"}


@dataclass(frozen=True)
class PlainTransform:
    """Gives the pixels as floats from 0 to `maximum`. It is the default for a model that brings no transform."""

    grey: bool = False
    channels_last: bool = False
    size: tuple[int, int] | None = None  # The height and the width.
    maximum: int = 1

    @classmethod
    def for_model(cls, model: nn.Module) -> Self:
        """Return the transform for a torch model, which is grey if the model's first convolution takes one channel."""
        return cls(grey=takes_grey_images(model))

    def __call__(self, image: Image.Image) -> Tensor:
        image = image.convert("L" if self.grey else "RGB")
        if self.size is not None:
            height, width = self.size
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))) / (255 / self.maximum)
        return pixels if self.channels_last else pixels.permute(2, 0, 1).contiguous()

    def record(self) -> JSON:
        """Return the settings, as provenance stores them."""
        return as_stored({"kind": "pixels", **asdict(self)})


def takes_grey_images(model: nn.Module) -> bool:
    """Tell whether the first convolution of a model takes one channel."""
    first = next((module for module in modules_of(model) if isinstance(module, nn.Conv2d)), None)
    return first is not None and first.in_channels == 1


@dataclass(frozen=True)
class ProcessorTransform:
    """Calls an image processor of transformers."""

    processor: "BaseImageProcessor"

    def __call__(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def record(self) -> JSON:
        """Return the processor's settings that change the pixels, as provenance stores them."""
        record = {"kind": "image processor"}
        for name, value in json.loads(self.processor.to_json_string()).items():
            if value is not None and (name in _PROCESSOR_SETTINGS or name.startswith("do_")):
                record[name] = value
        return as_stored(record)


@dataclass(frozen=True)
class UserTransform:
    """Calls the user's own function, which may return a numpy array or a subclass of Tensor."""

    own: Callable[[Image.Image], object]

    def __call__(self, image: Image.Image) -> Tensor:
        row = self.own(image)
        if isinstance(row, Tensor):
            return row.as_subclass(Tensor)
        if isinstance(row, np.ndarray):
            return torch.tensor(row.copy())  # torch does not take the negative strides of a flipped array.
        raise TypeError(f"it returned {type(row).__name__}")

    @property
    def __wrapped__(self) -> Callable[[Image.Image], object]:
        return self.own


@dataclass(frozen=True)
class MissingTransform:
    """Stands for an image processor that could not be loaded. It raises `message` if it is given an image."""

    message: str

    def __call__(self, image: Image.Image) -> NoReturn:
        raise ValueError(self.message)


@dataclass(frozen=True)
class StepsTransform:
    """Carries out a list of steps."""

    steps: list[ImageStep]

    def __call__(self, image: Image.Image) -> Tensor:
        pixels: _Pixels = image
        for step in self.steps:
            pixels = _apply(step, pixels)
        return torch.from_numpy(np.array(_as_array(pixels), order="C"))


def _apply(step: ImageStep, pixels: _Pixels) -> _Pixels:
    match step["step"]:
        case "grey":
            image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
            return image.convert("L").convert("L" if step["channels"] == 1 else "RGB")
        case "resize" | "resize_shorter_side" | "resize_to_cover" | "resize_to_fit":
            return _resize(step, pixels)
        case "center_crop":
            return _center_crop(step, _as_array(pixels))
        case "divide":
            return _as_array(pixels).astype(np.float32) / np.float32(step["by"])
        case "normalize":
            return (_as_array(pixels) - np.array(step["mean"], np.float32)) / np.array(step["std"], np.float32)
        case "channels_first":
            return _as_array(pixels).transpose(2, 0, 1)
    raise ValueError(f"The image step {step['step']!r} is not known to this version of skprobe. Upgrade skprobe.")


def _as_array(pixels: _Pixels) -> NDArray[Any]:
    return np.atleast_3d(np.asarray(pixels))


def _resize(step: ImageStep, pixels: _Pixels) -> _Pixels:
    resampling = Image.Resampling[step["interpolation"].upper()]
    if isinstance(pixels, Image.Image):
        height, width = size_after_resize(step, pixels.height, pixels.width)
        return pixels.resize((width, height), resampling)
    # Pillow has no mode for several channels of floats, so an array is resized one channel at a time.
    height, width = size_after_resize(step, pixels.shape[0], pixels.shape[1])
    channels = [Image.fromarray(channel) for channel in pixels.transpose(2, 0, 1)]
    return np.dstack([np.asarray(channel.resize((width, height), resampling)) for channel in channels])


def size_after_resize(step: ImageStep, height: int, width: int) -> tuple[int, int]:
    """Return the height and the width that a resizing step gives to an image of this size."""
    if step["step"] == "resize":
        return step["height"], step["width"]
    if step["step"] == "resize_shorter_side":
        shorter = min(height, width)
        return step["size"] * height // shorter, step["size"] * width // shorter
    ratios = (height / step["height"], width / step["width"])
    ratio = min(ratios) if step["step"] == "resize_to_cover" else max(ratios)
    return round(height / ratio), round(width / ratio)


def _center_crop(step: ImageStep, pixels: NDArray[Any]) -> NDArray[Any]:
    pixels = _pad_to(pixels, step["height"], step["width"], step["fill"])
    top = crop_start(step, pixels.shape[0], step["height"])
    left = crop_start(step, pixels.shape[1], step["width"])
    return pixels[top : top + step["height"], left : left + step["width"]]


def crop_start(step: ImageStep, length: int, kept: int) -> int:
    """Return where a centre crop of `kept` pixels starts on a side of this length. It is negative if it pads."""
    if length < kept:
        return -((kept - length) // 2)
    margin = (length - kept) / 2
    return int(margin) if step["rounding"] == "down" else round(margin)


def _pad_to(pixels: NDArray[Any], min_height: int, min_width: int, fill: int | list[int]) -> NDArray[Any]:
    """Return the pixels in the centre of a canvas that is at least this large."""
    height, width, channels = pixels.shape
    if height >= min_height and width >= min_width:
        return pixels
    canvas = np.full((max(height, min_height), max(width, min_width), channels), fill, pixels.dtype)
    top = (canvas.shape[0] - height) // 2
    left = (canvas.shape[1] - width) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas
