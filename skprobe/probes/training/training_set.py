"""The rows that probes train on, and the fold that each is held out of."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.rows.folds import deal_folds, find_clusters, given_folds
from skprobe.rows.identity import content_keys


@dataclass(frozen=True)
class TrainingSet:
    """Distinct rows, each with the total weight of its copies, for several models trained side by side.

    Model 0 trains on all rows. With folds, model f + 1 trains on those outside fold f.
    """

    X: Activations
    rows: np.ndarray  # Of X, in the order of their content, so that the order they came in does not matter.
    targets: np.ndarray  # Numbered among the classes that occur.
    weights: np.ndarray  # (n_models, n_rows)
    seen: np.ndarray  # (n_models, n_targets): whether the model trains on that class.
    seed: int
    keys: np.ndarray  # This and the rest have an entry for every row of X.
    groups: np.ndarray | None
    folds: np.ndarray | None
    units: np.ndarray | None  # The least that is held out with a row: its cluster, or the fold that the user gave it.

    @classmethod
    def of(
        cls, X: Activations, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray | None, cv: Any, seed: int
    ) -> TrainingSet:
        """With `cv` None there are no folds."""
        feature_keys, keys = content_keys(X)
        rows, totals = _merge_copies(feature_keys, targets, weights)
        folds = units = None
        model_weights = totals[None]
        if cv is not None:
            clusters = find_clusters(feature_keys, groups)
            if isinstance(cv, Integral):
                folds = deal_folds(clusters, targets, rows, int(cv), seed)
                units = clusters
            else:
                folds = units = given_folds(cv, clusters, targets, groups, weights)
            held_out = folds[rows] == np.arange(folds.max() + 1)[:, None]
            model_weights = np.vstack([totals, totals * ~held_out])
        renumbered = np.unique(targets[rows], return_inverse=True)[1]
        seen = np.array([np.bincount(renumbered, of_model) > 0 for of_model in model_weights])
        return cls(X, rows, renumbered, model_weights, seen, seed, keys, groups, folds, units)


def _merge_copies(keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row for each distinct pair of features and label, in order of key, and the total weight of each."""
    order = np.lexsort((targets, keys))
    order = order[weights[order] > 0]
    is_first = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(targets[order]) != 0)]
    totals = np.add.reduceat(weights[order], np.flatnonzero(is_first))
    return order[is_first], totals / totals.mean()
