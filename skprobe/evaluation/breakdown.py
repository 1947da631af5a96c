"""The parts of the report that go beyond the scores: decisions, calibration by class and group, and suspect labels.

The keys of the typed dicts here are keys of `Comparison.to_dict()`.
"""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, Self, TypedDict

import numpy as np

from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.sets import prediction_sets, set_thresholds
from skprobe.evaluation.significance import MIN_GROUPS, has_few_groups
from skprobe.evaluation.splits import LabelledSet
from skprobe.scoring.predictions import LabelledPredictions

# The report shows what each method would give under these guarantees.
COVERAGE = 0.95
MAX_ERRORS = (0.01, 0.05, 0.15)

_MAX_LISTED = 10
_MIN_SUBSET_ROWS = 10  # A class or a group with fewer rows is not listed.


class TopPredictions(NamedTuple):
    """For each row: the column that a method predicts, its probability, and the probability of the row's label."""

    predicted: np.ndarray
    confidence: np.ndarray
    label_proba: np.ndarray

    @classmethod
    def from_predictions(cls, predictions: LabelledPredictions) -> Self:
        return cls(predictions.predicted, predictions.confidence, np.exp(-predictions.log_losses))


class DecisionFigures(TypedDict):
    """The mean size of a prediction set at `COVERAGE`, and the share of rows accepted at each of `MAX_ERRORS`."""

    set_size: float
    accepted: list[float]


class SubsetCalibration(TypedDict):
    """The calibration of one class or group. By chance, its gap stays within `margin` 95% of the time.

    If the rows are tied into a few groups, the margin is NaN.
    """

    name: object
    n_rows: int
    confidence: float
    accuracy: float
    margin: float


class CalibrationBySubset(TypedDict):
    """The `worst` calibrated of `n_in_all` classes or groups, among those that have at least `least_rows` rows."""

    n_in_all: int
    least_rows: int
    worst: list[SubsetCalibration]


class SuspectLabel(TypedDict):
    """A row whose label may be wrong."""

    id: object
    position: NotRequired[list[int]]  # The place of a word or a pixel in its input.
    label: object
    label_probability: float
    predicted: object
    confidence: float


def mean_set_size(predictions: LabelledPredictions, clusters: np.ndarray) -> float:
    """Return the mean size of a prediction set at `COVERAGE`. There must be at least two clusters.

    One row of each cluster is used. Thresholds are set on half of these rows and measured on the other half, and the
    result is the mean of both ways round.
    """
    random = np.random.default_rng(0)
    independent_rows = first_row_per_cluster(clusters, random.permutation(len(clusters)))
    first_half, second_half = np.array_split(random.permutation(independent_rows), 2)
    sizes = []
    for threshold_rows, test_rows in ((first_half, second_half), (second_half, first_half)):
        thresholds = set_thresholds(predictions.proba[threshold_rows], predictions.columns[threshold_rows], COVERAGE)
        sizes.append(prediction_sets(predictions.proba[test_rows], thresholds).sum(axis=1).mean())
    return float(np.mean(sizes))


def calibration_by_class(top: TopPredictions, scored: LabelledSet) -> CalibrationBySubset:
    """List the worst calibrated predicted classes. Split by true class, even a calibrated model would show gaps."""
    return _calibration_by_subset(top.predicted, scored.class_names, top, scored)


def calibration_by_group(top: TopPredictions, scored: LabelledSet) -> CalibrationBySubset | None:
    """List the worst calibrated groups, or return None if the rows have no groups."""
    if scored.group_names is None:
        return None
    names, group_indices = np.unique(scored.group_names.astype(str), return_inverse=True)
    return _calibration_by_subset(group_indices, names.tolist(), top, scored)


def suspect_labels(top: TopPredictions, labelled: LabelledSet) -> list[SuspectLabel]:
    """List the wrongly predicted rows whose labels are the least probable."""
    wrong_rows = np.flatnonzero(top.predicted != labelled.columns)
    order = np.argsort(top.label_proba[wrong_rows], kind="stable")
    rows = wrong_rows[order[:_MAX_LISTED]]
    names = labelled.class_names
    suspects: list[SuspectLabel] = [
        {
            "id": row_id,
            "label": names[labelled.columns[row]],
            "label_probability": float(top.label_proba[row]),
            "predicted": names[top.predicted[row]],
            "confidence": float(top.confidence[row]),
        }
        for row, row_id in zip(rows, labelled.X.row_ids[rows].tolist(), strict=True)
    ]
    positions = labelled.X.positions
    if positions is not None:
        for suspect, position in zip(suspects, positions[rows].tolist(), strict=True):
            suspect["position"] = position
    return suspects


def _calibration_by_subset(
    subsets: np.ndarray, names: Sequence[object], top: TopPredictions, scored: LabelledSet
) -> CalibrationBySubset:
    """List the subsets whose gap between confidence and accuracy is the largest, measured in standard errors.

    `subsets` holds each row's index into `names`.
    """
    counts = np.bincount(subsets)
    n_expected_right = np.bincount(subsets, top.confidence)
    n_right = np.bincount(subsets, top.predicted == scored.columns)
    variances = np.bincount(subsets, top.confidence * (1 - top.confidence).clip(min=0))
    standard_errors = np.sqrt(variances + 1)  # Adding one keeps it above zero where every confidence is 1.
    has_margin = np.full(len(counts), not has_few_groups(scored.clusters))
    if scored.traits.input is not None:  # The words of a text, and the pixels of an image, err together.
        gaps = top.confidence - (top.predicted == scored.columns)
        clustered_errors, n_clusters = _errors_over_clusters(gaps, subsets, scored.clusters)
        standard_errors = np.maximum(standard_errors, clustered_errors)
        has_margin &= n_clusters >= MIN_GROUPS
    z_scores = np.abs(n_expected_right - n_right) / standard_errors
    margins = np.where(has_margin, 1.96 * standard_errors, np.nan)

    large_subsets = np.flatnonzero(counts >= _MIN_SUBSET_ROWS)
    order = np.argsort(-z_scores[large_subsets], kind="stable")
    worst: list[SubsetCalibration] = [
        {
            "name": names[index],
            "n_rows": int(counts[index]),
            "confidence": float(n_expected_right[index] / counts[index]),
            "accuracy": float(n_right[index] / counts[index]),
            "margin": float(margins[index] / counts[index]),
        }
        for index in large_subsets[order[:_MAX_LISTED]]
    ]
    return {"n_in_all": len(names), "least_rows": _MIN_SUBSET_ROWS, "worst": worst}


def _errors_over_clusters(
    values: np.ndarray, subsets: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cluster-robust standard error of the sum of the values in each subset, and its number of clusters."""
    counts = np.bincount(subsets)
    residuals = values - (np.bincount(subsets, values) / counts.clip(min=1))[subsets]
    (subset_of_cell, _), cells = np.unique([subsets, clusters], axis=1, return_inverse=True)
    cell_sums = np.bincount(cells.ravel(), residuals)
    return np.sqrt(np.bincount(subset_of_cell, cell_sums**2)), np.bincount(subset_of_cell)
