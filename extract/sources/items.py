"""Make a Batch of a Dataset's items, or of what the user's own loader has collated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from extract.sources.arrays import as_column
from extract.sources.base import Batch
from extract.sources.layouts import LABEL_KEYS, choose_layout
from extract.sources.parts import parts_of_batches, parts_of_items
from extract.sources.raw_items import RawCollator, is_raw
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

Numberings = Sequence[Sequence[Any]]


class ItemReader:
    """It learns the items' layout from the first few."""

    def __init__(self, first: Sequence[Any], numberings: Numberings, model: LoadedModel, no_labels: bool) -> None:
        self._no_labels = no_labels
        self._layout = choose_layout(first[0], parts_of_items(first, numberings), model, no_labels, len(first))
        arguments = self._layout.split(first[0])[0]
        if self._layout.names is not None and len(self._layout.inputs) == 1:
            arguments = list(arguments[0].values())
        self.is_raw = is_raw(arguments[0], model)
        if self.is_raw:
            self._layout = replace(self._layout, names=None)
        self._collate = RawCollator(arguments[0], model) if self.is_raw else _collated_arguments

    def __call__(self, items: Sequence[Any]) -> Batch:
        arguments, labels = map(list, zip(*map(self._layout.split, items), strict=True))
        is_labelled = self._layout.label is not None and not self._no_labels
        return _batch(self._collate(arguments), _collated(labels) if is_labelled else None, self._no_labels)


class BatchReader:
    is_raw = False

    def __init__(self, first: Sequence[Any], numberings: Numberings, model: LoadedModel, no_labels: bool) -> None:
        self._no_labels = no_labels
        self._layout = choose_layout(
            first[0], parts_of_batches(first, numberings), model, no_labels, len(numberings[0])
        )

    def __call__(self, batch: Any) -> Batch:
        return _batch(*self._layout.split(batch), self._no_labels)


def _collated_arguments(rows: list[list[Any]]) -> Any:
    return _collated([[_with_tensors(argument) for argument in row] for row in rows])


def _with_tensors(value: Any) -> Any:
    """torch would collate lists of numbers, as a `datasets.Dataset` gives them, with the rows on the last axis."""
    if isinstance(value, Mapping):
        return {key: _with_tensors(member) for key, member in value.items()}
    leaf = value
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    return torch.tensor(value) if isinstance(value, list) and isinstance(leaf, int | float) else value


def _collated(values: list[Any]) -> Any:
    try:
        return default_collate(values)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The Dataset's items cannot be stacked into a batch: {error}. Give each the same parts in the same "
            "shapes, or give the DataLoader that you evaluate with, which has your collate_fn."
        ) from error


def _batch(arguments: list[Any], labels: Any, no_labels: bool) -> Batch:
    """One dict is the model's keyword arguments, and may hold the labels too."""
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        kwargs = dict(arguments[0])
        key = next((key for key in LABEL_KEYS if key in kwargs), None)
        own = None if key is None else kwargs.pop(key)
        inputs = Inputs((), kwargs)
        labels = own if labels is None else labels
    else:
        inputs = Inputs(tuple(torch.as_tensor(part) if isinstance(part, np.ndarray) else part for part in arguments))
    if next(inputs.tensors(), None) is None:
        raise ValueError(
            "The Dataset's items hold no tensors. Make each item (input, label), with the input as the model "
            "takes it: tokenise texts, and give images a transform."
        )
    column = None if no_labels else as_column(labels, "labels")
    if column is not None and len(column) != len(inputs):
        raise ValueError(f"A batch has {len(inputs)} inputs but {len(column)} labels. Put the rows on the first axis.")
    return Batch(inputs, column)
