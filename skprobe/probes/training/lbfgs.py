"""The converged solver for linear probes: L-BFGS that starts from a measured guess of the Hessian."""

import warnings
from collections import deque

import torch
from sklearn.exceptions import ConvergenceWarning

from skprobe.messages import listing
from skprobe.probes.training.curvature import preconditioner
from skprobe.probes.training.solvers import Problem, Solution

_HISTORY = 30
_REFRESH = (0, 8, 24)  # The passes at which the curvature is measured.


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
            precondition, gain = preconditioner(problem, sample, point[0]), torch.ones_like(gain)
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
            f"The probe on {listing(problem.feed.blocks)} did not converge: its gradient is still "
            f"{gradient.abs().max():.1e}. Raise max_iter or alpha.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return point[..., :-1], point[..., -1]


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(dim=(1, 2), keepdim=True)


def _evaluate(problem: Problem, point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    W, losses = point[..., :-1].contiguous(), point.new_zeros(len(point), dtype=torch.float64)
    of_W, of_b = problem.gradient(W, point[..., -1].contiguous(), problem.feed.in_order(), losses)
    penalty = problem.alpha / 2 * _dot(W.double(), W.double())
    return losses[:, None, None] + penalty, torch.cat([of_W, of_b[..., None]], dim=2)
