"""augment="mirror": each image is followed by its left-right mirror, in the same group."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from extract.sources.base import Batch, Source
from skprobe.network.inputs import Inputs
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading import LoadedModel

_SUFFIX = "#mirror"
_OPTION = "--augment mirror (augment='mirror')"
_USUAL_CHANNELS = (1, 2, 3, 4)  # Grey or RGB, with or without alpha.
_STREAM_ID = f"S{len(str(2**63)) + len(_SUFFIX)}"  # Wide enough for any row's number.


class MirroredSource(Source):
    """Row 2i is row i of the originals. Batches hold whole pairs, so their bounds and their size must be even."""

    rows_per_input = 2

    def __init__(self, originals: Source, model: LoadedModel) -> None:
        self.originals = originals
        self._model = model
        self.from_files = originals.from_files
        self.label_names = originals.label_names
        self.may_ignore_label_names = originals.may_ignore_label_names
        self.batch_size = originals.batch_size
        self.preprocessing = originals.preprocessing
        self.identity = originals.identity
        self.may_skip = originals.may_skip
        self.labels = None if originals.labels is None else originals.labels.repeat(2)
        if originals.n_rows is not None:
            numbers = np.arange(originals.n_rows)
            self.n_rows = 2 * originals.n_rows
            self.row_ids = _paired_ids(numbers if originals.row_ids is None else originals.row_ids)
            self.groups = (numbers if originals.groups is None else originals.groups).repeat(2)

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        first = start // 2
        for batch in self.originals.batches(first, None if stop is None else stop // 2, size // 2):
            paired = self._paired(batch)
            if self.n_rows is None:
                numbers = np.arange(first, first + len(batch))
                paired.columns = {"row_ids": _paired_ids(numbers).astype(_STREAM_ID), "groups": numbers.repeat(2)}
            yield paired
            first += len(batch)

    def paths_of(self, row_ids: list[str]) -> list[str]:
        return self.originals.paths_of(row_ids)

    def _paired(self, batch: Batch) -> Batch:
        labels = None if batch.labels is None else batch.labels.repeat(2)
        skipped = {2 * place + side: reason for place, reason in batch.skipped.items() for side in (0, 1)}
        if batch.inputs is None:
            return Batch(None, labels, skipped)
        axis = _width_axis(_image_shape(batch.inputs), self._model)
        inputs = batch.inputs.map(lambda images: torch.stack([images, images.flip(axis)], dim=1).flatten(0, 1))
        return Batch(inputs, labels, skipped)


def _paired_ids(ids: np.ndarray) -> np.ndarray:
    return np.array([f"{name}{suffix}" for name in ids.tolist() for suffix in ("", _SUFFIX)], str)


def _image_shape(inputs: Inputs) -> tuple[int, ...]:
    shapes = [tuple(tensor.shape[1:]) for tensor in inputs.tensors()]
    if len(shapes) > 1:
        raise ValueError(
            f"{_OPTION} is for a model whose only input is an image, but each row has {len(shapes)} tensors, as "
            "texts do. Drop the option, or add the mirrored rows to the data yourself."
        )
    shape = shapes[0]
    if len(shape) != 3 or shape.count(1) > 1:
        raise ValueError(
            f"{_OPTION} needs images of shape (channels, height, width) or (height, width, channels), but each row "
            f"has the shape {shape}. Drop the option, or give the images and the model such a shape."
        )
    return shape


def _width_axis(shape: tuple[int, ...], model: LoadedModel) -> int:
    """The last axis, or the one before it where the channels are last."""
    for counts in (_USUAL_CHANNELS, _convolved_channels(model.module)):
        may_be_first = shape[0] in counts
        may_be_last = shape[-1] in counts
        if may_be_first != may_be_last:
            return -1 if may_be_first else -2
    if isinstance(model.module, KerasNetwork) and model.preprocessing and "channels_last" in model.preprocessing:
        return -2 if model.preprocessing["channels_last"] else -1
    raise ValueError(
        f"{_OPTION} cannot tell whether images of shape {shape} have their channels first or last, and so which "
        "axis is the width. Drop the option, and add the mirrored rows to the data yourself."
    )


def _convolved_channels(module: nn.Module) -> list[int]:
    """How many channels the first convolution takes, if there is one."""
    return [layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)][:1]
