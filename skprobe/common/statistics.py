"""Small statistics that several packages need."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_Array = TypeVar("_Array", np.ndarray, "Tensor")


def standardising_scale(deviations: _Array) -> _Array:
    """Return what to divide each feature by, given the features' standard deviations as an array or a tensor.

    The scale is the feature's own deviation plus a tenth of the mean deviation, so that a feature that is nearly
    constant is not blown up. If all features are constant, the scale is one.
    """
    scale = deviations + 0.1 * deviations.mean()
    scale[~(scale > 0)] = 1
    return scale


def mean_and_scale(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale of each column. The standardised features are `(features - mean) / scale`."""
    return features.mean(axis=0), standardising_scale(features.std(axis=0))


def first_row_per_cluster(clusters: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the first of `rows` that lies in each cluster, in the order of the clusters' numbers.

    `clusters` holds the cluster of every row, and `rows` holds row indices. Shuffle `rows` to get a random row of
    each cluster.

    >>> first_row_per_cluster(np.array([7, 7, 3, 3]), rows=np.array([1, 3, 0, 2])).tolist()
    [3, 1]
    """
    _, first_indices = np.unique(clusters[rows], return_index=True)
    return rows[first_indices]


def effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size: how many equally weighted rows give a mean as precise as these do.

    >>> effective_sample_size(np.array([0.5, 0.5, 0.0]))
    2.0
    """
    return float(weights.sum() ** 2 / (weights @ weights))


def is_near_chance(
    accuracy: float,
    n_classes: int,
    n_rows: int,
    *,
    standard_errors: float = 0.0,
    min_margin: float = 0.0,
    max_margin: float = 1.0,
) -> bool:
    """Return whether an accuracy on `n_rows` rows is at most that of random guessing plus a margin.

    The margin is `standard_errors` times the standard error of a guesser's accuracy, kept between `min_margin` and
    `max_margin`. By default there is no margin.
    """
    chance = 1 / n_classes
    margin = standard_errors * math.sqrt(chance * (1 - chance) / n_rows)
    margin = max(min_margin, min(margin, max_margin))
    return bool(accuracy <= chance + margin)
