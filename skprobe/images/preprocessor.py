"""The preprocessor of images, which decodes each image of a batch, transforms it, and stacks the rows."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skprobe.common.extras import is_instance
from skprobe.images.decoding import CHANNEL_COUNTS, check_some_are_images, to_rgb_image, why_unreadable
from skprobe.images.steps import ImageStep, describe_steps, size_after
from skprobe.images.transforms import ImageTransform, MissingTransform, ProcessorTransform
from skprobe.images.translation import common_shape, steps_of, trial_outputs
from skprobe.messages import listing
from skprobe.preprocessing import JSON, Arguments, Preprocessor

if TYPE_CHECKING:
    from transformers import BaseImageProcessor


@dataclass
class ImagePreprocessor(Preprocessor):
    """Prepares images that are given as paths, encoded bytes, PIL images or arrays of uint8."""

    transform: ImageTransform  # It turns one RGB PIL image into one row of the input.
    record: JSON | None = None
    keyword: str | None = None  # The model's argument that takes the pixels, or None to pass them by position.
    is_from_user: bool = False  # Whether the user gave or trained with it, so that it is not just a model's default.
    # Whether arrays of uint8 go to the model as they are. This is so if nothing is known of the model's input.
    passes_uint8: bool = False
    # The warning for a model that does not show what range of pixels it takes. It is dropped if the user says.
    range_warning: str | None = None
    set_by: list[str] = field(default_factory=list)  # The options and records that changed the model's default.
    warnings: list[str] = field(default_factory=list)
    # Whether the model's masks have 0 for pixels with no label, and count the classes from 1, as those of ADE20K do.
    reduces_labels: bool = False

    @classmethod
    def from_processor(cls, processor: "BaseImageProcessor", model: nn.Module, *, is_from_user: bool = False) -> Self:
        """Return the preprocessor that calls an image processor of transformers for `model`."""
        transform = ProcessorTransform(processor)
        reduces_labels = bool(getattr(processor, "do_reduce_labels", False))
        return cls(transform, transform.record(), pixels_keyword(model), is_from_user, reduces_labels=reduces_labels)

    @classmethod
    def missing(cls, message: str, model: nn.Module) -> Self:
        """Return a stand-in for an image processor that could not be loaded. It raises `message` if it is used."""
        return cls(MissingTransform(message), None, pixels_keyword(model))

    def prepare(self, rows: Sequence[Any]) -> Arguments:
        """Return the model's arguments for these images. Raise an error if any of them cannot be read."""
        arguments, unreadable = self.prepare_readable(rows, range(len(rows)))
        if unreadable:
            first = min(unreadable)
            name = "An image of the data"
            if isinstance(rows[first], str | os.PathLike):
                check_some_are_images([str(row) for row in rows])
                name = f"The image {rows[first]}"
            raise ValueError(f"{name} cannot be read: {unreadable[first]}. Replace it, or drop its row.")
        assert arguments is not None
        return arguments

    def prepare_readable(
        self, images: Sequence[Any] | NDArray[np.uint8], rows: Iterable[int]
    ) -> tuple[Arguments | None, dict[int, str]]:
        """Prepare the images in these rows, and skip those that cannot be read.

        Return the model's arguments, or None if no image could be read. Also return why each skipped image could not
        be read, keyed by its position in `rows`. The images are looked up here, because a lazy sequence decodes
        an image, and may fail, when it is indexed.
        """
        prepared = []
        unreadable = {}
        for position, row in enumerate(rows):
            try:
                image = to_rgb_image(images[row])
            except MemoryError:
                raise  # This is no fault of the image's, so the image is not skipped.
            except Exception as error:  # Pillow's decoders raise many kinds of error.
                unreadable[position] = why_unreadable(error)
            else:
                prepared.append(self.transform(image))
        if not prepared:
            return None, unreadable
        return self.stack(prepared), unreadable

    def stack(self, rows: list[Tensor]) -> Arguments:
        """Return the model's arguments for images that the transform has prepared."""
        shapes = sorted({tuple(row.shape) for row in rows})
        if len(shapes) > 1:
            raise ValueError(
                f"The preprocessing gives images of several shapes: {listing(shapes)}. Make it resize them to one size."
            )
        pixels = torch.stack(rows)
        if self.keyword is None:
            return Arguments((pixels,), {})
        return Arguments((), {self.keyword: pixels})

    @cached_property
    def steps(self) -> list[ImageStep] | None:
        """What the transform does, as a list of steps. It is None if the transform is opaque or missing."""
        return None if self.record is None else steps_of(self.transform)

    @property
    def description(self) -> str:
        if self.steps is None:
            return super().description
        return f"images are {describe_steps(self.steps)}"

    def gives_one_size(self) -> bool:
        """Tell whether images of every size come out in the same shape."""
        if self.steps is not None:
            return size_after(self.steps) is not None
        return common_shape(trial_outputs(self.transform)) is not None

    def is_raw_array(self, row: object) -> bool:
        """Tell whether a row is an image as an array of uint8, which still needs this preprocessor."""
        if not isinstance(row, np.ndarray | Tensor) or row.dtype not in (np.dtype(np.uint8), torch.uint8):
            return False
        if self.passes_uint8 or self._may_have_made(row):
            return False
        if row.ndim == 3:  # Exactly one of the outer axes must look like channels.
            return (row.shape[0] in CHANNEL_COUNTS) != (row.shape[-1] in CHANNEL_COUNTS)
        return row.ndim == 2

    def _may_have_made(self, row: np.ndarray | Tensor) -> bool:
        """Tell whether the user's own transform gives rows of this shape, with values that reach towards 255."""
        record = self.record or {}
        return record.get("shape") == list(row.shape) and record["range"][-1] > 127


def require_image_preprocessor(preprocessor: Preprocessor | None) -> ImagePreprocessor:
    """Return a model's preprocessor, for data that is images. Refuse a model that takes no images."""
    if isinstance(preprocessor, ImagePreprocessor):
        return preprocessor
    raise ValueError(
        "The data is images, but the model has no image preprocessing of its own. Name an image model (timm:NAME, "
        "torchvision:NAME or hf:NAME), or give a Dataset that makes the model's inputs."
    )


def pixels_keyword(model: nn.Module) -> str | None:
    """Return "pixel_values" for an image model of transformers. Other models take their images by position."""
    inner: Any = model
    if is_instance(inner, "peft", "PeftModel"):
        inner = inner.get_base_model()
    if is_instance(inner, "transformers.modeling_utils", "PreTrainedModel") and inner.main_input_name == "pixel_values":
        return "pixel_values"
    return None
