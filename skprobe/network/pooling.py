"""Average a block's output over space or tokens, down to a grid that fits the feature budget."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch.nn import functional

_LARGEST_MATRIX = 2**20
_SEPARABLE_POSITIONS = 2**9  # A larger image is quicker to pool one axis at a time.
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
        choose = _averager.__wrapped__ if torch.compiler.is_compiling() else _averager
        return choose(x.shape[1:], self.channels_last, self.grid, self.prefix, x.device)(x)


@lru_cache(maxsize=256)
def _averager(
    shape: tuple[int, ...], channels_last: bool, grid: tuple[int, ...], prefix: int | None, device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The quickest way to pool rows of this shape. It is chosen once, as a served row has little time to spare."""
    space = tuple(shape[:-1] if channels_last else shape[1:])
    if math.prod(grid) == 1:
        axes = tuple(range(1, len(shape)) if channels_last else range(2, len(shape) + 1))
        return lambda x: x.mean(axes, dtype=torch.float32)
    separable = not channels_last and len(space) == 2 and math.prod(space) > _SEPARABLE_POSITIONS
    if prefix is None and (space[0] * grid[1] if separable else math.prod(space)) * math.prod(grid) > _LARGEST_MATRIX:
        pool = getattr(functional, f"adaptive_avg_pool{len(space)}d")
        if channels_last:
            return lambda x: pool(x.float().movedim(-1, 1), grid).movedim(1, -1).flatten(1)
        return lambda x: pool(x.float(), grid).flatten(1)
    # Products are several times quicker than adaptive_avg_pool on a CPU, and export to ONNX.
    if channels_last:
        matrix = _averaging(space, grid, prefix, device)
        return lambda x: (matrix.T @ x.float().flatten(1, -2)).flatten(1)
    stages = [(space[1:], grid[1:]), ((space[0], grid[1]), grid)] if separable else [(space, grid)]
    steps = [(math.prod(sizes), _averaging(sizes, cells, None, device)) for sizes, cells in stages]
    width = shape[0] * math.prod(grid)

    def multiply(x: torch.Tensor) -> torch.Tensor:
        for positions, matrix in steps:
            x = x.float().reshape(-1, positions).mm(matrix)
        return x.view(-1, width)

    return multiply


def _grid(space: tuple[int, ...], cells: int) -> tuple[int, ...]:
    """The finest grid of at most `cells` cells whose sides are equal, or as long as their axis."""
    side = 1
    while side < max(space) and math.prod(min(side + 1, size) for size in space) <= cells:
        side += 1
    return tuple(min(side, size) for size in space)


def _averaging(space: tuple[int, ...], grid: tuple[int, ...], prefix: int | None, device: torch.device) -> torch.Tensor:
    """The (positions, cells) matrix of adaptive average pooling. Prefix tokens share a cell of their own."""
    if prefix is not None:
        space = (math.isqrt(space[0] - prefix),) * 2
    with torch.inference_mode(False):  # It is kept, and a later caller may want gradients.
        matrix = torch.ones(1, 1, device=device)
        for size, cells in zip(space, grid, strict=True):
            position, cell = torch.arange(size, device=device)[:, None], torch.arange(cells, device=device)
            inside = ((position + 1) * cells > cell * size) & (position * cells < (cell + 1) * size)
            share = inside.float() / inside.float().sum(0)
            matrix = (matrix[:, None, :, None] * share[None, :, None, :]).flatten(2).flatten(0, 1)
        if prefix:
            first = functional.pad(torch.full((prefix, 1), 1 / prefix, device=device), (0, matrix.shape[1]))
            matrix = torch.cat([first, functional.pad(matrix, (1, 0))])
        return matrix
