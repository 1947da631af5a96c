"""torch Datasets and DataLoaders. Inputs and labels are taken in the same pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from extract.sources.arrays import as_column
from extract.sources.base import Batch, Source
from skprobe.network.inputs import Inputs

_LABEL_KEYS = ("labels", "label", "y", "target", "targets")
# These shuffle, repeat or share out rows for training. Calibration wants every row once.
_TRAINING_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class DatasetSource(Source):
    def __init__(
        self,
        dataset: Any,
        indices: Sequence[Any] | None = None,
        collate: Callable[..., Any] | None = None,
        workers: int = 0,
    ) -> None:
        self._dataset, self._collate, self._workers = dataset, collate, workers
        self._indices = range(len(dataset)) if indices is None else indices
        self.n_rows = len(self._indices)
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        self.label_names = getattr(dataset, "classes", None)

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        loader = data.DataLoader(
            self._dataset,
            size,
            sampler=self._indices[start:stop],
            collate_fn=self._collate,
            num_workers=self._workers if stop is None or stop - start > size else 0,
            generator=torch.Generator(),  # Else it draws from the user's global one.
        )
        return map(split_batch, loader)


class StreamSource(Source):
    """Batches that can only be read in order, from the first."""

    def __init__(self, stream: Callable[[int], Iterable[Any]]) -> None:
        self._stream = stream

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        passed = 0
        for batch in map(split_batch, self._stream(size)):
            if passed >= start:
                yield batch
            passed += len(batch)


def from_torch(source: Any, workers: int) -> Source:
    if isinstance(source, data.IterableDataset):
        return StreamSource(lambda size: data.DataLoader(source, size))
    if not isinstance(source, data.DataLoader):
        return DatasetSource(source, workers=workers)
    if isinstance(source.dataset, data.IterableDataset) or source.batch_sampler is None:
        return StreamSource(lambda size: source)
    indices: list[Any] | None
    if source.batch_size is None:
        batches = [list(batch) for batch in source.batch_sampler]
        indices, size = [index for batch in batches for index in batch], max(map(len, batches), default=1)
    elif isinstance(source.sampler, _TRAINING_SAMPLERS):
        indices, size = None, source.batch_size
    else:
        indices, size = list(source.sampler), source.batch_size
        if isinstance(source.sampler, data.SubsetRandomSampler):
            indices.sort()
    rows = DatasetSource(source.dataset, indices, source.collate_fn, source.num_workers)
    rows.batch_size = size
    return rows


def split_batch(batch: Any) -> Batch:
    """Read (inputs, ..., labels), a dict with "labels" or "label" in it, or inputs alone."""
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    labels = parts.pop() if len(parts) > 1 else None
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        kwargs = dict(parts[0])
        key = next((key for key in _LABEL_KEYS if key in kwargs), None)
        own = None if key is None else kwargs.pop(key)
        inputs, labels = Inputs((), kwargs), own if labels is None else labels
    else:
        inputs = Inputs(tuple(torch.as_tensor(part) if isinstance(part, np.ndarray) else part for part in parts))
    if next(inputs.tensors(), None) is None:
        raise ValueError(
            "The Dataset's items hold no tensors. Make each item (input, label), with the input as the model "
            "takes it: tokenise texts, and give images a transform."
        )
    column = as_column(labels, "labels")
    if column is not None and len(column) != len(inputs):
        raise ValueError(f"A batch has {len(inputs)} inputs but {len(column)} labels. Put the rows on the first axis.")
    return Batch(inputs, column)
