"""The source of sequences that are already a model's inputs, each with a tag for every position."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from extract.options import Options
from extract.sources.base import Batch, Positions
from extract.sources.datasets import sampled_indices
from extract.sources.groups import stored_item_groups
from extract.sources.item_layout import FirstRows, ItemLayout, choose_layout
from extract.sources.tokens.tags import IGNORED, is_tagged
from extract.sources.workers import IndexedSource
from skprobe.common.arrays import as_numpy
from skprobe.common.devices import as_tensor
from skprobe.common.extras import is_instance
from skprobe.messages import counted, option, warn
from skprobe.network.copies import unwrapped
from skprobe.network.inputs import Inputs, mapped, tensors_in
from skprobe.network.lengths import Padding, by_name, declared_padding, parameter_names
from skprobe.network.loading import LoadedModel
from skprobe.reading import Parts

_LAYOUT_ROWS = 16  # This many items are read first, to tell their parts apart.


class SequenceSource(IndexedSource):
    """The items of a Dataset, which give a row for each position that has a tag and is not padding.

    A row's position is the index of its token, since the words are not known. Items of different lengths go into
    different forward passes, so nothing is padded unless the user's own `collate` does so.
    """

    has_positions = True

    def __init__(
        self, dataset: Any, model: LoadedModel, options: Options, collate: Callable[[list[Any]], object] | None = None
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._options = options
        self._workers = options.workers or 0
        self.n_rows = len(dataset)
        if self.n_rows == 0:
            return
        rows = range(min(self.n_rows, _LAYOUT_ROWS))
        items = [dataset[row] for row in rows]
        first = FirstRows(items if collate is None else [collate(items)], [rows], collate is not None, read_more=list)
        self._layout = _choose_layout(first, model, options)
        self.has_item_groups = self._layout.group_path is not None
        used, left_out = self._layout.describe(first.elements[0])
        self.used = {role: Parts(None, names) for role, names in used.items()}
        self.left_out = Parts(None, left_out) if left_out else None

        # Padding shows only among items of one shape, so the commonest shape stands for all.
        singles, tags = self._inputs_and_tags(self._items(rows), rows)
        alike = max(_by_shape(singles), key=len)
        sample = _stacked([singles[index] for index in alike])
        self._parameters = parameter_names(unwrapped(model.module))
        self._padding = _padding_of(sample, self._parameters, len(tags[alike[0]]))
        if self._padding is None:
            is_kept = np.array([self._is_kept(singles[index], tags[index]) for index in alike])
            _warn_of_unmarked_padding(next(sample.tensors()), is_kept, self._parameters)
        else:
            self.used["padding"] = Parts(None, [f"gives no rows, and {self._padding.argument!r} marks it"])

    def use_groups(self, groups: NDArray[Any], parts: Parts) -> None:
        if self._collate is not None:
            raise ValueError(
                f"{option('groups')} cannot follow sequences through a loader's collate function. Give the loader's "
                "Dataset, whose items need no padding, or give each item a key 'group'."
            )
        super().use_groups(groups, parts)

    def _items(self, rows: Sequence[int]) -> list[Any]:
        """Return these items, after the user's collate function has padded them together."""
        items = [self._dataset[row] for row in rows]
        if self._collate is not None:
            items = _rows_of(self._collate(items))
            if len(items) != len(rows):
                raise ValueError(
                    f"The loader's collate function turns {counted(len(rows), 'item')} into {len(items):,}. Make it "
                    "keep one row for each item, with the rows on the first axis of every tensor."
                )
        return items

    def _inputs_and_tags(self, items: list[Any], rows: Sequence[int]) -> tuple[list[Inputs], list[np.ndarray]]:
        split_items = [self._layout.split(item) for item in items]
        singles = [_as_inputs(row, arguments) for row, (arguments, _) in zip(rows, split_items, strict=True)]
        tags = [
            self._tags(row, inputs, tags) for row, inputs, (_, tags) in zip(rows, singles, split_items, strict=True)
        ]
        return singles, tags

    def _read(self, rows: Sequence[int]) -> Batch:
        items = self._items(rows)
        singles, tags = self._inputs_and_tags(items, rows)
        kept = [np.flatnonzero(self._is_kept(inputs, of_item)) for inputs, of_item in zip(singles, tags, strict=True)]

        by_shape = _by_shape(singles)
        first, *later = [_stacked([singles[index] for index in indices]) for indices in by_shape]
        sequence_of_input = np.argsort(np.concatenate(by_shape))

        input_indices = np.repeat(np.arange(len(rows)), list(map(len, kept)))
        tokens = np.concatenate(kept)[:, None]
        lengths = np.array(list(map(len, tags)))[input_indices, None]
        positions = Positions(len(rows), input_indices, tokens, sequence_of_input[input_indices], tokens, lengths)
        batch = Batch(first, later=later, positions=positions)
        if self._layout.label_key is not None:
            batch.labels = np.concatenate([of_item[indices] for of_item, indices in zip(tags, kept, strict=True)])
        if self.has_item_groups:
            batch.groups = stored_item_groups([self._layout.group(item) for item in items])
        return batch

    def _tags(self, row: int, inputs: Inputs, given: object) -> np.ndarray:
        """Return the checked tags of one item. Without any, each position along its first tensor has a zero."""
        shapes = [tuple(tensor.shape) for tensor in inputs.tensors()]
        if self._layout.label_key is None:
            return np.zeros(shapes[0][:1] or 0, np.int64)
        tags = as_numpy(given)
        if tags.ndim != 1 or len(tags) not in shapes[0]:
            raise ValueError(
                f"Input {row} has the shape {shapes[0]}, and its tags have the shape {tags.shape}. Give one tag for "
                f"each token, as the last part of an item or under the key 'labels'. Give {IGNORED} to special tokens, "
                "to padding and to the later pieces of a word."
            )
        return tags

    def _is_kept(self, inputs: Inputs, tags: np.ndarray) -> NDArray[np.bool_]:
        """Return which positions of one item become rows."""
        is_kept = np.ones(len(tags), bool) if self._layout.label_key is None else is_tagged(tags, self._options)
        if self._padding is None:
            return is_kept
        arguments = by_name(inputs.map(lambda tensor: tensor[None]), self._parameters)
        marks = arguments[self._padding.argument]
        if self._padding.value is not None and isinstance(marks, torch.Tensor):
            return is_kept & as_numpy(self._padding.is_real(marks)[0])
        spans = self._padding.spans(arguments)
        assert spans is not None
        return is_kept & (np.arange(len(tags)) < spans.stops.item())


