"""Turn a block's output into features, by averaging over space or tokens down to a grid that fits a feature budget.

A *position* is a pixel or a token of the output, and a *cell* is the group of positions that one average covers.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from skprobe.messages import option
from skprobe.network.inputs import main_tensor
from skprobe.network.lengths import Padding, Spans

MOST_PREFIX_TOKENS = 8  # A class token, a distillation token and registers may come before an image's patches.
_FEWEST_PATCH_CELLS = 5  # A grid of 2 x 2 cells, and one cell for the class token.
_LARGEST_MATRIX = 2**20  # The most entries that an averaging matrix may have.
_LARGEST_CPU_MATRIX = 2**14  # On a CPU, an image that needs a larger matrix is pooled one axis at a time.

Shape = tuple[int, ...]
Averager = Callable[[Tensor], Tensor]


def raw_block(output: object) -> Tensor | PackedSequence | None:
    """Return the part of a module's output that holds its features. It may be packed or quantized."""
    first = output
    if isinstance(output, (tuple, list)) and type(output) in (tuple, list) and output:  # Not a named tuple.
        first = output[0]
    if isinstance(first, PackedSequence):
        return first if first.data.is_floating_point() and first.data.dim() > 1 else None
    if isinstance(first, Tensor) and first.is_quantized:
        return first
    return main_tensor(output)


def block_tensor(output: object, keeps_positions: bool = False) -> Tensor | None:
    """Return the floating-point tensor to pool from a module's output, or None if it has none.

    Packed sequences give their rows in the order that they had before they were packed: the mean of each, or with
    `keeps_positions` all its tokens.
    """
    block = raw_block(output)
    if isinstance(block, PackedSequence):
        padded, lengths = pad_packed_sequence(block, batch_first=True)
        if keeps_positions:
            return padded.flatten(2)
        return padded.flatten(2).sum(1, dtype=torch.float32) / lengths.to(padded.device)[:, None]
    if block is not None and block.is_quantized:
        return block.dequantize()
    return block


def full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context that suspends autocast on the tensor's device, if autocast is on."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


