"""Sources that read a torch Dataset or DataLoader. They get the inputs and the labels in the same pass."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from extract.options import Options
from extract.sources.base import Batch, Source
from extract.sources.collated import items_of_rows, labels_in_order
from extract.sources.groups import as_stored
from extract.sources.item_layout import FirstRows
from extract.sources.items import BatchReader, ItemReader
from extract.sources.tables import label_names_of
from extract.sources.workers import IndexedSource, count_workers
from skprobe.messages import option, warn
from skprobe.network.inputs import mapped, tensors_in
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.reading import Parts

# These samplers shuffle, repeat or divide the rows for training. They are ignored, as calibration needs each row once.
_TRAINING_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_ORDER_KEEPING_COLLATES = (data.default_collate, data.default_convert)
_LAYOUT_ROWS = 16  # This many rows are read first, to tell the label from the other parts of an item.
_MORE_LAYOUT_ROWS = 256  # If those leave a doubt, this many more are read.
_GROUPS_FROM_COLLATE = (
    "Put each group in its item, and make the collate function return the groups in the order of its rows, as in "
    "(inputs, labels, {'group': groups})."
)


def from_torch(dataset_or_loader: Any, model: LoadedModel, options: Options) -> Source:
    """Return the source for a DataLoader, an IterableDataset, or anything else that has a length and items."""
    if isinstance(dataset_or_loader, data.DataLoader):
        return _from_loader(dataset_or_loader, model, options)
    if isinstance(dataset_or_loader, data.IterableDataset):
        return StreamSource(dataset_or_loader, model, options)
    return DatasetSource(dataset_or_loader, model, options)


def _from_loader(loader: data.DataLoader[object], model: LoadedModel, options: Options) -> Source:
    """Return a source of the rows that a DataLoader would give, in a repeatable order wherever that is possible."""
    if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
        return StreamSource(loader, model, options)
    indices, batch_size = sampled_indices(loader)
    source = DatasetSource(loader.dataset, model, options, indices, loader)
    source.batch_size = batch_size
    return source


def sampled_indices(loader: data.DataLoader[object]) -> tuple[list[Any] | None, int]:
    """Return the indices of the items that a loader picks, or None for all in their order, and its batch size."""
    indices = None
    batch_size = loader.batch_size
    if batch_size is None:  # The user gave a batch sampler of their own.
        batches = [list(batch) for batch in loader.batch_sampler or ()]
        indices = [index for batch in batches for index in batch]
        batch_size = max(map(len, batches), default=1)
    elif isinstance(loader.sampler, data.SubsetRandomSampler):
        indices = sorted(loader.sampler)
    elif not isinstance(loader.sampler, _TRAINING_SAMPLERS):
        indices = list(loader.sampler)
    return indices, batch_size


class _ItemSource(Source):
    """The base of both sources, whose reader takes the inputs, the labels and the groups from items."""

    _reader: ItemReader | BatchReader

    def use_groups(self, groups: NDArray[Any], parts: Parts) -> None:
        if self.has_item_groups:
            self._reader.layout = replace(self._reader.layout, group_path=None)
        super().use_groups(groups, parts)

    def raw_inputs(self) -> Sequence[object]:
        return self._reader.first_raw_inputs

    def _learn_layout(self, first: FirstRows, model: LoadedModel, options: Options) -> None:
        """Make the reader, and note which parts of an item it reads."""
        reader = BatchReader(first, model, options) if first.is_collated else ItemReader(first, model, options)
        self._reader = reader
        self.has_item_groups = reader.layout.group_path is not None
        if reader.preprocessor is not None:
            self.preprocessing = reader.preprocessor.record
        if isinstance(reader.preprocessor, TextPreprocessor):
            self.text_pairs = len(reader.layout.input_keys) == 2

        layout = replace(reader.layout, label_key=None) if options.no_labels else reader.layout
        used, left_out = layout.describe(first.elements[0])
        self.used = {role: Parts(None, names) for role, names in used.items()}
        self.left_out = Parts(None, left_out) if left_out else None


class DatasetSource(_ItemSource, IndexedSource):
    """The items of a Dataset at `indices`, or all of them.

    If the Dataset came in a `loader`, that loader's `collate_fn` and number of workers are used.
    """

    def __init__(
        self,
        dataset: Any,
        model: LoadedModel,
        options: Options,
        indices: Sequence[object] | None = None,
        loader: data.DataLoader[object] | None = None,
    ) -> None:
        self.dataset = dataset
        self._indices = range(len(dataset)) if indices is None else indices
        self.n_rows = len(self._indices)
        self._collate = None
        self._stored_groups: NDArray[Any] | None = None  # These are set if they must follow the user's `collate_fn`.
        self._has_warned_of_order = False
        if loader is not None and loader.collate_fn is not data.default_collate:
            self._collate = loader.collate_fn

        if self.n_rows:
            self._learn_layout(self._first_rows(), model, options)

        whole = dataset
        while isinstance(whole, data.Subset):
            whole = whole.dataset
        self._workers = _count_workers(whole, loader, options)

        # A target_transform may renumber the labels, and then torchvision's lists of classes no longer name them.
        if not options.no_labels and getattr(whole, "target_transform", None) is None:
            self.label_names = getattr(whole, "wnids", getattr(whole, "classes", None))
        if self.label_names is None:
            self.label_names = label_names_of(whole)
            self.may_ignore_label_names = True

    @property
    def has_own_collate(self) -> bool:
        """Whether the user's own `collate_fn` makes the batches."""
        return self._collate is not None

    def use_groups(self, groups: NDArray[Any], parts: Parts) -> None:
        """Give each item of the Dataset a group. A sampler and a `collate_fn` pick and order them with the items."""
        are_numbered = all(isinstance(index, SupportsIndex) for index in self._indices)
        if are_numbered and not isinstance(self._indices, range):
            if len(groups) != len(self.dataset):
                raise ValueError(
                    f"{option('groups')} has {len(groups):,} entries, but the loader's Dataset has "
                    f"{len(self.dataset):,} items. Give a group for each of those, whichever the sampler picks."
                )
            groups = groups[np.array(self._indices, np.int64)]
        super().use_groups(groups, parts)
        if self.has_own_collate:
            self._stored_groups = as_stored(groups)

    def _read(self, rows: Sequence[int]) -> Batch:
        if self._stored_groups is None:
            return self._reader(self._fetch(rows))
        items = self._items(rows)
        alone: list[Batch | None] = [None]  # A Dataset's `__getitems__` may return its items already joined.
        if isinstance(items, list) and len(items) == len(rows):
            alone = [self._collated_alone(item) for item in items]
        batch = self._reader(self._collated(items))
        batch.groups = self._groups_of_rows(batch, alone, self._stored_groups[list(rows)])
        return batch

    def _collated_alone(self, item: object) -> Batch | None:
        """Return the batch that the user's `collate_fn` makes of one item, or None if it makes none."""
        try:
            batch = self._reader(self._collated([copy.copy(item)]))  # The function may take parts out of its items.
        except Exception:  # It may drop this item, and then fail on the empty list.
            return None
        assert batch.inputs is not None
        return replace(batch, inputs=batch.inputs.map(torch.clone))  # It may use its memory again.

    def _groups_of_rows(self, batch: Batch, alone: Sequence[Batch | None], groups: NDArray[Any]) -> NDArray[Any]:
        """Return the group of each row of a collated batch, given the group of each item and its batch alone."""
        if (groups == groups[0]).all():
            return groups[:1].repeat(len(batch))
        items = items_of_rows(batch, alone)
        if items is not None:
            return groups[items]
        fault = (
            f"{option('groups')} cannot follow the rows through the loader's collate function, which gives an item "
            "other values in a batch than alone"
        )
        labels = labels_in_order(alone)
        batch_labels = labels_in_order([batch])
        labels_moved = labels is not None and batch_labels is not None and not np.array_equal(labels, batch_labels)
        if labels_moved or len(batch) != len(groups):
            raise ValueError(f"{fault}, and changes the rows' order, number or labels. {_GROUPS_FROM_COLLATE}")
        labels_show_order = labels is not None and (labels != labels[0]).any()
        if not labels_show_order and not self._has_warned_of_order:
            self._has_warned_of_order = True
            warn(f"{fault}. If it sorts a batch, the groups are on the wrong rows. {_GROUPS_FROM_COLLATE}")
        return groups

    def _fetch(self, rows: Sequence[int]) -> Any:
        """Return the items of these rows, or the batch that the user's own `collate_fn` makes of them."""
        return self._collated(self._items(rows))

    def _items(self, rows: Sequence[int]) -> Any:
        indices = [self._indices[row] for row in rows]
        get_items = getattr(self.dataset, "__getitems__", None)
        return get_items(indices) if get_items else [self.dataset[index] for index in indices]

    def _collated(self, items: Any) -> Any:
        return items if self._collate is None else self._collate(items)

    def _first_rows(self) -> FirstRows:
        """Return the rows that show the layout of the items. Any more are taken from all over the Dataset."""

        def elements(rows: Sequence[int]) -> Sequence[object]:
            return [self._fetch(rows)] if self.has_own_collate else self._fetch(rows)

        rows = range(min(self.n_rows, _LAYOUT_ROWS))
        row_indices = _indices_at_every_level(self.dataset, [self._indices[row] for row in rows])
        spread = np.unique(np.linspace(0, self.n_rows - 1, _MORE_LAYOUT_ROWS, dtype=int)).tolist()
        return FirstRows(elements(rows), row_indices, self.has_own_collate, read_more=lambda: elements(spread))


