"""The pipeline that `calibrated_pipeline` returns for a segmentation network. It gives maps of an image's own size."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from skprobe.common.arrays import as_numpy
from skprobe.images.decoding import is_image_in_memory, to_rgb_image, why_unreadable
from skprobe.images.geometry import Geometry, GeometryFinder, size_of
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import option
from skprobe.network.inputs import Inputs
from skprobe.network.placement import device_of
from skprobe.serving.devices import move_to
from skprobe.serving.model import CalibratedModel, named_outputs

Maps = dict[str, np.ndarray]

# What a map has where a crop kept the image from the model, for each kind of dtype.
_UNSEEN = {"i": -1, "f": np.nan, "b": False}


class SegmentationPipeline:
    """Gives each pixel of an image its class and a calibrated probability.

    The result for an image is a dict of arrays that have the upright image's height and width. "labels" holds the
    index of each pixel's class in `class_names`, and "confidence" that class's probability. A policy adds its
    decisions, such as "flag". One that has a value for each class has the shape (n_classes, height, width).

    Pixels that the preprocessing crops away have the label -1, the confidence NaN, and False for each decision.
    `knows_preprocessing` is False if the calibrated images were tensors, and nothing says how they were made.
    """

    def __init__(
        self,
        served: CalibratedModel,
        preprocessor: ImagePreprocessor,
        knows_preprocessing: bool,
        *,
        device: torch.device | str | int | None = None,
        batch_size: int = 1,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"{option('batch_size')} must be at least 1; got {batch_size!r}.")
        move_to(served, device)
        self.model = served
        self.class_names = served.class_names
        self._preprocessor = preprocessor
        self._knows_preprocessing = knows_preprocessing
        self._find_geometry = GeometryFinder(preprocessor)
        self._batch_size = batch_size

    def __call__(self, images: object, *, probabilities: bool = False) -> Maps | list[Maps]:
        """Return the maps of one image, or a list with those of each of several.

        An image is a path, encoded bytes, a PIL image, or an array as extraction takes it. With `probabilities`, the
        result also has that entry, of the shape (n_classes, height, width).
        """
        is_one_image = isinstance(images, str | os.PathLike) or is_image_in_memory(images)
        is_one_array = getattr(images, "ndim", None) in (2, 3)
        if is_one_image or is_one_array or not isinstance(images, Iterable):
            return next(self._segmented([images], probabilities))
        return list(self._segmented(images, probabilities))

    def _segmented(self, images: Iterable[object], probabilities: bool) -> Iterator[Maps]:
        """Yield each image's maps. Neighbouring images of one shape share a forward pass."""
        prepared = (self._prepared(number, image) for number, image in enumerate(images))
        for _, of_one_shape in groupby(prepared, key=lambda pair: pair[0].shape):
            while batch := list(islice(of_one_shape, self._batch_size)):
                outputs = self._outputs([pixels for pixels, _ in batch], probabilities)
                for index, (_, geometry) in enumerate(batch):
                    yield {
                        name: geometry.undone(maps[index], _UNSEEN[maps.dtype.kind]) for name, maps in outputs.items()
                    }

    def _prepared(self, number: int, image: object) -> tuple[Tensor, Geometry]:
        """Return an image as the model takes it, and where that moved its pixels."""
        if isinstance(image, np.ndarray | Tensor) and not self._preprocessor.is_raw_array(image):
            return torch.from_numpy(as_numpy(image).copy()), Geometry.unchanged(size_of(tuple(image.shape)))
        if not self._knows_preprocessing:
            raise ValueError(
                "The calibrator was fitted on tensors that you prepared. Give such tensors here too, or pass the "
                f"function that makes one from a PIL image as {option('transform')}."
            )
        try:
            upright = to_rgb_image(image)
        except (OSError, ValueError, SyntaxError) as error:
            name = image if isinstance(image, str | os.PathLike) else f"at index {number}"
            raise ValueError(f"The image {name} cannot be read: {why_unreadable(error)}. Replace it.") from error
        return self._preprocessor.transform(upright), self._find_geometry((upright.height, upright.width))

    @torch.no_grad()
    def _outputs(self, images: list[Tensor], with_probabilities: bool) -> Maps:
        """Return the maps of a batch, in the size of the model's input."""
        inputs = Inputs(*self._preprocessor.stack(images)).suited_to(self.model, device_of(self.model))
        decisions = named_outputs(self.model(*inputs.args, **inputs.kwargs))
        probabilities = decisions.pop("logits").softmax(dim=1)
        confidence, labels = probabilities.max(dim=1)
        outputs = {"labels": labels, "confidence": confidence, **decisions}
        if with_probabilities:
            outputs["probabilities"] = probabilities
        return {name: as_numpy(maps) for name, maps in outputs.items()}
