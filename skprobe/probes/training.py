"""The rows that probes train on, and the feed that brings one block of them to the device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from skprobe.activations import Activations, row_chunks

_RESIDENT_VALUES = 2**27  # A block up to this size is read once. A larger one is streamed in every epoch.
_BUFFER_VALUES = 2**26  # The rows that are shuffled together while streaming.
_RUN_VALUES = 2**15  # Streaming reads runs of neighbouring rows this long, which any disk does quickly.


@dataclass(frozen=True)
class TrainingSet:
    """Distinct rows, each with the total weight of its copies, for several models trained side by side.

    Model 0 trains on all rows. With folds, model f + 1 trains on those outside fold f.
    """

    X: Activations
    rows: np.ndarray  # Of X, in the order of their content, so that the order they came in does not matter.
    targets: np.ndarray  # Numbered among the classes that occur.
    weights: np.ndarray  # (n_models, n_rows)
    seen: np.ndarray  # (n_models, n_targets): whether the model trains on that class.
    seed: int


class Feed:
    """One block's training rows, in batches on the device."""

    def __init__(self, data: TrainingSet, block: str, device: torch.device) -> None:
        self.data, self.block, self.device = data, block, device
        self.n_rows, self.width = len(data.rows), data.X._schema.block_sizes[block]
        self.random = np.random.default_rng(data.seed)
        self._resident: torch.Tensor | None = None
        self._file_order = np.argsort(data.rows)
        self._place = np.argsort(self._file_order)
        if self.n_rows * self.width <= _RESIDENT_VALUES:
            self._resident = self._read(self._file_order)

    def take(self, positions: np.ndarray) -> torch.Tensor:
        """A few rows, as stored."""
        if self._resident is None:
            return self._read(positions)
        return self._resident.index_select(0, self.on_device(self._place[positions]))

    def in_order(self, values: int = 2**19) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every row once, as (positions, features)."""
        for buffer in row_chunks(self.n_rows, self.width, _BUFFER_VALUES if self._resident is None else 2**62):
            positions = self.on_device(self._file_order[buffer])
            features = self._read(self._file_order[buffer]) if self._resident is None else self._resident
            for part in row_chunks(len(positions), self.width, values):
                yield positions[part], features[part]

    def n_batches(self, size: int) -> int:
        return -(-self.n_rows // size)

    def shuffled(self, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One epoch in `n_batches(size)` batches of nearly equal size, as (positions, features)."""
        count = self.n_batches(size)
        bounds = np.arange(count + 1) * self.n_rows // count
        if self._resident is not None:
            order = self.random.permutation(self.n_rows)
            positions, places = self.on_device(order), self.on_device(self._place[order])
            for start, stop in itertools.pairwise(bounds):
                yield positions[start:stop], self._resident.index_select(0, places[start:stop])
            return
        run = max(1, _RUN_VALUES // self.width)
        ranks = self.random.permutation(-(-self.n_rows // run)).repeat(run)[: self.n_rows]
        order = np.argsort(ranks, kind="stable")
        for batches in row_chunks(count, size * self.width, _BUFFER_VALUES):
            edges = bounds[batches.start : batches.stop + 1]
            held = self._file_order[np.sort(order[edges[0] : edges[-1]])]
            features, mixed = self._read(held), self.random.permutation(len(held))
            positions, places = self.on_device(held[mixed]), self.on_device(mixed)
            for start, stop in zip(edges - edges[0], edges[1:] - edges[0], strict=False):
                yield positions[start:stop], features.index_select(0, places[start:stop])

    def on_device(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self.device)

    def _read(self, positions: np.ndarray) -> torch.Tensor:
        return read_block(self.data.X, self.block, self.data.rows[positions], self.device)


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def read_block(X: Activations, block: str, rows: slice | np.ndarray, device: torch.device) -> torch.Tensor:
    """Rows of a block on the device, as stored, and known to be finite. Never write to them."""
    values = X._read(block, rows)
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if values.size and not all(bound.isfinite() for bound in torch.aminmax(tensor)):
        X._refuse_non_finite(block, values, rows)
    return to_device(tensor.numpy(), device)
