"""Stochastic solvers for multinomial linear probes. Each trains all the models of a training set side by side.

They minimise the weighted mean cross-entropy + alpha / 2 * |W|^2, where W acts on the rows that the feed gives,
and the bias is not penalised. Each returns W (n_models, n_classes, n_features) and b (n_models, n_classes).
"""

import math
from collections.abc import Iterator

import torch

from skprobe.common.ranks import current_ranks
from skprobe.probes.training.feed import Feed, Piece
from skprobe.probes.training.geometry import Spectrum, fast_dtype
from skprobe.probes.training.objective import CrossEntropy

Solution = tuple[torch.Tensor, torch.Tensor]

# Chosen by the NLL of calibrated hold-out rows, which is flat around these values.
_STRIDE = 10.0  # The rate over (1 - momentum): how far a steady gradient moves the weights.
_TOP_RATE, _WARM_UP, _DAMPING = 2.0, 10, 0.3
_LEAST_BATCHES = 5  # An epoch of very few rows is repeated until it has this many steps.
_PLENTY_OF_ROWS = 2**16


def default_schedule(feed: Feed) -> tuple[int, int]:
    """The batch size and the epochs. Many classes need larger batches to show them all, and overfit sooner.

    Plenty of rows may have to be read anew in each epoch, and get fewer. That costs about 1% of a probe's own
    NLL; two epochs cost 4%.
    """
    if feed.data.seen.shape[1] > 32:
        return 1024, 4
    return 512, max(4, math.ceil(6 * min(1.0, _PLENTY_OF_ROWS / feed.n_rows) ** 0.5))


class Problem:
    """The objective on one block."""

    def __init__(self, feed: Feed, alpha: float, dtype: torch.dtype = torch.float32) -> None:
        self.feed, self.alpha, self.loss = feed, alpha, CrossEntropy(feed, dtype)

    def zeros(self) -> Solution:
        bias = torch.zeros_like(self.loss.barred)
        return bias.new_zeros(*bias.shape, self.feed.width), bias

    def gradient(
        self, W: torch.Tensor, b: torch.Tensor, pieces: Iterator[Piece], losses: torch.Tensor | None = None
    ) -> Solution:
        """Of the objective on some rows, over all ranks. Their mean cross-entropy is left in `losses`."""
        (of_W, of_b), mass = self.zeros(), b.new_zeros(len(b))
        for positions, features in pieces:
            if features.dtype != torch.bfloat16:
                features = features.to(W.dtype)
            log_p = self.loss.log_probabilities(_scores(W.flatten(0, 1).to(features.dtype), features), b)
            if losses is not None:
                losses += self.loss.losses(log_p, positions)
            slopes, weight = self.loss.slopes(log_p, positions)
            of_W += (slopes.flatten(0, 1).to(features.dtype) @ features).view(W.shape).to(W.dtype)
            of_b += slopes.sum(dim=2)
            mass += weight
        current_ranks().add_up([of_W, of_b, mass] + ([] if losses is None else [losses]))
        share = mass.clamp_(min=1e-30).reciprocal_()
        if losses is not None:
            losses *= share
        return of_W.mul_(share[:, None, None]).add_(W, alpha=self.alpha), of_b.mul_(share[:, None])


def _scores(W: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """W @ features.T. For few classes, a CPU's BLAS is up to twice as quick the other way round."""
    if len(W) <= 32 and W.is_cpu and W.dtype != torch.bfloat16:
        return (features @ W.T).T.contiguous()
    return W @ features.T


def preconditioned_sgd(problem: Problem, spectrum: Spectrum, epochs: int) -> Solution:
    """Momentum SGD in whitened coordinates. It stops short of the optimum, which calibration hardly minds."""
    feed, damping = problem.feed, _DAMPING + 2 * problem.alpha
    size = default_schedule(feed)[0]
    epochs = max(epochs, math.ceil(epochs * _LEAST_BATCHES / feed.n_batches(size)))
    steps = epochs * feed.n_batches(size)
    momentum = min(0.9, max(0.0, 1 - 12 / steps))  # Its swings must die down within the run.
    # Many directions of equal variance make a batch's gradient noisy, and call for smaller steps.
    peak = min(_TOP_RATE, _STRIDE * (1 - momentum)) * min(1.0, size / max(spectrum.whitened_variance(damping), 1))
    whiten = spectrum.whitener(damping, fast_dtype(feed))
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    for step, batch in enumerate(feed.shuffled(size, epochs)):
        of_W, of_b = problem.gradient(W, b, batch)
        rate = peak * min((step + 1) / min(_WARM_UP, steps / 5), 1 - step / steps)
        W.sub_(velocity_W.mul_(momentum).add_(whiten(of_W)), alpha=rate)
        b.sub_(velocity_b.mul_(momentum).add_(of_b), alpha=rate)
    return W, b


def paper_sgd(problem: Problem, epochs: int) -> Solution:
    """The paper's recipe: batches of 128, rate 0.005, momentum 0.9."""
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    for batch in problem.feed.shuffled(128, epochs):
        of_W, of_b = problem.gradient(W, b, batch)
        W.sub_(velocity_W.mul_(0.9).add_(of_W), alpha=0.005)
        b.sub_(velocity_b.mul_(0.9).add_(of_b), alpha=0.005)
    return W, b
