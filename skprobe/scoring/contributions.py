"""What each probe adds to a fitted probe scaling calibrator."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.review import weighted_variances
from skprobe.common.arrays import row_chunks
from skprobe.rows.classes import columns_of
from skprobe.rows.validation import check_labels

_MOST_VALUES = 2**26  # Past this many logits, evenly spaced rows stand for all.


@dataclass(frozen=True)
class Contributions:
    """Each list has an entry for each probe, in order of depth, and then one for the network.

    A contribution is the spread of the weighted logits over the classes, under the calibrated probabilities,
    as a share of all such spreads. Scaling a probe's logits scales its weight inversely, and leaves this alone.
    """

    names: list[str]
    depths: list[float]  # From just above 0 to 1, which is the network's logits.
    weights: list[float]
    contributions: list[float]
    accuracies: list[float]


def measure_contributions(estimator: Any, X: Any, y: Any) -> Contributions:
    """`estimator` is a fitted ProbeScalingCalibrator, or a Pipeline that ends in one."""
    if isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        estimator = estimator[-1]
    if not isinstance(estimator, ProbeScalingCalibrator):
        raise TypeError(f"Only a ProbeScalingCalibrator has probes, and this is a {type(estimator).__name__}.")
    X = estimator.checked(X)
    columns = columns_of(check_labels(y, len(X)), estimator.column_labels_, "classes", "Use the labels of the fit.")
    beta = estimator.weights_
    width = len(beta) * len(estimator.classes_)
    stride = -(-len(X) * width // _MOST_VALUES)
    X = X[::stride]
    columns = columns[::stride]
    variances = np.zeros(len(beta))
    right = np.zeros(len(beta))
    for rows in row_chunks(len(X), width):
        stack = estimator.probe_logits(X[rows]).stack(slice(None))
        right += (stack.argmax(axis=2) == columns[rows]).sum(axis=1)
        variances += weighted_variances(stack, beta)
    spreads = np.sqrt(variances)
    names = [*estimator.probe_names_, "logits"][: len(beta)]
    places = {block: place for place, block in enumerate(estimator.schema_.block_sizes, 1)}
    depths = [places[block] / (len(places) + 1) for block in estimator.probe_blocks_]
    shares = spreads / spreads.sum() if spreads.any() else spreads
    return Contributions(names, [*depths, 1.0][: len(beta)], beta.tolist(), shares.tolist(), (right / len(X)).tolist())
