"""Preconditioned L-BFGS, the solver that trains linear probes to convergence.

The L-BFGS of scipy and of torch take neither a preconditioner nor several problems at once, so skprobe has its own.

A *point* holds the weights with the bias as a last column. It has the shape (n_models, n_classes, n_features + 1), or
lacks the first axis where it is one model's. A number for each model has the shape (n_models, 1, 1).
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn import functional

from skprobe.common.ranks import current_ranks
from skprobe.messages import listing, warn
from skprobe.probes.training.geometry import Spectrum
from skprobe.probes.training.objective import BinaryCrossEntropy, LinearObjective, WeightsAndBiases

_HISTORY_LENGTH = 30
_PRECONDITIONER_ITERATIONS = (0, 8, 24)  # The preconditioner is built anew at these iterations.
_MIN_STEP_SIZE = 1e-6  # A model stops once backtracking has shrunk its step to this.
_MAX_DENSE_WIDTH = 2048  # No features-by-features matrix is built for a wider block.
_MAX_HESSIAN_VALUES = 2**25  # The most values in the Hessians of all contrasts together.
_ROWS_PER_FEATURE = 8  # The Hessian of a contrast is estimated from about this many rows for each feature.
_GOLDEN_RATIO = (5**0.5 - 1) / 2

# A preconditioner multiplies a gradient by an approximate inverse Hessian. It affects the speed, and not the optimum.
Preconditioner = Callable[[Tensor], Tensor]


class _CurvaturePair(NamedTuple):
    """What L-BFGS remembers of one iteration, under the usual letters."""

    s: Tensor  # The step.
    y: Tensor  # The change in the gradient.
    rho: Tensor  # 1 / (s . y), or zero for a model that should ignore this pair.


def lbfgs(objective: LinearObjective, sample: Tensor, max_iter: int) -> WeightsAndBiases:
    """Minimise the objective, and warn if `max_iter` passes over the rows were too few.

    All models step together, so that one pass serves them all, but each has its own history and step size. `sample`
    holds some of the standardised rows, from which the preconditioner is estimated.
    """
    tolerance = 1e-8 if sample.dtype == torch.float64 else 1e-5
    W, b = objective.start()
    point = torch.cat([W, b[..., None]], dim=2)
    loss, gradient = _loss_and_gradient(objective, point)
    history: deque[_CurvaturePair] = deque(maxlen=_HISTORY_LENGTH)
    step_size = torch.ones_like(point[:, :1, :1])

    for iteration in range(max_iter):
        largest_gradient = gradient.abs().amax(dim=(1, 2), keepdim=True)
        is_active = (largest_gradient > tolerance) & (step_size > _MIN_STEP_SIZE)
        if not is_active.any():
            break
        if iteration in _PRECONDITIONER_ITERATIONS:
            precondition = _choose_preconditioner(objective, sample, point[0])
            preconditioner_scale = torch.ones_like(step_size)

        direction = _two_loop_recursion(gradient, history, precondition, preconditioner_scale)
        s = direction.mul_(-step_size * is_active)
        new_loss, new_gradient = _loss_and_gradient(objective, point + s)

        y = new_gradient - gradient
        curvature = _dot(s, y)
        history.append(_CurvaturePair(s, y, rho=torch.where(curvature > 0, 1 / curvature, 0)))
        preconditioner_scale = torch.where(curvature > 0, curvature / _dot(y, precondition(y)), preconditioner_scale)

        # The first test is Armijo's condition. The second keeps working once the change in the loss is lost in
        # rounding: the objective is convex, so a step that still points downhill at its end has lowered it.
        has_fallen = new_loss <= loss + 1e-4 * _dot(s, gradient)
        is_still_downhill = _dot(s, new_gradient) <= 0
        is_accepted = has_fallen | is_still_downhill
        next_step_size = torch.where(is_accepted, 1.0, step_size / 2)
        step_size = torch.where(is_active, next_step_size, step_size)
        point = torch.where(is_accepted, point + s, point)
        loss = torch.where(is_accepted, new_loss, loss)
        gradient = torch.where(is_accepted, new_gradient, gradient)

    final_gradient = gradient.abs().max()
    has_converged = final_gradient <= 100 * tolerance
    if not has_converged:
        warn(
            f"The probe on {listing(objective.loader.blocks)} did not converge: its gradient is still "
            f"{final_gradient:.1e}. Give LinearProbes a larger max_iter or a larger alpha.",
            ConvergenceWarning,
        )
    return point[..., :-1], point[..., -1]


def _two_loop_recursion(
    gradient: Tensor, history: deque[_CurvaturePair], precondition: Preconditioner, scale: Tensor
) -> Tensor:
    """Return the gradient times L-BFGS's estimate of the inverse Hessian, starting from the scaled preconditioner."""
    direction = gradient.clone()
    coefficients = []
    for s, y, rho in reversed(history):
        coefficient = rho * _dot(s, direction)
        direction.addcmul_(y, coefficient, value=-1)
        coefficients.append(coefficient)
    direction = precondition(direction).mul_(scale)
    for (s, y, rho), coefficient in zip(history, reversed(coefficients), strict=True):
        direction.addcmul_(s, coefficient - rho * _dot(y, direction))
    return direction


