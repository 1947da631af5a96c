"""What the report shows beyond the scores: decisions, calibration by class and group, and doubtful labels."""

from typing import Any, NamedTuple, Self

import numpy as np

from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.sets import prediction_sets, set_thresholds
from skprobe.evaluation.splits import Split
from skprobe.scoring.predictions import Predictions

COVERAGE = 0.95
MAX_ERRORS = (0.01, 0.05, 0.15)
_MOST_LISTED = 10
_LEAST_ROWS = 10  # Of a class or group that is listed.


class Guesses(NamedTuple):
    """One method's prediction for each row, and the probability that it gives the row's label."""

    predicted: np.ndarray
    confidence: np.ndarray
    of_label: np.ndarray

    @classmethod
    def of(cls, predictions: Predictions) -> Self:
        return cls(predictions.proba.argmax(axis=1), predictions.confidence, np.exp(-predictions.log_losses))


def decision_figures(predictions: Predictions, clusters: np.ndarray) -> dict[str, Any] | None:
    """Thresholds from one half of the independent rows, measured on the other; the mean of both ways round."""
    random = np.random.default_rng(0)
    shuffled = random.permutation(len(clusters))
    rows = random.permutation(shuffled[np.unique(clusters[shuffled], return_index=True)[1]])
    if len(rows) < 2:
        return None
    halves = np.array_split(rows, 2)
    sizes = []
    shares = []
    for fitting, measured in (halves, halves[::-1]):
        known = predictions.proba[fitting], predictions.columns[fitting]
        proba = predictions.proba[measured]
        sizes.append(prediction_sets(proba, set_thresholds(*known, COVERAGE)).sum(axis=1).mean())
        shares.append([accepted(proba, acceptance_thresholds(*known, error)).mean() for error in MAX_ERRORS])
    return {"set_size": float(np.mean(sizes)), "accepted": np.mean(shares, axis=0).tolist()}


def calibration_by_class(guesses: Guesses, split: Split) -> dict[str, Any]:
    """By predicted class. By true class, even a calibrated model would show gaps."""
    return _calibration_by(guesses.predicted, split.class_titles, guesses, split)


def calibration_by_group(guesses: Guesses, split: Split) -> dict[str, Any] | None:
    if split.group_names is None:
        return None
    names, members = np.unique(split.group_names.astype(str), return_inverse=True)
    return _calibration_by(members, names.tolist(), guesses, split)


def doubtful_labels(guesses: Guesses, split: Split) -> list[dict[str, Any]]:
    """The wrongly predicted rows whose labels are the least probable."""
    wrong = np.flatnonzero(guesses.predicted != split.columns)
    rows = wrong[np.argsort(guesses.of_label[wrong], kind="stable")[:_MOST_LISTED]]
    titles = split.class_titles
    return [
        {
            "id": row_id,
            "label": titles[split.columns[row]],
            "label_probability": float(guesses.of_label[row]),
            "predicted": titles[guesses.predicted[row]],
            "confidence": float(guesses.confidence[row]),
        }
        for row, row_id in zip(rows, split.X.row_ids[rows].tolist(), strict=True)
    ]


def _calibration_by(members: np.ndarray, names: list[Any], guesses: Guesses, split: Split) -> dict[str, Any]:
    """The sets of rows whose gap between confidence and accuracy is the largest, in standard errors."""
    confidence = guesses.confidence
    counts = np.bincount(members)
    expected = np.bincount(members, confidence)
    right = np.bincount(members, guesses.predicted == split.columns)
    noise = np.sqrt(np.bincount(members, confidence * (1 - confidence).clip(min=0)) + 1)
    large = np.flatnonzero(counts >= _LEAST_ROWS)
    listed = large[np.argsort(-(np.abs(expected - right) / noise)[large], kind="stable")[:_MOST_LISTED]]
    worst = [
        {
            "name": names[place],
            "n_rows": int(counts[place]),
            "confidence": float(expected[place] / counts[place]),
            "accuracy": float(right[place] / counts[place]),
            "margin": float(1.96 * noise[place] / counts[place]),
        }
        for place in listed
    ]
    return {"n_in_all": len(names), "least_rows": _LEAST_ROWS, "worst": worst}
