"""Structured matrix scaling and its vector form (Berta et al. 2026)."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.tempering import inverse_temperature
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.messages import check_choice
from skprobe.rows.identity import effective_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

# Beyond this, a matrix costs several times what a vector does, and its penalty leaves little off the diagonal.
_MOST_CLASSES_FOR_A_MATRIX = 200
_MAX_STEPS = 1000  # A guard against a stalled search: the penalty makes the problem strongly convex.
_CHUNK = 2**17  # Values at a time: few enough to stay in the processor's cache.


class MatrixScalingCalibrator(BaseCalibrator):
    """Temperature scaling, then a penalised linear map of its log-probabilities.

    The penalties grow with the number of parameters and shrink with the number of rows, so there is nothing
    to tune. A class that the hold-out set lacks is left out of the map.

    Parameters
    ----------
    structure : {"auto", "matrix", "vector"}
        "vector" keeps only the matrix's diagonal. "auto" takes it where there are too many classes for a matrix.
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    inverse_temperature_, floor_ : float
        ``z = log(max(softmax(inverse_temperature_ * logits), floor_))``.
    coef_ : array of shape (n_classes, n_classes), or (n_classes,) in the vector form
    intercept_ : array of shape (n_classes,)
        The calibrated logits are ``z @ coef_.T + intercept_``, or ``z * coef_ + intercept_``, in the network's order.

    References
    ----------
    Berta et al. (2026), "Structured matrix scaling for multi-class calibration". https://arxiv.org/abs/2511.03685

    Examples
    --------
    >>> calibrator = MatrixScalingCalibrator().fit([[4.0, 0.0]] * 20, [0] * 15 + [1] * 5)
    >>> calibrator.predict_proba([[4.0, 0.0]]).round(3)
    array([[0.75, 0.25]])
    """

    stored = ("inverse_temperature_", "floor_", "coef_", "intercept_")

    def __init__(self, *, structure: str = "auto", classes: Any = None) -> None:
        self.structure = structure
        self.classes = classes

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        check_choice("structure", self.structure, ("auto", "matrix", "vector"))
        n_classes = logits.shape[1]
        full = n_classes <= _MOST_CLASSES_FOR_A_MATRIX if self.structure == "auto" else self.structure == "matrix"
        n_rows = effective_rows(logit_keys(logits) + targets.astype(np.uint64), weights)
        self.inverse_temperature_ = inverse_temperature(logits, targets, weights)
        # The paper mixes in this much of every class. A floor bounds z as well, and biases no other value.
        self.floor_ = 1 / ((n_rows + 1) * n_classes)

        seen, labels = np.unique(targets, return_inverse=True)
        z = np.empty((len(logits), len(seen)))
        for rows in row_chunks(len(logits), n_classes, _CHUNK):
            z[rows] = self._tempered(logits[rows])[:, seen]
        penalty = np.full((len(seen), len(seen) + 1 if full else 2), n_classes / n_rows)
        if full:
            penalty[:, :-1] *= np.where(np.eye(len(seen)), 1, n_classes - 1)
        change = _fit_change(z, labels, weights / weights.sum(), penalty)

        self.coef_ = np.eye(n_classes) if full else np.ones(n_classes)
        self.intercept_ = np.zeros(n_classes)
        if full:
            self.coef_[np.ix_(seen, seen)] += change[:, :-1]
        else:
            self.coef_[seen] += change[:, 0]
        self.intercept_[seen] = change[:, -1]

    def _tempered(self, logits: np.ndarray) -> np.ndarray:
        return np.maximum(log_softmax(logits * self.inverse_temperature_), np.log(self.floor_))

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        z = self._tempered(logits)
        return (z @ self.coef_.T if self.coef_.ndim == 2 else z * self.coef_) + self.intercept_

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        z = (logits * self.inverse_temperature_).log_softmax(dim=1).clamp(min=float(np.log(self.floor_)))
        return (z @ state["coef_"].T if self.coef_.ndim == 2 else z * state["coef_"]) + state["intercept_"]


def _fit_change(z: np.ndarray, labels: np.ndarray, shares: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """The [D, b] that minimises the NLL of softmax(z + Dz + b) + sum(penalty * [D, b] ** 2).

    It has the shape of `penalty`, where two columns mean that D is diagonal.
    """
    full, chunks = penalty.shape[1] > 2, list(row_chunks(len(z), z.shape[1], _CHUNK))

    def pulled_back(by_logit: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        by_weight = by_logit.T @ inputs if full else np.einsum("ij,ij->j", by_logit, inputs)
        return np.column_stack([by_weight, by_logit.sum(axis=0)])

    # Each parameter is measured in units of its own curvature at the start, which saves most of the steps.
    curvature = 2 * penalty
    for rows in chunks:
        p = np.exp(log_softmax(z[rows]))
        curvature += pulled_back(shares[rows, None] * p * (1 - p), z[rows] ** 2)
    unit = curvature**-0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(unit.shape) * unit
        loss, gradient = np.sum(penalty * change**2), 2 * penalty * change
        slopes, intercept = change[:, :-1].T.copy(), change[:, -1].copy()
        for rows in chunks:
            log_p = log_softmax(z[rows] + (z[rows] @ slopes if full else z[rows] * slopes) + intercept)
            of_label = np.arange(len(log_p)), labels[rows]
            loss -= shares[rows] @ log_p[of_label]
            errors = np.exp(log_p, out=log_p)
            errors[of_label] -= 1
            errors *= shares[rows, None]
            gradient += pulled_back(errors, z[rows])
        return loss, (gradient * unit).ravel()

    # A gradient of 1e-8 in these units is where float64 stops showing a gain, so a search may stall just above it.
    options = {"maxiter": _MAX_STEPS, "gtol": 1e-8, "ftol": 1e-15}
    result = minimize(objective, np.zeros(unit.size), jac=True, method="L-BFGS-B", options=options)
    if not np.abs(result.jac).max() <= 1e-5:
        warnings.warn(
            'Matrix scaling did not converge. Look for extreme sample weights, or try structure="vector".',
            ConvergenceWarning,
            stacklevel=2,
        )
    return result.x.reshape(unit.shape) * unit