def _padding_of(sample: Inputs, parameters: Sequence[str], n_tags: int) -> Padding | None:
    """Return the mask or the lengths that show which of the sample's tagged positions are padding, if any do."""
    arguments = by_name(sample, parameters)
    mask = arguments.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape[1:] == (n_tags,):
        return Padding("attention_mask", 0, 1)
    padding = declared_padding(sample, parameters)
    if padding is None:
        return None
    with_positions = next(sample.tensors()) if padding.value is None else arguments[padding.argument]
    assert isinstance(with_positions, torch.Tensor)
    return padding if with_positions.shape[padding.axis] == n_tags else None


def _warn_of_unmarked_padding(inputs: torch.Tensor, is_kept: NDArray[np.bool_], parameters: Sequence[str]) -> None:
    """Warn if sequences with no mask or lengths look padded, and the padding gives rows or should have been masked.

    They look so if several end in a run of one value that occurs nowhere else, and the runs differ in length.
    """
    if inputs.shape[:2] != is_kept.shape:
        return
    positions = as_numpy(inputs).reshape(*is_kept.shape, -1)
    fillers, counts = np.unique(positions[:, -1], axis=0, return_counts=True)
    is_filler = (positions == fillers[counts.argmax()]).all(axis=2)
    runs = is_filler.sum(axis=1)
    is_only_at_ends = (np.diff(is_filler.astype(int), axis=1) >= 0).all()
    if not is_only_at_ends or np.count_nonzero(runs > 1) < 2 or runs.min() == runs.max():
        return
    masks = [name for name in parameters[1:] if "mask" in name.lower()]
    if (is_kept & is_filler).any():
        warn(
            "The sequences seem to be padded, and each position of the padding becomes a row, which misleads the "
            f"calibration. Give those positions the tag {IGNORED}, or give the sequences at their own lengths."
        )
    if masks:
        warn(
            f"The sequences seem to be padded, but the model's argument {masks[0]!r} is not given, so it may read the "
            "padding as tokens. Give the inputs by the names of the model's arguments, with the mask among them."
        )


