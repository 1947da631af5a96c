"""Make a `Batch` of a Dataset's items, or of a batch that the user's own loader has collated.

`item_layout` says which parts of an item are the inputs and the label. An input is *raw* if it is still an image, the
path of one, or a text. Raw inputs get the model's own preprocessing, and all others are only stacked.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from extract.sources.arrays import as_column
from extract.sources.base import Batch
from extract.sources.decoding import why_unreadable
from extract.sources.images import ImagePreparer, are_image_paths
from extract.sources.item_layout import LABEL_KEYS, RowIndices, choose_layout
from extract.sources.pictures import as_image, holds_pixels
from extract.sources.texts import tokenizer_of
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

# The model's arguments, for one row or for a batch. Keyword arguments are a single dict in the list.
Arguments = list[Any]


class ItemReader:
    """Turns lists of items into batches. It learns the layout of the items from the `first` ones."""

    def __init__(self, first: Sequence[object], row_indices: RowIndices, model: LoadedModel, no_labels: bool) -> None:
        self._no_labels = no_labels
        self._layout = choose_layout(first, row_indices, model, is_collated=False, no_labels=no_labels)
        self._collate: Callable[[list[Arguments]], Arguments] = _stack_arguments
        self.is_raw = False

        # Preprocessing takes its inputs by position. So it cannot take several inputs that go to the model by name.
        if self._layout.argument_names is None or len(self._layout.input_keys) == 1:
            by_position = replace(self._layout, argument_names=None)
            arguments, _ = by_position.split(first[0])
            if _is_raw(arguments[0], model):
                self._layout = by_position
                self._collate = _RawCollator(arguments[0], model)
                self.is_raw = True

    def __call__(self, items: Sequence[object]) -> Batch:
        split_items = [self._layout.split(item) for item in items]
        arguments = self._collate([arguments for arguments, _ in split_items])
        labels = None
        if self._layout.label_key is not None and not self._no_labels:
            labels = _stack([label for _, label in split_items])
        return _make_batch(arguments, labels, self._no_labels)


class BatchReader:
    """Reads batches that are already collated. It learns their layout from the `first` ones."""

    is_raw = False

    def __init__(self, first: Sequence[object], row_indices: RowIndices, model: LoadedModel, no_labels: bool) -> None:
        self._no_labels = no_labels
        self._layout = choose_layout(first, row_indices, model, is_collated=True, no_labels=no_labels)

    def __call__(self, batch: object) -> Batch:
        arguments, labels = self._layout.split(batch)
        return _make_batch(arguments, labels, self._no_labels)


def _make_batch(arguments: Arguments, labels: object, no_labels: bool) -> Batch:
    """Return a `Batch` of collated arguments and labels, having checked that they describe the same rows."""
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        kwargs = dict(arguments[0])
        # Labels among the keyword arguments never go to the model. They are used if the item has no others.
        label_key = next((key for key in LABEL_KEYS if key in kwargs), None)
        if label_key is not None:
            inner_labels = kwargs.pop(label_key)
            if labels is None:
                labels = inner_labels
        inputs = Inputs((), kwargs)
    else:
        args = [torch.as_tensor(value) if isinstance(value, np.ndarray) else value for value in arguments]
        inputs = Inputs(tuple(args))
    if next(inputs.tensors(), None) is None:
        raise ValueError(
            "The Dataset's items hold no tensors. Make each item (input, label), with the input as the model "
            "takes it: tokenise texts, and give images a transform."
        )
    column = None if no_labels else as_column(labels, "labels")
    if column is not None and len(column) != len(inputs):
        raise ValueError(f"A batch has {len(inputs)} inputs but {len(column)} labels. Put the rows on the first axis.")
    return Batch(inputs, column)


def _stack_arguments(rows: list[Arguments]) -> Arguments:
    """Return the arguments of a batch, given those of each of its rows."""
    return _stack([[_lists_to_tensors(argument) for argument in row] for row in rows])


def _stack(values: list[Any]) -> Any:
    """Collate values as torch's DataLoader does."""
    try:
        return default_collate(values)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The Dataset's items cannot be stacked into a batch: {error}. Give each item the same parts in the same "
            "shapes, or give the DataLoader that you evaluate with, which has your collate_fn."
        ) from error


def _lists_to_tensors(value: object) -> object:
    """Turn a list of numbers into a tensor, also inside a dict.

    A Hugging Face Dataset gives such lists, and torch would collate them with the rows on the last axis.
    """
    if isinstance(value, Mapping):
        return {key: _lists_to_tensors(member) for key, member in value.items()}
    leaf = value
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    if isinstance(value, list) and isinstance(leaf, int | float):
        return torch.tensor(value)
    return value


def _is_raw(value: object, model: LoadedModel) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image) or holds_pixels(value, model)


class _RawCollator:
    """Preprocesses the raw inputs of some rows into a batch. Each row has an image, a text or a pair of texts."""

    def __init__(self, example: Any, model: LoadedModel) -> None:
        is_text = isinstance(example, str) and not are_image_paths([example], model)
        self._tokenize = tokenizer_of(model) if is_text else None
        self._preparer = None if is_text else ImagePreparer.of(model)

    def __call__(self, rows: list[Arguments]) -> Arguments:
        inputs, *rest = map(list, zip(*rows, strict=True))
        if len(rest) > (0 if self._tokenize is None else 1):
            raise ValueError("The Dataset's items must be (image, label), (text, label) or (text, pair, label).")
        if self._tokenize is not None:
            return [dict(self._tokenize(inputs, rest[0] if rest else None))]
        assert self._preparer is not None
        pixels = self._preparer.stack([self._preparer.prepare(_decoded(image)) for image in inputs])
        return [pixels.kwargs or pixels.args[0]]


def _decoded(image: Any) -> Image.Image:
    try:
        return as_image(image)
    except (OSError, ValueError, SyntaxError) as error:
        name = f"The image {image}" if isinstance(image, str | os.PathLike) else "An image of the Dataset"
        raise ValueError(f"{name} cannot be read: {why_unreadable(error)}. Replace it, or drop its item.") from error
