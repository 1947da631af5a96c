"""Stochastic gradient descent (SGD) for linear probes. Each solver trains all the models of a training set at once."""

import math
from collections.abc import Callable

import torch

from skprobe.probes.training.geometry import Spectrum, fast_dtype
from skprobe.probes.training.loader import FeatureLoader
from skprobe.probes.training.objective import LinearObjective, WeightsAndBiases

# A solver takes the objective, the spectrum of the features, and the number of epochs.
Solver = Callable[[LinearObjective, Spectrum, int], WeightsAndBiases]

# These were chosen by the negative log-likelihood of calibrated hold-out rows, which is flat around these values.
_MOMENTUM = 0.9
_EFFECTIVE_RATE = 10.0  # The learning rate / (1 - momentum), which is how far a steady gradient moves the weights.
_MAX_RATE = 2.0
_WARM_UP_STEPS = 10
_DAMPING = 0.3  # This is added to the features' variances before whitening.
_MIN_STEPS_PER_EPOCH = 5  # An epoch of very few rows is repeated until it has this many steps.
_MANY_CLASSES = 32
_STEPS_FOR_MANY_CLASSES = 40
_BATCH_FOR_MANY_CLASSES = 1024  # A batch should contain every class.
_MANY_ROWS = 2**15
_VERY_MANY_ROWS = 2**17

# These are for `natural_sgd` alone.
_NEWTON_FRACTION = 0.02  # The direction of a step is this fraction of a Newton step.
_MIN_CURVATURE = 0.005  # Without this floor, a probe that already separates its rows would take huge steps.
_HESSIAN_UPDATE_RATE = 0.2  # The weight of the newest batch in the moving average of the Hessian.


def default_solver(loader: FeatureLoader) -> tuple[Solver, int]:
    """Return the solver that suits the training set, and its number of epochs.

    With many classes a probe overfits early, so a large set gets few epochs. But each class then has a small share of
    the gradient and needs enough steps, so a small set gets more epochs. Very many rows get the fewest, because every
    epoch may have to read the rows from the disk again.
    """
    if loader.data.n_classes > _MANY_CLASSES:
        epochs_for_enough_steps = math.ceil(_STEPS_FOR_MANY_CLASSES * _BATCH_FOR_MANY_CLASSES / loader.n_rows)
        return preconditioned_sgd, min(max(epochs_for_enough_steps, 4), 8)
    if loader.n_rows < _MANY_ROWS:
        return preconditioned_sgd, 6
    if loader.n_rows < _VERY_MANY_ROWS:
        return natural_sgd, 4
    return natural_sgd, 2


def preconditioned_sgd(objective: LinearObjective, spectrum: Spectrum, epochs: int) -> WeightsAndBiases:
    """Run SGD with momentum, as if the features were whitened.

    It stops short of the optimum, which hardly affects calibration.
    """
    loader = objective.loader
    batch_size = _BATCH_FOR_MANY_CLASSES if loader.data.n_classes > _MANY_CLASSES else 512
    n_batches = loader.n_batches(batch_size)
    epochs = max(epochs, math.ceil(epochs * _MIN_STEPS_PER_EPOCH / n_batches))
    n_steps = epochs * n_batches
    momentum = min(_MOMENTUM, max(0.0, 1 - 12 / n_steps))  # The oscillations must die down before the last step.
    damping = _DAMPING + 2 * objective.alpha
    peak_rate = _peak_rate(momentum, batch_size, spectrum.whitened_variance(damping))
    whiten = spectrum.whitener(damping, fast_dtype(loader))

    W, b = objective.start()
    velocity_W, velocity_b = objective.zeros()
    for step, batch in enumerate(loader.shuffled_batches(batch_size, epochs)):
        grad_W, grad_b = objective.gradient(W, b, batch)
        velocity_W.mul_(momentum).add_(whiten(grad_W))
        velocity_b.mul_(momentum).add_(grad_b)
        rate = peak_rate * _rate_schedule(step, n_steps)
        W.sub_(velocity_W, alpha=rate)
        b.sub_(velocity_b, alpha=rate)
    return W, b


