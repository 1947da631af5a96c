"""Run a tapped network on a device, and bring its outputs back in the types that they are stored in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from extract.transfers import Delivery, Parcel, Transfers
from skprobe.common.arrays import row_chunks
from skprobe.network.inputs import Inputs

_FLOAT16_RANGE = (1e-3, float(np.finfo(np.float16).max))  # For a batch's largest value in a block.


@dataclass(frozen=True)
class Output:
    """A batch's values of one block, or its logits, and their range."""

    values: np.ndarray
    low: float
    high: float


@dataclass(frozen=True)
class Launched:
    """A batch's outputs, which may still be on their way from the device."""

    _exact: list[Tensor]  # In float32, on the device.
    _delivery: Delivery

    def outputs(self) -> Iterator[Output]:
        """Each block, and then the logits. What float16 would turn to inf, or flush towards zero, stays float32."""
        ranges, *tensors = self._delivery.wait()
        for (low, high), tensor, exact in zip(ranges.tolist(), tensors, self._exact, strict=True):
            largest = max(high, -low)
            fits = largest == 0 or _FLOAT16_RANGE[0] <= largest <= _FLOAT16_RANGE[1]
            yield Output((tensor if fits or tensor.dtype == exact.dtype else exact.cpu()).numpy(), low, high)


class Forward:
    """Forward passes of up to `most_rows` rows, whose blocks come back as `dtype`."""

    def __init__(self, network: nn.Module, device: torch.device, dtype: str, amp: bool, most_rows: int) -> None:
        self.network = network
        self._device = device
        self._dtype: torch.dtype = getattr(torch, np.dtype(dtype).name)
        self._amp = amp
        self._most_rows = most_rows
        self._transfers = Transfers(device)
        # float16 keeps three more bits than bfloat16, and the logits need them. A CPU is only quick in bfloat16.
        is_bfloat16 = any(weight.dtype == torch.bfloat16 for weight in network.parameters())
        self._amp_dtype = torch.float16 if device.type == "cuda" and not is_bfloat16 else torch.bfloat16

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        """Each block's features and then the logits, for inputs that are on the device."""
        with torch.no_grad(), torch.autocast(self._device.type, self._amp_dtype) if self._amp else nullcontext():
            features, logits = self.network(*inputs.args, **inputs.kwargs)
        return [*features, logits]

    def launch(self, passes: Sequence[Inputs], advance: Callable[[int], None]) -> Launched:
        """Start these passes on the device, and their outputs on the way back, without waiting for either."""
        with torch.no_grad():
            parts = []
            for inputs in passes:
                parts.append(self._in_pieces(inputs))
                advance(len(inputs))
            outputs = _joined(parts)
            return Launched(outputs, self._transfers.fetch(self._packed(outputs)))

    def _in_pieces(self, inputs: Inputs) -> list[Tensor]:
        """Halve the rows in a pass for as long as the device runs out of memory, and keep to that size."""
        while True:
            size = min(self._most_rows, len(inputs))
            try:
                pieces = [inputs] if size == len(inputs) else map(inputs.take, row_chunks(len(inputs), 1, size))
                return _joined([self._from_host(piece) for piece in pieces])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            self._most_rows = size // 2
            torch.cuda.empty_cache()

    def _from_host(self, inputs: Inputs) -> list[Tensor]:
        if self._device.type == "mps":  # It has no float64. Elsewhere the device casts, which is quicker.
            inputs = inputs.in_precision_of(self.network)
        with self._transfers.sent(inputs) as sent:
            return self(sent.in_precision_of(self.network))

    def _packed(self, outputs: list[Tensor]) -> Parcel:
        """Each output's least and largest value, then the blocks as they are stored, then the logits."""
        *blocks, logits = outputs
        layout = [((len(outputs), 2), torch.float32), *((block.shape, self._dtype) for block in blocks)]
        parcel = Parcel.empty([*layout, (logits.shape, torch.float32)], self._device)
        ranges, *targets = parcel.tensors()
        ranges.view(-1).copy_(torch.stack([end for output in outputs for end in torch.aminmax(output)]))
        for target, output in zip(targets, outputs, strict=True):
            target.copy_(output)
        return parcel


def _joined(passes: list[list[Tensor]]) -> list[Tensor]:
    """Each output, over the rows of several passes."""
    if len({tuple(output.shape[1:] for output in outputs) for outputs in passes}) > 1:
        raise ValueError(
            "The blocks' widths change from one batch to the next. Give all inputs one size, or set max_features "
            "(--max-features) so that blocks are pooled."
        )
    return passes[0] if len(passes) == 1 else [torch.cat(parts) for parts in zip(*passes, strict=True)]
