"""Metrics of predicted probabilities, and scikit-learn scorers for them.

Every metric takes `y_true` of shape (n_rows,) and `y_proba` of shape (n_rows, n_classes); one column is the
probability of the second of two classes. `labels` names the columns. Without it, integer labels are column
numbers, and others name the columns in sorted order. Sums are in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from skprobe.evaluation.binning import binned_error
from skprobe.evaluation.predictions import Predictions
from skprobe.messages import check_choice, listing
from skprobe.validation import check_labels

__all__ = ["brier_score", "expected_calibration_error", "negative_log_likelihood", "scorer"]


def negative_log_likelihood(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The mean of -log p(label). Nothing is clipped: a probability of 0 on a label gives infinity."""
    return _nll(Predictions.from_proba(y_true, y_proba, labels, sample_weight))


def brier_score(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """The mean squared distance to the one-hot label, from 0 to 2, also for two classes.

    >>> round(brier_score([0], [[0.8, 0.2]]), 6)
    0.08
    """
    return _brier(Predictions.from_proba(y_true, y_proba, labels, sample_weight))


def expected_calibration_error(
    y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None, n_bins: int = 15
) -> float:
    """The mean gap between confidence and accuracy over equal-width bins of the top label's probability."""
    return _ece(Predictions.from_proba(y_true, y_proba, labels, sample_weight), n_bins)


def scorer(name: str) -> Callable[..., float]:
    """A scorer for `scoring=`: "nll", "brier" or "ece". Losses are negated, so that greater is better.

    It reads the estimator's `classes_` and `predict_log_proba`, so it survives a fold that lacks a class.
    """
    check_choice("name", name, _LOSSES)
    return _Scorer(name)


def _nll(predictions: Predictions) -> float:
    return predictions.mean(predictions.log_losses)


def _brier(predictions: Predictions) -> float:
    return predictions.mean(predictions.brier_losses)


def _ece(predictions: Predictions, n_bins: int = 15) -> float:
    return binned_error(predictions.confidence, predictions.hits, predictions.weights, n_bins)


_LOSSES: dict[str, Callable[[Predictions], float]] = {"nll": _nll, "brier": _brier, "ece": _ece}


@dataclass(frozen=True)
class _Scorer:
    name: str

    def __call__(self, estimator: Any, X: Any, y_true: Any, sample_weight: Any = None) -> float:
        with np.errstate(divide="ignore"):
            has_logs = hasattr(estimator, "predict_log_proba")
            log_proba = estimator.predict_log_proba(X) if has_logs else np.log(estimator.predict_proba(X))
        labels = check_labels(y_true, len(log_proba))
        places = {label: place for place, label in enumerate(np.asarray(estimator.classes_).tolist())}
        columns = np.array([places.get(label, len(places)) for label in labels.tolist()])
        log_proba = np.array(log_proba, np.float64)
        if columns.min() == len(places):
            raise ValueError(f"None of the labels {listing(np.unique(labels))} is among the classes {listing(places)}.")
        if columns.max() == len(places):  # A class that the estimator never met has no probability.
            log_proba = np.pad(log_proba, ((0, 0), (0, 1)), constant_values=-np.inf)
        return -_LOSSES[self.name](Predictions.from_log_proba(columns, log_proba, sample_weight))

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """A search with several scorers asks this of each."""
        return True
