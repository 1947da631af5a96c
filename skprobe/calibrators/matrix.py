"""Structured matrix scaling and its vector form (Berta et al. 2026)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.messages import advice, check_choice, warn
from skprobe.rows.identity import effective_labelled_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

# With more classes, a matrix costs several times as much as a vector, and its penalty leaves little off the diagonal.
_MOST_CLASSES_FOR_A_MATRIX = 200
_MAX_STEPS = 1000  # The penalty makes the problem strongly convex, so only a stalled search takes this many steps.
_CHUNK = 2**17  # This many values stay in the processor's cache.


class MatrixScalingCalibrator(BaseCalibrator):
    """Fit a temperature, and then a penalised linear map of the log-probabilities.

    The penalties grow with the number of parameters and shrink with the number of rows, so there is nothing
    to tune. A class that the hold-out set lacks is left out of the map.

    Parameters
    ----------
    structure : {"auto", "matrix", "vector"}
        "vector" keeps only the matrix's diagonal. "auto" chooses "vector" for more than 200 classes.
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    inverse_temperature_, floor_ : float
        The input of the map is ``z = log(max(softmax(inverse_temperature_ * logits), floor_))``.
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

    def __init__(self, *, structure: str = "auto", classes: ArrayLike | None = None) -> None:
        self.structure = structure
        self.classes = classes

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        check_choice("structure", self.structure, ("auto", "matrix", "vector"))
        n_classes = logits.shape[1]
        is_matrix = self.structure == "matrix"
        if self.structure == "auto":
            is_matrix = n_classes <= _MOST_CLASSES_FOR_A_MATRIX
        n_rows = effective_labelled_rows(logit_keys(logits), targets, weights)
        self.inverse_temperature_ = inverse_temperature(logits, targets, weights)
        # The paper mixes this much probability into every class. A floor also bounds z, and changes no larger value.
        self.floor_ = 1 / ((n_rows + 1) * n_classes)

        seen, labels = np.unique(targets, return_inverse=True)
        z = np.empty((len(logits), len(seen)))
        for rows in row_chunks(len(logits), n_classes, _CHUNK):
            z[rows] = self._tempered(logits[rows])[:, seen]
        n_coefficients = len(seen) if is_matrix else 1
        penalty = np.full((len(seen), n_coefficients + 1), n_classes / n_rows)  # The last column is the intercept's.
        if is_matrix:
            penalty[:, :-1] *= np.where(np.eye(len(seen)), 1, n_classes - 1)
        change = _fit_change(z, labels, weights / weights.sum(), penalty)

        self.coef_: np.ndarray
        if is_matrix:
            self.coef_ = np.eye(n_classes)
            self.coef_[np.ix_(seen, seen)] += change[:, :-1]
        else:
            self.coef_ = np.ones(n_classes)
            self.coef_[seen] += change[:, 0]
        self.intercept_ = np.zeros(n_classes)
        self.intercept_[seen] = change[:, -1]

    def _tempered(self, logits: np.ndarray) -> np.ndarray:
        """Return z, the floored log-probabilities after temperature scaling."""
        return np.maximum(log_softmax(logits * self.inverse_temperature_), np.log(self.floor_))

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        z = self._tempered(logits)
        if self.coef_.ndim == 2:
            return z @ self.coef_.T + self.intercept_
        return z * self.coef_ + self.intercept_

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        z = (logits * self.inverse_temperature_).log_softmax(dim=1).clamp(min=float(np.log(self.floor_)))
        if self.coef_.ndim == 2:
            return z @ state["coef_"].T + state["intercept_"]
        return z * state["coef_"] + state["intercept_"]


def _fit_change(z: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return the [D, b] that minimises the log loss of softmax(z + Dz + b), plus sum(penalty * [D, b] ** 2).

    The result has the shape of `penalty`. If that has two columns, D is diagonal. `weights` sum to one.
    """
    is_matrix = penalty.shape[1] > 2
    chunks = list(row_chunks(len(z), z.shape[1], _CHUNK))

    def backpropagate(logit_terms: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Turn derivatives with respect to the logits into derivatives with respect to [D, b]."""
        coefficient_terms = logit_terms.T @ inputs if is_matrix else np.einsum("ij,ij->j", logit_terms, inputs)
        return np.column_stack([coefficient_terms, logit_terms.sum(axis=0)])

    # Each parameter is rescaled by its curvature at the start (a diagonal preconditioner), which saves most steps.
    curvature = 2 * penalty
    for rows in chunks:
        p = np.exp(log_softmax(z[rows]))
        curvature += backpropagate(weights[rows, None] * p * (1 - p), z[rows] ** 2)
    scale = curvature**-0.5

    def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        change = parameters.reshape(scale.shape) * scale
        loss = np.sum(penalty * change**2)
        gradient = 2 * penalty * change
        slopes = change[:, :-1].T.copy()
        intercept = change[:, -1].copy()
        for rows in chunks:
            correction = z[rows] @ slopes if is_matrix else z[rows] * slopes
            log_p = log_softmax(z[rows] + correction + intercept)
            at_label = np.arange(len(log_p)), labels[rows]
            loss -= weights[rows] @ log_p[at_label]
            residuals = np.exp(log_p, out=log_p)
            residuals[at_label] -= 1
            residuals *= weights[rows, None]
            gradient += backpropagate(residuals, z[rows])
        return loss, (gradient * scale).ravel()

    # At a rescaled gradient of about 1e-8, float64 stops showing any gain. A search may stall just above that, so
    # the test of convergence below is more lenient.
    options = {"maxiter": _MAX_STEPS, "gtol": 1e-8, "ftol": 1e-15}
    result = minimize(objective, np.zeros(scale.size), jac=True, method="L-BFGS-B", options=options)
    has_converged = np.abs(result.jac).max() <= 1e-5
    if not has_converged:
        remedy = advice(
            shell="Try another method.", python='Check for extreme sample weights, or try structure="vector".'
        )
        warn(f"Matrix scaling did not converge. {remedy}", ConvergenceWarning)
    return result.x.reshape(scale.shape) * scale
