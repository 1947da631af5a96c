"""Stratified folds that keep identical rows and groups together, and do not depend on the order of the rows."""

import heapq
from collections.abc import Iterable
from numbers import Integral
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skprobe.common.statistics import first_row_per_cluster

_Splits: TypeAlias = Iterable[tuple[np.ndarray, np.ndarray]]  # The training rows and the test rows of each fold.


class Splitter(Protocol):
    """A scikit-learn splitter, such as KFold."""

    def split(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None) -> _Splits: ...


CrossValidation: TypeAlias = int | Splitter | _Splits  # The forms that the option `cv` takes.


def find_clusters(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return the cluster of each row. Rows are in one cluster if a chain of equal keys or equal groups links them.

    Clusters are numbered from zero, in the order of their lowest keys.
    """
    _, key_numbers = np.unique(keys, return_inverse=True)
    if groups is None:
        return key_numbers
    # The graph has a node for each key and a node for each group. Each row is an edge from its key to its group.
    n_keys = key_numbers.max() + 1
    n_nodes = n_keys + groups.max() + 1
    graph = sparse.coo_array((np.ones(len(keys)), (key_numbers, n_keys + groups)), shape=(n_nodes, n_nodes))
    _, components = connected_components(graph, directed=False)
    _, clusters = np.unique(components[key_numbers], return_inverse=True)
    return clusters


def check_cv(cv: object) -> None:
    """Refuse a value of the option `cv` that cannot give folds."""
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise ValueError(f"cv must be at least 2; got {cv}.")
    elif isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise ValueError(f"cv must be a number of folds, a splitter or a list of splits; got {cv!r}.")


def deal_folds(clusters: np.ndarray, targets: np.ndarray, rows: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return the fold of each row. Each cluster lies in one fold, so a few clusters give fewer than `n_folds` folds.

    The folds are balanced in size and in class, counting only the rows whose indices are in `rows`.
    """
    present, members, sizes = np.unique(clusters[rows], return_inverse=True, return_counts=True)
    lowest_labels = np.full(len(sizes), targets.max())
    np.minimum.at(lowest_labels, members, targets[rows])
    # The largest cluster comes first, and each goes to the emptiest fold. Clusters of equal size come class by class,
    # in random order, so each class is spread over the folds in turn.
    tie_breakers = np.random.default_rng(seed).permutation(len(sizes))
    order = np.lexsort((tie_breakers, lowest_labels, -sizes))
    cluster_folds = np.zeros(clusters.max() + 1, np.intp)  # A cluster with none of `rows` stays in the first fold.
    heap = [(0, fold) for fold in range(n_folds)]
    for cluster, size in zip(present[order].tolist(), sizes[order].tolist(), strict=True):
        fold_size, fold = heap[0]
        cluster_folds[cluster] = fold
        heapq.heapreplace(heap, (fold_size + size, fold))
    return cluster_folds[clusters]


def given_folds(
    cv: Splitter | _Splits, clusters: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    """Return the fold of each row under the user's splits.

    A whole cluster goes to the fold of its first row that has a weight above zero.
    """
    splits = cv.split(np.zeros((len(targets), 1)), targets, groups) if hasattr(cv, "split") else cv
    folds = np.zeros(len(targets), np.intp)
    times_held_out = np.zeros(len(targets), np.intp)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
        times_held_out[test] += 1
    if (times_held_out != 1).any():
        raise ValueError("cv must hold out every row exactly once. Use a splitter such as KFold or GroupKFold.")
    weighted_rows_first = np.argsort(weights == 0, kind="stable")
    cluster_folds = folds[first_row_per_cluster(clusters, weighted_rows_first)]
    return cluster_folds[clusters]