def _count_workers(dataset: object, loader: data.DataLoader[object] | None, options: Options) -> int:
    """Return how many worker processes should read the Dataset."""
    if options.workers is not None:
        return count_workers(options)
    if loader is not None:
        return loader.num_workers
    # Any Dataset may hold an open file, which workers would share. torchvision's folder Datasets are known not to.
    is_torchvision_folder = hasattr(dataset, "samples") and hasattr(dataset, "loader")
    return count_workers(options) if is_torchvision_folder else 0


def _indices_at_every_level(dataset: object, indices: list[Any]) -> list[list[int]]:
    """Return the indices of some rows in the Dataset, and in each Dataset that it is a subset of.

    A sampler may give keys that are not integers. Those are left out.
    """
    levels = [indices]
    while isinstance(dataset, data.Subset):
        levels.append([dataset.indices[index] for index in levels[-1]])
        dataset = dataset.dataset
    return [[int(index) for index in level if isinstance(index, SupportsIndex)] for level in levels]


class StreamSource(_ItemSource):
    """Rows that can only be read in order from the start: an IterableDataset's items, or a DataLoader's batches."""

    may_ignore_label_names = True

    def __init__(self, stream: Iterable[object], model: LoadedModel, options: Options) -> None:
        self._stream = stream
        self._is_collated = isinstance(stream, data.DataLoader)
        # A stream may give its rows only once, so the rows that show the layout are kept for the first reading.
        rest = iter(stream)
        first, n_rows = _take_rows(rest, self._is_collated, _LAYOUT_ROWS)
        later: list[object] = []

        def read_more() -> list[object]:
            later.extend(_take_rows(rest, self._is_collated, _MORE_LAYOUT_ROWS)[0])
            return later

        if first:
            self._learn_layout(FirstRows(first, [range(n_rows)], self._is_collated, read_more), model, options)
        self._first_reading: Iterator[object] | None = chain(first, later, rest)
        self.label_names = label_names_of(stream.dataset if isinstance(stream, data.DataLoader) else stream)

    def use_groups(self, groups: NDArray[Any], parts: Parts) -> None:
        """Give each row a group, in the stream's order. Their number is checked while the stream is read."""
        loader = self._stream
        if isinstance(loader, data.DataLoader) and _reorders_rows(loader):
            raise ValueError(
                f"{option('groups')} cannot follow a loader that shuffles its batches, or takes them from several "
                "workers in turn. Give its Dataset, or give each item a key 'group'."
            )
        if isinstance(loader, data.DataLoader) and loader.collate_fn not in _ORDER_KEEPING_COLLATES:
            warn(
                f"{option('groups')} cannot follow the rows of a stream through its collate function. If that sorts a "
                f"batch, the groups are on the wrong rows. {_GROUPS_FROM_COLLATE}"
            )
        super().use_groups(groups, parts)

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Yield the batches from row `start` to the end. Earlier rows are read and dropped, and `stop` is ignored."""
        stream: Iterator[Any] = self._first_reading or iter(self._stream)
        self._first_reading = None
        if not self._is_collated:
            stream = _in_lists(stream, size)
        n_read = 0
        for rows in stream:
            batch = self._reader(rows)
            if self.groups is not None and n_read + len(batch) > len(self.groups):
                raise ValueError(
                    f"{option('groups')} has {len(self.groups):,} entries, but the data has more inputs. Give one "
                    "group for each input."
                )
            if n_read >= start:
                yield batch
            n_read += len(batch)
        self._check_group_count(n_read)


def _reorders_rows(loader: data.DataLoader[object]) -> bool:
    if isinstance(loader.dataset, data.IterableDataset):
        return loader.num_workers > 1
    return isinstance(loader.sampler, (*_TRAINING_SAMPLERS, data.SubsetRandomSampler))


def _in_lists(items: Iterator[object], size: int) -> Iterator[list[object]]:
    """Yield the items in lists of `size`. The last list may be shorter."""
    while chunk := list(islice(items, size)):
        yield chunk


def _take_rows(stream: Iterator[object], is_collated: bool, n_wanted: int) -> tuple[list[object], int]:
    """Take items or batches from a stream until they hold `n_wanted` rows. Return them, and their number of rows."""
    first = []
    n_rows = 0
    for element in stream:
        if is_collated:
            first.append(mapped(element, torch.clone))  # A loader may reuse its buffer for the next batch.
            sizes = (len(tensor) for tensor in tensors_in(element) if tensor.ndim)
            n_rows += next(sizes, n_wanted)  # A batch without tensors has no known size, so it counts as enough.
        else:
            first.append(element)
            n_rows += 1
        if n_rows >= n_wanted:
            break
    return first, n_rows
