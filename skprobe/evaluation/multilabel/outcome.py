"""The results of every method on one set of rows that have many labels each."""

import math
from typing import TypedDict

import numpy as np
from scipy.special import expit

from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.splits import LabelledSet
from skprobe.scoring.calibration_error import binned_error, noise_floor
from skprobe.scoring.multilabel import LOSSES

_N_BINS = 15  # This is the usual number of bins for the ECE.


class LabelFigures(TypedDict):
    """One method's figures for one label, on the rows in which the label is known."""

    nll: float
    brier: float
    average_precision: float  # It is NaN if the label is always or never present.
    mean_probability: float


class LabelResults(TypedDict):
    """A row of the table by label. The keys are those of "by_label" in `Comparison.to_dict()`."""

    name: object
    n_known: int
    n_positive: int
    methods: dict[str, LabelFigures]


class MultiLabelOutcome(Outcome):
    """The results of every method on one set of rows.

    The NLL and the Brier score are means over all known labels of all rows. A row's own loss is the mean over its known
    labels, and its weight is their number, so that intervals are over whole rows. `answers` holds the probability of
    each row's top labels, and 1 for those that are present.
    """

    def __init__(self, scored: LabelledSet, holdout: LabelledSet) -> None:
        super().__init__(scored, holdout, weights=(scored.columns >= 0).sum(axis=1).astype(np.float64))
        # A row's top labels are as many as a hold-out row has on average, rounded up.
        self.n_top = max(1, math.ceil((holdout.columns == 1).sum(axis=1).mean()))
        self._labels = scored.columns
        self._by_label: dict[str, list[LabelFigures]] = {}

    def add_log_odds(self, method: str, log_odds: np.ndarray, seconds: float) -> None:
        """Score a method's log-odds, of shape (n_rows, n_labels). `seconds` is how long one fit of the method took."""
        is_known = self._labels >= 0
        is_present = self._labels == 1
        proba = expit(log_odds)
        losses = {name: loss(self._labels, log_odds) for name, loss in LOSSES.items()}
        self._losses[method] = {name: values.sum(axis=1) / self.weights for name, values in losses.items()}

        confidence, hits = self._top_labels(log_odds, proba)
        self.answers[method] = (confidence, hits)

        by_label: list[LabelFigures] = [
            {
                "nll": _mean(losses["nll"][known, column]),
                "brier": _mean(losses["brier"][known, column]),
                "average_precision": average_precision(log_odds[known, column], is_present[known, column]),
                "mean_probability": _mean(proba[known, column]),
            }
            for column, known in enumerate(is_known.T)
        ]
        precisions = np.array([figures["average_precision"] for figures in by_label])
        self._by_label[method] = by_label
        self._seconds[method] = seconds
        self._metrics[method] = {
            "nll": float(losses["nll"].sum() / is_known.sum()),
            "brier": float(losses["brier"].sum() / is_known.sum()),
            "mean_average_precision": _mean(precisions[~np.isnan(precisions)]),
            "ece": math.nan,
            "ece_floor": math.nan,
        }
        if len(hits):  # The top labels may all be missing.
            ece = binned_error(confidence, hits, np.ones(len(hits)), _N_BINS, "uniform", debiased=False)
            self._metrics[method].update(ece=ece, ece_floor=noise_floor(confidence, _N_BINS))

    def _top_labels(self, log_odds: np.ndarray, proba: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of each row's top labels, and 1 where they are present. Missing ones are dropped."""
        top = np.argsort(-log_odds, axis=1, kind="stable")[:, : self.n_top]
        labels = np.take_along_axis(self._labels, top, axis=1)
        confidence = np.take_along_axis(proba, top, axis=1)
        is_known = labels >= 0
        return confidence[is_known], labels[is_known].astype(np.float64)

    def by_label(self) -> list[LabelResults]:
        """Return each label's counts and every method's figures for it, in the order of the logit columns."""
        return [
            {
                "name": name,
                "n_known": int((values >= 0).sum()),
                "n_positive": int((values == 1).sum()),
                "methods": {method: figures[column] for method, figures in self._by_label.items()},
            }
            for column, (name, values) in enumerate(zip(self._class_names, self._labels.T, strict=True))
        ]


def average_precision(scores: np.ndarray, is_present: np.ndarray) -> float:
    """Return the mean, over the positives, of the precision among the rows that score at least as high.

    It is NaN unless there are both positives and negatives.

    >>> average_precision(np.array([3.0, 2.0, 1.0, 0.0]), np.array([True, False, False, True]))
    0.75
    """
    if is_present.all() or not is_present.any():
        return math.nan
    positives = np.sort(scores[is_present])
    n_found = len(positives) - positives.searchsorted(positives)
    n_flagged = len(scores) - np.sort(scores).searchsorted(positives)
    return float(np.mean(n_found / n_flagged))


def _mean(values: np.ndarray) -> float:
    """Return the mean, or NaN if there are no values."""
    return float(values.mean()) if len(values) else math.nan
