"""Metrics of predicted probabilities, and scikit-learn scorers for them.

Every metric takes `y_true` of shape (n_rows,) and `y_proba` of shape (n_rows, n_classes). If `y_proba` has only
one column, it is the probability of the second of two classes. The columns of a DataFrame name their classes.
Otherwise `labels` gives the label of each column. With neither, integer labels are column indices, and any other labels
are matched to the columns in sorted order. All sums are computed in float64.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from skprobe.activations import Activations
from skprobe.messages import check_choice
from skprobe.scoring.multilabel import mean_loss, predicts_many_labels
from skprobe.scoring.predictions import LabelledPredictions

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

# A scorer multiplies its metric by this sign, so that greater is better. Each key is a method of LabelledPredictions.
_SIGNS = {"nll": -1, "brier": -1, "ece": -1, "smooth_ece": -1, "ks": -1, "aurc": -1, "accuracy": 1, "auc": 1}


def negative_log_likelihood(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the negative log-likelihood (NLL), also called log loss: the mean of -log p(label).

    Nothing is clipped, so a label with a probability of 0 gives infinity.
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).nll()


def brier_score(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the mean squared distance to the one-hot label. It lies between 0 and 2, even for two classes.

    >>> round(brier_score([0], [[0.8, 0.2]]), 6)
    0.08
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).brier()


def expected_calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    n_bins: int = 15,
    strategy: str = "uniform",
    classwise: bool = False,
    debiased: bool = False,
) -> float:
    """Return the expected calibration error (ECE): the mean gap between confidence and accuracy, over bins.

    A row's confidence is the probability of its most probable class.

    Parameters
    ----------
    n_bins : int
        The number of bins.
    strategy : "uniform" or "quantile"
        Whether the bins have equal widths, or equal numbers of rows. They are closed on the left, and
        1.0 is in the last.
    classwise : bool
        Measure the error of each class's probability in place of the confidence, and average over the classes.
    debiased : bool
        Subtract an estimate of what sampling noise adds. This reduces the bias, but does not remove it.

    References
    ----------
    Guo et al. (2017), "On calibration of modern neural networks". https://arxiv.org/abs/1706.04599
    """
    predictions = LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight)
    return predictions.ece(n_bins, strategy, classwise, debiased)


def smooth_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the smooth ECE: the calibration error of the confidence, with a kernel in place of bins.

    The kernel's width is chosen from the data, so there is nothing to tune.

    References
    ----------
    Błasiok and Nakkiran (2024), "Smooth ECE". https://arxiv.org/abs/2309.12236
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).smooth_ece()


def ks_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the Kolmogorov-Smirnov (KS) calibration error.

    It is the largest gap between cumulative confidence and cumulative accuracy, with the rows sorted by confidence.

    References
    ----------
    Gupta et al. (2021), "Calibration of neural networks using splines". https://arxiv.org/abs/2006.12800
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).ks()


def accuracy(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the share of rows whose most probable class is the label."""
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).accuracy()


def auc(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the exact area under the ROC curve (AUC) of each class against the rest, averaged over the classes.

    Only the classes in `y_true` count. If it has only one class, the result is NaN.
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).auc()


def risk_coverage_curve(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the error rate that remains if the model abstains below a confidence threshold, for every threshold.

    Returns
    -------
    coverage, risk, thresholds : arrays of shape (n_thresholds,)
        The thresholds go from the highest down. `coverage` is the share of rows at or above each, and `risk` is the
        error rate of those rows.
    """
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).risk_coverage()


def area_under_risk_coverage(
    y_true: ArrayLike, y_proba: ArrayLike, *, labels: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> float:
    """Return the area under the risk-coverage curve (AURC): the mean risk over all coverages. Lower is better."""
    return LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).aurc()


def scorer(name: str, **options: object) -> Callable[..., float]:
    """Return a scorer for scikit-learn's `scoring=`. Losses are negated, so that greater is better.

    The scorer uses the estimator's `classes_` and `predict_log_proba`, so it works on a fold that lacks a class.
    It leaves out the rows of no class that `unknown` marks. For a `MultiLabelCalibrator`, "nll" and "brier" are means
    over all known labels, and the other metrics are refused.

    Parameters
    ----------
    name : "nll", "brier", "ece", "smooth_ece", "ks", "aurc", "accuracy" or "auc"
    **options
        For "ece", the options of `expected_calibration_error`.
    """
    check_choice("name", name, _SIGNS)
    # Refuse unknown options at once, and not in the middle of a search. None stands for `self`.
    inspect.signature(getattr(LabelledPredictions, name)).bind(None, **options)
    return _Scorer(name, options)


@dataclass(frozen=True, eq=False)
class _Scorer:
    """The callable that `scorer` returns. It is a class so that it can be pickled."""

    name: str
    options: dict[str, object]

    def __call__(
        self,
        estimator: BaseEstimator,
        X: Activations | ArrayLike,
        y_true: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        if predicts_many_labels(estimator):
            return -mean_loss(self.name, estimator, X, y_true, sample_weight)
        predictions = LabelledPredictions.from_estimator(estimator, X, y_true, sample_weight)
        metric = getattr(predictions, self.name)
        return _SIGNS[self.name] * float(metric(**self.options))

    def get_metadata_routing(self) -> MetadataRequest:
        """Ask scikit-learn's metadata routing for the sample weights."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """Tell a scikit-learn search with several scorers that this one takes sample weights."""
        return True
