"""Read the features of an `Activations` onto a torch device."""

import numpy as np
import torch
from torch import Tensor

from skprobe.activations import Activations, ArrayStore, Rows
from skprobe.common.devices import as_tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor on the device. On a CPU the two may share memory, so never write to the result."""
    tensor = as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def read_block(X: Activations, block: str, rows: Rows, device: torch.device) -> Tensor:
    """Return some rows of a block in their stored dtype, and refuse values that are not finite.

    The result may share memory with `X`, so never write to it.
    """
    values = X.stored(block, rows)
    # Only arrays in memory need the check. Extraction has already checked the values in a cache.
    if isinstance(X.store, ArrayStore) and values.size:
        lowest, highest = torch.aminmax(as_tensor(values))
        if not (lowest.isfinite() and highest.isfinite()):
            X.refuse_non_finite(block, values, rows)
    return to_device(values, device)


def read_blocks(X: Activations, blocks: list[str], rows: Rows, device: torch.device) -> Tensor:
    """Return some rows of several blocks, concatenated along the features. Never write to the result."""
    features = [read_block(X, block, rows, device) for block in blocks]
    if len(features) == 1:
        return features[0]
    return torch.cat(features, dim=1)