def natural_sgd(objective: LinearObjective, spectrum: Spectrum, epochs: int) -> WeightsAndBiases:
    """Run SGD with Nesterov momentum in large batches, preconditioned over the classes as well as the features.

    Classes that are easy to tell apart have little curvature, so they get longer steps than classes that are confused.
    With many rows, it calibrates as well as `preconditioned_sgd` in a third of the steps.
    """
    loader = objective.loader
    batch_size = 1024
    n_steps = epochs * loader.n_batches(batch_size)
    # Damping limits the noise from a wide block's many directions of low variance, and keeps the penalty stable.
    damping = _DAMPING * min(1.0, max(0.1, loader.width / batch_size))
    damping += 2 * objective.alpha * _NEWTON_FRACTION / _MIN_CURVATURE
    peak_rate = _peak_rate(_MOMENTUM, batch_size, spectrum.whitened_variance(damping))
    whiten = spectrum.whitener(damping, fast_dtype(loader))

    W, b = objective.start()
    velocities = objective.zeros()
    hessian_floor = torch.full_like(b, _MIN_CURVATURE).diag_embed()
    mean_hessians = torch.zeros_like(hessian_floor)
    for step, batch in enumerate(loader.fixed_batches(batch_size, epochs)):
        hessians = torch.zeros_like(hessian_floor)
        grad_W, grad_b = objective.gradient(W, b, batch, bias_hessians=hessians)
        mean_hessians.lerp_(hessians, 1.0 if step == 0 else _HESSIAN_UPDATE_RATE)
        # Unlike `inv`, `inv_ex` does not wait for a GPU in order to check its result.
        class_preconditioner = _NEWTON_FRACTION * torch.linalg.inv_ex(mean_hessians + hessian_floor).inverse
        direction_W = whiten(class_preconditioner @ grad_W)
        direction_b = (class_preconditioner @ grad_b[..., None])[..., 0]
        rate = peak_rate * _rate_schedule(step, n_steps)
        for parameter, velocity, direction in zip((W, b), velocities, (direction_W, direction_b), strict=True):
            velocity.mul_(_MOMENTUM).add_(direction)
            direction.add_(velocity, alpha=_MOMENTUM)
            parameter.sub_(direction, alpha=rate)
    return W, b


def paper_sgd(objective: LinearObjective, epochs: int) -> WeightsAndBiases:
    """Run plain SGD with momentum, with the settings of the paper on probe scaling."""
    batch_size = 128
    rate = 0.005
    momentum = 0.9
    W, b = objective.start()
    velocity_W, velocity_b = objective.zeros()
    for batch in objective.loader.shuffled_batches(batch_size, epochs):
        grad_W, grad_b = objective.gradient(W, b, batch)
        velocity_W.mul_(momentum).add_(grad_W)
        velocity_b.mul_(momentum).add_(grad_b)
        W.sub_(velocity_W, alpha=rate)
        b.sub_(velocity_b, alpha=rate)
    return W, b


def _peak_rate(momentum: float, batch_size: int, whitened_variance: float) -> float:
    """Return the highest learning rate of a run.

    Many directions of equal variance make the gradient of a batch noisy, so they call for smaller steps.
    """
    rate = min(_MAX_RATE, _EFFECTIVE_RATE * (1 - momentum))
    return rate * min(1.0, batch_size / max(whitened_variance, 1))


def _rate_schedule(step: int, n_steps: int) -> float:
    """Return a step's learning rate as a fraction of the peak. It warms up linearly, and decays linearly to zero."""
    warm_up_steps = min(_WARM_UP_STEPS, n_steps / 5)
    return min((step + 1) / warm_up_steps, 1 - step / n_steps)
