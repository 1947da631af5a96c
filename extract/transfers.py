"""Move tensors to the device and back. On CUDA both ways have a stream of their own, and the host does not wait."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from skprobe.network.inputs import Inputs

_SLOTS = 3  # One is filled while one is sent and one is computed. The host runs no further ahead.
_ALIGNMENT = 8

Layout = Sequence[tuple[Sequence[int], torch.dtype]]  # The shape and type of each tensor in a parcel.


@dataclass
class _Slot:
    """Host buffers for the tensors of one forward pass."""

    is_free: Any  # An event, after the last pass that used them.
    buffers: dict[int, Tensor] = field(default_factory=dict)

    def staged(self, place: int, tensor: Tensor, pinned: bool) -> Tensor:
        """Always a copy, as a loader may fill its own pinned buffer again while this one is in flight."""
        if place not in self.buffers or len(self.buffers[place]) < tensor.nbytes:
            self.buffers[place] = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        strides = torch.empty_like(tensor, device="meta").stride()
        flat = self.buffers[place][: tensor.nbytes].view(tensor.dtype)
        return flat.as_strided(tensor.shape, strides).copy_(tensor)


@dataclass(frozen=True)
class Parcel:
    """Several tensors in one piece of memory, so that one transfer moves them all."""

    memory: Tensor
    layout: Layout

    @classmethod
    def empty(cls, layout: Layout, device: torch.device) -> "Parcel":
        size = sum(_padded(_n_bytes(shape, dtype)) for shape, dtype in layout)
        return cls(torch.empty(size, dtype=torch.uint8, device=device), layout)

    def tensors(self) -> Iterator[Tensor]:
        start = 0
        for shape, dtype in self.layout:
            size = _n_bytes(shape, dtype)
            yield self.memory[start : start + size].view(dtype).view(shape)
            start += _padded(size)


@dataclass(frozen=True)
class Delivery:
    """A parcel on its way to the host."""

    _sent: Parcel  # Held, so that the device does not use its memory again before it is read.
    _copy: Parcel
    _arrived: Any

    def wait(self) -> list[Tensor]:
        self._arrived.synchronize()
        return list(self._copy.tensors())


class Transfers:
    """Between the host and one device. Elsewhere than on CUDA, the streams and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._backend: Any = torch.cuda if self._is_cuda else torch.cpu
        self._up = torch.cuda.Stream(device) if self._is_cuda else torch.cpu.Stream()
        self._down = torch.cuda.Stream(device) if self._is_cuda else torch.cpu.Stream()
        self._is_staged = self._is_cuda  # Without pinned memory, staging would only be a second copy.
        self._slots = deque(_Slot(self._backend.Event()) for _ in range(_SLOTS))

    @contextmanager
    def sent(self, inputs: Inputs) -> Iterator[Inputs]:
        """A copy on the device, for the work that is queued inside. A model may write to it."""
        slot = self._slots.popleft() if self._slots else _Slot(self._backend.Event())
        compute = self._backend.current_stream(self.device)
        places = count()

        def send(tensor: Tensor) -> Tensor:
            if not (self._is_staged and tensor.is_cpu and tensor.numel()):
                return tensor.to(self.device, copy=True)
            staged = slot.staged(next(places), tensor, pinned=self._is_cuda)
            with self._backend.stream(self._up):
                copy = staged.to(self.device, non_blocking=True, copy=True)
            compute.wait_stream(self._up)
            if copy.is_cuda:
                copy.record_stream(compute)
            return copy

        try:
            slot.is_free.synchronize()
            yield inputs.map(send)
        finally:
            slot.is_free.record(compute)
            self._slots.append(slot)

    def fetch(self, parcel: Parcel) -> Delivery:
        """Start it on its way, after the work that is queued so far."""
        self._down.wait_stream(self._backend.current_stream(self.device))
        with self._backend.stream(self._down):
            memory = parcel.memory.to("cpu", non_blocking=self._is_cuda)  # From CUDA it lands in pinned memory.
        arrived = self._backend.Event()
        arrived.record(self._down)
        return Delivery(parcel, Parcel(memory, parcel.layout), arrived)


def _n_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
