"""The feed that brings one probe's features of a training set to the device."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch

from skprobe.activations import Activations, ArrayStore
from skprobe.common.arrays import row_chunks
from skprobe.common.devices import as_tensor, free_memory
from skprobe.common.ranks import current_ranks
from skprobe.probes.training.training_set import TrainingSet

# On a CPU a block is kept in memory only when both it and all of X are modest. Otherwise it is read in every
# epoch, and memory does not grow with the rows.
_KEPT_VALUES, _MODEST_VALUES = 2**27, 2**30
_BUFFER_VALUES = 2**24  # The rows that are shuffled together while streaming.
_RUN_VALUES = 2**14  # Streaming reads runs of neighbouring rows this long, which a disk does quickly.

Piece = tuple[torch.Tensor, torch.Tensor]  # Positions in the training set, and those rows' features.
Prepare = Callable[[torch.Tensor, torch.Tensor], object]  # Fills its first argument from stored rows.


class Feed:
    """One probe's training rows. Each rank gets its share of every batch.

    The batches depend on the data and the seed alone: not on the device, the ranks or `retries`, which counts
    the times that the device has run out of memory. Then nothing is kept there, and batches come in pieces.
    """

    def __init__(self, data: TrainingSet, blocks: list[str], device: torch.device, retries: int = 0) -> None:
        self.data = data
        self.blocks = blocks
        self.device = device
        self.retries = retries
        self.n_rows = len(data.rows)
        self.width = sum(data.X.schema.block_sizes[block] for block in blocks)
        self._random = np.random.default_rng(data.seed)
        self._file_order = np.argsort(data.rows)
        ranks = current_ranks()
        self._own = range(self.n_rows * ranks.rank // ranks.size, self.n_rows * (ranks.rank + 1) // ranks.size)
        self._modest = self.n_rows * self.width <= _KEPT_VALUES and self.n_rows * data.X.shape[1] <= _MODEST_VALUES
        self._kept: torch.Tensor | None = None  # This rank's rows, in the order of their positions.
        self._kept_positions = np.sort(self._file_order[self._own])

    def take(self, positions: np.ndarray) -> torch.Tensor:
        """A few rows, as stored, whichever rank they belong to."""
        return read_blocks(self.data.X, self.blocks, self.data.rows[positions], self.device)

    def open(self, prepare: Prepare, dtype: torch.dtype, keep: bool = True) -> None:
        """From here on, rows come through `prepare`, as `dtype`. With `keep`, they stay if they fit."""
        self._prepare, self._dtype = prepare, dtype
        fits = self._modest
        if self.device.type == "cuda":
            fits = len(self._own) * self.width * dtype.itemsize < free_memory(self.device) / 2
        if keep and fits and not self.retries:
            self._kept = self._load_own()

    def in_order(self) -> Iterator[Piece]:
        """Every row of this rank once."""
        values = (2**21 if self.device.type == "cpu" else 2**25) >> self.retries
        own = self._file_order[self._own] if self._kept is None else self._kept_positions
        for buffer in row_chunks(len(own), self.width, max(values, _BUFFER_VALUES >> self.retries)):
            positions = self.on_device(own[buffer])
            features = self._load(own[buffer]) if self._kept is None else self._kept[buffer]
            for part in row_chunks(len(positions), self.width, values):
                yield positions[part], features[part]

    def n_batches(self, size: int) -> int:
        return -(-self.n_rows // size)

    def shuffled(self, size: int, epochs: int) -> Iterator[Iterator[Piece]]:
        """`n_batches(size)` batches of nearly equal size for each epoch, each as its pieces.

        A batch's memory is used again for the next.
        """
        batch = self._empty(0 if self.retries else min(size, self.n_rows))
        for _ in range(epochs):
            for order, edges in self._buffers(size):
                is_own = (order >= self._own.start) & (order < self._own.stop)
                order, edges = order[is_own], np.r_[0, np.cumsum(is_own)][edges].tolist()
                if self.retries:
                    positions = self._file_order[order]
                    yield from (self._pieces(positions[a:b], max(1, size >> self.retries)) for a, b in pairwise(edges))
                else:
                    yield from self._batches(order, edges, batch)

    def in_fixed_batches(self, size: int, epochs: int) -> Iterator[Iterator[Piece]]:
        """As `shuffled`, but a batch holds the same rows in each epoch, so kept rows are used where they lie.

        Positions are in the order of the rows' hashes, so neighbours are a random sample. Never write to a batch.
        """
        if not self._modest:
            yield from self.shuffled(size, epochs)
            return
        edges = np.searchsorted(self._kept_positions, self._bounds(size)).tolist()
        batches = [slice(a, b) for a, b in pairwise(edges)]
        positions = self.on_device(self._kept_positions)
        for _ in range(epochs):
            for batch in map(batches.__getitem__, self._random.permutation(len(batches))):
                if self._kept is None:
                    yield self._pieces(self._kept_positions[batch], max(1, size >> self.retries))
                else:
                    yield iter([(positions[batch], self._kept[batch])] if batch.stop > batch.start else [])

    def on_device(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self.device)

    def _bounds(self, size: int) -> np.ndarray:
        count = self.n_batches(size)
        return np.arange(count + 1) * self.n_rows // count

    def _buffers(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One epoch as shuffled places in the file's order, with the edges of the batches among them."""
        bounds = self._bounds(size)
        if self._modest:
            yield np.argsort(self._file_order)[self._random.permutation(self.n_rows)], bounds
            return
        run = max(1, _RUN_VALUES // self.width)
        order = (self._random.permutation(-(-self.n_rows // run))[:, None] * run + np.arange(run)).ravel()
        order = order[order < self.n_rows]
        for batches in row_chunks(len(bounds) - 1, size * self.width, _BUFFER_VALUES):
            edges = bounds[batches.start : batches.stop + 1]
            yield self._random.permutation(order[edges[0] : edges[-1]]), edges - edges[0]

    def _batches(self, order: np.ndarray, edges: list[int], batch: torch.Tensor) -> Iterator[Iterator[Piece]]:
        """A streamed buffer stays as stored, and each batch is prepared while it is in the processor's cache."""
        if self._kept is None:
            held = np.sort(order)
            source, places = self.take(self._file_order[held]), np.searchsorted(held, order)
        else:
            source, places = self._kept, np.searchsorted(self._kept_positions, self._file_order[order])
        positions, index = self.on_device(self._file_order[order]), self.on_device(places)
        for a, b in pairwise(edges):
            features = batch[: b - a]
            if self._kept is None:
                self._prepare(features, source.index_select(0, index[a:b]))
            else:
                torch.index_select(source, 0, index[a:b], out=features)
            yield iter([(positions[a:b], features)] if b > a else [])

    def _pieces(self, positions: np.ndarray, size: int) -> Iterator[Piece]:
        for part in row_chunks(len(positions), 1, size):
            yield self.on_device(positions[part]), self._load(positions[part])

    def _empty(self, n_rows: int) -> torch.Tensor:
        if self.device.type != "cpu" or not n_rows:
            return torch.empty(n_rows, self.width, dtype=self._dtype, device=self.device)
        # numpy asks Linux for huge pages, which makes both filling and shuffling much quicker.
        return torch.from_numpy(np.empty((n_rows, self.width * self._dtype.itemsize), np.uint8)).view(self._dtype)

    def _load(self, positions: np.ndarray) -> torch.Tensor:
        result = self._empty(len(positions))
        for rows, stored in self._read(positions):
            self._prepare(result[rows], stored)
        return result

    def _load_own(self) -> torch.Tensor:
        """This rank's rows are read in the file's order, and put in that of their positions."""
        positions = self._file_order[self._own]
        places = self.on_device(np.searchsorted(self._kept_positions, positions))
        result = self._empty(len(positions))
        for rows, stored in self._read(positions):
            prepared = stored.new_empty(stored.shape, dtype=self._dtype)
            self._prepare(prepared, stored)
            _put_rows(result, places[rows], prepared)
        return result

    def _read(self, positions: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
        """Stored rows, and their places among `positions`. On a CPU, few enough at a time to stay in its cache."""
        is_cpu = self.device.type == "cpu"
        for outer in row_chunks(len(positions), self.width, 2**22 if is_cpu else 2**24):
            stored = self.take(positions[outer])
            for rows in row_chunks(len(stored), self.width, 2**17 if is_cpu else 2**24):
                yield slice(outer.start + rows.start, outer.start + rows.stop), stored[rows]


def _put_rows(target: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
    if target.is_cpu:  # numpy copies a row at a time, and torch a value at a time.
        dtype = torch.int16 if target.dtype == torch.bfloat16 else target.dtype  # numpy has no bfloat16.
        target.view(dtype).numpy()[places.numpy()] = rows.view(dtype).numpy()
    else:
        target.index_copy_(0, places, rows)


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def read_blocks(X: Activations, blocks: list[str], rows: slice | np.ndarray, device: torch.device) -> torch.Tensor:
    """The features of some blocks, side by side."""
    parts = [read_block(X, block, rows, device) for block in blocks]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def read_block(X: Activations, block: str, rows: slice | np.ndarray, device: torch.device) -> torch.Tensor:
    """Rows of a block on the device, as stored, and known to be finite. Never write to them."""
    values = X.stored(block, rows)
    if isinstance(X.store, ArrayStore) and values.size:  # Extraction has checked what is in a cache.
        low, high = torch.aminmax(as_tensor(values))
        if not (low.isfinite() and high.isfinite()):
            X.refuse_non_finite(block, values, rows)
    return to_device(values, device)
