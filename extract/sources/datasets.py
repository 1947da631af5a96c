"""torch Datasets and DataLoaders. Inputs and labels are taken in the same pass."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data

from extract.options import Options
from extract.sources.base import Batch, Source
from extract.sources.frames import label_names_of
from extract.sources.items import BatchReader, ItemReader
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import mapped, tensors_in
from skprobe.network.loading import LoadedModel

# These shuffle, repeat or share out rows for training. Calibration wants every row once.
_TRAINING_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_SAMPLE = 16  # Rows that are read first, to tell a label from an index.


class DatasetSource(IndexedSource):
    def __init__(
        self,
        dataset: Any,
        model: LoadedModel,
        options: Options,
        indices: Sequence[Any] | None = None,
        loader: data.DataLoader[Any] | None = None,
    ) -> None:
        self.dataset = dataset
        self._no_labels = options.no_labels
        self._indices = range(len(dataset)) if indices is None else indices
        self.n_rows = len(self._indices)
        self._collate = None if loader is None or loader.collate_fn is data.default_collate else loader.collate_fn
        if self.n_rows:
            self._reader = self._learn_layout(model)
            self.preprocessing = model.preprocessing if self._reader.is_raw else None
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        if not self._no_labels and getattr(dataset, "target_transform", None) is None:  # That one renumbers.
            self.label_names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
        if self.label_names is None:
            _name_labels(self, dataset)
        # Any Dataset may hold an open file, which workers would share. torchvision's folders are known not to.
        if options.workers is not None or (
            loader is None and hasattr(dataset, "samples") and hasattr(dataset, "loader")
        ):
            self._workers = count_workers(options)
        else:
            self._workers = 0 if loader is None else loader.num_workers

    @property
    def has_own_collate(self) -> bool:
        return self._collate is not None

    def _read(self, rows: Sequence[int]) -> Batch:
        return self._reader(self._fetch(rows))

    def _fetch(self, rows: Sequence[int]) -> Any:
        """The items, or the batch that the user's own collate_fn makes of them."""
        indices = [self._indices[row] for row in rows]
        at_once = getattr(self.dataset, "__getitems__", None)
        items = at_once(indices) if at_once else [self.dataset[index] for index in indices]
        return items if self._collate is None else self._collate(items)

    def _learn_layout(self, model: LoadedModel) -> ItemReader | BatchReader:
        rows = range(min(self.n_rows, _SAMPLE))
        numberings = _numberings(self.dataset, [self._indices[row] for row in rows])
        if self._collate is not None:
            return BatchReader([self._fetch(rows)], numberings, model, self._no_labels)
        return ItemReader(self._fetch(rows), numberings, model, self._no_labels)


def _numberings(dataset: Any, indices: list[Any]) -> list[list[Any]]:
    """What these rows are called in the Dataset, and in each that it is a subset of."""
    numberings = [indices]
    while isinstance(dataset, data.Subset):
        numberings.append([dataset.indices[index] for index in numberings[-1]])
        dataset = dataset.dataset
    return [[int(index) for index in numbers if hasattr(index, "__index__")] for numbers in numberings]


class StreamSource(Source):
    """Rows that can only be read in order, from the first: items, or else batches that are collated already."""

    def __init__(self, stream: Iterable[Any], is_collated: bool, model: LoadedModel, no_labels: bool) -> None:
        self._stream = stream
        self._is_collated = is_collated
        # A stream may give its rows only once, so those that show the layout are kept for the first reading.
        rest = iter(stream)
        first, n_seen = _first_of(rest, is_collated)
        self._opened: Iterator[Any] | None = chain(first, rest)
        if first:
            kind = BatchReader if is_collated else ItemReader
            self._reader = kind(first, [range(n_seen)], model, no_labels)
            self.preprocessing = model.preprocessing if self._reader.is_raw else None

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        stream = self._opened or iter(self._stream)
        self._opened = None
        passed = 0
        for given in stream if self._is_collated else iter(lambda: list(islice(stream, size)), []):
            batch = self._reader(given)
            if passed >= start:
                yield batch
            passed += len(batch)


def _first_of(stream: Iterator[Any], is_collated: bool) -> tuple[list[Any], int]:
    """Enough of it to show the layout, and how many rows that is. They are copied, as a stream may reuse a buffer."""
    first = []
    n_rows = 0
    for given in stream:
        first.append(mapped(given, torch.clone) if is_collated else given)
        sizes = (len(tensor) for tensor in tensors_in(given) if tensor.ndim)
        n_rows += next(sizes, _SAMPLE) if is_collated else 1
        if n_rows >= _SAMPLE:
            break
    return first, n_rows


def _name_labels(source: Source, dataset: Any) -> Source:
    source.label_names = label_names_of(dataset)
    source.may_ignore_label_names = True
    return source


def from_torch(source: Any, model: LoadedModel, options: Options) -> Source:
    if isinstance(source, data.IterableDataset):
        return _name_labels(StreamSource(source, False, model, options.no_labels), source)
    if not isinstance(source, data.DataLoader):
        return DatasetSource(source, model, options)
    if isinstance(source.dataset, data.IterableDataset) or source.batch_sampler is None:
        return _name_labels(StreamSource(source, True, model, options.no_labels), source.dataset)
    indices: list[Any] | None = None
    size = source.batch_size
    if source.batch_size is None:
        batches = [list(batch) for batch in source.batch_sampler]
        indices = [index for batch in batches for index in batch]
        size = max(map(len, batches), default=1)
    elif not isinstance(source.sampler, _TRAINING_SAMPLERS):
        indices = list(source.sampler)
        if isinstance(source.sampler, data.SubsetRandomSampler):
            indices.sort()
    rows = DatasetSource(source.dataset, model, options, indices, source)
    rows.batch_size = size
    return rows
