"""Measure how much each probe contributes to a fitted probe scaling calibrator."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from skprobe.activations import Activations
from skprobe.calibrators.diagnostics import weighted_variances
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.arrays import row_chunks
from skprobe.labels.targets import columns_of
from skprobe.labels.unknown import unknown_rows
from skprobe.rows.validation import check_labels, source_of

_MAX_LOGITS = 2**26  # If all probes together would give more logits than this, only evenly spaced rows are used.


@dataclass(frozen=True)
class Contributions:
    """Each list has an entry for each probe, in order of depth, and then one for the network's own logits.

    A probe's spread is the standard deviation of its weighted logits over the classes, under the calibrated
    probabilities. Its contribution is its share of the sum of all spreads. Unlike a probe's weight, its contribution
    does not change if its logits are rescaled.
    """

    names: list[str]
    depths: list[float]  # The first block is just above 0, and the network's logits are at 1.
    weights: list[float]
    contributions: list[float]
    accuracies: list[float]


def measure_contributions(estimator: BaseEstimator, X: Activations | ArrayLike, y: ArrayLike) -> Contributions:
    """Measure the probes of a fitted ProbeScalingCalibrator, or of a Pipeline that ends in one, on labelled rows."""
    if isinstance(estimator, Pipeline):
        if len(estimator) > 1:
            X = estimator[:-1].transform(X)
        estimator = estimator[-1]
    if not isinstance(estimator, ProbeScalingCalibrator):
        raise TypeError(f"Only a ProbeScalingCalibrator has probes, and this is a {type(estimator).__name__}.")
    data = estimator.checked(X)
    labels = check_labels(y, len(data))
    is_known = ~unknown_rows(labels, source_of(data).schema)
    data = data[is_known]
    labels = labels[is_known]
    columns = columns_of(labels, estimator.column_labels_, "classes", "Use the labels that it was fitted on.")

    weights = estimator.weights_
    logits_per_row = len(weights) * len(estimator.classes_)
    stride = math.ceil(len(data) * logits_per_row / _MAX_LOGITS)
    data = data[::stride]
    columns = columns[::stride]
    variances = np.zeros(len(weights))
    n_right = np.zeros(len(weights))
    for rows in row_chunks(len(data), logits_per_row):
        stack = estimator.probe_logits(data[rows]).stack(slice(None))  # Its shape is (len(weights), rows, classes).
        n_right += (stack.argmax(axis=2) == columns[rows]).sum(axis=1)
        variances += weighted_variances(stack, weights)
    spreads = np.sqrt(variances)
    contributions = spreads / spreads.sum() if spreads.any() else spreads

    block_numbers = {block: number for number, block in enumerate(estimator.schema_.block_sizes, start=1)}
    names = list(estimator.probe_names_)
    depths = [block_numbers[block] / (len(block_numbers) + 1) for block in estimator.probe_blocks_]
    if len(weights) > len(names):  # The last weight is for the network's own logits, if it has any.
        names.append("logits")
        depths.append(1.0)
    return Contributions(names, depths, weights.tolist(), contributions.tolist(), (n_right / len(data)).tolist())