class TokenMask:
    """A padding mask, in the forms that pooling needs. They are computed once for all the blocks of a forward pass."""

    def __init__(self, is_real: Tensor) -> None:
        self.is_real = is_real  # (n_rows, n_tokens), and false on padding.
        self.as_column = is_real.unsqueeze(2)  # (n_rows, n_tokens, 1)
        n_real = is_real.sum(1, keepdim=True).clamp(min=1)
        self.mean_weights = (is_real.float() / n_real).unsqueeze(1)  # (n_rows, 1, n_tokens)

    def mean_of(self, x: Tensor) -> Tensor:
        """Return the mean of each row's real tokens in `x`, which has the shape (n_rows, n_tokens, n_channels)."""
        real = torch.where(self.as_column, x.float(), 0.0)  # A weight of zero would not remove a NaN in the padding.
        return self.mean_weights.bmm(real).flatten(1)

    def last_of(self, x: Tensor) -> Tensor:
        """Return each row's last real token from `x`, which has the shape (n_rows, n_tokens, n_channels)."""
        indices = torch.arange(self.is_real.shape[1], device=x.device)
        last = (self.is_real * indices).argmax(1)
        return x.gather(1, last[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]


@dataclass(frozen=True)
class Frames:
    """How a block follows the length of the input: n real positions give (n + offset) // stride real frames."""

    padding: Padding
    axis: int  # The axis of the frames in one row of the block.
    stride: int
    offset: int

    def mask(self, spans: Spans, x: Tensor) -> TokenMask:
        """Return the mask of a block's output `x`, which has the rows on its first axis. Every row keeps a frame."""
        starts = spans.starts.to(x.device)[:, None]
        lengths = spans.stops.to(x.device)[:, None] - starts
        frames = _arange(x.shape[self.axis + 1], x)
        first = torch.minimum(starts // self.stride, frames[-1:])
        n_real = (lengths + self.offset).clamp(min=self.stride) // self.stride
        return TokenMask((frames >= first) & (frames < first + n_real))


@dataclass(frozen=True)
class Pooling:
    """How one block's output becomes features. Caches and calibrators store these fields by name."""

    batch_axis: int = 0
    channels_last: bool = False
    masked: bool = False  # The positions are tokens that vary in number, and the padding is left out.
    grid: Shape | None = None  # The number of cells along each axis. None flattens the output without averaging.
    prefix: int | None = None  # If the tokens are a square of patches, this many other tokens come first.
    last: bool = False  # Only the last token is taken.
    overpadded: bool = False  # The model adds padding of its own, after the tokens that the mask covers.
    frames: Frames | None = None  # This is set if the mask must first be brought to the block's length or axes.
    # A model may fold the parts of a row, such as frames or crops, into the batch axis. They are then averaged. This is
    # "by row" if each row's parts are adjacent, and "by part" if the same part of all rows is.
    folded: str | None = None
    positions: bool = False  # Nothing is averaged, because each token or pixel is a row. See `skprobe.network.maps`.
    # If those positions are patches in a row, they lie this many pixels apart, or else they always form the `grid`.
    stride: int | None = None

    def mean_of_parts(self, output: Tensor, n_rows: int) -> Tensor:
        """Return a folded block's output with one entry for each row on its batch axis: the mean of the row's parts."""
        axis = self.batch_axis
        if not torch.compiler.is_compiling() and output.shape[axis] % n_rows:
            raise ValueError(
                f"A block gave {output.shape[axis]} entries for {n_rows} rows, so the rows differ in their number of "
                f"parts. Choose {option('blocks')} that come after the model has pooled each row's parts."
            )
        if self.folded == "by row":
            return output.unflatten(axis, (n_rows, -1)).mean(axis + 1, dtype=torch.float32)
        return output.unflatten(axis, (-1, n_rows)).mean(axis, dtype=torch.float32)

    @classmethod
    def fitting(cls, shape: Shape, batch_axis: int, channels_last: bool, masked: bool, budget: int | None) -> Self:
        """Return the pooling that gives rows of this shape at most `budget` features, or one for each channel."""
        if budget is None or len(shape) <= 1:
            return cls(batch_axis, channels_last, masked)
        n_channels, space = _channels_and_space(shape, channels_last)
        n_cells = 1 if masked else max(1, budget // n_channels)
        if channels_last and len(space) == 1 and _FEWEST_PATCH_CELLS <= n_cells < space[0]:
            prefix = _tokens_before_patches(space[0])
            if prefix is not None:
                side = math.isqrt(space[0] - prefix)
                n_patch_cells = n_cells - 1 if prefix else n_cells
                return cls(batch_axis, channels_last, masked, _finest_grid((side, side), n_patch_cells), prefix)
        return cls(batch_axis, channels_last, masked, _finest_grid(space, n_cells))

    def __call__(self, output: Tensor, mask: TokenMask | None, spans: Spans | None = None) -> Tensor:
        """Return features of shape (n_rows, n_features) in float32. They never share memory with `output`.

        A pooling with `frames` reads the input's `spans`, and any other reads `mask`. Without them nothing is padding.
        With `positions`, the result is a plain copy of the output, with the batch on its first axis.
        """
        if output.is_nested:  # nn.TransformerEncoder has dropped the padding itself.
            output = torch.nested.to_padded_tensor(output, 0.0)
            if mask is not None:
                mask = TokenMask(mask.is_real[:, : output.shape[1]])
        x = output if self.batch_axis == 0 else output.movedim(self.batch_axis, 0)
        if self.positions:
            return x.clone()
        if self.frames is not None:
            return self._pool_real_frames(x, self.frames, spans)
        if self.overpadded and mask is not None:
            x = x[:, : mask.is_real.shape[1]]
        if self.masked and mask is not None:
            return self._pool_real_tokens(x, mask)
        if self.last:
            return x[:, -1].to(torch.float32, copy=True)
        if self.grid is None:
            return x.reshape(x.shape[0], -1).to(torch.float32, copy=True)
        return average(x, self.channels_last, self.grid, self.prefix)

    def _pool_real_frames(self, x: Tensor, frames: Frames, spans: Spans | None) -> Tensor:
        """Reduce the axis of the frames to one frame, and then pool the other axes to the grid."""
        by_frame = x.movedim(frames.axis + 1, 1)
        tokens = by_frame.flatten(2).float()
        if spans is None:
            pooled = tokens[:, -1] if self.last else tokens.mean(1)
        else:
            mask = frames.mask(spans, x)
            pooled = mask.last_of(tokens) if self.last else mask.mean_of(tokens)
        one_frame = pooled.unflatten(1, (1, *by_frame.shape[2:])).movedim(1, frames.axis + 1)
        if self.grid is None:
            return one_frame.flatten(1).clone()
        return average(one_frame, self.channels_last, self.grid, None)

    def _pool_real_tokens(self, x: Tensor, mask: TokenMask) -> Tensor:
        if self.last:
            return mask.last_of(x).to(torch.float32, copy=True)
        if self.grid is None:
            is_real = mask.as_column if self.channels_last else mask.as_column.mT
            return torch.where(is_real, x.float(), 0.0).flatten(1)
        return mask.mean_of(x if self.channels_last else x.mT)


def _channels_and_space(shape: Shape, channels_last: bool) -> tuple[int, Shape]:
    """Split the shape of one row into its number of channels and its other axes."""
    if channels_last:
        return shape[-1], shape[:-1]
    return shape[0], shape[1:]


def _tokens_before_patches(n_tokens: int) -> int | None:
    """Return the fewest tokens that leave a square of at least 3 x 3 patches after them, or None if no few do."""
    for prefix in range(MOST_PREFIX_TOKENS + 1):
        side = math.isqrt(max(n_tokens - prefix, 0))
        if side > 2 and side * side == n_tokens - prefix:
            return prefix
    return None


def _finest_grid(space: Shape, n_cells: int) -> Shape:
    """Return the finest grid of at most `n_cells` cells whose sides are equal, except where an axis is too short."""
    side = 1
    while side < max(space) and math.prod(min(side + 1, length) for length in space) <= n_cells:
        side += 1
    return tuple(min(side, length) for length in space)


# Adaptive average pooling. It is mostly done by matrix products, because those export to ONNX for any grid. Each way
# below rounds differently, so a change in which one is chosen changes the last bits of the features.


def average(x: Tensor, channels_last: bool, grid: Shape, prefix: int | None) -> Tensor:
    """Return the mean of each cell of `grid`, flattened and in float32. The `prefix` tokens share one more cell."""
    shape = tuple(x.shape[1:])
    if not torch.compiler.is_compiling():
        return _cached_averager(shape, channels_last, grid, prefix, x.device)(x)
    if not channels_last and len(grid) == 2 and math.prod(grid) > 1:
        # A runtime may lay images out in memory in its own way, and can run ordinary pooling without rearranging them.
        windows = [_window(length, n_cells) for length, n_cells in zip(shape[1:], grid, strict=True)]
        if None not in windows:
            sizes, strides, paddings = zip(*windows, strict=True)
            return functional.avg_pool2d(x.float(), sizes, strides, paddings, count_include_pad=False).flatten(1)
    return _averager(shape, channels_last, grid, prefix, x)(x)


class _Window(NamedTuple):
    size: int
    stride: int
    padding: int


def _window(length: int, n_cells: int) -> _Window | None:
    """Return the sliding window that covers the same positions of an axis as adaptive pooling, if there is one."""
    starts = [cell * length // n_cells for cell in range(n_cells)]
    stops = [((cell + 1) * length + n_cells - 1) // n_cells for cell in range(n_cells)]  # These are rounded up.
    for padding in (0, 1):
        size = stops[0] + padding
        stride = max(1, starts[1] + padding) if n_cells > 1 else size
        offsets = range(-padding, length + padding - size + 1, stride)
        window_starts = [max(offset, 0) for offset in offsets]
        window_stops = [min(offset + size, length) for offset in offsets]
        if window_starts == starts and window_stops == stops:
            return _Window(size, stride, padding)
    return None


@lru_cache(maxsize=256)
def _cached_averager(
    shape: Shape, channels_last: bool, grid: Shape, prefix: int | None, device: torch.device
) -> Averager:
    """Return `_averager` from a cache, because building its matrices takes longer than pooling one served row."""
    with torch.inference_mode(False):  # A later caller may want gradients.
        return _averager(shape, channels_last, grid, prefix, torch.empty(0, device=device))


def _averager(shape: Shape, channels_last: bool, grid: Shape, prefix: int | None, like: Tensor) -> Averager:
    """Return a function that pools rows of this shape, on the device of the tensor `like`."""
    n_channels, space = _channels_and_space(shape, channels_last)
    n_cells = math.prod(grid)
    if n_cells == 1:
        first_axis = 1 if channels_last else 2
        axes = tuple(range(first_axis, first_axis + len(space)))
        return lambda x: x.mean(axes, dtype=torch.float32)

    matrix_size = math.prod(space) * n_cells
    largest = _LARGEST_CPU_MATRIX if like.is_cpu else _LARGEST_MATRIX
    stages = [(space, grid)]  # Each stage pools the last axes, from the first shape to the second.
    if not channels_last and len(space) == 2 and matrix_size > largest:
        stages = [(space[1:], grid[1:]), ((space[0], grid[1]), grid)]  # The width is pooled first, then the height.
        matrix_size = space[0] * grid[1] * n_cells
    if prefix is None and matrix_size > _LARGEST_MATRIX:
        return _adaptive_averager(channels_last, grid)
    if channels_last:
        matrix = _averaging_matrix(space, grid, prefix, like)
        return lambda x: (matrix.T @ x.float().flatten(1, -2)).flatten(1)
    matrices = [_averaging_matrix(before, after, None, like) for before, after in stages]

    def multiply(x: Tensor) -> Tensor:
        x = x.float()
        for matrix in matrices:
            x = x.reshape(-1, matrix.shape[0]).mm(matrix)
        return x.view(-1, n_channels * n_cells)

    return multiply


def _adaptive_averager(channels_last: bool, grid: Shape) -> Averager:
    pool = getattr(functional, f"adaptive_avg_pool{len(grid)}d")
    if channels_last:
        return lambda x: pool(x.float().movedim(-1, 1), grid).movedim(1, -1).flatten(1)
    return lambda x: pool(x.float(), grid).flatten(1)


def _averaging_matrix(space: Shape, grid: Shape, prefix: int | None, like: Tensor) -> Tensor:
    """Return the matrix of shape (n_positions, n_cells) that holds the weight of each position in each cell's mean."""
    if prefix is not None:
        side = math.isqrt(space[0] - prefix)
        space = (side, side)
    matrix = like.new_ones((1, 1), dtype=torch.float32)
    for length, n_cells in zip(space, grid, strict=True):
        position = _arange(length, like)[:, None]
        cell = _arange(n_cells, like)
        overlaps = ((position + 1) * n_cells > cell * length) & (position * n_cells < (cell + 1) * length)
        weights = overlaps.float() / overlaps.float().sum(0)
        matrix = (matrix[:, None, :, None] * weights[None, :, None, :]).flatten(2).flatten(0, 1)  # Kronecker product.
    if prefix:
        prefix_rows = functional.pad(matrix.new_full((prefix, 1), 1 / prefix), (0, matrix.shape[1]))
        matrix = torch.cat([prefix_rows, functional.pad(matrix, (1, 0))])
    return matrix


def _arange(stop: int, like: Tensor) -> Tensor:
    """Return `torch.arange(stop)` on the device of `like`. A traced graph would keep a device that is named."""
    return like.new_ones((stop,), dtype=torch.int64).cumsum(0) - 1
