"""Sources that read a torch Dataset or DataLoader. They get the inputs and the labels in the same pass."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, SupportsIndex

import torch
from torch.utils import data

from extract.options import Options
from extract.sources.base import Batch, Source
from extract.sources.items import BatchReader, ItemReader
from extract.sources.tables import label_names_of
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import mapped, tensors_in
from skprobe.network.loading import LoadedModel

# These samplers shuffle, repeat or divide the rows for training. They are ignored, as calibration needs each row once.
_TRAINING_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_LAYOUT_ROWS = 16  # This many rows are read first, to tell the label from the other parts of an item.


def from_torch(dataset_or_loader: Any, model: LoadedModel, options: Options) -> Source:
    """Return the source for a DataLoader, an IterableDataset, or anything else that has a length and items."""
    if isinstance(dataset_or_loader, data.DataLoader):
        return _from_loader(dataset_or_loader, model, options)
    if isinstance(dataset_or_loader, data.IterableDataset):
        return StreamSource(dataset_or_loader, model, options.no_labels)
    return DatasetSource(dataset_or_loader, model, options)


def _from_loader(loader: data.DataLoader[object], model: LoadedModel, options: Options) -> Source:
    """Return a source of the rows that a DataLoader would give, in a repeatable order wherever that is possible."""
    if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
        return StreamSource(loader, model, options.no_labels)
    indices = None
    batch_size = loader.batch_size
    if batch_size is None:  # The user gave a batch sampler of their own.
        batches = [list(batch) for batch in loader.batch_sampler]
        indices = [index for batch in batches for index in batch]
        batch_size = max(map(len, batches), default=1)
    elif isinstance(loader.sampler, data.SubsetRandomSampler):
        indices = sorted(loader.sampler)
    elif not isinstance(loader.sampler, _TRAINING_SAMPLERS):
        indices = list(loader.sampler)
    source = DatasetSource(loader.dataset, model, options, indices, loader)
    source.batch_size = batch_size
    return source


class DatasetSource(IndexedSource):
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
        if loader is not None and loader.collate_fn is not data.default_collate:
            self._collate = loader.collate_fn

        if self.n_rows:
            self._reader = self._make_reader(model, options.no_labels)
            if self._reader.preprocessor is not None:
                self.preprocessing = self._reader.preprocessor.record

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

    def _read(self, rows: Sequence[int]) -> Batch:
        return self._reader(self._fetch(rows))

    def _fetch(self, rows: Sequence[int]) -> Any:
        """Return the items of these rows, or the batch that the user's own `collate_fn` makes of them."""
        indices = [self._indices[row] for row in rows]
        get_items = getattr(self.dataset, "__getitems__", None)
        items = get_items(indices) if get_items else [self.dataset[index] for index in indices]
        return items if self._collate is None else self._collate(items)

    def _make_reader(self, model: LoadedModel, no_labels: bool) -> ItemReader | BatchReader:
        """Return a reader that has learnt the layout of the items from the first rows."""
        rows = range(min(len(self._indices), _LAYOUT_ROWS))
        row_indices = _indices_at_every_level(self.dataset, [self._indices[row] for row in rows])
        if self.has_own_collate:
            return BatchReader([self._fetch(rows)], row_indices, model, no_labels)
        return ItemReader(self._fetch(rows), row_indices, model, no_labels)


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


class StreamSource(Source):
    """Rows that can only be read in order from the start: an IterableDataset's items, or a DataLoader's batches."""

    may_ignore_label_names = True

    def __init__(self, stream: Iterable[object], model: LoadedModel, no_labels: bool) -> None:
        self._stream = stream
        self._is_collated = isinstance(stream, data.DataLoader)
        # A stream may give its rows only once, so the rows that show the layout are kept for the first reading.
        rest = iter(stream)
        first, n_rows = _take_first_rows(rest, self._is_collated)
        self._first_reading: Iterator[object] | None = chain(first, rest)
        if first:
            reader_class = BatchReader if self._is_collated else ItemReader
            self._reader = reader_class(first, [range(n_rows)], model, no_labels)
            if self._reader.preprocessor is not None:
                self.preprocessing = self._reader.preprocessor.record
        self.label_names = label_names_of(stream.dataset if isinstance(stream, data.DataLoader) else stream)

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Yield the batches from row `start` to the end. Earlier rows are read and dropped, and `stop` is ignored."""
        stream: Iterator[Any] = self._first_reading or iter(self._stream)
        self._first_reading = None
        if not self._is_collated:
            stream = _in_lists(stream, size)
        n_read = 0
        for rows in stream:
            batch = self._reader(rows)
            if n_read >= start:
                yield batch
            n_read += len(batch)


def _in_lists(items: Iterator[object], size: int) -> Iterator[list[object]]:
    """Yield the items in lists of `size`. The last list may be shorter."""
    while chunk := list(islice(items, size)):
        yield chunk


def _take_first_rows(stream: Iterator[object], is_collated: bool) -> tuple[list[object], int]:
    """Take enough items or batches from a stream to show their layout. Return them, and their number of rows."""
    first = []
    n_rows = 0
    for element in stream:
        if is_collated:
            first.append(mapped(element, torch.clone))  # A loader may reuse its buffer for the next batch.
            sizes = (len(tensor) for tensor in tensors_in(element) if tensor.ndim)
            n_rows += next(sizes, _LAYOUT_ROWS)  # A batch without tensors has no known size, so it counts as enough.
        else:
            first.append(element)
            n_rows += 1
        if n_rows >= _LAYOUT_ROWS:
            break
    return first, n_rows
