"""Make a `Batch` of a Dataset's items, or of a batch that the user's own loader has collated.

`item_layout` says which parts of an item are the inputs and the label. An input is *raw* if it is still an image, the
path of one, or a text. Raw inputs get the model's own preprocessing, and all others are only stacked.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from extract.options import Options
from extract.sources.arrays import as_labels
from extract.sources.base import Batch
from extract.sources.groups import stored_item_groups
from extract.sources.images import are_image_paths
from extract.sources.item_layout import LABEL_KEYS, FirstRows, choose_layout
from skprobe.images.decoding import check_some_are_images
from skprobe.images.preprocessor import ImagePreprocessor, require_image_preprocessor
from skprobe.labels.label_sets import is_list
from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.texts import TextPreprocessor, require_text_preprocessor

# The model's arguments, for one row or for a batch. Keyword arguments are a single dict in the list.
ArgumentList = list[Any]

_JOINED_ROWS = (
    "If a batch joins its rows end to end, as graphs' nodes are joined, pad each row instead and join them inside the "
    "model, as the recipe for graphs in docs/recipes.md does."
)


class ItemReader:
    """Turns lists of items into batches. It learns the `layout` of the items from the `first` ones.

    `preprocessor` is the model's preprocessor if the inputs are raw, and otherwise None.
    """

    def __init__(self, first: FirstRows, model: LoadedModel, options: Options) -> None:
        self._no_labels = options.no_labels
        self._is_multilabel = model.task == "multilabel"
        self.layout = choose_layout(first, model, options)
        self.preprocessor: Preprocessor | None = None
        self.first_raw_inputs: list[object] = []

        # A preprocessor takes its inputs by position. So it cannot take several inputs that go to the model by name.
        if self.layout.argument_names is None or len(self.layout.input_keys) == 1:
            by_position = replace(self.layout, argument_names=None)
            arguments, _ = by_position.split(first.elements[0])
            self.preprocessor = _preprocessor_for(arguments[0], model)
            if self.preprocessor is not None:
                self.layout = by_position
                rows = [by_position.split(item)[0] for item in first.elements]
                self.first_raw_inputs = [row[0] if len(row) == 1 else tuple(row) for row in rows]

    def __call__(self, items: Sequence[object]) -> Batch:
        split_items = [self.layout.split(item) for item in items]
        rows = [arguments for arguments, _ in split_items]
        arguments = _stack_arguments(rows) if self.preprocessor is None else _preprocess(rows, self.preprocessor)
        labels = None
        if self.layout.label_key is not None and not self._no_labels:
            labels = _stack_labels([label for _, label in split_items], self._is_multilabel)
        batch = _make_batch(arguments, labels, self._no_labels, self._is_multilabel)
        if self.layout.group_path is not None:
            batch.groups = stored_item_groups([self.layout.group(item) for item in items])
        return batch


class BatchReader:
    """Reads batches that are already collated. It learns their `layout` from the `first` ones."""

    preprocessor: Preprocessor | None = None  # A collated batch goes to the model as it is.
    first_raw_inputs: Sequence[object] = ()

    def __init__(self, first: FirstRows, model: LoadedModel, options: Options) -> None:
        self._no_labels = options.no_labels
        self._is_multilabel = model.task == "multilabel"
        self.layout = choose_layout(first, model, options)

    def __call__(self, collated: object) -> Batch:
        arguments, labels = self.layout.split(collated)
        batch = _make_batch(arguments, labels, self._no_labels, self._is_multilabel)
        if self.layout.group_path is not None:
            groups = self.layout.group(collated)
            batch.groups = stored_item_groups([groups] if np.isscalar(groups) else groups)
            if len(batch.groups) != len(batch):
                raise ValueError(f"A batch has {len(batch)} inputs but {len(batch.groups)} groups. Give one for each.")
        return batch


def _make_batch(arguments: ArgumentList, labels: object, no_labels: bool, is_multilabel: bool) -> Batch:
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
        _refuse_objects_of_tensors(arguments)
        raise ValueError(
            "The Dataset's items hold no tensors. Make each item (input, label), with the input as the model "
            "takes it: tokenise texts, and give images a transform."
        )
    column = None if no_labels else as_labels(_with_rows_first(labels, len(inputs)), is_multilabel)
    if column is not None and len(column) != len(inputs):
        raise ValueError(
            f"A batch has {len(inputs)} inputs but {len(column)} labels. Put the rows on the first axis of every "
            f"tensor, one entry for each label. {_JOINED_ROWS}"
        )
    return Batch(inputs, column)


def _with_rows_first(labels: object, n_rows: int) -> object:
    """Return a batch's labels with the rows on the first axis. torch collates lists into a tensor for each entry."""
    if not isinstance(labels, list) or not labels:
        return labels
    if not all(isinstance(entry, torch.Tensor) and entry.shape == (n_rows,) for entry in labels):
        return labels
    if len(labels) == n_rows > 1:
        raise ValueError(
            f"A batch's labels are a list of {n_rows} tensors of {n_rows} values, so either axis may be the rows. "
            "Make each item's labels a tensor, and stack those."
        )
    return torch.stack(labels, dim=1)


def _stack_labels(labels: list[Any], is_multilabel: bool) -> object:
    """Collate the labels of some items. Lists and vectors stay as they are, because their lengths may differ."""
    if any(is_list(label) and (is_multilabel or np.shape(label) != (1,)) for label in labels):
        return np.fromiter(labels, object)
    return _stack(labels)


def _refuse_objects_of_tensors(arguments: ArgumentList) -> None:
    """Refuse an argument that keeps its tensors in attributes, as a batch of graphs does."""
    for argument in arguments:
        attributes = list(getattr(argument, "__dict__", {}).values())
        if next(tensors_in(attributes), None) is not None:
            raise ValueError(
                f"The data gives a {type(argument).__name__}, whose tensors skprobe cannot divide into rows. Give the "
                "tensors in a tuple or a dict, with the rows on their first axis, and wrap the model in a module that "
                f"builds that object from them. {_JOINED_ROWS}"
            )


def _stack_arguments(rows: list[ArgumentList]) -> ArgumentList:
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


def _preprocessor_for(value: object, model: LoadedModel) -> Preprocessor | None:
    """Return the preprocessor that an input needs, or None if the input is not raw. Refuse a model that lacks it."""
    preprocessor = model.preprocessor
    if isinstance(value, str) and not are_image_paths([value], model):
        return require_text_preprocessor(preprocessor)
    if isinstance(value, str | os.PathLike) and not isinstance(preprocessor, ImagePreprocessor):
        check_some_are_images([os.fspath(value)])
    if isinstance(value, str | os.PathLike | Image.Image):
        return require_image_preprocessor(preprocessor)
    if isinstance(preprocessor, ImagePreprocessor) and preprocessor.is_raw_array(value):
        return preprocessor
    return None


def _preprocess(rows: list[ArgumentList], preprocessor: Preprocessor) -> ArgumentList:
    """Return the arguments of a batch, given each row's image, text or pair of texts."""
    n_inputs = len(rows[0])
    if n_inputs == 1:
        args, kwargs = preprocessor.prepare([row[0] for row in rows])
    elif n_inputs == 2 and isinstance(preprocessor, TextPreprocessor):
        args, kwargs = preprocessor.prepare([tuple(row) for row in rows])
    else:
        raise ValueError(
            f"Each of the Dataset's items has {n_inputs} inputs, which the model's preprocessing cannot take. Make "
            "each item (image, label), (text, label) or (text, second text, label)."
        )
    return [kwargs] if kwargs else list(args)
