"""Algorithm 1 of "Improving the post-hoc calibration of modern neural networks with probe scaling".

1. Train a probe on each block of the frozen network, and freeze the probes too (`skprobe.probes`).
2. For a row x, let R(x) hold the logits of the d - 1 probes, and then the network's (`ProbeLogits.stack`).
3. On hold-out rows, minimise the loss of softmax(R(x) beta) over beta >= 0 (`projected_sgd`).
4. Predict softmax(R(x) beta) (`combined_logits`).

The paper is by Khalifa and Alabdulmohsin (2021). By default, step 3 is solved by Newton's method instead, in beta.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.probes.logits import ProbeLogits

if TYPE_CHECKING:
    from torch import Tensor

_EPOCHS = 50
_RATE = 0.005
_BATCH = 128

Gradient = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # Of beta, R(x) for some rows, and those rows.


def combined_logits(stack: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """R(x) beta, of shape (n_rows, n_classes), from R(x) of shape (d, n_rows, n_classes)."""
    return np.tensordot(beta, stack, axes=1)


def combined_logits_torch(stack: Tensor, betas: Tensor) -> Tensor:
    """The same for each row of `betas`, in one product. The result has the shape (n_betas, n_rows, n_classes)."""
    return betas.mm(stack.flatten(1)).view(betas.shape[0], -1, stack.shape[2])


def projected_sgd(R: ProbeLogits, gradient: Gradient, ridge: np.ndarray, seed: int) -> np.ndarray:
    """Start from the network alone, and clip beta at zero after each step. `ridge` is each weight's penalty."""
    random = np.random.default_rng(seed)
    beta = np.r_[np.zeros(R.depth - 1), 1.0]
    for _ in range(_EPOCHS):
        for stack, rows in _batches(R, random.permutation(len(R))):
            beta = beta - _RATE * gradient(beta, stack, rows)
            beta = np.maximum(beta, 0)
            beta = beta / (1 + _RATE * ridge)
    return beta


def _batches(R: ProbeLogits, order: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """R(x) for each batch, and its rows. Many batches are read at once, as R may lie in a file."""
    for batches in row_chunks(-(-len(order) // _BATCH), _BATCH * R.shape[1]):
        rows = order[batches.start * _BATCH : batches.stop * _BATCH]
        stack = R.stack(rows)
        for batch in row_chunks(len(rows), 1, _BATCH):
            yield stack[:, batch], rows[batch]
