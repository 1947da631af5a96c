"""What every calibrator shares: labels, warnings about the hold-out set, and prediction in chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.classes import check_numbering, resolve_classes
from skprobe.rows.identity import counted_rows
from skprobe.rows.validation import check_activations, check_labels, check_weights

_FEW_ROWS = 20


class BaseCalibrator(ClassifierMixin, BaseEstimator, ABC):
    """`classes_` is sorted, as scikit-learn assumes. `column_labels_` is in the network's order."""

    classes: Any

    @abstractmethod
    def _checked(self, X: Any) -> Activations | ProbeLogits:
        """X at prediction, if it matches the fit."""

    @abstractmethod
    def _calibrated_logits(self, X: Any) -> np.ndarray:
        """For a chunk of checked rows, in the network's column order."""

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Log-probabilities of shape (n_rows, n_classes), in the order of `classes_`. They are not clipped."""
        n_rows, chunks = self._log_proba_chunks(X)
        result = np.empty((n_rows, len(self.classes_)))
        for rows, values in chunks:
            result[rows] = values
        return result

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (n_rows, n_classes), in the order of `classes_`, never exactly 0 or 1."""
        return as_probabilities(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = [values.argmax(axis=1) for _, values in self._log_proba_chunks(X)[1]]
        return self.classes_[np.concatenate(best)]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _log_proba_chunks(self, X: Any) -> tuple[int, Iterator[tuple[slice, np.ndarray]]]:
        check_is_fitted(self)
        X = self._checked(X)
        order = np.argsort(self.column_labels_, kind="stable")
        source = X.source if isinstance(X, ProbeLogits) else X
        for rows in row_chunks(len(X), len(order)) if source.schema.n_logits else ():
            source.shifted_logits(rows)  # Here a bad row is still known by its number in X.
        chunks = row_chunks(len(X), len(order) * (len(source.block_names) + 1), 2**24)
        return len(X), ((rows, log_softmax(self._calibrated_logits(X[rows]))[:, order]) for rows in chunks)

    def _resolve_labels(self, X: Activations | ProbeLogits, y: np.ndarray) -> np.ndarray:
        """Set `column_labels_`, and give each row's column. Probes that named the columns are believed."""
        source, classes = (X.source if isinstance(X, ProbeLogits) else X), self.classes
        names, n_classes = source.class_names, source.schema.n_classes
        if isinstance(X, ProbeLogits):
            theirs, n_classes = X.column_labels, len(X.column_labels)
            numbered = theirs.tolist() == list(range(n_classes)) and theirs.dtype != bool
            ours = theirs.tolist() if classes is None else np.ravel(classes).tolist()
            # Numbered columns may be given names, but not each other's numbers.
            if ours != theirs.tolist() and (not numbered or set(ours) == set(theirs.tolist())):
                raise ValueError(
                    f"The probes took the columns to be {theirs.tolist()}, which is not what classes= says. "
                    "Give the probes the same classes=."
                )
            if classes is None and not numbered and theirs.tolist() != names:
                classes = theirs
        self.column_labels_, columns = resolve_classes(y, n_classes, names, classes)
        return columns

    def _review(
        self, X: Activations, y: np.ndarray, columns: np.ndarray, weights: np.ndarray, logits: np.ndarray
    ) -> None:
        """Warn of a hold-out set that cannot support a calibration."""
        check_numbering(y, columns, logits.argmax(axis=1), X.class_names if self.classes is None else None)
        right = logits[np.arange(len(y)), columns] == 0
        accuracy, chance = np.average(right, weights=weights), 1 / logits.shape[1]
        if counted_rows(weights) < _FEW_ROWS:
            warn(f"Only {np.count_nonzero(weights)} hold-out rows: too few to calibrate reliably. Use a few hundred.")
        if accuracy <= chance:
            warn(
                f"The network's accuracy on the hold-out set is {accuracy:.3f}, no better than chance "
                f"({chance:.3f}). Check that the labels match the logit columns; classes= names them."
            )
        elif right[weights > 0].all():
            warn(
                "The network makes no errors on the hold-out set, so its confidence cannot be measured, only "
                "bounded. Use more rows, and none that it was trained on."
            )


class LogitCalibrator(BaseCalibrator):
    """A calibrator that sees only the network's logits."""

    __metadata_request__fit = {"sample_weight": True}

    def __init__(self, *, classes: Any = None) -> None:
        self.classes = classes

    @abstractmethod
    def _fit_logits(self, logits: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> None:
        """Each row's largest logit is zero, and every weight is above zero."""

    @abstractmethod
    def _calibrate(self, logits: np.ndarray) -> np.ndarray:
        """Calibrated logits, up to a constant for each row."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on hold-out rows. X is Activations, or an array of logits of shape (n_rows, n_classes)."""
        self.__dict__.pop("classes_", None)
        source = check_activations(self, X, reset=True, plain="logits")
        logits = source.shifted_logits()
        y, weights = check_labels(y, len(source)), check_weights(sample_weight, len(source))
        columns = self._resolve_labels(X if isinstance(X, ProbeLogits) else source, y)
        self._review(source, y, columns, weights, logits)
        used = slice(None) if weights.all() else weights > 0
        self._fit_logits(logits[used], columns[used], weights[used])
        self.classes_ = np.sort(self.column_labels_)
        return self

    def _checked(self, X: Any) -> Activations:
        return check_activations(self, X, reset=False, plain="logits")

    def _calibrated_logits(self, X: Activations) -> np.ndarray:
        return self._calibrate(X.shifted_logits())


def as_probabilities(log_proba: np.ndarray) -> np.ndarray:
    """In place. Rounding must not claim a certainty that no hold-out set can show."""
    limits = np.finfo(np.float64)
    return np.clip(np.exp(log_proba, out=log_proba), limits.tiny, 1 - limits.epsneg, out=log_proba)
