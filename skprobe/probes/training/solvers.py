"""Stochastic solvers for multinomial linear probes. Each trains all the models of a training set side by side.

They minimise the weighted mean cross-entropy + alpha / 2 * |W|^2, where W acts on the rows that the feed gives,
and the bias is not penalised. Each returns W (n_models, n_classes, n_features) and b (n_models, n_classes).
"""

import math
from collections.abc import Callable, Iterator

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
_MANY_CLASSES = 32
_MANY_ROWS = 2**15
_PLENTY_OF_ROWS = 2**17
# Of `natural_sgd`. Without the floor, a probe that already separates its rows would take huge steps.
_NEWTON_SHARE = 0.02
_LEAST_CURVATURE = 0.005
_CURVATURE_RENEWAL = 0.2
_MOMENTUM = 0.9


def default_solver(feed: Feed) -> tuple[Callable[["Problem", Spectrum, int], Solution], int]:
    """The solver and its epochs. Many classes overfit sooner. Plenty of rows may be read anew in each epoch."""
    if _has_many_classes(feed):
        return preconditioned_sgd, 4
    if feed.n_rows < _MANY_ROWS:
        return preconditioned_sgd, 6
    return natural_sgd, 4 if feed.n_rows < _PLENTY_OF_ROWS else 2


def _has_many_classes(feed: Feed) -> bool:
    return feed.data.seen.shape[1] > _MANY_CLASSES


class Problem:
    """The objective on one block."""

    def __init__(self, feed: Feed, alpha: float, dtype: torch.dtype = torch.float32) -> None:
        self.feed, self.alpha, self.loss = feed, alpha, CrossEntropy(feed, dtype)

    def zeros(self) -> Solution:
        bias = torch.zeros_like(self.loss.barred)
        return bias.new_zeros(*bias.shape, self.feed.width), bias

    def gradient(
        self,
        W: torch.Tensor,
        b: torch.Tensor,
        pieces: Iterator[Piece],
        losses: torch.Tensor | None = None,
        curvatures: torch.Tensor | None = None,
    ) -> Solution:
        """Of the objective on some rows, over all ranks.

        Their mean cross-entropy is left in `losses`, and its Hessian by the bias in `curvatures`. Both start at zero.
        """
        (of_W, of_b), mass = self.zeros(), b.new_zeros(len(b))
        for positions, features in pieces:
            if features.dtype != torch.bfloat16:
                features = features.to(W.dtype)
            log_p = self.loss.log_probabilities(_scores(W.flatten(0, 1).to(features.dtype), features), b)
            if losses is not None:
                losses += self.loss.losses(log_p, positions)
            if curvatures is not None:
                curvatures += self.loss.curvatures(log_p, positions)
            slopes, weight = self.loss.slopes(log_p, positions)
            of_W += (slopes.flatten(0, 1).to(features.dtype) @ features).view(W.shape).to(W.dtype)
            of_b += slopes.sum(dim=2)
            mass += weight
        current_ranks().add_up([total for total in (of_W, of_b, mass, losses, curvatures) if total is not None])
        share = mass.clamp_(min=1e-30).reciprocal_()
        if losses is not None:
            losses *= share
        if curvatures is not None:
            curvatures *= share[:, None, None]
        return of_W.mul_(share[:, None, None]).add_(W, alpha=self.alpha), of_b.mul_(share[:, None])


def _scores(W: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """W @ features.T. For few classes, a CPU's BLAS is up to twice as quick the other way round."""
    if len(W) <= 32 and W.is_cpu and W.dtype != torch.bfloat16:
        return (features @ W.T).T.contiguous()
    return W @ features.T


def preconditioned_sgd(problem: Problem, spectrum: Spectrum, epochs: int) -> Solution:
    """Momentum SGD in whitened coordinates. It stops short of the optimum, which calibration hardly minds."""
    feed, damping = problem.feed, _DAMPING + 2 * problem.alpha
    size = 1024 if _has_many_classes(feed) else 512  # A batch should show them all.
    epochs = max(epochs, math.ceil(epochs * _LEAST_BATCHES / feed.n_batches(size)))
    steps = epochs * feed.n_batches(size)
    momentum = min(_MOMENTUM, max(0.0, 1 - 12 / steps))  # Its swings must die down within the run.
    peak = _peak_rate(momentum, size, spectrum.whitened_variance(damping))
    whiten = spectrum.whitener(damping, fast_dtype(feed))
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    for step, batch in enumerate(feed.shuffled(size, epochs)):
        of_W, of_b = problem.gradient(W, b, batch)
        rate = peak * _share_of_peak(step, steps)
        W.sub_(velocity_W.mul_(momentum).add_(whiten(of_W)), alpha=rate)
        b.sub_(velocity_b.mul_(momentum).add_(of_b), alpha=rate)
    return W, b


def natural_sgd(problem: Problem, spectrum: Spectrum, epochs: int) -> Solution:
    """Nesterov's method, whitened among the classes as well as the features, in large batches.

    Classes that are easily told apart have little curvature, and get longer steps than those that are confused.
    With many rows, it needs a third of the steps of `preconditioned_sgd` to calibrate as well.
    """
    size = 1024
    steps = epochs * problem.feed.n_batches(size)
    # Damping holds down the noise of a wide block's many quiet directions, and keeps the penalty's steps stable.
    damping = _DAMPING * min(1.0, max(0.1, problem.feed.width / size))
    damping += 2 * problem.alpha * _NEWTON_SHARE / _LEAST_CURVATURE
    peak = _peak_rate(_MOMENTUM, size, spectrum.whitened_variance(damping))
    whiten = spectrum.whitener(damping, fast_dtype(problem.feed))
    W, b = problem.zeros()
    velocities = problem.zeros()
    floor = torch.full_like(b, _LEAST_CURVATURE).diag_embed()
    usual = torch.zeros_like(floor)
    for step, batch in enumerate(problem.feed.in_fixed_batches(size, epochs)):
        curvatures = torch.zeros_like(floor)
        of_W, of_b = problem.gradient(W, b, batch, curvatures=curvatures)
        usual.lerp_(curvatures, _CURVATURE_RENEWAL if step else 1.0)
        gains = _NEWTON_SHARE * torch.linalg.inv_ex(usual + floor).inverse
        directions = whiten(gains @ of_W), (gains @ of_b[..., None])[..., 0]
        rate = peak * _share_of_peak(step, steps)
        for parameter, velocity, direction in zip((W, b), velocities, directions, strict=True):
            velocity.mul_(_MOMENTUM).add_(direction)
            parameter.sub_(direction.add_(velocity, alpha=_MOMENTUM), alpha=rate)
    return W, b


def _peak_rate(momentum: float, batch_size: int, variance: float) -> float:
    """Many directions of equal variance make a batch's gradient noisy, and call for smaller steps."""
    return min(_TOP_RATE, _STRIDE * (1 - momentum)) * min(1.0, batch_size / max(variance, 1))


def _share_of_peak(step: int, steps: int) -> float:
    return min((step + 1) / min(_WARM_UP, steps / 5), 1 - step / steps)


def paper_sgd(problem: Problem, epochs: int) -> Solution:
    """The paper's recipe: batches of 128, rate 0.005, momentum 0.9."""
    (W, b), (velocity_W, velocity_b) = problem.zeros(), problem.zeros()
    for batch in problem.feed.shuffled(128, epochs):
        of_W, of_b = problem.gradient(W, b, batch)
        W.sub_(velocity_W.mul_(0.9).add_(of_W), alpha=0.005)
        b.sub_(velocity_b.mul_(0.9).add_(of_b), alpha=0.005)
    return W, b
