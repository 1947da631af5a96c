"""Selective prediction: confidence thresholds that bound the error rate of the accepted rows, by Learn-then-Test.

Each candidate threshold gets an exact binomial test, in order from strict to lenient. The allowed chance of a wrong
bound, 1 - confidence, is divided among the candidates. A test that passes hands its part on to the next candidate,
and a test that fails loses its part (Wiens's fallback procedure). Neither the candidates nor their parts depend on the
rows that are tested. So the bound holds for all the candidates that pass, even if the probabilities are not
calibrated, or if the error rate does not fall as the confidence rises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from skprobe.decisions.planning import MAIN_PART, planned_sequence


class Predictions(NamedTuple):
    """The top probability and the predicted column of some labelled rows, and whether each prediction is wrong."""

    confidences: np.ndarray
    columns: np.ndarray
    is_wrong: np.ndarray

    @classmethod
    def of(cls, proba: np.ndarray, targets: np.ndarray) -> Predictions:
        """Return the predictions for these probabilities. `targets` holds each label's column, or -1 for no class."""
        columns = proba.argmax(axis=1)
        return cls(proba.max(axis=1), columns, columns != targets)

    def take(self, rows: np.ndarray) -> Predictions:
        """Return the rows that these indices or booleans select."""
        return Predictions(self.confidences[rows], self.columns[rows], self.is_wrong[rows])

    def of_classes(self, columns: np.ndarray) -> Predictions:
        """Return the rows that are predicted to be of one of these classes."""
        return self.take(np.isin(self.columns, columns))


@dataclass(frozen=True)
class AcceptanceTest:
    """Everything but `max_error` that decides the thresholds for accepting.

    Attributes
    ----------
    samples
        A threshold must pass on each of these. If any one is a sample of independent rows, the bound holds.
    planning
        Other rows, possibly none, on which the sequence of tests is planned.
    rows_per_row
        The number of independent rows that are tested for each planning row, before any were turned away.
    floors
        For each predicted class, a probability that its threshold must exceed. Infinity rules the class out, and must
        not depend on the samples. The other values may, because they only choose among thresholds that passed.
    """

    samples: Sequence[Predictions]
    planning: Predictions
    rows_per_row: float
    floors: np.ndarray
    confidence: float
    by_class: bool

    @property
    def columns(self) -> np.ndarray:
        """The classes whose predictions can be accepted."""
        return np.flatnonzero(np.isfinite(self.floors))

    def thresholds(self, max_error: float) -> np.ndarray:
        """Return the lowest accepted probability for each predicted class, or infinity where nothing is accepted."""
        bounded_together = self.columns[:, None] if self.by_class else [self.columns]
        thresholds = np.full(len(self.floors), math.inf)
        for columns in bounded_together:
            thresholds[columns] = self._lowest_valid_threshold(columns, max_error)
        return thresholds

    def passes(self, columns: np.ndarray, max_error: float) -> bool:
        """Tell whether any prediction of these classes, which share one bound, would be accepted."""
        return math.isfinite(self._lowest_valid_threshold(columns, max_error))

    def _lowest_valid_threshold(self, columns: np.ndarray, max_error: float) -> float:
        """Return the most lenient candidate that passes for predictions of these classes, or infinity if none does."""
        n_bounds = len(self.columns) if self.by_class else 1
        total_level = (1 - self.confidence) / n_bounds
        samples = [sample.of_classes(columns) for sample in self.samples]
        if (1 - max_error) ** len(samples[0].columns) >= total_level:
            return math.inf  # So few rows could not pass even without an error.
        planning = self.planning.of_classes(columns)
        floor = self.floors[columns].max()
        candidates, parts = planned_sequence(
            planning.confidences, planning.is_wrong, max_error, self.rows_per_row, start_everywhere=floor > 0
        )
        p_values = np.max([_p_values(sample, candidates, max_error) for sample in samples], axis=0)

        threshold = math.inf
        level = 0.0
        for candidate, p_value, part in zip(candidates.tolist(), p_values.tolist(), parts.tolist(), strict=True):
            level += part * total_level
            if p_value < level and candidate > floor:
                threshold = candidate
            else:
                level = 0.0
        return threshold


def acceptance_thresholds(
    proba: np.ndarray, targets: np.ndarray, max_error: float, confidence: float = 0.9, *, by_class: bool = False
) -> np.ndarray:
    """Return `AcceptanceTest.thresholds` for one sample of independent rows that the model never saw, with no plan."""
    sample = Predictions.of(proba, targets)
    no_rows = sample.take(np.arange(0))
    return AcceptanceTest([sample], no_rows, 1, np.zeros(proba.shape[1]), confidence, by_class).thresholds(max_error)


def accepted(proba: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return whether each row's top probability reaches the threshold of its predicted class."""
    return proba.max(axis=1) >= thresholds[proba.argmax(axis=1)]


def rows_for_error(max_error: float, confidence: float = 0.9, n_bounds: int = 1) -> int:
    """Return about how many confident rows, none of them wrong, are needed before any row can be accepted.

    If each of `n_bounds` classes has a bound of its own, every class needs this many.

    >>> rows_for_error(0.01)
    289
    """
    level = MAIN_PART * (1 - confidence) / n_bounds
    return math.ceil(math.log(level) / math.log1p(-max_error))


class ThresholdResult(NamedTuple):
    """How many rows one threshold accepts, how many of those are wrong, and the p-value of its test."""

    n_accepted: int
    n_wrong: int
    p_value: float


def best_evidence(sample: Predictions, max_error: float) -> ThresholdResult:
    """Return the result at the threshold that comes nearest to showing the bound."""
    n_accepted, n_wrong = _counts(sample, np.unique(sample.confidences))
    p_values = bdtr(n_wrong, n_accepted, max_error)
    best = p_values.argmin()
    return ThresholdResult(int(n_accepted[best]), int(n_wrong[best]), float(p_values[best]))


def _p_values(sample: Predictions, candidates: np.ndarray, max_error: float) -> np.ndarray:
    """Return, for each candidate, the chance of so few errors among its rows if their error rate were `max_error`."""
    n_accepted, n_wrong = _counts(sample, candidates)
    return bdtr(n_wrong, n_accepted, max_error)


def _counts(sample: Predictions, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how many rows each candidate accepts, and how many of those are wrong."""
    of_all = np.sort(sample.confidences)
    of_wrong = np.sort(sample.confidences[sample.is_wrong])
    return len(of_all) - of_all.searchsorted(candidates), len(of_wrong) - of_wrong.searchsorted(candidates)
