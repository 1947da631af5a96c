"""Move inputs to the device, and outputs back to the host.

On CUDA each direction has a stream of its own, so copying overlaps with computing and the host does not wait. Any
other device runs the same code, with streams and events that do nothing.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import ModuleType
from typing import Self

import torch
from torch import Tensor

from skprobe.network.inputs import Inputs

# One staging area is filled while one is sent and one is computed. The host runs no further ahead than that.
_N_STAGING_AREAS = 3
_ALIGNMENT = 8  # Each tensor in a packed buffer starts at a multiple of this many bytes, which suits every dtype.

BufferLayout = list[tuple[Sequence[int], torch.dtype]]  # The shape and the type of each tensor in a packed buffer.


@dataclass(frozen=True)
class PackedBuffer:
    """Several tensors in one block of memory, so that one transfer moves them all."""

    memory: Tensor
    layout: BufferLayout

    @classmethod
    def empty(cls, layout: BufferLayout, device: torch.device) -> Self:
        """Allocate a buffer for tensors of these shapes and types."""
        size = sum(_aligned(_n_bytes(shape, dtype)) for shape, dtype in layout)
        return cls(torch.empty(size, dtype=torch.uint8, device=device), layout)

    def tensors(self) -> Iterator[Tensor]:
        """Yield each tensor, as a view of the buffer."""
        start = 0
        for shape, dtype in self.layout:
            size = _n_bytes(shape, dtype)
            yield self.memory[start : start + size].view(dtype).view(shape)
            start += _aligned(size)


@dataclass(frozen=True)
class Transfer:
    """A packed buffer on its way to the host."""

    _on_device: PackedBuffer  # This is held so that the device does not reuse its memory before the copy is done.
    _on_host: PackedBuffer
    _arrived: torch.cuda.Event

    def wait(self) -> list[Tensor]:
        """Wait until the buffer has arrived, and return its tensors."""
        self._arrived.synchronize()
        return list(self._on_host.tensors())


@dataclass
class _StagingArea:
    """Reusable host buffers for the input tensors of one forward pass. CUDA copies from them without waiting."""

    is_free: torch.cuda.Event  # It is recorded after the last pass that used the buffers.
    buffers: dict[int, Tensor] = field(default_factory=dict)

    def staged(self, index: int, tensor: Tensor, pinned: bool) -> Tensor:
        """Return a copy of the pass's tensor number `index`, in its buffer and with the same memory format.

        Even a pinned tensor is copied, because its loader may fill it again while it is still being sent.
        """
        if index not in self.buffers or len(self.buffers[index]) < tensor.nbytes:
            self.buffers[index] = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        strides = torch.empty_like(tensor, device="meta").stride()
        flat = self.buffers[index][: tensor.nbytes].view(tensor.dtype)
        return flat.as_strided(tensor.shape, strides).copy_(tensor)


class DeviceLink:
    """Copies tensors between the host and one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._backend: ModuleType = torch.cuda if self._is_cuda else torch.cpu
        self._upload_stream = torch.cuda.Stream(device) if self._is_cuda else torch.cpu.Stream()
        self._download_stream = torch.cuda.Stream(device) if self._is_cuda else torch.cpu.Stream()
        self._uses_staging = self._is_cuda  # Without pinned memory, staging would only be a second copy.
        self._staging_areas = deque(self._new_staging_area() for _ in range(_N_STAGING_AREAS))

    @contextmanager
    def sent(self, inputs: Inputs) -> Iterator[Inputs]:
        """Give a copy of the inputs on the device, for the work that the block queues. A model may write to it."""
        area = self._staging_areas.popleft() if self._staging_areas else self._new_staging_area()
        compute_stream = self._backend.current_stream(self.device)
        indices = count()

        def send(tensor: Tensor) -> Tensor:
            if not (self._uses_staging and tensor.is_cpu and tensor.numel()):
                return tensor.to(self.device, copy=True)
            staged = area.staged(next(indices), tensor, pinned=self._is_cuda)
            with self._backend.stream(self._upload_stream):
                copy = staged.to(self.device, non_blocking=True, copy=True)
            compute_stream.wait_stream(self._upload_stream)
            if copy.is_cuda:
                copy.record_stream(compute_stream)  # This keeps its memory from being reused until the pass is done.
            return copy

        try:
            area.is_free.synchronize()
            yield inputs.map(send)
        finally:
            area.is_free.record(compute_stream)
            self._staging_areas.append(area)

    def fetch(self, buffer: PackedBuffer) -> Transfer:
        """Start to copy a buffer to the host, once the work that is queued so far is done."""
        self._download_stream.wait_stream(self._backend.current_stream(self.device))
        with self._backend.stream(self._download_stream):
            memory = buffer.memory.to("cpu", non_blocking=self._is_cuda)  # From CUDA, it lands in pinned memory.
        arrived = self._backend.Event()
        arrived.record(self._download_stream)
        return Transfer(buffer, PackedBuffer(memory, buffer.layout), arrived)

    def _new_staging_area(self) -> _StagingArea:
        return _StagingArea(self._backend.Event())


def _n_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
