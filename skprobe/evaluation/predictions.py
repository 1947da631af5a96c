"""Predictions, checked and reduced once to what the metrics need."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from skprobe.activations import as_distributions
from skprobe.classes import resolve_classes
from skprobe.validation import check_labels, check_weights


@dataclass(frozen=True)
class Predictions:
    proba: np.ndarray  # (n_rows, n_classes), float64
    columns: np.ndarray  # Of each row's label.
    weights: np.ndarray
    log_losses: np.ndarray  # Kept apart, because a probability can underflow where its logarithm does not.

    @classmethod
    def from_proba(cls, y_true: Any, y_proba: Any, labels: Any, sample_weight: Any) -> Predictions:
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
    def from_log_proba(cls, columns: np.ndarray, log_proba: np.ndarray, sample_weight: Any = None) -> Predictions:
        """`log_proba` is overwritten."""
        log_losses = -log_proba[np.arange(len(log_proba)), columns]
        return cls(np.exp(log_proba, out=log_proba), columns, check_weights(sample_weight, len(columns)), log_losses)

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
