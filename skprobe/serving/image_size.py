"""Refuse an image of another size than was calibrated. It reads shapes alone, so it adds nothing to a traced graph."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import torch

from skprobe.messages import warn
from skprobe.provenance import Provenance


@dataclass(frozen=True)
class ImageSize:
    """The shape of one row of the model's image argument, when it was extracted."""

    shape: tuple[int, ...]
    keyword: str
    is_positional: bool
    is_certain: bool  # Otherwise it is the first row's, and later rows may have had others.

    @classmethod
    def recorded(cls, provenance: Provenance, model: torch.nn.Module) -> Self | None:
        """None unless the model's first input was images."""
        if not provenance.inputs:
            return None
        first = provenance.inputs[0]
        shape = tuple(first["shape"])
        if len(shape) != 3 or not {shape[0], shape[-1]} & {1, 3}:
            return None
        first_argument = next(iter(inspect.signature(model.forward).parameters))
        keyword = first["name"] or first_argument
        return cls(shape, keyword, keyword == first_argument, _had_one_size(provenance))

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        images = args[0] if args and self.is_positional else kwargs.get(self.keyword)
        if not isinstance(images, torch.Tensor) or torch.jit.is_tracing():
            return
        if not self.is_certain and torch.compiler.is_compiling():  # A warning would break the graph.
            return
        if tuple(images.shape[1:]) == self.shape:
            return
        found = f"The images have the shape {tuple(images.shape)}"
        if tuple(images.shape) == self.shape:
            raise ValueError(f"{found}, which is one image with no axis of rows. Pass image.unsqueeze(0).")
        remedy = "Prepare them as for the extraction, calibrate at this size, or pass allow_other_sizes=True."
        if self.is_certain:
            raise ValueError(f"{found}, but the calibration holds for the size {self.shape}. {remedy}")
        warn(f"{found}, and the first that were calibrated had the size {self.shape}. If all had: {remedy}")


def _had_one_size(provenance: Provenance) -> bool:
    if provenance.images is not None:
        return bool(provenance.images["one_size"])
    record = provenance.preprocessing or {}
    if record.get("kind") == "image processor":
        return bool(record.get("do_center_crop") or record.get("do_resize"))
    return record.get("kind") in ("timm", "torchvision") or (record.get("kind") == "pixels" and bool(record["size"]))
