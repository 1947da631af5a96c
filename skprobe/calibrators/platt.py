"""Platt scaling (Platt 1999), one class against the rest."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, log_expit, logit
from sklearn.exceptions import ConvergenceWarning

from skprobe.activations import MASKED
from skprobe.calibrators.base import BaseCalibrator
from skprobe.common.arrays import row_chunks, row_max
from skprobe.rows.identity import effective_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

_MAX_STEPS = 100  # Newton's method takes about ten.
_SAME_SCORE = 1e-12  # A relative spread this small is rounding, and gives no slope.


class PlattCalibrator(BaseCalibrator):
    """A sigmoid of each class's log-odds under the network's softmax; the results are renormalised.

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
        keys = logit_keys(logits)
        shares = weights / weights.sum()
        n_rows = effective_rows(keys + targets.astype(np.uint64), weights)
        _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
        totals = np.bincount(groups, shares)
        scores = np.empty((logits.shape[1], len(first)))
        for rows in row_chunks(len(first), len(scores)):
            scores[:, rows] = log_odds(logits[first[rows]]).T

        self.coef_, self.intercept_ = np.ones(len(scores)), np.zeros(len(scores))
        for k in np.unique(targets):
            hits = np.bincount(groups, shares * (targets == k))
            n_hits = n_rows * hits.sum()
            # Platt's targets in place of 0 and 1. Equal rows whose labels disagree already lie between them.
            smoothed = np.clip(hits / totals, 1 / (n_rows - n_hits + 2), (n_hits + 1) / (n_hits + 2))
            is_open = np.abs(scores[k]) < -MASKED / 2  # Neither masked, nor the only class that is not.
            if is_open.any():
                row_shares = totals[is_open] / totals[is_open].sum()
                self.coef_[k], self.intercept_[k] = _fit_sigmoid(scores[k, is_open], smoothed[is_open], row_shares)

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        return log_expit(log_odds(logits) * self.coef_ + self.intercept_)

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        z = _log_odds_torch(logits) * state["coef_"] + state["intercept_"]
        return z.clamp(max=0.0) - (-z.abs()).exp().log1p()  # ONNX spells logsigmoid in a way that underflows.


def log_odds(logits: np.ndarray) -> np.ndarray:
    """log(p / (1 - p)) of the softmax, exact where p rounds to 0 or 1. Each row's largest logit is zero."""
    best = np.arange(len(logits)), logits.argmax(axis=1)
    others = logits.copy()
    others[best] = -np.inf
    second = row_max(others)
    log_rest = second + np.log(np.exp(others - second).sum(axis=1, keepdims=True))
    result = logits - np.log1p(np.exp(log_rest) - np.exp(others))
    result[best] = -log_rest[:, 0]
    return result


def _log_odds_torch(logits: Tensor) -> Tensor:
    import torch

    is_best = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
    others = torch.where(is_best, -torch.inf, logits)
    log_rest = others.logsumexp(dim=1, keepdim=True)
    return torch.where(is_best, -log_rest, logits - torch.log1p(log_rest.exp() - others.exp()))


def _fit_sigmoid(scores: np.ndarray, smoothed: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of least cross-entropy, by Newton's method with backtracking."""
    line = np.array([0, logit(shares @ smoothed)])
    centre, spread = shares @ scores, np.ptp(scores)
    if spread <= _SAME_SCORE * abs(centre):
        return 0.0, line[1]
    design = np.array([(scores - centre) / spread, np.ones(len(scores))])

    def loss(line: np.ndarray) -> float:
        z = line @ design
        return shares @ (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z))) - smoothed * z)

    current = loss(line)
    for _ in range(_MAX_STEPS):
        p = expit(line @ design)
        gradient = design @ (shares * (p - smoothed))
        step = np.linalg.lstsq((design * (shares * p * (1 - p))) @ design.T, gradient, rcond=None)[0]
        if gradient @ step <= 1e-12 * current:  # The loss can hardly show a smaller gain.
            line -= step
            break
        while (trial := loss(line - step)) > current:
            step /= 2
        line, current = line - step, trial
    else:
        warnings.warn("Platt scaling did not converge. Look for extreme logits.", ConvergenceWarning, stacklevel=2)
    return line[0] / spread, line[1] - line[0] * centre / spread
