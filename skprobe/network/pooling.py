"""Turn a block's output into features: over space or tokens, down to a grid that fits the feature budget."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from skprobe.network.averaging import average

_MOST_PREFIX_TOKENS = 8  # A class token, a distillation token, registers.
_AS_IT_IS = nullcontext()


def full_precision(tensor: torch.Tensor) -> Any:
    """Suspend autocast on its device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else _AS_IT_IS


class TokenMask:
    """Which of (n_rows, n_tokens) are real, in the forms that every block of a pass needs."""

    def __init__(self, real: torch.Tensor) -> None:
        self.real, self.keep = real, real.unsqueeze(2)
        self.shares = (real.float() / real.sum(1, keepdim=True).clamp(min=1)).unsqueeze(1)

    def last_of(self, x: torch.Tensor) -> torch.Tensor:
        """Each row's last real token, of (n_rows, n_tokens, n_channels)."""
        places = (self.real * torch.arange(self.real.shape[1], device=x.device)).argmax(1)
        return x.gather(1, places[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]


@dataclass(frozen=True)
class Pooling:
    batch_axis: int = 0
    channels_last: bool = False
    masked: bool = False  # Tokens of varying number, averaged under the attention mask.
    grid: tuple[int, ...] | None = None  # Cells along each axis. None flattens the output as it is.
    prefix: int | None = None  # For tokens that are a square of patches: how many others come first.
    last: bool = False  # Of tokens, the last one alone.
    overpadded: bool = False  # The model adds padding of its own, after the tokens that the mask covers.

    @classmethod
    def fitting(
        cls, shape: tuple[int, ...], batch_axis: int, channels_last: bool, masked: bool, budget: int | None
    ) -> Self:
        """The pooling that brings rows of this shape within the budget, or as near as keeps all channels."""
        if budget is None or len(shape) <= 1:
            return cls(batch_axis, channels_last, masked)
        channels, space = (shape[-1], shape[:-1]) if channels_last else (shape[0], shape[1:])
        cells = 1 if masked else max(1, budget // channels)
        if channels_last and len(space) == 1 and 5 <= cells < space[0]:
            for prefix in range(_MOST_PREFIX_TOKENS + 1):
                side = math.isqrt(max(space[0] - prefix, 0))
                if side > 2 and side * side == space[0] - prefix:
                    grid = _grid((side, side), cells - (prefix > 0))
                    return cls(batch_axis, channels_last, masked, grid, prefix)
        return cls(batch_axis, channels_last, masked, _grid(space, cells))

    def __call__(self, output: torch.Tensor, mask: TokenMask | None) -> torch.Tensor:
        """Features of shape (n_rows, n_features) in float32. They never share memory with `output`."""
        if output.is_nested:  # nn.TransformerEncoder has dropped the padding itself.
            output = torch.nested.to_padded_tensor(output, 0.0)
            mask = None if mask is None else TokenMask(mask.real[:, : output.shape[1]])
        x = output if self.batch_axis == 0 else output.movedim(self.batch_axis, 0)
        if self.overpadded and mask is not None:
            x = x[:, : mask.real.shape[1]]
        if self.last:
            return (mask.last_of(x) if self.masked and mask is not None else x[:, -1]).to(torch.float32, copy=True)
        if self.masked and mask is not None:
            x = torch.where(mask.keep if self.channels_last else mask.keep.mT, x.float(), 0.0)
            if self.grid is None:
                return x.flatten(1)
            return mask.shares.bmm(x if self.channels_last else x.mT).flatten(1)
        if self.grid is None:
            return x.reshape(x.shape[0], -1).to(torch.float32, copy=True)
        return average(x, self.channels_last, self.grid, self.prefix)


def _grid(space: tuple[int, ...], cells: int) -> tuple[int, ...]:
    """The finest grid of at most `cells` cells whose sides are equal, or as long as their axis."""
    side = 1
    while side < max(space) and math.prod(min(side + 1, size) for size in space) <= cells:
        side += 1
    return tuple(min(side, size) for size in space)
