"""The losses of rows that have many labels each. A missing label counts in none of them."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, unknown_of
from skprobe.labels.label_sets import read_label_sets
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.rows.validation import check_weights


def log_losses(labels: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Return the log loss of each label in each row. It is zero where `labels` holds -1."""
    return np.where(labels >= 0, np.logaddexp(0, np.where(labels == 1, -log_odds, log_odds)), 0)


def brier_losses(labels: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Return the squared error of each label's probability in each row. It is zero where `labels` holds -1."""
    return np.square(expit(log_odds) - labels) * (labels >= 0)


LOSSES = {"nll": log_losses, "brier": brier_losses}


def predicts_many_labels(estimator: BaseEstimator) -> bool:
    """Tell whether a fitted estimator is a `MultiLabelCalibrator`, or a Pipeline or search that ends in one."""
    return isinstance(last_step(getattr(estimator, "best_estimator_", estimator)), MultiLabelCalibrator)


def mean_loss(
    name: str, estimator: BaseEstimator, X: Activations | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> float:
    """Return the mean of one of `LOSSES` over all known labels, for an estimator that `predicts_many_labels`."""
    if name not in LOSSES:
        raise ValueError(f"{name!r} is for one class a row. For many labels a row, score with 'nll' or 'brier'.")
    log_odds = estimator.decision_function(X)
    fitted = getattr(estimator, "best_estimator_", estimator)
    names = class_names(fitted)
    is_numbered = names == list(range(len(names)))
    labels = read_label_sets(y, len(names), None if is_numbered else names, unknown=unknown_of(fitted)).matrix
    if len(labels) != len(log_odds):
        raise ValueError(f"X has {len(log_odds):,} rows and y has {len(labels):,}. Give the labels of each row.")
    weights = check_weights(sample_weight, len(labels))
    return float(weights @ LOSSES[name](labels, log_odds).sum(axis=1) / (weights @ (labels >= 0).sum(axis=1)))
