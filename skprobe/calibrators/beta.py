"""Solvers for beta: minimise a proper score of softmax(R(x) beta) over beta >= 0, in float64."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED
from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.class_prior import Priors
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.probes.logits import ProbeLogits

_KEPT_VALUES = 2**24  # A stack up to this size is converted once. A larger one is read in every pass.

_Chunk = tuple[slice, np.ndarray, Any]  # Some rows, their R(x), and what is added to R(x) beta.


@dataclass(frozen=True)
class Point:
    """The unpenalised score at one beta."""

    beta: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    row_gradients: np.ndarray  # (d, n_rows); they sum to the gradient.


class Score:
    """The weighted mean log loss or Brier score on the hold-out set, as a function of beta."""

    def __init__(
        self, R: ProbeLogits, targets: np.ndarray, weights: np.ndarray, loss: str, priors: Priors | None = None
    ) -> None:
        self.R = R
        self.targets = targets
        self.shares = weights / weights.sum()
        self.loss = loss
        self.priors = priors
        self._kept: list[_Chunk] | None = None
        if R.shape[0] * R.shape[1] <= _KEPT_VALUES:
            self._kept = list(self._chunks())

    def __call__(self, beta: np.ndarray) -> Point:
        loss = 0.0
        hessian = np.zeros((len(beta), len(beta)))
        gradients = np.empty((len(beta), len(self.R)))
        for rows, stack, offsets in self._chunks():
            part, gradients[:, rows], curvature = self._terms(beta, stack, offsets, rows, self.shares[rows])
            loss += part
            hessian += curvature
        return Point(beta, loss, gradients.sum(axis=1), hessian, gradients)

    def batch_gradient(self, beta: np.ndarray, stack: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of the mean score on some rows, whose R(x) is `stack`."""
        shares = self.shares[rows] / self.shares[rows].sum()
        return self._terms(beta, *self._separated(stack), rows, shares)[1].sum(axis=1)

    def _terms(
        self, beta: np.ndarray, stack: np.ndarray, offsets: Any, rows: Any, shares: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, each row's gradient, and the Hessian, on a stack of shape (d, n_rows, n_classes)."""
        log_p = log_softmax(combined_logits(stack, beta) + offsets)
        p = np.exp(np.maximum(log_p, -300))
        label = np.arange(len(p)), self.targets[rows]
        centred = stack - np.einsum("dnk,nk->dn", stack, p)[..., None]
        if self.loss == "log":
            losses = -log_p[label]
            gradients = -centred[:, *label]
            curvature = p
        else:
            error = p.copy()
            error[label] -= 1
            losses = np.einsum("nk,nk->n", error, error)
            slopes = 2 * p * (error - np.einsum("nk,nk->n", p, error)[:, None])
            gradients = np.einsum("dnk,nk->dn", centred, slopes)
            curvature = 2 * p**2 + slopes
        flat = centred.reshape(len(beta), -1)
        return (float(shares @ losses), gradients * shares, (flat * (curvature * shares[:, None]).ravel()) @ flat.T)

    def _chunks(self) -> Iterator[_Chunk]:
        if self._kept is not None:
            yield from self._kept
            return
        for outer in row_chunks(*self.R.shape, 2**22):
            stack = self.R.stack(outer)
            for rows in row_chunks(stack.shape[1], self.R.shape[1], 2**16):  # These fit the processor's cache.
                located = slice(outer.start + rows.start, outer.start + rows.stop)
                yield located, *self._separated(np.ascontiguousarray(stack[:, rows]))

    def _separated(self, stack: np.ndarray) -> tuple[np.ndarray, Any]:
        """What beta weighs, and what is added whatever beta is: the class frequencies, and the masks."""
        is_masked = stack[-1] == MASKED
        offsets: Any = 0.0
        if self.priors is not None:
            stack = stack - self.priors.implied[:, None]
            offsets = self.priors.holdout
        if is_masked.any():
            return np.where(is_masked, 0, stack), np.where(is_masked, MASKED, offsets)
        return stack, offsets


def penalties(alpha: float, depth: int) -> np.ndarray:
    """The ridge on each weight. The last is the network's, and has none."""
    return np.r_[np.full(depth - 1, alpha), 0.0]


def newton(score: Score, start: Point, alpha: float, tolerance: float = 1e-13, alone: int = -1) -> Point:
    """Projected Newton steps, each the exact minimum of the quadratic model over beta >= 0.

    With an infinite `alpha` only the weight at `alone` moves, by default the network's.
    """
    point = start
    depth = len(start.beta)
    free = np.arange(depth) if np.isfinite(alpha) else np.array([alone])
    ridge = penalties(alpha if np.isfinite(alpha) else 0.0, depth)

    def objective(at: Point) -> float:
        return at.loss + float(ridge @ at.beta**2) / 2

    for _ in range(200):
        gradient = point.gradient + ridge * point.beta
        hessian = (point.hessian + np.diag(ridge))[np.ix_(free, free)]
        step = np.zeros(depth)
        step[free] = _bounded_minimum(point.beta[free], gradient[free], hessian) - point.beta[free]
        slope = float(gradient @ step)
        if -slope <= tolerance:
            return point
        for size in 0.5 ** np.arange(40):
            trial = score(np.maximum(point.beta + size * step, 0))
            if objective(trial) <= objective(point) + 1e-4 * size * slope + 1e-15:
                break
        else:
            break
        point = trial
    warnings.warn("The weights did not converge. Raise alpha, or use more rows.", ConvergenceWarning, stacklevel=2)
    return point


def _bounded_minimum(beta: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    # Scaling makes the floor on curvature blind to each logit's unit. The Brier score is not convex, so
    # curvature counts by its size.
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    roots = np.sqrt(np.maximum(np.abs(values), 1e-10))
    factor = roots[:, None] * vectors.T
    target = factor @ (beta * scale) - vectors.T @ (gradient / scale) / roots
    return nnls(factor, target, maxiter=100 * len(beta))[0] / scale
