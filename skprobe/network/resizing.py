"""Resize maps of shape (batch, channels, height, width) bilinearly, as `skprobe.network.maps` defines it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from skprobe.network.maps import have_same_size
from skprobe.network.pooling import Shape


def is_in_graph() -> bool:
    """Tell whether the code is being compiled or exported, in which case it may not loop or branch on the data."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def resized(values: Tensor, size: Shape) -> Tensor:
    """Return a map at this height and width. A sequence is returned as it is, because tokens are never resized."""
    if len(size) == 1 or have_same_size(values, size):
        return values
    return functional.interpolate(values, size=size, mode="bilinear", align_corners=False)


def resized_bands(values: Tensor, size: Shape, bands: list[slice]) -> Iterator[Tensor]:
    """Yield these bands of the rows of `resized(values, size)`, without making the whole of it."""
    widened = resized(values, (values.shape[2], size[1]))
    before, share = _neighbours(values, 2, size[0])
    after = (before + 1).clamp(max=values.shape[2] - 1)
    for band in bands:
        yield widened.index_select(2, before[band]).lerp_(widened.index_select(2, after[band]), share[band, None])


def resized_energies(maps: list[Tensor], size: Shape) -> Tensor:
    """Return, for each of some maps of one size, the sum of the squares of the channels of `resized(map, size)`.

    The channels themselves are not resized. Between two neighbours u and v,
    |(1 - t) u + t v|^2 = (1 - t) |u|^2 + t |v|^2 - t (1 - t) |v - u|^2, and along both axes that takes four energies.
    """
    if have_same_size(maps[0], size):
        return _energies(maps)

    def widened(parts: list[Tensor]) -> Tensor:
        steps = [_steps(part, 3) for part in parts]
        return _along(3, _energies(parts), _energies(steps), (parts[0].shape[2], size[1]))

    return _along(2, widened(maps), widened([_steps(values, 2) for values in maps]), size)


def _along(axis: int, energies: Tensor, of_steps: Tensor, size: Shape) -> Tensor:
    """Return the energies at `size`, which differs only along this axis, by the formula in `resized_energies`."""
    before, share = _neighbours(energies, axis, size[axis - 2])
    factor = share * (share - 1)
    return torch.addcmul(
        resized(energies, size), factor if axis == 3 else factor[:, None], of_steps.index_select(axis, before)
    )


def _energies(maps: list[Tensor]) -> Tensor:
    return torch.stack([(values * values).sum(dim=1) for values in maps], dim=1)


def _steps(values: Tensor, axis: int) -> Tensor:
    """Return the difference of each position from the next. The last wraps around, and is always given no weight."""
    return values.roll(-1, axis).sub_(values)


def _neighbours(values: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
    """For each position of an axis that is resized to `length`, return its first neighbour and the second's share."""
    own_length = values.new_ones(values.shape[axis]).sum()  # As a tensor, this may vary in an exported file.
    counts = values.new_ones(length).cumsum(0)
    centres = ((counts - 0.5) * (own_length / counts[-1]) - 0.5).clamp(min=0).minimum(own_length - 1)
    return centres.floor().long(), centres - centres.floor()
