"""Adaptive average pooling, by the operations that are quickest where it runs."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LARGEST_MATRIX = 2**20
_SEPARABLE_MATRIX = 2**14  # Past this, a CPU is quicker to pool one axis at a time.

Averager = Callable[[Tensor], Tensor]


class _Window(NamedTuple):
    size: int
    stride: int
    padding: int


def average(x: Tensor, channels_last: bool, grid: tuple[int, ...], prefix: int | None) -> Tensor:
    """The means of each row's cells, flattened, in float32. `prefix` tokens share a cell of their own."""
    shape = tuple(x.shape[1:])
    if not torch.compiler.is_compiling():
        return _kept_averager(shape, channels_last, grid, prefix, x.device)(x)
    if not channels_last and len(grid) == 2 and math.prod(grid) > 1:
        # A runtime that lays out images in its own way can pool them as they lie.
        windows = [_window(size, cells) for size, cells in zip(shape[1:], grid, strict=True)]
        if None not in windows:
            sizes, strides, paddings = zip(*windows, strict=True)
            return functional.avg_pool2d(x.float(), sizes, strides, paddings, count_include_pad=False).flatten(1)
    return _averager(shape, channels_last, grid, prefix, x)(x)


def _window(length: int, cells: int) -> _Window | None:
    """The sliding window that covers the same positions as adaptive pooling, if there is one."""
    starts = [cell * length // cells for cell in range(cells)]
    stops = [-(-(cell + 1) * length // cells) for cell in range(cells)]
    for padding in (0, 1):
        size = stops[0] + padding
        stride = max(1, starts[1] + padding) if cells > 1 else size
        firsts = range(-padding, length + padding - size + 1, stride)
        if [max(first, 0) for first in firsts] == starts and [min(first + size, length) for first in firsts] == stops:
            return _Window(size, stride, padding)
    return None


@lru_cache(maxsize=256)
def _kept_averager(
    shape: tuple[int, ...], channels_last: bool, grid: tuple[int, ...], prefix: int | None, device: torch.device
) -> Averager:
    """It is chosen once, as a served row has little time to spare."""
    with torch.inference_mode(False):  # A later caller may want gradients.
        return _averager(shape, channels_last, grid, prefix, torch.empty(0, device=device))


def _averager(
    shape: tuple[int, ...], channels_last: bool, grid: tuple[int, ...], prefix: int | None, neighbour: Tensor
) -> Averager:
    """For rows of this shape, on the device of `neighbour`."""
    space = shape[:-1] if channels_last else shape[1:]
    if math.prod(grid) == 1:
        axes = tuple(range(1, len(shape)) if channels_last else range(2, len(shape) + 1))
        return lambda x: x.mean(axes, dtype=torch.float32)
    matrix_size = math.prod(space) * math.prod(grid)
    largest_whole = _SEPARABLE_MATRIX if neighbour.is_cpu else _LARGEST_MATRIX
    separable = not channels_last and len(space) == 2 and matrix_size > largest_whole
    if prefix is None and (space[0] * grid[1] * math.prod(grid) if separable else matrix_size) > _LARGEST_MATRIX:
        pool = getattr(functional, f"adaptive_avg_pool{len(space)}d")
        if channels_last:
            return lambda x: pool(x.float().movedim(-1, 1), grid).movedim(1, -1).flatten(1)
        return lambda x: pool(x.float(), grid).flatten(1)
    # Products are several times quicker than adaptive_avg_pool on a CPU, and export to ONNX.
    if channels_last:
        matrix = _averaging(space, grid, prefix, neighbour)
        return lambda x: (matrix.T @ x.float().flatten(1, -2)).flatten(1)
    stages = [(space[1:], grid[1:]), ((space[0], grid[1]), grid)] if separable else [(space, grid)]
    steps = [(math.prod(sizes), _averaging(sizes, cells, None, neighbour)) for sizes, cells in stages]
    width = shape[0] * math.prod(grid)

    def multiply(x: Tensor) -> Tensor:
        x = x.float()
        for positions, matrix in steps:
            x = x.reshape(-1, positions).mm(matrix)
        return x.view(-1, width)

    return multiply


def _averaging(space: tuple[int, ...], grid: tuple[int, ...], prefix: int | None, neighbour: Tensor) -> Tensor:
    """The (positions, cells) matrix of adaptive average pooling."""
    if prefix is not None:
        space = (math.isqrt(space[0] - prefix),) * 2
    matrix = neighbour.new_ones((1, 1), dtype=torch.float32)
    for size, cells in zip(space, grid, strict=True):
        position = _counting(size, neighbour)[:, None]
        cell = _counting(cells, neighbour)
        inside = ((position + 1) * cells > cell * size) & (position * cells < (cell + 1) * size)
        share = inside.float() / inside.float().sum(0)
        matrix = (matrix[:, None, :, None] * share[None, :, None, :]).flatten(2).flatten(0, 1)
    if prefix:
        first = functional.pad(matrix.new_full((prefix, 1), 1 / prefix), (0, matrix.shape[1]))
        matrix = torch.cat([first, functional.pad(matrix, (1, 0))])
    return matrix


def _counting(stop: int, neighbour: Tensor) -> Tensor:
    """arange, without naming a device, which a traced graph would keep."""
    return neighbour.new_ones((stop,), dtype=torch.int64).cumsum(0) - 1
