"""Platt scaling (Platt 1999), one class against the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, log_expit, logit
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED
from skprobe.calibrators.base import BaseCalibrator
from skprobe.common.arrays import row_chunks, row_max
from skprobe.messages import warn
from skprobe.rows.identity import effective_labelled_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

_MAX_STEPS = 100  # Newton's method usually takes about ten steps.
_SAME_SCORE = 1e-12  # Scores with a relative spread this small differ only by rounding, so they give no slope.


class PlattCalibrator(BaseCalibrator):
    """Fit a sigmoid to each class's log-odds under the network's softmax, and renormalise the results.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    coef_, intercept_ : arrays of shape (n_classes,)
        Each logit column gets ``sigmoid(coef_ * log-odds + intercept_)``. A class that the hold-out set lacks
        has 1 and 0, and so keeps the network's probability.

    References
    ----------
    Platt (2000), "Probabilities for SV machines". https://doi.org/10.7551/mitpress/1113.003.0008

    Examples
    --------
    >>> calibrator = PlattCalibrator().fit([[4.0, 0.0]] * 20, [0] * 15 + [1] * 5)
    >>> calibrator.predict_proba([[4.0, 0.0]]).round(3)
    array([[0.75, 0.25]])
    """

    stored = ("coef_", "intercept_")

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        n_classes = logits.shape[1]
        keys = logit_keys(logits)
        n_rows = effective_labelled_rows(keys, targets, weights)
        normalised_weights = weights / weights.sum()

        # Merge the rows that have equal logits.
        _, distinct_rows, merged_index = np.unique(keys, return_index=True, return_inverse=True)
        merged_weights = np.bincount(merged_index, normalised_weights)
        scores = np.empty((n_classes, len(distinct_rows)))
        for rows in row_chunks(len(distinct_rows), n_classes):
            scores[:, rows] = log_odds(logits[distinct_rows[rows]]).T

        self.coef_ = np.ones(n_classes)
        self.intercept_ = np.zeros(n_classes)
        for column in np.unique(targets):
            positive_weights = np.bincount(merged_index, normalised_weights * (targets == column))
            n_positive = n_rows * positive_weights.sum()
            # Platt's smoothed targets replace 0 and 1. Merged rows whose labels disagree may lie between them already.
            lowest = 1 / (n_rows - n_positive + 2)
            highest = (n_positive + 1) / (n_positive + 2)
            smoothed = np.clip(positive_weights / merged_weights, lowest, highest)
            # The log-odds are infinite in effect where this class is masked, or where all the others are.
            is_finite = np.abs(scores[column]) < -MASKED / 2
            if is_finite.any():
                row_weights = merged_weights[is_finite] / merged_weights[is_finite].sum()
                slope, intercept = _fit_sigmoid(scores[column, is_finite], smoothed[is_finite], row_weights)
                self.coef_[column] = slope
                self.intercept_[column] = intercept

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        return log_expit(log_odds(logits) * self.coef_ + self.intercept_)

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        z = _log_odds_torch(logits) * state["coef_"] + state["intercept_"]
        return z.clamp(max=0.0) - (-z.abs()).exp().log1p()  # This is logsigmoid, whose ONNX form underflows.


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)) for the softmax p, accurately even where p rounds to 0 or 1.

    The largest logit of each row must be zero.
    """
    best = np.arange(len(logits)), logits.argmax(axis=1)
    others = logits.copy()
    others[best] = -np.inf
    second = row_max(others)
    log_rest = second + np.log(np.exp(others - second).sum(axis=1, keepdims=True))
    result = logits - np.log1p(np.exp(log_rest) - np.exp(others))
    result[best] = -log_rest[:, 0]
    return result


def _log_odds_torch(logits: Tensor) -> Tensor:
    """Compute `log_odds` in torch."""
    import torch

    is_best = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
    others = torch.where(is_best, -torch.inf, logits)
    log_rest = others.logsumexp(dim=1, keepdim=True)
    return torch.where(is_best, -log_rest, logits - torch.log1p(log_rest.exp() - others.exp()))


def _fit_sigmoid(scores: np.ndarray, smoothed: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept with the lowest cross-entropy to the `smoothed` targets. `weights` sum to one.

    This is Newton's method with backtracking, on scores that are centred and scaled.
    """
    parameters = np.array([0, logit(weights @ smoothed)])
    centre = weights @ scores
    spread = np.ptp(scores)
    if spread <= _SAME_SCORE * abs(centre):
        return 0.0, parameters[1]
    design = np.array([(scores - centre) / spread, np.ones(len(scores))])

    def loss(parameters: np.ndarray) -> float:
        z = parameters @ design
        return weights @ (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z))) - smoothed * z)

    current_loss = loss(parameters)
    for _ in range(_MAX_STEPS):
        p = expit(parameters @ design)
        gradient = design @ (weights * (p - smoothed))
        hessian = (design * (weights * p * (1 - p))) @ design.T
        step = np.linalg.lstsq(hessian, gradient, rcond=None)[0]
        if gradient @ step <= 1e-12 * current_loss:  # A smaller gain would be lost in rounding.
            parameters -= step
            break
        trial_loss = loss(parameters - step)
        while trial_loss > current_loss:
            step /= 2
            trial_loss = loss(parameters - step)
        parameters -= step
        current_loss = trial_loss
    else:
        warn("Platt scaling did not converge. Check the logits for extreme values.", ConvergenceWarning)
    slope, intercept = parameters
    return slope / spread, intercept - slope * centre / spread
