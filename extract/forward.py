"""Run a tapped network on a device, and bring its outputs back to the host in the types that a cache stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from extract.transfers import BufferLayout, DeviceLink, PackedBuffer, Transfer
from skprobe.common.arrays import row_chunks
from skprobe.common.statistics import standardising_scale
from skprobe.messages import option
from skprobe.network.inputs import Inputs
from skprobe.network.maps import Points, as_rows

# float16 serves for a block if the batch's largest magnitude is in this range. Below it, values lose their digits.
_FLOAT16_MIN = 1e-3
_FLOAT16_MAX = float(np.finfo(np.float16).max)
# float16 has 11 binary digits. Features whose size is this many times their spread have 9 left for what varies.
_MAX_SIZE_OVER_SPREAD = 4


def needs_float32(block: Tensor) -> bool:
    """Tell whether a map of shape (batch, channels, ...) varies too little over its positions to be stored as float16.

    Rounding grows with a feature's size, and a probe divides the feature by its spread. So a large mean magnifies it.
    """
    rows = as_rows(block).float()
    deviations = rows.std(dim=0, correction=0)
    sizes = torch.hypot(rows.mean(dim=0), deviations)
    return bool((sizes / standardising_scale(deviations)).square().mean() > _MAX_SIZE_OVER_SPREAD**2)


@dataclass(frozen=True)
class HostOutput:
    """A batch's values of one block, or its logits, with the smallest and the largest of them."""

    values: np.ndarray
    min: float
    max: float


@dataclass(frozen=True)
class PendingOutputs:
    """A batch's outputs, which may still be on their way from the device."""

    _on_device: list[Tensor]  # The outputs in float32, in case float16 cannot hold one of them.
    _transfer: Transfer

    def wait(self) -> Iterator[HostOutput]:
        """Yield each block, and then the logits. A block that float16 would turn to inf or to zeros stays float32."""
        ranges, *tensors = self._transfer.wait()
        for (low, high), tensor, original in zip(ranges.tolist(), tensors, self._on_device, strict=True):
            magnitude = max(high, -low)
            fits_float16 = magnitude == 0 or _FLOAT16_MIN <= magnitude <= _FLOAT16_MAX
            if tensor.dtype != original.dtype and not fits_float16:
                tensor = original.cpu()
            yield HostOutput(tensor.numpy(), low, high)


class Forward:
    """Runs forward passes of at most `max_rows` rows, and returns the blocks as `dtype`."""

    def __init__(self, network: nn.Module, device: torch.device, dtype: str, amp: bool, max_rows: int) -> None:
        self.network = network
        self.float32_blocks: list[int] = []  # The indices of the blocks that are float32 whatever `dtype` is.
        self._device = device
        self._dtype: torch.dtype = getattr(torch, np.dtype(dtype).name)
        self._max_rows = max_rows
        self._link = DeviceLink(device)
        self._amp_dtype = _autocast_dtype(network, device) if amp else None

    def __call__(self, inputs: Inputs, points: Points | None = None) -> list[Tensor]:
        """Return the features of each block and then the logits, for inputs that are already on the device.

        With `points`, the network gives maps, and the rows are those tokens or pixels.
        """
        precision = nullcontext() if self._amp_dtype is None else torch.autocast(self._device.type, self._amp_dtype)
        with torch.no_grad(), precision:
            features, logits = self.network(*inputs.args, **inputs.kwargs)
        return [*features, logits] if points is None else points.rows(features, logits)

    def launch(
        self, passes: Sequence[Inputs], advance: Callable[[int], None], points: Sequence[Points] | None = None
    ) -> PendingOutputs:
        """Start these passes on the device, and the transfer of their outputs to the host. Wait for neither."""
        with torch.no_grad():
            results = []
            for index, inputs in enumerate(passes):
                results.append(self._run_within_memory(inputs, None if points is None else points[index]))
                advance(len(inputs))
            outputs = _concatenated(results)
            return PendingOutputs(outputs, self._link.fetch(self._packed(outputs)))

    def _run_within_memory(self, inputs: Inputs, points: Points | None) -> list[Tensor]:
        """Run one pass, in micro-batches if need be. Their size is halved, for good, each time that memory runs out."""
        while True:
            size = min(self._max_rows, len(inputs))
            try:
                if size == len(inputs):
                    return self._send_and_run(inputs, points)
                results = []
                for rows in row_chunks(len(inputs), 1, size):
                    own_points = None if points is None else points.within(rows)
                    results.append(self._send_and_run(inputs.take(rows), own_points))
                return _concatenated(results)
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            # This is outside the except clause, because the traceback keeps the tensors of the failed pass alive.
            self._max_rows = size // 2
            torch.cuda.empty_cache()

    def _send_and_run(self, inputs: Inputs, points: Points | None = None) -> list[Tensor]:
        if self._device.type == "mps":  # MPS has no float64. Other devices cast the inputs, which is quicker.
            inputs = inputs.in_precision_of(self.network)
        with self._link.sent(inputs) as on_device:
            return self(on_device.in_precision_of(self.network), points)

    def _packed(self, outputs: list[Tensor]) -> PackedBuffer:
        """Return one buffer with the minimum and maximum of each output, the blocks as `dtype`, and the logits."""
        *blocks, logits = outputs
        layout: BufferLayout = [((len(outputs), 2), torch.float32)]
        for index, block in enumerate(blocks):
            layout.append((block.shape, torch.float32 if index in self.float32_blocks else self._dtype))
        layout.append((logits.shape, torch.float32))
        buffer = PackedBuffer.empty(layout, self._device)
        ranges, *targets = buffer.tensors()
        extremes = [extreme for output in outputs for extreme in torch.aminmax(output)]
        ranges.view(-1).copy_(torch.stack(extremes))
        for target, output in zip(targets, outputs, strict=True):
            target.copy_(output)
        return buffer


def _autocast_dtype(network: nn.Module, device: torch.device) -> torch.dtype:
    """Return bfloat16, or float16 for a GPU that has no bfloat16. Models such as T5 overflow in float16."""
    if device.type != "cuda" or any(weight.dtype == torch.bfloat16 for weight in network.parameters()):
        return torch.bfloat16
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _concatenated(results: list[list[Tensor]]) -> list[Tensor]:
    """Join the outputs of several passes along their rows."""
    if len(results) == 1:
        return results[0]
    widths = {tuple(output.shape[1:] for output in outputs) for outputs in results}
    if len(widths) > 1:
        raise ValueError(
            "The blocks' widths change from one batch to the next. Give all inputs one size, or set "
            f"{option('max_features')} so that blocks are pooled."
        )
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
