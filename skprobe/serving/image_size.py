"""Warn about images of another size than was calibrated. Only shapes are read, which adds nothing to a graph."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from skprobe.messages import warn
from skprobe.provenance import Provenance

_CHANNEL_COUNTS = (1, 3)  # Grey and colour.


@dataclass(frozen=True)
class ImageSize:
    """The shape that one image had at extraction, and how the model takes its images."""

    shape: tuple[int, ...]
    keyword: str  # The name of the argument that takes the images.
    is_positional: bool  # Whether that argument is the first, and so may also be passed by position.
    is_certain: bool  # Whether all images are known to have had this shape. If not, it is the first image's.

    @classmethod
    def recorded(cls, provenance: Provenance, model: torch.nn.Module) -> Self | None:
        """Return the size that the extraction recorded, or None if the model's first input was not images."""
        if not provenance.inputs:
            return None
        first_input = provenance.inputs[0]
        shape = tuple(first_input["shape"])
        is_image = len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[-1] in _CHANNEL_COUNTS)
        if not is_image:
            return None
        first_argument = next(iter(inspect.signature(model.forward).parameters))
        keyword = first_input["name"] or first_argument
        return cls(shape, keyword, is_positional=keyword == first_argument, is_certain=_had_one_size(provenance))

    def warn_if_different(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Warn if the images among these arguments of the model have another shape."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # A warning would break the graph.
            return
        images = args[0] if args and self.is_positional else kwargs.get(self.keyword)
        if not isinstance(images, torch.Tensor) or tuple(images.shape[1:]) == self.shape:
            return
        found = f"The images have the shape {tuple(images.shape)}"
        if tuple(images.shape) == self.shape:
            warn(f"{found}, which is one image with no axis of rows. Pass image.unsqueeze(0).")
            return
        calibrated = "the images that were calibrated" if self.is_certain else "the first that were calibrated"
        warn(
            f"{found}, but {calibrated} had the size {self.shape}. The calibration may not hold at another size. "
            "Prepare the images as for the extraction, calibrate at this size, or pass allow_other_sizes=True."
        )


def _had_one_size(provenance: Provenance) -> bool:
    """Tell whether all extracted images are known to have had one size."""
    if provenance.images is not None:
        return bool(provenance.images["one_size"])
    # Version 0.1 did not record this, but the preprocessing shows whether it resized every image.
    record = provenance.preprocessing or {}
    kind = record.get("kind")
    if kind == "image processor":
        return bool(record.get("do_center_crop") or record.get("do_resize"))
    if kind == "pixels":
        return bool(record["size"])
    return kind in ("timm", "torchvision")
