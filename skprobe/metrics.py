"""Metrics of predicted probabilities, and scikit-learn scorers for them.

Every metric takes `y_true` of shape (n_rows,) and `y_proba` of shape (n_rows, n_classes); one column is the
probability of the second of two classes. `labels` names the columns. Without it, integer labels are column
numbers, and others name the columns in sorted order. Sums are in float64.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from skprobe.messages import check_choice
from skprobe.scoring.predictions import Predictions

__all__ = [
    "accuracy",
    "area_under_risk_coverage",
    "auc",
    "brier_score",
    "expected_calibration_error",
    "ks_error",
    "negative_log_likelihood",
    "risk_coverage_curve",
    "scorer",
    "smooth_calibration_error",
]

_SIGNS = {"nll": -1, "brier": -1, "ece": -1, "smooth_ece": -1, "ks": -1, "aurc": -1, "accuracy": 1, "auc": 1}


def negative_log_likelihood(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The mean of -log p(label). Nothing is clipped: a probability of 0 on a label gives infinity."""
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).nll()


def brier_score(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The mean squared distance to the one-hot label, from 0 to 2, also for two classes.

    >>> round(brier_score([0], [[0.8, 0.2]]), 6)
    0.08
    """
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).brier()


def expected_calibration_error(
    y_true: Any,
    y_proba: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    n_bins: int = 15,
    strategy: str = "uniform",
    classwise: bool = False,
    debiased: bool = False,
) -> float:
    """The mean gap between confidence and accuracy over bins of the top label's probability.

    Parameters
    ----------
    n_bins : int
    strategy : "uniform" or "quantile"
        Bins of equal width, or of equal mass. They are closed on the left, and 1.0 is in the last.
    classwise : bool
        Bin each class's probability instead, and average over the classes.
    debiased : bool
        Subtract an estimate of what sampling noise adds. It lessens that bias, and does not remove it.

    References
    ----------
    Guo et al. (2017), "On calibration of modern neural networks". https://arxiv.org/abs/1706.04599
    """
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).ece(n_bins, strategy, classwise, debiased)


def smooth_calibration_error(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """Smooth ECE: the top label's calibration error under a kernel that sets its own width, with no bins.

    References
    ----------
    Błasiok and Nakkiran (2024), "Smooth ECE". https://arxiv.org/abs/2309.12236
    """
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).smooth_ece()


def ks_error(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The largest gap between cumulative confidence and cumulative accuracy, with rows sorted by confidence.

    References
    ----------
    Gupta et al. (2021), "Calibration of neural networks using splines". https://arxiv.org/abs/2006.12800
    """
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).ks()


def accuracy(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The share of rows whose most probable class is the label."""
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).accuracy()


def auc(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The exact ROC AUC of each class against the rest, averaged over the classes in `y_true`; NaN for one."""
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).auc()


def risk_coverage_curve(
    y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What abstaining below a confidence gives.

    Returns
    -------
    coverage, risk, thresholds : arrays of shape (n_thresholds,)
        For each threshold, highest first, the share of rows at or above it, and their error rate.
    """
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).risk_coverage()


def area_under_risk_coverage(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The mean risk over all coverages. Lower is better."""
    return Predictions.from_proba(y_true, y_proba, labels, sample_weight).aurc()


def scorer(name: str, **options: Any) -> Callable[..., float]:
    """A scorer for `scoring=`. Losses are negated, so that greater is better.

    It reads the estimator's `classes_` and `predict_log_proba`, so it survives a fold that lacks a class.

    Parameters
    ----------
    name : "nll", "brier", "ece", "smooth_ece", "ks", "aurc", "accuracy" or "auc"
    **options
        For "ece", those of `expected_calibration_error`.
    """
    check_choice("name", name, _SIGNS)
    inspect.signature(getattr(Predictions, name)).bind(None, **options)
    return _Scorer(name, options)


@dataclass(frozen=True, eq=False)
class _Scorer:
    name: str
    options: dict[str, Any]

    def __call__(self, estimator: Any, X: Any, y_true: Any, sample_weight: Any = None) -> float:
        predictions = Predictions.from_estimator(estimator, X, y_true, sample_weight)
        return _SIGNS[self.name] * float(getattr(predictions, self.name)(**self.options))

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """A search with several scorers asks this of each."""
        return True
