"""Turn a decoded image into one row of a model's input, and describe how as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

_PROCESSOR_SETTINGS = {"size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std"}


@dataclass(frozen=True)
class PlainImage:
    """The pixels as floats from 0 to `maximum`, for a model that brings no transform."""

    grey: bool = False
    channels_last: bool = False
    size: tuple[int, int] | None = None  # Height and width.
    maximum: int = 1

    @classmethod
    def suiting(cls, model: nn.Module) -> "PlainImage":
        first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        return cls(grey=first is not None and first.in_channels == 1)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        image = image.convert("L" if self.grey else "RGB")
        if self.size is not None:
            image = image.resize((self.size[1], self.size[0]), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))) / (255 / self.maximum)
        return pixels if self.channels_last else pixels.permute(2, 0, 1).contiguous()

    def describe(self) -> dict[str, Any]:
        return as_json({"kind": "pixels", **asdict(self)})


@dataclass(frozen=True)
class ProcessedImage:
    """An image processor of transformers."""

    processor: Any

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def describe(self) -> dict[str, Any]:
        settings = json.loads(self.processor.to_json_string())
        kept = {k: v for k, v in settings.items() if v is not None and (k in _PROCESSOR_SETTINGS or k[:3] == "do_")}
        return as_json({"kind": "image processor", **kept})


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """As it reads back from a cache, with lists for tuples."""
    return json.loads(json.dumps(settings, sort_keys=True))
