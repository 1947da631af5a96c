"""Predictions, checked once, and every metric of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from skprobe.activations import as_distributions
from skprobe.common.arrays import row_chunks
from skprobe.messages import listing
from skprobe.rows.classes import resolve_classes
from skprobe.rows.validation import check_labels, check_weights
from skprobe.scoring import calibration_error, ranking


@dataclass(frozen=True)
class Predictions:
    proba: np.ndarray  # (n_rows, n_classes), float64
    columns: np.ndarray  # Of each row's label.
    weights: np.ndarray
    log_losses: np.ndarray  # Kept apart, because a probability can underflow where its logarithm does not.

    @classmethod
    def from_proba(cls, y_true: Any, y_proba: Any, labels: Any, sample_weight: Any) -> Self:
        given = np.asarray(y_proba.detach().cpu().double() if hasattr(y_proba, "detach") else y_proba)
        given = given[:, None] if given.ndim == 1 else given
        if given.ndim != 2 or given.size == 0:
            raise ValueError(f"y_proba is empty or not of shape (n_rows, n_classes); its shape is {given.shape}.")
        proba = as_distributions(given)
        try:
            columns = resolve_classes(check_labels(y_true, len(proba)), proba.shape[1], classes=labels)[1]
        except ValueError as error:  # The same causes, under this function's argument names.
            text = str(error).replace("classes=", "labels=").replace("X and y ", "y_proba and y_true ")
            raise ValueError(text.replace("X has", "y_proba has").replace("classes must", "labels must")) from None
        with np.errstate(divide="ignore"):
            log_losses = -np.log(proba[np.arange(len(proba)), columns])
        return cls(proba, columns, check_weights(sample_weight, len(proba)), log_losses)

    @classmethod
    def from_log_proba(cls, columns: np.ndarray, log_proba: np.ndarray, sample_weight: Any = None) -> Self:
        """`log_proba` is overwritten."""
        log_losses = -log_proba[np.arange(len(log_proba)), columns]
        return cls(np.exp(log_proba, out=log_proba), columns, check_weights(sample_weight, len(columns)), log_losses)

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with np.errstate(divide="ignore"):
            has_logs = hasattr(estimator, "predict_log_proba")
            log_proba = estimator.predict_log_proba(X) if has_logs else np.log(estimator.predict_proba(X))
        labels = check_labels(y, len(log_proba))
        log_proba = np.require(log_proba, np.float64, "W")
        places = {label: place for place, label in enumerate(np.asarray(estimator.classes_).tolist())}
        columns = np.array([places.get(label, len(places)) for label in labels.tolist()])
        if columns.min() == len(places):
            raise ValueError(f"None of the labels {listing(np.unique(labels))} is among the classes {listing(places)}.")
        if columns.max() == len(places):  # A class that the estimator never met has no probability.
            log_proba = np.pad(log_proba, ((0, 0), (0, 1)), constant_values=-np.inf)
        return cls.from_log_proba(columns, log_proba, sample_weight)

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.proba.max(axis=1)

    @cached_property
    def hits(self) -> np.ndarray:
        """1 where the most probable class is the label, else 0."""
        return (self.proba.argmax(axis=1) == self.columns).astype(np.float64)

    @property
    def brier_losses(self) -> np.ndarray:
        of_label = self.proba[np.arange(len(self.proba)), self.columns]
        return np.einsum("nk,nk->n", self.proba, self.proba) - 2 * of_label + 1

    def mean(self, values: np.ndarray) -> float:
        used = self.weights > 0  # An infinite loss on a row of no weight counts for nothing.
        return float(np.average(values[used], weights=self.weights[used]))

    def nll(self) -> float:
        return self.mean(self.log_losses)

    def brier(self) -> float:
        return self.mean(self.brier_losses)

    def accuracy(self) -> float:
        return self.mean(self.hits)

    def ece(
        self, n_bins: int = 15, strategy: str = "uniform", classwise: bool = False, debiased: bool = False
    ) -> float:
        pairs = self._by_class() if classwise else [(self.confidence, self.hits)]
        errors = [calibration_error.binned_error(*pair, self.weights, n_bins, strategy, debiased) for pair in pairs]
        return float(np.mean(errors))

    def smooth_ece(self) -> float:
        return calibration_error.smooth_error(self.confidence, self.hits, self.weights)

    def ks(self) -> float:
        return calibration_error.cumulative_error(self.confidence, self.hits, self.weights)

    def auc(self) -> float:
        """NaN when all rows are of one class."""
        areas = [
            ranking.exact_auc(scores, positive, self.weights)
            for scores, positive in self._by_class()
            if self.weights[positive].any() and self.weights[~positive].any()
        ]
        return float(np.mean(areas)) if areas else np.nan

    def risk_coverage(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return ranking.risk_coverage(self.confidence, self.hits, self.weights)

    def aurc(self) -> float:
        return ranking.area_under(*self.risk_coverage()[:2])

    def _by_class(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each class's probabilities, and which rows are of it."""
        for part in row_chunks(self.proba.shape[1], len(self.proba)):
            for column, scores in enumerate(np.ascontiguousarray(self.proba[:, part].T), part.start):
                yield scores, self.columns == column
