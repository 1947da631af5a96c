"""Predicted probabilities together with the true labels, and every metric of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations, as_distributions
from skprobe.calibrators.pipelines import labels_to_score
from skprobe.common.arrays import as_numpy, row_chunks
from skprobe.labels.headers import header_of
from skprobe.labels.targets import ArgumentNames, resolve_classes
from skprobe.messages import listing
from skprobe.rows.validation import check_labels, check_weights
from skprobe.scoring import calibration_error, ranking

_ARGUMENTS = ArgumentNames(X="y_proba", y="y_true", classes="labels")


def log_probabilities(estimator: BaseEstimator, X: Activations | ArrayLike) -> np.ndarray:
    """Return a classifier's `predict_log_proba`, or the logarithm of its `predict_proba` if it has only that."""
    with np.errstate(divide="ignore"):
        if hasattr(estimator, "predict_log_proba"):
            return np.asarray(estimator.predict_log_proba(X))
        return np.log(np.asarray(estimator.predict_proba(X)))


@dataclass(frozen=True)
class LabelledPredictions:
    """Validated probabilities, labels and weights. The functions in `skprobe.metrics` document each metric."""

    proba: np.ndarray  # It is in float64, and its shape is (n_rows, n_classes).
    columns: np.ndarray  # The column of each row's label.
    weights: np.ndarray
    log_losses: np.ndarray  # These are kept too, because a probability can underflow where its logarithm does not.

    @classmethod
    def from_proba(
        cls, y_true: ArrayLike, y_proba: ArrayLike, labels: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> Self:
        """Validate the arguments of a function in `skprobe.metrics`."""
        given = as_numpy(y_proba)
        if given.ndim == 1:
            given = given[:, None]
        if given.ndim != 2 or given.size == 0:
            raise ValueError(f"y_proba is empty or not of shape (n_rows, n_classes); its shape is {given.shape}.")
        proba = as_distributions(given)
        y = check_labels(y_true, len(proba), _ARGUMENTS)
        _, columns = resolve_classes(y, proba.shape[1], None, labels, header_of(y_proba), _ARGUMENTS)
        with np.errstate(divide="ignore"):
            log_losses = -np.log(proba[np.arange(len(proba)), columns])
        return cls(proba, columns, check_weights(sample_weight, len(proba), _ARGUMENTS), log_losses)

    @classmethod
    def from_log_proba(cls, columns: np.ndarray, log_proba: np.ndarray, sample_weight: ArrayLike | None = None) -> Self:
        """Take log-probabilities that need no validation. To save memory, `log_proba` is overwritten."""
        log_losses = -log_proba[np.arange(len(log_proba)), columns]
        proba = np.exp(log_proba, out=log_proba)
        return cls(proba, columns, check_weights(sample_weight, len(columns)), log_losses)

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, X: Activations | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Ask any fitted classifier for its predictions. A label outside its `classes_` gets the probability zero."""
        log_proba = log_probabilities(estimator, X)
        y, sample_weight = labels_to_score(estimator, X, y, sample_weight)
        labels = check_labels(y, len(log_proba))
        log_proba = np.require(log_proba, np.float64, ["WRITEABLE"])
        column_of = {label: column for column, label in enumerate(np.asarray(estimator.classes_).tolist())}
        extra_column = len(column_of)
        columns = np.array([column_of.get(label, extra_column) for label in labels.tolist()])
        is_unknown = columns == extra_column
        if is_unknown.all():
            raise ValueError(
                f"None of the labels {listing(np.unique(labels))} is among the classes {listing(column_of)}. "
                "Use the labels that the estimator was fitted on."
            )
        if is_unknown.any():
            log_proba = np.pad(log_proba, ((0, 0), (0, 1)), constant_values=-np.inf)
        return cls.from_log_proba(columns, log_proba, sample_weight)

    @cached_property
    def predicted(self) -> np.ndarray:
        """The column of each row's most probable class."""
        return self.proba.argmax(axis=1)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each row's most probable class."""
        return self.proba.max(axis=1)

    @cached_property
    def hits(self) -> np.ndarray:
        """For each row, 1.0 if the most probable class is the label, and otherwise 0.0."""
        return (self.predicted == self.columns).astype(np.float64)

    @property
    def brier_losses(self) -> np.ndarray:
        """The squared distance from each row's probabilities to its one-hot label."""
        label_proba = self.proba[np.arange(len(self.proba)), self.columns]
        squared_norms = np.einsum("nk,nk->n", self.proba, self.proba)
        return squared_norms - 2 * label_proba + 1

    def nll(self) -> float:
        return self._weighted_mean(self.log_losses)

    def brier(self) -> float:
        return self._weighted_mean(self.brier_losses)

    def accuracy(self) -> float:
        return self._weighted_mean(self.hits)

    def ece(
        self, n_bins: int = 15, strategy: str = "uniform", classwise: bool = False, debiased: bool = False
    ) -> float:
        events = self._one_vs_rest() if classwise else [(self.confidence, self.hits)]
        errors = [
            calibration_error.binned_error(scores, hits, self.weights, n_bins, strategy, debiased)
            for scores, hits in events
        ]
        return float(np.mean(errors))

    def smooth_ece(self) -> float:
        return calibration_error.smooth_error(self.confidence, self.hits, self.weights)

    def ks(self) -> float:
        return calibration_error.cumulative_error(self.confidence, self.hits, self.weights)

    def auc(self) -> float:
        areas = [
            ranking.exact_auc(scores, is_positive, self.weights)
            for scores, is_positive in self._one_vs_rest()
            if self.weights[is_positive].any() and self.weights[~is_positive].any()
        ]
        return float(np.mean(areas)) if areas else np.nan

    def risk_coverage(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return ranking.risk_coverage(self.confidence, self.hits, self.weights)

    def aurc(self) -> float:
        coverage, risk, _ = self.risk_coverage()
        return ranking.area_under(coverage, risk)

    def _weighted_mean(self, values: np.ndarray) -> float:
        has_weight = self.weights > 0  # An infinite loss times a weight of zero would give NaN.
        return float(np.average(values[has_weight], weights=self.weights[has_weight]))

    def _one_vs_rest(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each class, its probability in every row, and a mask of the rows that have it as their label."""
        n_rows, n_classes = self.proba.shape
        for some_columns in row_chunks(n_classes, n_rows):
            transposed = np.ascontiguousarray(self.proba[:, some_columns].T)  # Contiguous rows are quicker to read.
            for column, scores in enumerate(transposed, some_columns.start):
                yield scores, self.columns == column


class ResponsePredictions(LabelledPredictions):
    """Predictions for responses. What the model claims is always that its response is right, which is column 1.

    So the confidence is the probability of being right, even below one half, and a hit is a response that is right.
    """

    @classmethod
    def of(cls, predictions: LabelledPredictions) -> Self:
        return cls(predictions.proba, predictions.columns, predictions.weights, predictions.log_losses)

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.ones(len(self.proba), np.intp)

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.proba[:, 1].copy()
