"""The source for augment="mirror", in which each image is followed by its left-right mirror, in the same group."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from extract.sources.base import Batch, Source
from skprobe.common.modules import modules_of
from skprobe.messages import option
from skprobe.network.inputs import Inputs
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading import LoadedModel
from skprobe.reading import Parts

_SUFFIX = "#mirror"  # The row id of a mirrored image is its original's, with this added.
_USUAL_CHANNELS = (1, 2, 3, 4)  # An image is grey or RGB, with or without alpha.
_STREAM_ID_DTYPE = f"S{len(str(2**63)) + len(_SUFFIX)}"  # A stream's length is unknown, so allow for any row index.


class MirroredSource(Source):
    """Row 2i is row i of `originals`, and row 2i + 1 is its mirror.

    A batch holds whole pairs, so its start, its stop and its size must be even.
    """

    rows_per_input = 2

    def __init__(self, originals: Source, model: LoadedModel) -> None:
        self.originals = originals
        self._model = model
        self.labels_from_files = originals.labels_from_files
        self.label_names = originals.label_names
        self.may_ignore_label_names = originals.may_ignore_label_names
        self.batch_size = originals.batch_size
        self.preprocessing = originals.preprocessing
        self.identity = originals.identity
        self.may_skip = originals.may_skip
        self.used = {"groups": Parts(None, ["each image with its mirror"]), **originals.used}
        self.has_item_groups = originals.has_item_groups
        self.left_out = originals.left_out
        self.groups = None if originals.groups is None else originals.groups.repeat(2)
        self.labels = None if originals.labels is None else originals.labels.repeat(2, axis=0)
        if originals.n_rows is not None:
            indices = np.arange(originals.n_rows)
            row_ids = indices if originals.row_ids is None else originals.row_ids
            self.n_rows = 2 * originals.n_rows
            self.row_ids = _paired_ids(row_ids)
            if self.groups is None:
                self.groups = indices.repeat(2)  # Groups that the items name take the place of these.

    def raw_inputs(self) -> Sequence[object]:
        return self.originals.raw_inputs()

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Yield the originals' batches, with every image followed by its mirror."""
        first = start // 2
        original_stop = None if stop is None else stop // 2
        for batch in self.originals.batches(first, original_stop, size // 2):
            paired = self._paired(batch)
            if self.n_rows is None:  # The ids and groups of a stream are not known ahead, so each batch carries them.
                indices = np.arange(first, first + len(batch))
                row_ids = _paired_ids(indices).astype(_STREAM_ID_DTYPE)
                paired.columns = {"row_ids": row_ids}
                if self.groups is None:
                    paired.columns["groups"] = indices.repeat(2)
            yield paired
            first += len(batch)

    def paths_of(self, row_ids: list[str]) -> list[str]:
        return self.originals.paths_of(row_ids)

    def _paired(self, batch: Batch) -> Batch:
        """Return the batch with its mirrored images added. If an image was skipped, so is its mirror."""
        labels = None if batch.labels is None else batch.labels.repeat(2, axis=0)
        groups = None if batch.groups is None else batch.groups.repeat(2)
        skipped = {2 * index + offset: reason for index, reason in batch.skipped.items() for offset in (0, 1)}
        if batch.inputs is None:
            return Batch(None, labels, skipped, groups=groups)
        axis = _width_axis(_image_shape(batch.inputs), self._model)
        inputs = batch.inputs.map(lambda images: torch.stack([images, images.flip(axis)], dim=1).flatten(0, 1))
        return Batch(inputs, labels, skipped, groups=groups)


def _paired_ids(ids: np.ndarray) -> np.ndarray:
    """Return each row id, followed by the id of its mirror."""
    return np.array([f"{name}{suffix}" for name in ids.tolist() for suffix in ("", _SUFFIX)], str)


def _image_shape(inputs: Inputs) -> tuple[int, ...]:
    """Return the shape of one row's input, and refuse inputs that are not a single image."""
    shapes = [tuple(tensor.shape[1:]) for tensor in inputs.tensors()]
    if len(shapes) > 1:
        raise ValueError(
            f"{option('augment', 'mirror')} is for a model whose only input is an image, but each row has "
            f"{len(shapes)} tensors, as texts do. Drop the option, or add the mirrored rows to the data yourself."
        )
    shape = shapes[0]
    if len(shape) != 3 or shape.count(1) > 1:
        raise ValueError(
            f"{option('augment', 'mirror')} needs images of shape (channels, height, width) or "
            f"(height, width, channels), but each row has the shape {shape}. Drop the option, or give the images and "
            "the model such a shape."
        )
    return shape


def _width_axis(shape: tuple[int, ...], model: LoadedModel) -> int:
    """Return the axis of the images' width: -1 if the channels come first, and -2 if they come last."""
    for channel_counts in (_USUAL_CHANNELS, _first_convolution_channels(model.module)):
        may_be_first = shape[0] in channel_counts
        may_be_last = shape[-1] in channel_counts
        if may_be_first != may_be_last:
            return -1 if may_be_first else -2
    record = None if model.preprocessor is None else model.preprocessor.record
    if isinstance(model.module, KerasNetwork) and record and "channels_last" in record:
        return -2 if record["channels_last"] else -1
    raise ValueError(
        f"{option('augment', 'mirror')} cannot tell whether images of shape {shape} have their channels first or last, "
        "so it cannot find their width. Drop the option, and add the mirrored rows to the data yourself."
    )


def _first_convolution_channels(module: nn.Module) -> list[int]:
    """Return a list that holds the first convolution's number of input channels, or nothing if there is none."""
    return [layer.in_channels for layer in modules_of(module) if isinstance(layer, nn.Conv2d)][:1]
