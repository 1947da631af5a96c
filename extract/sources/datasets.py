"""torch Datasets and DataLoaders. Inputs and labels are taken in the same pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from extract.options import Options
from extract.sources.arrays import as_column
from extract.sources.base import Batch, Source
from extract.sources.frames import label_names_of
from extract.sources.raw_items import LABEL_KEYS, RawCollator, is_raw
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

# These shuffle, repeat or share out rows for training. Calibration wants every row once.
_TRAINING_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class DatasetSource(IndexedSource):
    def __init__(
        self,
        dataset: Any,
        model: LoadedModel,
        options: Options,
        indices: Sequence[Any] | None = None,
        loader: data.DataLoader[Any] | None = None,
    ) -> None:
        self._dataset = dataset
        self._no_labels = options.no_labels
        self._indices = range(len(dataset)) if indices is None else indices
        self.n_rows = len(self._indices)
        self._collate: Callable[..., Any] = data.default_collate if loader is None else loader.collate_fn
        has_preprocessing = model.prepare_image is not None or model.tokenize is not None
        if has_preprocessing and self._collate is data.default_collate and self.n_rows:
            example = dataset[self._indices[0]]
            if is_raw(example):
                self._collate = RawCollator(example, model)
                self.preprocessing = model.preprocessing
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

    def _read(self, rows: Sequence[int]) -> Batch:
        indices = [self._indices[row] for row in rows]
        at_once = getattr(self._dataset, "__getitems__", None)
        items = at_once(indices) if at_once else [self._dataset[index] for index in indices]
        return split_batch(self._collate(items), self._no_labels)


class StreamSource(Source):
    """Batches that can only be read in order, from the first."""

    def __init__(self, stream: Callable[[int], Iterable[Any]], no_labels: bool) -> None:
        self._stream = stream
        self._no_labels = no_labels

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        passed = 0
        for given in self._stream(size):
            batch = split_batch(given, self._no_labels)
            if passed >= start:
                yield batch
            passed += len(batch)


def _name_labels(source: Source, dataset: Any) -> Source:
    source.label_names = label_names_of(dataset)
    source.may_ignore_label_names = True
    return source


def from_torch(source: Any, model: LoadedModel, options: Options) -> Source:
    if isinstance(source, data.IterableDataset):
        return _name_labels(StreamSource(lambda size: data.DataLoader(source, size), options.no_labels), source)
    if not isinstance(source, data.DataLoader):
        return DatasetSource(source, model, options)
    if isinstance(source.dataset, data.IterableDataset) or source.batch_sampler is None:
        return _name_labels(StreamSource(lambda size: source, options.no_labels), source.dataset)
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


def split_batch(batch: Any, no_labels: bool) -> Batch:
    """Read (inputs, ..., labels), a dict with "labels" or "label" in it, or inputs alone."""
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    labels = parts.pop() if len(parts) > 1 else None
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        kwargs = dict(parts[0])
        key = next((key for key in LABEL_KEYS if key in kwargs), None)
        own = None if key is None else kwargs.pop(key)
        inputs = Inputs((), kwargs)
        labels = own if labels is None else labels
    else:
        inputs = Inputs(tuple(torch.as_tensor(part) if isinstance(part, np.ndarray) else part for part in parts))
    if next(inputs.tensors(), None) is None:
        raise ValueError(
            "The Dataset's items hold no tensors. Make each item (input, label), with the input as the model "
            "takes it: tokenise texts, and give images a transform."
        )
    column = None if no_labels else as_column(labels, "labels")
    if column is not None and len(column) != len(inputs):
        raise ValueError(f"A batch has {len(inputs)} inputs but {len(column)} labels. Put the rows on the first axis.")
    return Batch(inputs, column)
