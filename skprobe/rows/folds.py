"""Stratified folds that keep identical rows, and groups, together, whatever order the rows come in."""

import heapq
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def find_clusters(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Number the sets of rows that are tied together by equal content or a shared group, in order of key."""
    clusters = np.unique(keys, return_inverse=True)[1]
    if groups is None:
        return clusters
    size = clusters.max() + groups.max() + 2
    links = sparse.coo_array((np.ones(len(keys)), (clusters, clusters.max() + 1 + groups)), shape=(size, size))
    return np.unique(connected_components(links, directed=False)[1][clusters], return_inverse=True)[1]


def check_cv(cv: Any) -> None:
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise ValueError(f"cv must be at least 2; got {cv}.")
    elif isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise ValueError(f"cv must be a number of folds, a splitter or a list of splits; got {cv!r}.")


def deal_folds(clusters: np.ndarray, targets: np.ndarray, rows: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """The fold of each row, balanced over the distinct `rows`. With few clusters there are fewer folds."""
    present, members, sizes = np.unique(clusters[rows], return_inverse=True, return_counts=True)
    label = np.full(len(sizes), targets.max())
    np.minimum.at(label, members, targets[rows])
    order = np.lexsort((np.random.default_rng(seed).permutation(len(sizes)), label, -sizes))
    folds = np.zeros(clusters.max() + 1, np.intp)  # A cluster of no weight may lie in any fold.
    loads = [(0, fold) for fold in range(n_folds)]
    # Largest first, each to the emptiest fold. Equal sizes come class by class, and so go round in turn.
    for cluster, size in zip(present[order].tolist(), sizes[order].tolist(), strict=True):
        load, folds[cluster] = loads[0]
        heapq.heapreplace(loads, (load + size, loads[0][1]))
    return folds[clusters]


def given_folds(
    cv: Any, clusters: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    """The fold of each row under the user's splitter. A cluster follows its first row of some weight."""
    splits = cv.split(np.zeros((len(targets), 1)), targets, groups) if hasattr(cv, "split") else cv
    folds, times = np.zeros(len(targets), np.intp), np.zeros(len(targets), np.intp)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
        times[test] += 1
    if (times != 1).any():
        raise ValueError("cv must hold out every row exactly once, as KFold and GroupKFold do. Pass one like those.")
    order = np.argsort(weights == 0, kind="stable")
    return folds[order[np.unique(clusters[order], return_index=True)[1]]][clusters]
