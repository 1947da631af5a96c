"""Guesses of the inverse Hessian of a linear probe, for L-BFGS. They change its speed, and not its optimum."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from skprobe.common.ranks import current_ranks
from skprobe.probes.training.geometry import Spectrum
from skprobe.probes.training.solvers import Problem

_DENSE_WIDTH = 2048  # No features-by-features matrix is built for a wider block.
_MOST_VALUES = 2**25  # In the matrices of all contrasts together.
_ROWS_PER_FEATURE = 8  # Drawn for the matrix of each contrast.
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Preconditioner = Callable[[Tensor], Tensor]


def preconditioner(problem: Problem, sample: Tensor, point: Tensor) -> Preconditioner:
    """At `point`, which is one model's weights with its bias as a last column.

    Both guesses treat apart the *contrasts*: the directions among classes in which the mean curvature is diagonal.
    """
    p = _probabilities(sample, point)
    doubt = (1 - p.square().sum(dim=1)).clamp_(min=0) + 1e-3
    # No probability depends on the direction that moves all logits alike. It gets an average curvature.
    curvatures, contrasts = torch.linalg.eigh(p.mean(dim=0).diag() - p.T @ p / len(p) + doubt.mean() / len(point) ** 2)
    width, n_rows = sample.shape[1], problem.feed.n_rows
    repays = n_rows > len(sample) and width**2 <= 64 * n_rows  # Its matrices cost width**2 / n_rows passes.
    if repays and width <= _DENSE_WIDTH and len(point) * width**2 <= _MOST_VALUES and point.any():
        return _for_each_contrast(problem, point, contrasts, _along(p, contrasts).mean(dim=0))
    curvatures = curvatures.clamp(min=0) + 1e-2 * doubt.mean() / len(point)
    return _kronecker(problem, _with_ones(sample) * (doubt / doubt.mean()).sqrt()[:, None], contrasts, curvatures)


def _kronecker(problem: Problem, x: Tensor, contrasts: Tensor, curvatures: Tensor) -> Preconditioner:
    """All contrasts share one covariance: that of `x`, a sample weighted by how far each row is still in doubt."""
    dense = x.shape[1] <= min(_DENSE_WIDTH + 1, len(x))
    if dense:
        of_features, by_feature = torch.linalg.eigh(x.T @ x / len(x))
    else:
        spectrum = Spectrum.of(x, problem.feed.data.seed)
        of_features, by_feature = spectrum.variances.flip(0), spectrum.directions.flip(0).T
    gains = 1 / (curvatures[:, None] * (of_features.clamp(min=0) + 1e-3) + problem.alpha)
    rest = torch.zeros_like(gains[:, :1]) if dense else gains[:, :1]

    def precondition(gradient: Tensor) -> Tensor:
        turned = contrasts.T @ gradient
        return contrasts @ (turned * rest + (turned @ by_feature * (gains - rest)) @ by_feature.T)

    return precondition


def _for_each_contrast(problem: Problem, point: Tensor, contrasts: Tensor, usual: Tensor) -> Preconditioner:
    """Each contrast has a covariance of its own, from rows drawn in proportion to their curvature along it."""
    n_rows, size = problem.feed.n_rows, point.shape[1]
    hessians = point.new_zeros(len(point), size, size)
    for positions, features in problem.feed.in_order():
        weights = _along(_probabilities(features, point), contrasts) * problem.loss.weights[0, positions, None]
        chances = (weights / usual * (_ROWS_PER_FEATURE * size / n_rows)).clamp_(max=1)
        lots = (positions.double() * _GOLDEN_RATIO).frac_()  # The same on any device and with any ranks.
        for hessian, weight, chance in zip(hessians, weights.T, chances.T, strict=True):
            drawn = (lots < chance).nonzero()[:, 0]
            x = _with_ones(features[drawn]).mul_((weight[drawn] / chance[drawn] / n_rows).sqrt()[:, None])
            hessian.addmm_(x.T, x)
    current_ranks().add_up([hessians])
    for hessian, least in zip(hessians, usual, strict=True):  # Each becomes its inverse.
        hessian.diagonal().add_(problem.alpha + 1e-3 * torch.maximum(hessian.diagonal().mean(), least))
        factor, failed = torch.linalg.cholesky_ex(hessian.double())  # Coarse products may leave it indefinite.
        hessian.copy_(hessian.diagonal().reciprocal().diag() if failed else torch.cholesky_inverse(factor))
    return lambda gradient: contrasts @ torch.bmm((contrasts.T @ gradient).transpose(0, 1), hessians).transpose(0, 1)


def _along(p: Tensor, contrasts: Tensor) -> Tensor:
    """Each row's curvature along each contrast, which is never zero."""
    curvatures = (p @ contrasts.square() - (p @ contrasts).square()).clamp_(min=0)
    return curvatures + curvatures.mean(dim=1, keepdim=True) * contrasts.sum(dim=0).square() / p.shape[1] + 1e-6


def _probabilities(features: Tensor, point: Tensor) -> Tensor:
    return functional.linear(features, point[:, :-1], point[:, -1]).log_softmax(dim=1).clamp_(min=-20).exp_()


def _with_ones(features: Tensor) -> Tensor:
    return functional.pad(features, (0, 1), value=1.0)
