"""Find beta, and the strength alpha of its penalty.

beta >= 0 minimises the mean loss of softmax(R(x) beta) on the hold-out set, plus alpha / 2 times the squared weights
of the probes. `Objective` computes the loss and its derivatives, `newton` minimises it for a given alpha, and
`choose_penalty` finds alpha from the data. All of this runs in float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED, Rows
from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.class_prior import Priors
from skprobe.calibrators.probing import HoldOut
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.messages import advice, warn
from skprobe.rows.identity import effective_rows

KEPT_VALUES = 2**24  # R(x) stays in memory if it has at most this many values. A larger one is read in every pass.
_MAX_STEPS = 200
_MAX_HALVINGS = 40

# Each probe's weight has a normal prior, whose precision (1 / variance) starts at this value times the number of
# probes. The weights usually sum to less than a half, so more probes need a tighter prior, which also limits the harm
# of useless ones. The value was chosen on random draws of hold-out rows.
_PRECISION_PER_PROBE = 30
_PRIOR_COUNT = 4  # The prior precision counts as much as this many weights that the data determine well.
_EVIDENCE_UPDATES = 3


@dataclass(frozen=True)
class Point:
    """The loss and its derivatives at one beta, without the penalty."""

    beta: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    row_gradients: np.ndarray  # The shape is (d, n_rows), and the columns sum to `gradient`.


class Loss(Protocol):
    """What the searches below need of an objective: its value at any beta, and two facts about its rows."""

    normalised_weights: np.ndarray  # The weight of each row. They sum to one.
    bounds_network_weight: bool  # Whether the network's weight has a finite optimum.

    def __call__(self, beta: np.ndarray) -> Point: ...


class _Chunk(NamedTuple):
    """Some hold-out rows, whose calibrated logits are `combined_logits(stack, beta) + offsets`."""

    rows: Rows
    stack: np.ndarray
    offsets: np.ndarray | float


class Objective:
    """The weighted mean log loss or Brier score on the hold-out set, as a function of beta.

    With `priors`, the log class frequencies that each column of R(x) implies are subtracted from it, and those of the
    hold-out set are added to R(x) beta.
    """

    def __init__(self, holdout: HoldOut, loss: str, priors: Priors | None = None) -> None:
        self.R = holdout.R
        self.targets = holdout.targets
        self.normalised_weights = holdout.weights / holdout.weights.sum()
        self.loss = loss
        self.priors = priors
        self.bounds_network_weight = holdout.bounds_network_weight
        self._kept_chunks: list[_Chunk] = []
        if self.R.shape[0] * self.R.shape[1] <= KEPT_VALUES:
            self._kept_chunks = list(self._read_chunks())

    def __call__(self, beta: np.ndarray) -> Point:
        """Return the loss and its derivatives at `beta`."""
        loss = 0.0
        hessian = np.zeros((len(beta), len(beta)))
        row_gradients = np.empty((len(beta), len(self.R)))
        for chunk in self._kept_chunks or self._read_chunks():
            chunk_loss, gradients, chunk_hessian = self._evaluate(beta, chunk, self.normalised_weights[chunk.rows])
            loss += chunk_loss
            row_gradients[:, chunk.rows] = gradients
            hessian += chunk_hessian
        return Point(beta, loss, row_gradients.sum(axis=1), hessian, row_gradients)

    def batch_gradient(self, beta: np.ndarray, stack: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the gradient of the mean loss on `rows`, whose R(x) is `stack`."""
        weights = self.normalised_weights[rows]
        _, row_gradients, _ = self._evaluate(beta, self._chunk(rows, stack), weights / weights.sum())
        return row_gradients.sum(axis=1)

    def _evaluate(self, beta: np.ndarray, chunk: _Chunk, weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the weighted sum of a chunk's losses, each row's weighted gradient, and the Hessian of that sum."""
        # In the subscripts below, d runs over the probes and the network, n over the rows, and k over the classes.
        log_p = log_softmax(combined_logits(chunk.stack, beta) + chunk.offsets)
        p = np.exp(np.maximum(log_p, -300))
        at_label = np.arange(len(p)), self.targets[chunk.rows]
        # Subtracting the expectation of R(x) under p gives the derivative of log p with respect to beta.
        centred = chunk.stack - np.einsum("dnk,nk->dn", chunk.stack, p)[..., None]
        if self.loss == "log":
            losses = -log_p[at_label]
            gradients = -centred[:, *at_label]
            curvature = p
        else:
            residuals = p.copy()
            residuals[at_label] -= 1
            losses = np.einsum("nk,nk->n", residuals, residuals)
            logit_gradients = 2 * p * (residuals - np.einsum("nk,nk->n", p, residuals)[:, None])
            gradients = np.einsum("dnk,nk->dn", centred, logit_gradients)
            curvature = 2 * p**2 + logit_gradients
        flat = centred.reshape(len(beta), -1)
        hessian = (flat * (curvature * weights[:, None]).ravel()) @ flat.T
        return float(weights @ losses), gradients * weights, hessian

    def _read_chunks(self) -> Iterator[_Chunk]:
        """Read R(x) in large parts, and yield it in chunks that fit the processor's cache."""
        for part in row_chunks(*self.R.shape, 2**22):
            stack = self.R.stack(part)
            for within in row_chunks(stack.shape[1], self.R.shape[1], 2**16):
                rows = slice(part.start + within.start, part.start + within.stop)
                yield self._chunk(rows, np.ascontiguousarray(stack[:, within]))

    def _chunk(self, rows: Rows, stack: np.ndarray) -> _Chunk:
        """Move the class frequencies and the masks out of `stack` and into offsets, which beta does not scale."""
        is_masked = stack[-1] == MASKED
        offsets: np.ndarray | float = 0.0
        if self.priors is not None:
            stack = stack - self.priors.implied[:, None]
            offsets = self.priors.holdout
        if is_masked.any():
            stack = np.where(is_masked, 0, stack)
            offsets = np.where(is_masked, MASKED, offsets)
        return _Chunk(rows, stack, offsets)


def penalties(alpha: float, depth: int) -> np.ndarray:
    """Return the L2 penalty on each weight. The last weight is the network's, which is not penalised."""
    return np.r_[np.full(depth - 1, alpha), 0.0]


def newton(objective: Loss, start: Point, alpha: float, tolerance: float = 1e-13, only: int = -1) -> Point:
    """Minimise the penalised objective over beta >= 0 by projected Newton steps, and return the optimum.

    If `alpha` is infinite, only the weight with the index `only` moves, which by default is the network's.
    The network's weight stays where it starts if its only errors are ties, since it then has no finite optimum.
    """
    depth = len(start.beta)
    if np.isfinite(alpha):
        free = np.arange(depth)
        ridge = penalties(alpha, depth)
    else:
        free = np.array([only % depth])
        ridge = np.zeros(depth)
    if not objective.bounds_network_weight:
        free = free[free != depth - 1]
    if not len(free):
        return start

    point = start
    for _ in range(_MAX_STEPS):
        gradient = point.gradient + ridge * point.beta
        hessian = point.hessian + np.diag(ridge)
        minimum = _quadratic_minimum(point.beta[free], gradient[free], hessian[np.ix_(free, free)])
        step = np.zeros(depth)
        step[free] = minimum - point.beta[free]
        slope = float(gradient @ step)
        if -slope <= tolerance:
            return point
        better = _line_search(objective, point, step, slope, ridge)
        if better is None:
            break
        point = better
    remedy = advice(shell="Use more hold-out rows.", python="Raise alpha, or use more hold-out rows.")
    warn(f"The search for the weights of the probes did not converge. {remedy}", ConvergenceWarning)
    return point


def _quadratic_minimum(beta: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Return the non-negative weights that minimise the quadratic approximation around `beta`.

    With a square root of the Hessian, this is a non-negative least squares problem.
    """
    # Scale the Hessian to a diagonal of ones, so that the floor below does not depend on the scale of any logits.
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale[scale == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    # The Brier score is not convex, so an eigenvalue may be negative. Its absolute value still gives a descent step.
    roots = np.sqrt(np.maximum(np.abs(eigenvalues), 1e-10))
    factor = roots[:, None] * eigenvectors.T
    target = factor @ (beta * scale) - eigenvectors.T @ (gradient / scale) / roots
    solution, _ = nnls(factor, target, maxiter=100 * len(beta))
    return solution / scale


def _line_search(objective: Loss, start: Point, step: np.ndarray, slope: float, ridge: np.ndarray) -> Point | None:
    """Halve `step` until it lowers the penalised loss enough (Armijo's rule). Return None if no size does."""

    def penalised_loss(point: Point) -> float:
        return point.loss + float(ridge @ point.beta**2) / 2

    for size in 0.5 ** np.arange(_MAX_HALVINGS):
        trial = objective(np.maximum(start.beta + size * step, 0))
        if penalised_loss(trial) <= penalised_loss(start) + 1e-4 * size * slope + 1e-15:
            return trial
    return None


def choose_penalty(objective: Loss, start: Point, holdout: HoldOut) -> tuple[float, Point]:
    """Return the value of alpha="auto", and a point close to the optimum under that penalty.

    alpha times the number of independent rows is the precision of a normal prior on each probe's weight. Few rows
    therefore mean a large alpha, and a result close to temperature scaling. The precision starts at a fixed value, and
    MacKay's evidence update moves it as far as the data support. `start` is the optimum for the network alone.
    """
    n_independent = independent_rows(objective, start, holdout, of=slice(-1))
    n_probes = len(start.beta) - 1
    prior_precision = float(_PRECISION_PER_PROBE * n_probes)
    precision = prior_precision
    point = start
    for _ in range(_EVIDENCE_UPDATES):
        alpha = precision / n_independent
        point = newton(objective, point, alpha, tolerance=1e-2 / n_independent)
        n_determined = _effective_parameters(point, alpha)
        squared_norm = point.beta[:-1] @ point.beta[:-1]
        # MacKay's update is n_determined / squared_norm. The other terms pull it towards prior_precision.
        precision = (_PRIOR_COUNT + n_determined) / (_PRIOR_COUNT / prior_precision + squared_norm)
    return float(precision / n_independent), point


def _effective_parameters(point: Point, alpha: float) -> float:
    """Return how many of the probes' weights are determined by the data, and not by the penalty."""
    ridge = penalties(alpha, len(point.beta))
    scale = np.sqrt(np.abs(np.diag(point.hessian)) + ridge)
    scale[scale == 0] = 1
    hessian = (point.hessian + np.diag(ridge)) / np.outer(scale, scale)
    due_to_penalty = alpha * np.diag(np.linalg.pinv(hessian, hermitian=True)) / scale**2
    return float(np.clip(1 - due_to_penalty[:-1], 0, 1).sum())


def independent_rows(objective: Loss, point: Point, holdout: HoldOut, of: slice) -> float:
    """Return how many independent rows would say as much about the weights `beta[of]` as the hold-out set does.

    Copies of a row, and the rows of one group, give less evidence than independent rows.
    """
    return effective_rows(holdout.R.keys, holdout.weights) / _design_effect(objective, point, holdout, of)


def _design_effect(objective: Loss, point: Point, holdout: HoldOut, of: slice) -> float:
    """Return how many rows are worth one independent row, given that the rows of a cluster have similar gradients.

    This is the variance of the gradient of `beta[of]` with the clusters, divided by its variance if only exact copies
    were dependent. `effective_rows` has counted exact copies once already.
    """
    centred = point.row_gradients[of] - point.gradient[of, None] * objective.normalised_weights

    def variance(clusters: np.ndarray) -> float:
        return sum(np.square(np.bincount(clusters, gradients)).sum() for gradients in centred)

    _, exact_copies = np.unique(holdout.R.keys, return_inverse=True)
    if_independent = variance(exact_copies)
    if not if_independent:
        return 1.0
    return max(1.0, float(variance(holdout.clusters) / if_independent))
