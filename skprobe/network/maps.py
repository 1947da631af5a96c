"""Run a network that labels every token or pixel, and read its blocks at some of those positions.

A *map* is an output that keeps its positions: (batch, channels, length) or (batch, channels, height, width). The logits
are a map too, and their positions are the *grid*. A row is defined in two steps, in extraction and in serving alike:
each block is resized to the grid, and then blocks and logits are resized to the mask. Both steps are bilinear, as in
`interpolate(..., align_corners=False)`, so a linear probe may be applied before them. Tokens are never resized.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from skprobe.messages import option
from skprobe.network.inputs import tensors_in
from skprobe.network.logits import logits_in
from skprobe.network.pooling import Shape
from skprobe.network.tap import Tap, TappedNetwork


class TokenNetwork(TappedNetwork):
    """A tapped network whose model gives (batch, length, classes). It returns the blocks and the logits as maps."""

    def forward(self, *args: object, **kwargs: object) -> tuple[list[Tensor], Tensor]:
        blocks, logits = super().forward(*args, **kwargs)
        maps = []
        for tap, block in zip(self.taps, blocks, strict=True):
            block = block.movedim(-1, 1) if tap.pooling.channels_last else block
            if not have_same_size(block, logits):
                # A packed sequence lacks the padding after its longest row, and a model may add padding of its own.
                block = functional.pad(block, (0, logits.shape[2] - block.shape[2]))
            maps.append(block)
        return maps, logits

    def scores_in(self, result: object, first_input: Tensor | None) -> Tensor:
        return token_scores(logits_in(result, self.logits_at))


class PixelNetwork(TappedNetwork):
    """A tapped network whose model gives (batch, classes, height, width). It returns blocks and logits as maps."""

    def forward(self, *args: object, **kwargs: object) -> tuple[list[Tensor], Tensor]:
        image_size = tuple(next(tensors_in((args, kwargs))).shape[-2:])
        blocks, logits = super().forward(*args, **kwargs)
        return [_as_image(block, tap, image_size) for tap, block in zip(self.taps, blocks, strict=True)], logits

    def scores_in(self, result: object, first_input: Tensor | None) -> Tensor:
        return pixel_scores(logits_in(result, self.logits_at))


def token_scores(scores: Tensor) -> Tensor:
    """Return a tagger's output as a map. An output with no axis of classes is one logit for each token."""
    return (scores[:, None] if scores.dim() == 2 else scores.movedim(-1, 1)).float()


def pixel_scores(scores: Tensor) -> Tensor:
    """Return a segmentation network's output as a map. An output with no axis of classes is one logit a pixel."""
    return (scores[:, None] if scores.dim() == 3 else scores).float()


def as_rows(values: Tensor) -> Tensor:
    """Return a map as a matrix with a row for each position."""
    return values.movedim(1, -1).reshape(-1, values.shape[1])


def as_map(rows: Tensor, like: Tensor) -> Tensor:
    """Return a matrix with a row for each position of the map `like` as such a map."""
    return rows.reshape(like.shape[0], *like.shape[2:], rows.shape[1]).movedim(-1, 1)


def have_same_size(values: Tensor, other: Tensor | Shape) -> bool:
    """Tell whether a map has the size of another, or this size. In an export, it must do so for any input."""
    size = other.shape[2:] if isinstance(other, Tensor) else other
    return all(statically_known_true(own == side) for own, side in zip(values.shape[2:], size, strict=True))