def _by_shape(singles: list[Inputs]) -> list[list[int]]:
    """Return the indices of the items of each shape."""
    indices = defaultdict(list)
    for index, inputs in enumerate(singles):
        indices[tuple(tensor.shape for tensor in inputs.tensors())].append(index)
    return list(indices.values())


def open_items(given: Any, model: LoadedModel, options: Options) -> SequenceSource:
    """Return the source for a Dataset or a DataLoader. A loader of a stream is read into memory."""
    if not isinstance(given, data.DataLoader):
        return SequenceSource(given, model, options)
    if isinstance(given.dataset, data.IterableDataset) or given.batch_sampler is None:
        return SequenceSource(_rows_of_batches(given), model, options)
    indices, batch_size = sampled_indices(given)
    if indices is not None and options.groups is not None and indices != list(range(len(given.dataset))):  # type: ignore[arg-type]
        raise ValueError(f"{option('groups')} cannot follow the loader's sampler. Give a Subset of its Dataset.")
    dataset = given.dataset if indices is None else data.Subset(given.dataset, indices)
    collate = None if given.collate_fn is data.default_collate else given.collate_fn
    source = SequenceSource(dataset, model, options, collate)
    source.batch_size = batch_size
    return source


def open_arrays(inputs: Any, tags: Any, model: LoadedModel, options: Options) -> SequenceSource:
    """Return the source for inputs that are an array, a list of sequences, or a dict of either. `tags` may be None."""
    columns = dict(inputs) if isinstance(inputs, Mapping) else {"inputs": inputs}
    if tags is not None:
        columns["labels"] = tags
    for name, values in columns.items():
        if is_instance(values, "pandas", "Series"):  # A Series is indexed by its labels, and rows need positions.
            columns[name] = values.tolist()
    if len(set(map(len, columns.values()))) > 1:
        counts = ", ".join(f"{name} has {len(values):,}" for name, values in columns.items())
        raise ValueError(f"The data's lengths differ: {counts} sequences. Give each an entry for every sequence.")
    dataset = data.StackDataset(**columns) if isinstance(inputs, Mapping) else data.StackDataset(*columns.values())
    source = SequenceSource(dataset, model, options)
    source.used = {role: parts for role, parts in source.used.items() if role == "padding"}
    return source


def _choose_layout(first: FirstRows, model: LoadedModel, options: Options) -> ItemLayout:
    """Return the layout of the items. The last part of a tuple holds the tags, unless the model needs every part."""
    example = first.elements[0]
    if isinstance(example, tuple | list) and len(example) > 1 and not options.no_labels:
        parameters = inspect.signature(unwrapped(model.module).forward).parameters.values()
        n_needed = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        if n_needed < len(example) and options.group_column is None:
            return ItemLayout(tuple(range(len(example) - 1)), len(example) - 1)
    layout = choose_layout(first, model, options)
    return replace(layout, label_key=None) if options.no_labels else layout


def _as_inputs(row: int, arguments: list[object]) -> Inputs:
    """Return the arguments of one item as tensors, without an axis of rows."""
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        return Inputs((), {name: _as_tensor(row, value) for name, value in arguments[0].items()})
    return Inputs(tuple(map(partial(_as_tensor, row), arguments)))


def _as_tensor(row: int, value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = as_numpy(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"Input {row} holds {value!r:.40}, which is not numbers. Give the model's own inputs, or give "
            "(lists_of_words, lists_of_tags)."
        )
    return as_tensor(array)


def _stacked(singles: list[Inputs]) -> Inputs:
    """Return items of one shape as a batch."""
    args, kwargs = data.default_collate([(inputs.args, inputs.kwargs) for inputs in singles])
    return Inputs(tuple(args), kwargs)


def _rows_of(batch: object) -> list[object]:
    """Return each row of a collated batch as an item."""
    n_rows = len(next(tensors_in(batch), ()))
    return [_row_of(batch, index) for index in range(n_rows)]


def _row_of(part: Any, index: int) -> object:
    if isinstance(part, Mapping):
        return {key: _row_of(member, index) for key, member in part.items()}
    if isinstance(part, tuple | list) and next(tensors_in(part), None) is not None:
        return tuple(_row_of(member, index) for member in part)
    return part[index]


def _rows_of_batches(batches: Iterable[object]) -> list[object]:
    # A loader may reuse its buffer for the next batch.
    return [row for batch in batches for row in _rows_of(mapped(batch, torch.clone))]
