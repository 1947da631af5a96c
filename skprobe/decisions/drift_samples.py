"""Choose the rows that a drift check tests, so that repeated rows cannot cause a false alarm.

Equal rows may be real traffic, such as a common question, or copies, such as a request that was logged ten times.
Counting every row mistakes copies for evidence. Counting each input once mistakes traffic for drift, because a large
sample loses more of its common inputs than a small one does. So each test runs both ways, and must fail both ways.
"""

import math
from typing import NamedTuple

import numpy as np

from skprobe.common.statistics import first_row_per_cluster

_OUTLIER_SHARE = 0.01  # The design effect ignores this share of the inputs, so that one flood cannot hide all drift.


class Sample(NamedTuple):
    """The indices of some rows, and how many independent rows they are worth."""

    rows: np.ndarray
    size: float


class Samples(NamedTuple):
    """The two ways of counting the rows of one set."""

    every_row: Sample
    without_copies: Sample


def one_row_per_group(groups: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Return the index of a random row of each group, or of every row if there are no groups."""
    if groups is None:
        return np.arange(n_rows)
    return np.sort(first_row_per_cluster(groups, np.random.default_rng(0).permutation(n_rows)))


def samples_of(
    clusters: np.ndarray, recurs: np.ndarray, labels: np.ndarray | None, is_repeat: np.ndarray | None = None
) -> Samples:
    """Count the rows of one set in both ways. `clusters` has the same number for rows with the same input.

    An input's rows are real traffic if `recurs` says that the other set has it too, or if their labels differ. They
    then count every time in both ways, which is what scores with only a few possible values need. `is_repeat` marks
    rows that repeat one in neither set, so that none of them is left without the copies.
    """
    _, first_rows, clusters, counts = np.unique(clusters, return_index=True, return_inverse=True, return_counts=True)
    is_traffic = np.zeros(len(counts), bool)
    is_traffic[clusters[recurs]] = True
    if labels is not None:
        is_traffic[clusters[labels != labels[first_rows][clusters]]] = True
    n_rows = len(clusters)
    originals = one_row_per_group(clusters, n_rows)
    if is_repeat is not None and not is_repeat[originals].all():
        originals = originals[~is_repeat[originals]]
    kept = np.union1d(originals, np.flatnonzero(is_traffic[clusters]))
    return Samples(
        every_row=Sample(np.arange(n_rows), n_rows / _design_effect(counts[~is_traffic])),
        without_copies=Sample(kept, len(kept)),
    )


def _design_effect(counts: np.ndarray) -> float:
    """Return how many rows are worth one independent row, if inputs with these counts of rows were copied.

    This is Kish's formula. It keeps the test of every row valid for traffic that both recurs and is copied.
    """
    usual = np.sort(counts)[: len(counts) - math.ceil(_OUTLIER_SHARE * len(counts))]
    if not len(usual):
        return 1.0
    return float(usual @ usual / usual.sum())
