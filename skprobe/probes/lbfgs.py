"""The converged solver for linear probes: L-BFGS whose first guess of the Hessian is a Kronecker product."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable

import torch
from sklearn.exceptions import ConvergenceWarning

from skprobe.probes.geometry import Spectrum
from skprobe.probes.solvers import Problem, Solution

_HISTORY = 30
_DENSE_WIDTH = 2048  # No features-by-features matrix is built for a wider block.
_REFRESH = (0, 8, 24)  # The passes at which the curvature is measured.

Preconditioner = Callable[[torch.Tensor], torch.Tensor]


def lbfgs(problem: Problem, sample: torch.Tensor, max_iter: int) -> Solution:
    """All models step together, each with its own history and step size, so a pass serves them all.

    The L-BFGS of scipy and of torch take neither a preconditioner nor a batch of problems.
    """
    tolerance = 1e-8 if sample.dtype == torch.float64 else 1e-5
    W, b = problem.zeros()
    point = torch.cat([W, b[..., None]], dim=2)
    loss, gradient = _evaluate(problem, point)
    history: deque[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = deque(maxlen=_HISTORY)
    gain, size = torch.ones_like(point[:, :1, :1]), torch.ones_like(point[:, :1, :1])
    for iteration in range(max_iter):
        active = (gradient.abs().amax(dim=(1, 2), keepdim=True) > tolerance) & (size > 1e-6)
        if not active.any():
            break
        if iteration in _REFRESH:
            precondition, gain = _preconditioner(problem, sample, point[0]), torch.ones_like(gain)
        direction, coefficients = gradient.clone(), []
        for s, y, rho in reversed(history):
            coefficients.append(rho * _dot(s, direction))
            direction.addcmul_(y, coefficients[-1], value=-1)
        direction = precondition(direction).mul_(gain)
        for (s, y, rho), coefficient in zip(history, reversed(coefficients), strict=True):
            direction.addcmul_(s, coefficient - rho * _dot(y, direction))
        s = direction.mul_(-size * active)
        new_loss, new_gradient = _evaluate(problem, point + s)
        # The objective is convex, so a step that still points downhill at its end has lowered it. That test
        # keeps working after rounding has drowned the difference of the losses.
        accepted = (new_loss <= loss + 1e-4 * _dot(s, gradient)) | (_dot(s, new_gradient) <= 0)
        y = new_gradient - gradient
        curved = _dot(s, y) > 0
        history.append((s, y, torch.where(curved, 1 / _dot(s, y), 0)))
        gain = torch.where(curved, _dot(s, y) / _dot(y, precondition(y)), gain)
        size = torch.where(accepted, 1.0, size / 2).where(active, size)
        point, loss = torch.where(accepted, point + s, point), torch.where(accepted, new_loss, loss)
        gradient = torch.where(accepted, new_gradient, gradient)
    if not gradient.abs().max() <= 100 * tolerance:
        warnings.warn(
            f"The probe on {problem.feed.block!r} did not converge: its gradient is still "
            f"{gradient.abs().max():.1e}. Raise max_iter or alpha.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return point[..., :-1], point[..., -1]


def _preconditioner(problem: Problem, sample: torch.Tensor, point: torch.Tensor) -> Preconditioner:
    """The inverse of (curvature among classes) x (covariance of the rows that are still in doubt) + alpha."""
    x = torch.cat([sample, torch.ones_like(sample[:, :1])], dim=1)
    p = (x @ point.T).log_softmax(dim=1).clamp_(min=-20).exp_()
    doubt = (1 - p.square().sum(dim=1)).clamp_(min=0) + 1e-3
    x *= (doubt / doubt.mean()).sqrt()[:, None]
    # No probability depends on the direction that moves all logits alike. It gets an average curvature.
    of_classes, by_class = torch.linalg.eigh(p.mean(dim=0).diag() - p.T @ p / len(p) + doubt.mean() / p.shape[1] ** 2)
    of_classes = of_classes.clamp(min=0) + 1e-2 * doubt.mean() / p.shape[1]
    dense = x.shape[1] <= min(_DENSE_WIDTH + 1, len(x))
    if dense:
        of_features, by_feature = torch.linalg.eigh(x.T @ x / len(x))
    else:
        spectrum = Spectrum.of(x, problem.feed.data.seed)
        of_features, by_feature = spectrum.variances.flip(0), spectrum.directions.flip(0).T
    gains = 1 / (of_classes[:, None] * (of_features.clamp(min=0) + 1e-3) + problem.alpha)
    rest = torch.zeros_like(gains[:, :1]) if dense else gains[:, :1]

    def precondition(gradient: torch.Tensor) -> torch.Tensor:
        turned = by_class.T @ gradient
        return by_class @ (turned * rest + (turned @ by_feature * (gains - rest)) @ by_feature.T)

    return precondition


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(dim=(1, 2), keepdim=True)


def _evaluate(problem: Problem, point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    W, losses = point[..., :-1].contiguous(), point.new_zeros(len(point), dtype=torch.float64)
    of_W, of_b = problem.gradient(W, point[..., -1].contiguous(), problem.feed.in_order(), losses)
    penalty = problem.alpha / 2 * _dot(W.double(), W.double())
    return losses[:, None, None] + penalty, torch.cat([of_W, of_b[..., None]], dim=2)
