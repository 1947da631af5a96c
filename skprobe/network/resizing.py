"""Resize maps of shape (batch, channels, height, width) bilinearly, as `skprobe.network.maps` defines it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skprobe.network.maps import Neighbours, have_same_size
from skprobe.network.pooling import Shape


def is_in_graph() -> bool:
    """Tell whether the code is being compiled or exported, in which case it may not loop or branch on the data."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def resized(values: Tensor, size: Shape) -> Tensor:
    """Return a map at this height and width. A sequence is returned as it is, because tokens are never resized."""
    if len(size) == 1 or have_same_size(values, size):
        return values
    if is_in_graph() or not values.is_cpu:
        return _interpolated(values, size)
    # On a CPU, `interpolate` computes one value at a time. Blending whole lines of the image is several times faster.
    widened = _interpolated(values, (values.shape[2], size[1]))
    return _with_height(widened, size[0])


def _interpolated(values: Tensor, size: Shape) -> Tensor:
    return functional.interpolate(values, size=size, mode="bilinear", align_corners=False)


def _with_height(values: Tensor, height: int) -> Tensor:
    """Return a map at another height. Each new line is a weighted sum of two old ones, as `embedding_bag` gives it."""
    n_images, n_channels, own_height, width = values.shape
    neighbours = Neighbours(np.arange(height)[:, None], np.ones((height, 1))).resized(height, own_height)
    first_lines = own_height * torch.arange(n_images * n_channels, device=values.device)
    indices = (first_lines[:, None, None] + first_lines.new_tensor(neighbours.indices)).flatten(0, 1)
    weights = values.new_tensor(neighbours.weights).repeat(len(first_lines), 1)
    lines = functional.embedding_bag(indices, values.reshape(-1, width), per_sample_weights=weights, mode="sum")
    return lines.view(n_images, n_channels, height, width)