def _loss_and_gradient(objective: LinearObjective, point: Tensor) -> tuple[Tensor, Tensor]:
    """Return each model's objective on all rows, and its gradient."""
    W = point[..., :-1].contiguous()
    b = point[..., -1].contiguous()
    losses = point.new_zeros(len(point), dtype=torch.float64)
    grad_W, grad_b = objective.gradient(W, b, objective.loader.full_batch(), losses=losses)
    penalty = objective.alpha / 2 * _dot(W.double(), W.double())
    return losses[:, None, None] + penalty, torch.cat([grad_W, grad_b[..., None]], dim=2)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product of two points, for each model."""
    return (a * b).sum(dim=(1, 2), keepdim=True)


def _choose_preconditioner(objective: LinearObjective, sample: Tensor, point: Tensor) -> Preconditioner:
    """Return a preconditioner for all models, from the Hessian at one model's point.

    A *contrast* is an eigenvector of the mean Hessian with respect to the logits, so it is a direction among the
    classes. Both kinds of preconditioner ignore how one contrast interacts with another.
    """
    if isinstance(objective.cross_entropy, BinaryCrossEntropy):
        return _independent_preconditioner(objective, sample, point)
    n_classes = len(point)
    p = _probabilities(sample, point)
    impurity = (1 - p.square().sum(dim=1)).clamp_(min=0) + 1e-3  # The Gini impurity is the trace of a row's Hessian.
    logit_hessian = p.mean(dim=0).diag() - p.T @ p / len(p)
    # Moving all logits alike changes no probability, so that direction has no curvature. Give it an average one.
    curvatures, contrasts = torch.linalg.eigh(logit_hessian + impurity.mean() / n_classes**2)

    width = sample.shape[1]
    n_rows = objective.loader.n_rows
    # A Hessian for each contrast costs as much as about width**2 / n_rows passes over the rows.
    is_worth_the_cost = n_rows > len(sample) and width**2 <= 64 * n_rows
    fits_in_memory = width <= _MAX_DENSE_WIDTH and n_classes * width**2 <= _MAX_HESSIAN_VALUES
    # At the start, where the point is zero, all rows have the same curvature and one covariance is enough.
    if is_worth_the_cost and fits_in_memory and point.any():
        mean_curvatures = _row_curvatures(p, contrasts).mean(dim=0)
        return _block_diagonal_preconditioner(objective, point, contrasts, mean_curvatures)

    curvatures = curvatures.clamp(min=0) + 1e-2 * impurity.mean() / n_classes
    weighted_sample = _with_ones(sample) * (impurity / impurity.mean()).sqrt()[:, None]
    return _kronecker_preconditioner(objective, weighted_sample, contrasts, curvatures)


def _independent_preconditioner(objective: LinearObjective, sample: Tensor, point: Tensor) -> Preconditioner:
    """Return a preconditioner for independent labels. Their Hessian is diagonal, so each label is a contrast."""
    p = functional.linear(sample, point[:, :-1], point[:, -1]).sigmoid_()
    curvatures = (p * (1 - p)).mean(dim=0) + 1e-4
    return _kronecker_preconditioner(objective, _with_ones(sample), torch.ones_like(curvatures).diag(), curvatures)


def _kronecker_preconditioner(
    objective: LinearObjective, sample: Tensor, contrasts: Tensor, curvatures: Tensor
) -> Preconditioner:
    """Return a preconditioner in which all contrasts share the covariance of `sample`, each times its curvature."""
    is_dense = sample.shape[1] <= min(_MAX_DENSE_WIDTH + 1, len(sample))
    if is_dense:
        variances, directions = torch.linalg.eigh(sample.T @ sample / len(sample))
    else:
        spectrum = Spectrum.from_sample(sample, objective.loader.data.seed)
        variances = spectrum.variances.flip(0)  # Put the smallest first, as `eigh` does.
        directions = spectrum.directions.flip(0).T
    gains = 1 / (curvatures[:, None] * (variances.clamp(min=0) + 1e-3) + objective.alpha)
    # Any directions that were not found get the gain of the smallest variance that was.
    residual_gain = torch.zeros_like(gains[:, :1]) if is_dense else gains[:, :1]

    def precondition(gradient: Tensor) -> Tensor:
        by_contrast = contrasts.T @ gradient
        correction = (by_contrast @ directions * (gains - residual_gain)) @ directions.T
        return contrasts @ (by_contrast * residual_gain + correction)

    return precondition


def _block_diagonal_preconditioner(
    objective: LinearObjective, point: Tensor, contrasts: Tensor, mean_curvatures: Tensor
) -> Preconditioner:
    """Return a preconditioner in which each contrast has a features-by-features Hessian of its own."""
    matrices = _contrast_hessians(objective, point, contrasts, mean_curvatures)
    for matrix, mean_curvature in zip(matrices, mean_curvatures, strict=True):  # Invert each Hessian in place.
        diagonal = matrix.diagonal()
        diagonal.add_(objective.alpha + 1e-3 * torch.maximum(diagonal.mean(), mean_curvature))
        factor, has_failed = torch.linalg.cholesky_ex(matrix.double())
        if has_failed:  # Products in low precision can leave the matrix indefinite.
            matrix.copy_(diagonal.reciprocal().diag())
        else:
            matrix.copy_(torch.cholesky_inverse(factor))

    def precondition(gradient: Tensor) -> Tensor:
        by_contrast = (contrasts.T @ gradient).transpose(0, 1)
        return contrasts @ torch.bmm(by_contrast, matrices).transpose(0, 1)

    return precondition


def _contrast_hessians(objective: LinearObjective, point: Tensor, contrasts: Tensor, mean_curvatures: Tensor) -> Tensor:
    """Estimate the Hessian of each contrast, from rows that are sampled in proportion to their curvature along it."""
    n_rows = objective.loader.n_rows
    n_contrasts, size = point.shape
    hessians = point.new_zeros(n_contrasts, size, size)
    for positions, features in objective.loader.full_batch():
        row_weights = objective.cross_entropy.weights[0, positions, None]
        curvatures = _row_curvatures(_probabilities(features, point), contrasts) * row_weights
        chances = (curvatures / mean_curvatures * (_ROWS_PER_FEATURE * size / n_rows)).clamp_(max=1)
        # Unlike random draws, this evenly spread sequence is the same on any device and with any number of ranks.
        draws = (positions.double() * _GOLDEN_RATIO).frac_()
        for hessian, curvature, chance in zip(hessians, curvatures.T, chances.T, strict=True):
            drawn = (draws < chance).nonzero()[:, 0]
            importance_weights = curvature[drawn] / chance[drawn] / n_rows
            rows = _with_ones(features[drawn]).mul_(importance_weights.sqrt()[:, None])
            hessian.addmm_(rows.T, rows)
    current_ranks().add_up([hessians])
    return hessians


def _row_curvatures(p: Tensor, contrasts: Tensor) -> Tensor:
    """Return the curvature of each row's loss along each contrast, given the rows' probabilities. It is above zero."""
    curvatures = (p @ contrasts.square() - (p @ contrasts).square()).clamp_(min=0)
    # The direction that moves all logits alike gets the row's mean curvature.
    of_common_shift = curvatures.mean(dim=1, keepdim=True) * contrasts.sum(dim=0).square() / p.shape[1]
    return curvatures + of_common_shift + 1e-6


def _probabilities(features: Tensor, point: Tensor) -> Tensor:
    """Return one model's probabilities, of shape (n_rows, n_classes), with a floor that keeps them above zero."""
    logits = functional.linear(features, point[:, :-1], point[:, -1])
    return logits.log_softmax(dim=1).clamp_(min=-20).exp_()


def _with_ones(features: Tensor) -> Tensor:
    """Return the features with a last column of ones, on which the bias acts."""
    return functional.pad(features, (0, 1), value=1.0)
