"""Solvers for multinomial linear probes. Each trains all the models of a training set side by side.

They minimise the weighted mean cross-entropy + alpha / 2 * |W|^2, where W acts on standardised features,
and the bias is not penalised. Each returns W (n_models, n_classes, n_features) and b (n_models, n_classes).
"""

from __future__ import annotations

import math

import numpy as np
import torch

from skprobe.probes.geometry import preconditioner, sample_positions
from skprobe.probes.training import Feed

Solution = tuple[torch.Tensor, torch.Tensor]

_BATCH = 512
_LEAST_STEPS = 160  # Momentum needs about this many to settle, however few the rows.
_RATE, _MOMENTUM, _WARM_UP = 0.5, 0.9, 10
_DAMPING = 0.03


class Problem:
    """The objective on one block."""

    def __init__(self, feed: Feed, mean: torch.Tensor, scale: torch.Tensor, alpha: float) -> None:
        self.feed, self.mean, self.scale, self.alpha = feed, mean, scale, alpha
        self.targets = feed.on_device(feed.data.targets)
        self.weights = feed.on_device(feed.data.weights).to(mean.dtype)
        # A model gives no probability to a class that it never sees.
        self.barred = feed.on_device(np.where(feed.data.seen, 0.0, -1e4)).to(mean.dtype)

    def zeros(self) -> Solution:
        return self.mean.new_zeros(*self.barred.shape, self.feed.width), torch.zeros_like(self.barred)

    def standardised_sample(self) -> torch.Tensor:
        return (self.feed.take(sample_positions(self.feed)).to(self.mean.dtype) - self.mean).div_(self.scale)

    def log_probabilities(self, W: torch.Tensor, b: torch.Tensor, centred: torch.Tensor) -> torch.Tensor:
        """Of shape (n_models, n_classes, n_rows): with the rows last, few classes still fill the vector units."""
        logits = torch.addmm((b + self.barred).view(-1, 1), (W / self.scale).flatten(0, 1), centred.T)
        return logits.view(*b.shape, -1).log_softmax(dim=1)

    def gradient(
        self, log_p: torch.Tensor, centred: torch.Tensor, positions: torch.Tensor, shares: torch.Tensor
    ) -> Solution:
        """Of the rows' cross-entropy, weighted by `shares` (n_models, n_rows)."""
        residual = log_p.clamp_(min=-40).exp_()  # The floor avoids denormal numbers, which are slow.
        index = self.targets[positions].expand(len(residual), 1, -1)
        residual.scatter_add_(1, index, residual.new_full(index.shape, -1.0)).mul_(shares[:, None])
        return (residual.flatten(0, 1) @ centred).view(*residual.shape[:2], -1).div_(self.scale), residual.sum(dim=2)

    def batch_gradient(
        self, W: torch.Tensor, b: torch.Tensor, positions: torch.Tensor, features: torch.Tensor
    ) -> Solution:
        centred, weights = features.to(self.mean.dtype).sub_(self.mean), self.weights[:, positions]
        shares = weights / weights.sum(dim=1, keepdim=True).clamp_(min=1e-30)
        of_W, of_b = self.gradient(self.log_probabilities(W, b, centred), centred, positions, shares)
        return of_W.add_(W, alpha=self.alpha), of_b


def preconditioned_sgd(problem: Problem, epochs: int) -> Solution:
    """Momentum SGD in whitened coordinates. It stops short of the optimum, which calibration hardly minds."""
    feed = problem.feed
    epochs = max(epochs, math.ceil(_LEAST_STEPS / feed.n_batches(_BATCH)))
    steps = epochs * feed.n_batches(_BATCH)
    precondition = preconditioner(problem.standardised_sample(), _DAMPING + 2 * problem.alpha)
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    batches = (batch for _ in range(epochs) for batch in feed.shuffled(_BATCH))
    for step, (positions, features) in enumerate(batches):
        of_W, of_b = problem.batch_gradient(W, b, positions, features)
        rate = _RATE * min((step + 1) / _WARM_UP, 1 - step / steps)
        W.sub_(velocity_W.mul_(_MOMENTUM).add_(precondition(of_W)), alpha=rate)
        b.sub_(velocity_b.mul_(_MOMENTUM).add_(of_b), alpha=rate)
    return W, b


def paper_sgd(problem: Problem, epochs: int) -> Solution:
    """The paper's recipe: batches of 128, rate 0.005, momentum 0.9."""
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    for _ in range(epochs):
        for positions, features in problem.feed.shuffled(128):
            of_W, of_b = problem.batch_gradient(W, b, positions, features)
            W.sub_(velocity_W.mul_(0.9).add_(of_W), alpha=0.005)
            b.sub_(velocity_b.mul_(0.9).add_(of_b), alpha=0.005)
    return W, b
