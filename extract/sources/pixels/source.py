"""`PixelSource`, which prepares each image, moves its mask in the same way, and samples its pixels."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from extract.options import BATCH_SIZE, POSITIONS, Options
from extract.sources.base import Batch, KnownClasses, Positions
from extract.sources.groups import stored_item_groups
from extract.sources.images import is_raw_image_array
from extract.sources.pixels.examples import Example, Examples
from extract.sources.pixels.labels import MaskLabels
from extract.sources.workers import IndexedSource, count_workers
from skprobe.common.arrays import as_numpy
from skprobe.images.decoding import as_shown, is_image_in_memory, orientation_of, read_image, why_unreadable
from skprobe.images.geometry import Geometry, GeometryFinder, Size, size_of
from skprobe.images.masks import Mask, MaskError, read_mask
from skprobe.images.preprocessor import pixels_keyword, require_image_preprocessor
from skprobe.messages import option, warn
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.reading import Parts

_PIXELS_PER_PASS = BATCH_SIZE * 128**2  # A segmentation network keeps maps that are far larger than a classifier's.
_N_CHECKED_FIRST = 8  # So many inputs, from all over the data, are checked before the network runs on any.


class _UnreadableError(ValueError):
    """A file is missing or damaged. `skip_bad` leaves out its input."""


@dataclass(frozen=True)
class _Sample:
    """One prepared image, and the pixels of it that become rows."""

    pixels: Tensor
    size: Size
    positions: NDArray[np.int64]  # Their rows and columns, in the shape (n_rows, 2).
    labels: NDArray[np.int64] | None
    present: list[int]  # The labels of all its pixels, each once. They are listed only if `keep_classes` needs them.


class PixelSource(IndexedSource):
    """Images with their masks. Each image gives a row for each pixel of a uniform sample of its labelled pixels.

    The sample depends only on the seed, the image's number and its mask. `used` names the parts of the data.
    """

    has_positions = True

    def __init__(
        self,
        examples: Examples,
        used: dict[str, Parts],
        model: LoadedModel,
        options: Options,
        row_ids: Sequence[str] | None = None,
    ) -> None:
        if len(examples) == 0:
            raise ValueError("The data is empty: it has no images. Check the path or the arrays.")
        self._examples = examples
        self._seed = options.seed
        self._skip_bad = options.skip_bad
        self._n_positions = options.positions or POSITIONS
        self._lists_present = isinstance(options.keep_classes, str) and options.keep_classes == "present"
        self._keyword = pixels_keyword(model.module)
        self._classes: KnownClasses | None = None
        self._workers = count_workers(options) if examples.are_files or options.workers is not None else 0
        self.n_rows = len(examples)
        self.max_positions = self.n_rows * self._n_positions
        self.identity = examples.digest()
        self.has_item_groups = examples.has_groups
        self.row_ids = None if row_ids is None else np.array(row_ids, str)
        # This holds for files without `skip_bad` too, so that adding the option resumes a run that a file stopped.
        self.may_skip = examples.are_files or options.skip_bad

        first_image = examples[0].image
        are_raw = isinstance(first_image, str | os.PathLike) or is_image_in_memory(first_image)
        are_raw = are_raw or is_raw_image_array(first_image, model)
        self._preprocessor = require_image_preprocessor(model.preprocessor) if are_raw else None
        if self._preprocessor is not None:
            self._find_geometry = GeometryFinder(self._preprocessor)
            self.preprocessing = self._preprocessor.record

        self._mask_labels = MaskLabels.chosen(model, options, are_raw)
        self.used = dict(used)
        if examples.has_masks:
            self.masks = self._mask_labels.record(are_raw)
            self.used["labels"] = Parts(None, self._mask_labels.described())
        self.used["pixels"] = Parts(None, [f"{self._n_positions:,} of each image", f"drawn with seed {self._seed}"])
        self.batch_size = self._images_per_pass()

    def check_labels(self, classes: KnownClasses) -> None:
        self._classes = classes
        numbers = np.unique(np.linspace(0, self.n_rows - 1, _N_CHECKED_FIRST, dtype=int)).tolist()
        self._read(numbers)

    def warn_if_random(self) -> None:
        """Warn if a Dataset gives other pixels each time, which a transform for training does."""
        with torch.random.fork_rng(devices=[]):
            first, *repeats = (as_numpy(self._examples[0].image).tobytes() for _ in range(_N_CHECKED_FIRST))
        if any(repeat != first for repeat in repeats):
            warn(
                "The Dataset gives another image each time that its first item is read. If its transform flips or "
                "crops the image alone, the mask no longer fits. Use the transform for evaluation."
            )

    def paths_of(self, row_ids: list[str]) -> list[str]:
        return [f"image {number}" for number in row_ids] if self.row_ids is None else row_ids

    def _images_per_pass(self) -> int:
        """Return how many images of the first one's size make a forward pass."""
        for number in range(self.n_rows):
            try:
                height, width = self._sample(number, self._examples[number]).size
            except _UnreadableError:  # The run reports it.
                continue
            return min(max(_PIXELS_PER_PASS // (height * width), 1), BATCH_SIZE)
        return BATCH_SIZE

    def _read(self, rows: Sequence[int]) -> Batch:
        samples = {}
        skipped = {}
        groups = []
        for index, number in enumerate(rows):
            example = self._examples[number]
            groups.append(example.group.item() if isinstance(example.group, Tensor) else example.group)
            try:
                samples[index] = self._sample(number, example)
            except _UnreadableError as error:
                if not self._skip_bad:
                    fix = f"Replace it, or leave such images out with {option('skip_bad', True)}."
                    raise ValueError(f"{error}. {fix}") from error
                skipped[index] = str(error)

        batch = self._batch_of(samples, len(rows))
        batch.skipped = skipped
        if self.has_item_groups:
            batch.groups = stored_item_groups(groups)
        return batch

    def _batch_of(self, samples: dict[int, _Sample], n_inputs: int) -> Batch:
        """Return the batch of these samples, which are keyed by their index in it. Each shape has a pass of its own."""
        by_shape = defaultdict(list)
        for index, sample in samples.items():
            by_shape[sample.pixels.shape].append(index)
        passes = [self._inputs([samples[index].pixels for index in indices]) for indices in by_shape.values()]
        in_order_of_passes = [index for indices in by_shape.values() for index in indices]

        counts = [len(sample.positions) for sample in samples.values()]
        places = np.concatenate([np.empty((0, 2), np.int64), *(sample.positions for sample in samples.values())])
        sizes = np.array([sample.size for sample in samples.values()], np.int64).reshape(-1, 2)
        positions = Positions(
            n_inputs,
            input_indices=np.array(list(samples), np.int64).repeat(counts),
            in_input=places,
            pass_indices=np.argsort(in_order_of_passes).repeat(counts),
            in_pass=places,
            sizes=sizes.repeat(counts, axis=0),
        )
        labels = None
        if self._examples.has_masks:
            of_samples = [sample.labels for sample in samples.values() if sample.labels is not None]
            labels = np.concatenate([np.empty(0, np.int64), *of_samples])
        batch = Batch(passes[0] if passes else None, labels, later=passes[1:], positions=positions)
        batch.unsampled_labels = np.array([label for sample in samples.values() for label in sample.present], np.int64)
        return batch

    def _inputs(self, images: list[Tensor]) -> Inputs:
        pixels = torch.stack(images)
        return Inputs((pixels,)) if self._keyword is None else Inputs((), {self._keyword: pixels})

    def _sample(self, number: int, example: Example) -> _Sample:
        name = self._name_of(number, example)
        pixels, geometry, orientation = self._prepared(example.image, name)
        is_candidate = geometry.is_image
        mask = None
        if self._examples.has_masks:
            mask = geometry.applied(self._mask(example.mask, geometry.image_size, orientation, name))
            is_candidate &= self._mask_labels.is_labelled(mask)

        candidates = np.flatnonzero(is_candidate)
        random = np.random.default_rng([self._seed, number])
        chosen = np.sort(random.choice(candidates, min(self._n_positions, len(candidates)), replace=False))
        rows, columns = np.unravel_index(chosen, geometry.size)
        labels = None if mask is None else self._mask_labels.labels(mask[rows, columns])
        present = []
        if mask is not None and self._lists_present:
            present = self._mask_labels.labels(np.unique(mask[is_candidate])).tolist()
        return _Sample(pixels, geometry.size, np.column_stack([rows, columns]), labels, present)

    def _prepared(self, image: object, name: str) -> tuple[Tensor, Geometry, int]:
        """Return an image as the model takes it, where that moved its pixels, and its EXIF orientation."""
        if self._preprocessor is None:
            values = as_numpy(image)
            if values.dtype.kind not in "biuf" or values.ndim not in (2, 3):
                raise ValueError(
                    f"The image {name} has the shape {values.shape} and the type {values.dtype}. Give each image as "
                    "numbers of the shape (channels, height, width), or give all as files or PIL images. Put a "
                    "single image in a list."
                )
            return torch.from_numpy(values.copy()), Geometry.unchanged(size_of(values.shape)), 1
        try:
            upright, orientation = read_image(image, _with_orientation)
        except MemoryError:
            raise  # This is no fault of the image's, so the image is not skipped.
        except Exception as error:  # Pillow's decoders raise many kinds of error.
            raise _UnreadableError(f"The image {name} cannot be read: {why_unreadable(error)}") from error
        pixels = self._preprocessor.transform(upright)
        geometry = self._find_geometry((upright.height, upright.width))
        if size_of(tuple(pixels.shape)) != geometry.size:
            raise ValueError(
                f"The transform gives the image {name} another size than other images of its size, so a mask cannot "
                "follow it. Give a Dataset that prepares each image and its mask together."
            )
        return pixels, geometry, orientation

    def _mask(self, given: object, size: Size, orientation: int, name: str) -> Mask:
        subject = f"The mask of the image {name}"
        if isinstance(given, str | os.PathLike):
            subject = f"The mask {given}, of the image {name},"
        try:
            mask = read_mask(given, size, orientation)
            if self._classes is not None:
                self._mask_labels.check(mask, self._classes)
        except MaskError as error:
            raise ValueError(f"{subject} {error}") from None
        except MemoryError:
            raise
        except Exception as error:
            raise _UnreadableError(f"{subject} cannot be read: {why_unreadable(error)}") from error
        return mask

    def _name_of(self, number: int, example: Example) -> str:
        """Return the words that follow "The image" in a message about this input."""
        if isinstance(example.image, str | os.PathLike):
            return os.fspath(example.image)
        return f"at index {number}" if self.row_ids is None else f"{self.row_ids[number]} (at index {number})"


def _with_orientation(image: Image.Image) -> tuple[Image.Image, int]:
    return as_shown(image), orientation_of(image)