def patch_grid(n_patches: int, image_size: Shape, stride: int) -> Shape | None:
    """Return the height and width of this many patches that lie `stride` pixels apart, or None if they do not fit.

    A network either pads the image to whole patches, or drops what is left over.
    """
    height, width = image_size
    for grid in (((height - 1) // stride + 1, (width - 1) // stride + 1), (height // stride, width // stride)):
        if grid[0] * grid[1] == n_patches:
            return grid
    return None


def _as_image(block: Tensor, tap: Tap, image_size: Shape) -> Tensor:
    """Return a block as (batch, channels, height, width). A transformer's patches are put back in their grid."""
    block = block.movedim(-1, 1) if tap.pooling.channels_last else block
    patches = block[:, :, tap.pooling.prefix :] if tap.pooling.prefix else block
    if tap.pooling.stride is None:
        return block if tap.pooling.grid is None else patches.unflatten(2, tap.pooling.grid)
    grid = patch_grid(patches.shape[2], image_size, tap.pooling.stride)
    if grid is None:
        raise ValueError(
            f"The block {tap.name!r} has {patches.shape[2]:,} patches, which do not tile an image of size {image_size} "
            f"at the stride {tap.pooling.stride}. Give all images one size, or choose other {option('blocks')}."
        )
    return patches.unflatten(2, grid)


@dataclass(frozen=True)
class Points:
    """Some positions in the sequences or images of one forward pass."""

    inputs: NDArray[np.int64]  # (n_points,): the index of each one's sequence or image.
    indices: NDArray[np.int64]  # (n_points, n_axes): its token, or its row and column.
    sizes: NDArray[np.int64]  # (n_points, n_axes): the length of that sequence, or the size of that image's mask.

    def __len__(self) -> int:
        return len(self.inputs)

    @classmethod
    def numbered(cls, numbers: NDArray[np.int64], n_inputs: int, size: Shape) -> Self:
        """Return positions of inputs that all have this size, by their numbers in the order of `as_rows`."""
        inputs, *indices = np.unravel_index(numbers, (n_inputs, *size))
        return cls(inputs, np.column_stack(indices), np.tile(size, (len(numbers), 1)))

    def within(self, inputs: slice) -> Self:
        """Return the points of a range of the inputs, which are then counted from the start of that range."""
        is_within = (inputs.start <= self.inputs) & (self.inputs < inputs.stop)
        return type(self)(self.inputs[is_within] - inputs.start, self.indices[is_within], self.sizes[is_within])

    def rows(self, maps: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Return each block's features and then the logits at these points, as (n_points, channels) in float32."""
        grid = tuple(logits.shape[2:])
        # A model that packs its sequences leaves off the padding after the longest, where no point lies.
        if len(grid) == 1 and ((self.sizes < grid).any() or (self.indices >= grid).any()):
            raise ValueError(
                f"For sequences of {self.sizes[0, 0]:,} tokens the model gives {grid[0]:,} vectors of "
                f"{logits.shape[1]:,} logits. Make it return (batch, length, classes), with a vector for every token."
            )
        on_grid = []
        for axis, length in enumerate(grid):
            own = Neighbours(self.indices[:, [axis]], np.ones((len(self), 1)))
            on_grid.append(own if len(grid) == 1 else own.resized(self.sizes[:, [axis]], length))
        return [self._sample(values, grid, on_grid) for values in (*maps, logits)]

    def _sample(self, values: Tensor, grid: Shape, on_grid: list["Neighbours"]) -> Tensor:
        """Return the weighted sum of each point's neighbours in one map."""
        axes = [neighbours.resized(grid[axis], values.shape[axis + 2]) for axis, neighbours in enumerate(on_grid)]
        channels_last = values.movedim(1, -1)
        total = values.new_zeros((len(self), values.shape[1]), dtype=torch.float32)
        for corner in product(*(zip(axis.indices.T, axis.weights.T, strict=True) for axis in axes)):
            indices, weights = zip(*corner, strict=True)
            where = tuple(torch.tensor(index, device=values.device) for index in (self.inputs, *indices))
            weight = torch.tensor(np.prod(weights, axis=0)[:, None], dtype=torch.float32, device=values.device)
            total += torch.where(weight > 0, weight * channels_last[where], 0)  # A masked logit of -inf stays -inf.
        return total


@dataclass(frozen=True)
class Neighbours:
    """Along one axis, the positions that each point is a weighted mean of. Both arrays are (n_points, n_neighbours)."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]

    def resized(self, length: int | NDArray[np.int64], source_length: int) -> "Neighbours":
        """Return the same points on an axis of `source_length`, from which this axis of `length` is interpolated."""
        if np.all(length == source_length):
            return self
        centres = ((self.indices + 0.5) * source_length / length - 0.5).clip(0, source_length - 1)
        before = centres.astype(np.int64)
        after = np.minimum(before + 1, source_length - 1)
        share = centres - before
        return Neighbours(np.hstack([before, after]), np.hstack([self.weights * (1 - share), self.weights * share]))
