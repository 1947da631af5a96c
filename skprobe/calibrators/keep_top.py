"""The option `keep_top`, which keeps the network's predicted class on top.

If other classes have overtaken that class, their probabilities and its own are pooled and shared equally. Of all
distributions with that class on top, this one is the nearest. The remaining classes keep their probabilities.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skprobe.common.arrays import log_softmax

if TYPE_CHECKING:
    from torch import Tensor

_MARGIN = 1e-3  # In nats. The class leads by this much, so that it stays on top after any runtime's rounding.


def with_top_kept(calibrated: np.ndarray, network: np.ndarray) -> np.ndarray:
    """Return the calibrated logits with the network's class on top. Both inputs are logits of the same shape."""
    is_top = np.arange(network.shape[1]) == network.argmax(axis=1)[:, None]
    log_p = log_softmax(calibrated)
    p = np.exp(log_p)
    rivals = -np.sort(-np.where(is_top, 0, p), axis=1)
    # Column j is the mean probability of the top class and its j largest rivals. The best pool has the largest mean.
    pool_means = (p[is_top][:, None] + rivals.cumsum(axis=1) - rivals) / np.arange(1, p.shape[1] + 1)
    level = np.log(pool_means.max(axis=1, keepdims=True))
    return np.where(is_top, level, np.minimum(log_p, level - _MARGIN))


def with_top_kept_torch(calibrated: Tensor, network: Tensor) -> Tensor:
    """Compute `with_top_kept` in torch."""
    import torch

    indices = torch.arange(network.shape[1], device=network.device)
    is_top = indices == network.argmax(dim=1, keepdim=True)
    log_p = calibrated.log_softmax(dim=1)
    p = log_p.exp()
    rivals = p.masked_fill(is_top, 0).topk(network.shape[1], dim=1).values
    pool_means = ((p * is_top).sum(dim=1, keepdim=True) + rivals.cumsum(dim=1) - rivals) / (indices + 1)
    level = pool_means.amax(dim=1, keepdim=True).log()
    return torch.where(is_top, level, log_p.minimum(level - _MARGIN))
