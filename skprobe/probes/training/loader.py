"""The loader that brings one probe's training features to the device, in batches.

Rows are numbered in two ways here. A *position* is a row's index in the `TrainingSet`. A *file index* is its index
when the same rows are sorted as they lie in X, which is the order that is quickest to read.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skprobe.common.arrays import row_chunks
from skprobe.common.devices import free_memory
from skprobe.common.ranks import current_ranks
from skprobe.probes.reading import read_blocks, to_device
from skprobe.probes.training.training_set import TrainingSet

# On a CPU, a probe's features are kept in memory only if they have at most _KEPT_VALUES values, and all blocks together
# have at most _MAX_TOTAL_VALUES. Otherwise they are streamed in every epoch, so memory does not grow with the rows.
_KEPT_VALUES = 2**27
_MAX_TOTAL_VALUES = 2**30
_BUFFER_VALUES = 2**24  # The size of the shuffle buffer for streamed rows.
_RUN_VALUES = 2**14  # Streaming reads runs of neighbouring rows of this size, which a disk does quickly.


class MicroBatch(NamedTuple):
    """Some rows of a batch, which go through the model at once."""

    positions: Tensor
    features: Tensor


# A batch is normally one micro-batch. It is several after the device has run out of memory, and it may be none on a
# rank that has none of its rows.
MicroBatches = Iterator[MicroBatch]

# A transform fills its first argument from its second, which holds rows as they are stored.
Transform = Callable[[Tensor, Tensor], object]


class FeatureLoader:
    """The features of one probe's training rows. Call `start` before iterating over them.

    Under torchrun, each rank owns a range of the rows, and gets the rows of each batch that it owns. Which rows form
    a batch depends only on the data and the seed, and not on the device, the ranks or `retries`.

    `retries` counts the times that the device has run out of memory. If it is above zero, no features are kept on the
    device, and the size of a micro-batch is halved that many times.
    """

    def __init__(self, data: TrainingSet, blocks: list[str], device: torch.device, retries: int = 0) -> None:
        self.data = data
        self.blocks = blocks
        self.device = device
        self.retries = retries
        self.n_rows = len(data.rows)
        self.width = sum(data.X.schema.block_sizes[block] for block in blocks)
        self._random = np.random.default_rng(data.seed)
        self._file_order = np.argsort(data.rows)  # The position of the row at each file index.

        ranks = current_ranks()
        first = self.n_rows * ranks.rank // ranks.size
        stop = self.n_rows * (ranks.rank + 1) // ranks.size
        self._own_file_indices = range(first, stop)
        self._own_positions = np.sort(self._file_order[first:stop])
        self._kept: Tensor | None = None  # The transformed features at `_own_positions`, if they stay in memory.

        n_total_values = self.n_rows * data.X.shape[1]
        self._is_small = self.n_rows * self.width <= _KEPT_VALUES and n_total_values <= _MAX_TOTAL_VALUES

    def read(self, positions: np.ndarray) -> Tensor:
        """Return the stored features of a few rows, whichever rank owns them. This works before `start` too."""
        return read_blocks(self.data.X, self.blocks, self.data.rows[positions], self.device)

    def on_device(self, values: np.ndarray) -> Tensor:
        """Return an array as a tensor on the loader's device."""
        return to_device(values, self.device)

    def start(self, transform: Transform, dtype: torch.dtype, keep: bool = True) -> None:
        """Set the transform and the dtype of all batches. With `keep`, load the rows once and for all if they fit."""
        self._transform = transform
        self._dtype = dtype
        if self.device.type == "cuda":
            n_bytes = len(self._own_positions) * self.width * dtype.itemsize
            fits = n_bytes < free_memory(self.device) / 2
        else:
            fits = self._is_small
        if keep and fits and not self.retries:
            self._kept = self._load_own_rows()

    def n_batches(self, batch_size: int) -> int:
        """Return the number of batches in an epoch."""
        return math.ceil(self.n_rows / batch_size)

    def full_batch(self) -> MicroBatches:
        """Yield every row of this rank once, without shuffling."""
        micro_batch_values = 2**21 if self.device.type == "cpu" else 2**25
        micro_batch_values >>= self.retries
        buffer_values = max(micro_batch_values, _BUFFER_VALUES >> self.retries)
        order = self._file_order[self._own_file_indices] if self._kept is None else self._own_positions
        for buffer in row_chunks(len(order), self.width, buffer_values):
            positions = self.on_device(order[buffer])
            features = self._load(order[buffer]) if self._kept is None else self._kept[buffer]
            for chunk in row_chunks(len(positions), self.width, micro_batch_values):
                yield MicroBatch(positions[chunk], features[chunk])

    def shuffled_batches(self, batch_size: int, epochs: int) -> Iterator[MicroBatches]:
        """Yield `n_batches(batch_size)` batches of nearly equal size in each epoch, drawn anew each time.

        Each batch overwrites the memory of the batch before it.
        """
        batch_memory = self._empty(0 if self.retries else min(batch_size, self.n_rows))
        for _ in range(epochs):
            for buffer in self._shuffle_buffers(batch_size):
                file_indices, edges = self._own_rows_of(*buffer)
                if self.retries:
                    positions = self._file_order[file_indices]
                    for start, stop in pairwise(edges):
                        yield self._load_micro_batches(positions[start:stop], batch_size)
                else:
                    yield from self._gather_batches(file_indices, edges, batch_memory)

    def fixed_batches(self, batch_size: int, epochs: int) -> Iterator[MicroBatches]:
        """Yield the same batches in each epoch, in a new order, so that kept rows need not be copied.

        A batch is a range of positions, which is a random sample. It is a view, so never write to it. Data that is
        too large to keep gets `shuffled_batches` instead.
        """
        if not self._is_small:
            yield from self.shuffled_batches(batch_size, epochs)
            return
        edges = np.searchsorted(self._own_positions, self._batch_edges(batch_size)).tolist()
        positions = self.on_device(self._own_positions)
        for _ in range(epochs):
            for index in self._random.permutation(len(edges) - 1):
                batch = slice(edges[index], edges[index + 1])
                if self._kept is None:
                    yield self._load_micro_batches(self._own_positions[batch], batch_size)
                else:
                    yield _whole_batch(positions[batch], self._kept[batch])

    def _batch_edges(self, batch_size: int) -> np.ndarray:
        """Return the row counts at which an epoch is cut into batches, from zero to `n_rows`."""
        n_batches = self.n_batches(batch_size)
        return np.arange(n_batches + 1) * self.n_rows // n_batches

    def _shuffle_buffers(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield one epoch, a buffer at a time: shuffled file indices, and the edges of the batches among them.

        Small data is one buffer. Otherwise each buffer is filled with random runs of neighbouring rows.
        """
        edges = self._batch_edges(batch_size)
        if self._is_small:
            # Shuffle the positions and not the file indices, so that the order of X does not matter.
            file_index_by_position = np.argsort(self._file_order)
            yield file_index_by_position[self._random.permutation(self.n_rows)], edges
            return
        run_length = max(1, _RUN_VALUES // self.width)
        run_starts = self._random.permutation(math.ceil(self.n_rows / run_length)) * run_length
        file_indices = (run_starts[:, None] + np.arange(run_length)).ravel()
        file_indices = file_indices[file_indices < self.n_rows]
        for batches in row_chunks(len(edges) - 1, batch_size * self.width, _BUFFER_VALUES):
            buffer_edges = edges[batches.start : batches.stop + 1]
            buffer = file_indices[buffer_edges[0] : buffer_edges[-1]]
            yield self._random.permutation(buffer), buffer_edges - buffer_edges[0]

    def _own_rows_of(self, file_indices: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Return a shuffle buffer without the rows of other ranks, and the edges of the batches in what is left."""
        own = self._own_file_indices
        is_own = (file_indices >= own.start) & (file_indices < own.stop)
        n_own_before = np.r_[0, np.cumsum(is_own)]
        return file_indices[is_own], n_own_before[edges].tolist()

    def _gather_batches(self, file_indices: np.ndarray, edges: list[int], memory: Tensor) -> Iterator[MicroBatches]:
        """Yield the batches of one shuffle buffer, copying each into `memory`.

        Streamed rows stay in their stored dtype. They are transformed a batch at a time, in the processor's cache.
        """
        if self._kept is None:
            in_file_order = np.sort(file_indices)
            source = self.read(self._file_order[in_file_order])
            source_rows = np.searchsorted(in_file_order, file_indices)
        else:
            source = self._kept
            source_rows = np.searchsorted(self._own_positions, self._file_order[file_indices])
        positions = self.on_device(self._file_order[file_indices])
        index = self.on_device(source_rows)
        for start, stop in pairwise(edges):
            features = memory[: stop - start]
            if self._kept is None:
                self._transform(features, source.index_select(0, index[start:stop]))
            else:
                torch.index_select(source, 0, index[start:stop], out=features)
            yield _whole_batch(positions[start:stop], features)

    def _load_micro_batches(self, positions: np.ndarray, batch_size: int) -> MicroBatches:
        """Yield one batch, reading each of its micro-batches only when it is needed."""
        micro_batch_size = max(1, batch_size >> self.retries)
        for chunk in row_chunks(len(positions), 1, micro_batch_size):
            yield MicroBatch(self.on_device(positions[chunk]), self._load(positions[chunk]))

    def _load(self, positions: np.ndarray) -> Tensor:
        """Return the transformed features at these positions."""
        features = self._empty(len(positions))
        for chunk, stored in self._read_in_chunks(positions):
            self._transform(features[chunk], stored)
        return features

    def _load_own_rows(self) -> Tensor:
        """Return the transformed features at `_own_positions`, having read them in file order."""
        positions = self._file_order[self._own_file_indices]
        destinations = self.on_device(np.searchsorted(self._own_positions, positions))
        features = self._empty(len(positions))
        for chunk, stored in self._read_in_chunks(positions):
            transformed = stored.new_empty(stored.shape, dtype=self._dtype)
            self._transform(transformed, stored)
            features.index_copy_(0, destinations[chunk], transformed)
        return features

    def _read_in_chunks(self, positions: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of `positions`, each with the stored features of its rows.

        On a CPU, a large read is cut into chunks that stay in the processor's cache while they are transformed.
        """
        is_cpu = self.device.type == "cpu"
        for span in row_chunks(len(positions), self.width, 2**22 if is_cpu else 2**24):
            stored = self.read(positions[span])
            for chunk in row_chunks(len(stored), self.width, 2**17 if is_cpu else 2**24):
                yield slice(span.start + chunk.start, span.start + chunk.stop), stored[chunk]

    def _empty(self, n_rows: int) -> Tensor:
        """Return uninitialised memory for the transformed features of this many rows."""
        if self.device.type != "cpu" or n_rows == 0:
            return torch.empty(n_rows, self.width, dtype=self._dtype, device=self.device)
        # Unlike torch, numpy asks Linux for huge pages, which are several times quicker to fill.
        row_bytes = self.width * self._dtype.itemsize
        return torch.from_numpy(np.empty((n_rows, row_bytes), np.uint8)).view(self._dtype)


def _whole_batch(positions: Tensor, features: Tensor) -> MicroBatches:
    """Yield a batch as a single micro-batch, or nothing if the batch has no rows."""
    if len(positions):
        yield MicroBatch(positions, features)
