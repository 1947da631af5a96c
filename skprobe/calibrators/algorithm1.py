"""Algorithm 1 of "Improving the post-hoc calibration of modern neural networks with probe scaling".

1. Train a probe on each block of the frozen network, and freeze the probes too (`skprobe.probes`).
2. For a row x, let R(x) hold the logits of the d - 1 probes, and then the network's (`ProbeLogits.stack`).
3. On hold-out rows, minimise the loss of softmax(R(x) beta) over beta >= 0 (`projected_sgd`).
4. Predict softmax(R(x) beta) (`combined_logits`).

The paper is by Khalifa and Alabdulmohsin (2021). By default, step 3 is solved by Newton's method instead, in beta.py.
Throughout this package, a `stack` is R(x) for some rows, as an array of shape (d, n_rows, n_classes).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.probes.logits import ProbeLogits

if TYPE_CHECKING:
    from torch import Tensor

# These are the paper's settings.
_EPOCHS = 50
_LEARNING_RATE = 0.005
_BATCH_SIZE = 128

# A function that takes beta, a batch's stack and its row indices, and returns the gradient of the batch's mean loss.
Gradient = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def combined_logits(stack: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Return R(x) beta, of shape (n_rows, n_classes)."""
    return np.tensordot(beta, stack, axes=1)


def combined_logits_torch(stack: Tensor, betas: Tensor) -> Tensor:
    """Return R(x) beta for each row of `betas`, of shape (n_betas, n_rows, n_classes), from one matrix product."""
    return betas.mm(stack.flatten(1)).view(betas.shape[0], -1, stack.shape[2])


def projected_sgd(R: ProbeLogits, gradient: Gradient, ridge: np.ndarray, seed: int) -> np.ndarray:
    """Return beta from stochastic gradient descent that starts at the network alone and clips beta at zero.

    `ridge` holds the L2 penalty on each weight.
    """
    random = np.random.default_rng(seed)
    beta = np.r_[np.zeros(R.depth - 1), 1.0]
    for _ in range(_EPOCHS):
        for stack, rows in _batches(R, random.permutation(len(R))):
            beta = beta - _LEARNING_RATE * gradient(beta, stack, rows)
            beta = np.maximum(beta, 0)
            beta = beta / (1 + _LEARNING_RATE * ridge)
    return beta


def _batches(R: ProbeLogits, order: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each batch's stack and row indices. Many batches are read at once, because R may lie in a file."""
    n_batches = math.ceil(len(order) / _BATCH_SIZE)
    for batches in row_chunks(n_batches, _BATCH_SIZE * R.shape[1]):
        rows = order[batches.start * _BATCH_SIZE : batches.stop * _BATCH_SIZE]
        stack = R.stack(rows)
        for batch in row_chunks(len(rows), 1, _BATCH_SIZE):
            yield stack[:, batch], rows[batch]
