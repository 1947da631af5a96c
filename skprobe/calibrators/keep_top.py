"""Keep the network's predicted class on top, by pooling its probability with that of the classes that pass it.

Of all distributions with that class on top, the pooled one is the nearest. Other classes keep their probability.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skprobe.common.arrays import log_softmax

if TYPE_CHECKING:
    from torch import Tensor

_MARGIN = 1e-3  # In nats. The class must stay on top after any runtime's rounding.


def with_top_kept(calibrated: np.ndarray, network: np.ndarray) -> np.ndarray:
    """Both are logits of shape (n_rows, n_classes)."""
    is_top = np.arange(network.shape[1]) == network.argmax(axis=1)[:, None]
    log_p = log_softmax(calibrated)
    p = np.exp(log_p)
    rivals = -np.sort(-np.where(is_top, 0, p), axis=1)
    # The pool takes in rivals, largest first, for as long as they raise its mean.
    pooled = (p[is_top][:, None] + rivals.cumsum(axis=1) - rivals) / np.arange(1, p.shape[1] + 1)
    level = np.log(pooled.max(axis=1, keepdims=True))
    return np.where(is_top, level, np.minimum(log_p, level - _MARGIN))


def with_top_kept_torch(calibrated: Tensor, network: Tensor) -> Tensor:
    import torch

    places = torch.arange(network.shape[1], device=network.device)
    is_top = places == network.argmax(dim=1, keepdim=True)
    log_p = calibrated.log_softmax(dim=1)
    p = log_p.exp()
    rivals = p.masked_fill(is_top, 0).topk(network.shape[1], dim=1).values
    pooled = ((p * is_top).sum(dim=1, keepdim=True) + rivals.cumsum(dim=1) - rivals) / (places + 1)
    level = pooled.amax(dim=1, keepdim=True).log()
    return torch.where(is_top, level, log_p.minimum(level - _MARGIN))
