"""The rows that probes train on, and the fold that each row is held out of."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from skprobe.activations import Activations
from skprobe.rows.folds import CrossValidation, deal_folds, find_clusters, given_folds
from skprobe.rows.identity import content_keys, keys_of_inputs
from skprobe.rows.label_matrix import number_label_sets


@dataclass(frozen=True)
class TrainingSet:
    """The distinct training rows, with their weights in each of several models that are trained together.

    Model 0 trains on all rows. If there are folds, model f + 1 trains on the rows outside fold f. Copies of a row
    are merged into one row that has their total weight.

    A *position* is an index into `rows`, `targets` and the last axis of `weights`. Positions follow the hashes of the
    rows' content. So results do not depend on the order of X, and any range of positions is a random sample.

    Only the first rows of X, which are `holdout`, get out-of-fold logits. Any rows after them come from `train=`. Those
    have the fold -1, so every model trains on them, unless they are in the cluster of a hold-out row.
    """

    X: Activations
    holdout: Activations
    rows: np.ndarray  # The row of X at each position.
    targets: np.ndarray  # The class at each position, numbered among the classes that occur.
    weights: np.ndarray  # (n_models, n_positions). A model gives no weight to the rows that it holds out.
    seen: np.ndarray  # (n_models, n_classes that occur): whether the model trains on the class.
    seed: int

    # These arrays have an entry for every row of X.
    keys: np.ndarray  # The hash of the row's content.
    groups: np.ndarray | None
    folds: np.ndarray | None
    # Rows of one cluster must be held out together. If the user chose the folds, each fold is one cluster.
    clusters: np.ndarray | None

    @classmethod
    def from_rows(
        cls,
        X: Activations,
        targets: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        cv: CrossValidation | None,
        seed: int,
        holdout: Activations | None = None,
    ) -> TrainingSet:
        """Merge the copies among the rows, and assign folds unless `cv` is None."""
        if holdout is None:
            holdout = X
        feature_keys, row_keys = content_keys(X)
        rows, merged_weights = _merge_copies(feature_keys, targets, weights)

        folds = None
        clusters = None
        model_weights = merged_weights[None]
        if cv is not None:
            clusters = find_clusters(keys_of_inputs(X, feature_keys), groups)
            own = slice(len(holdout))
            _, own_clusters = np.unique(clusters[own], return_inverse=True)
            if isinstance(cv, int | np.integer):
                own_folds = deal_folds(own_clusters, targets[own], rows[rows < len(holdout)], int(cv), seed)
            else:
                own_groups = None if groups is None else groups[own]
                own_folds = given_folds(cv, own_clusters, targets[own], own_groups, weights[own])
            cluster_folds = np.full(clusters.max() + 1, -1)
            cluster_folds[clusters[own]] = own_folds
            folds = cluster_folds[clusters]
            if not isinstance(cv, int | np.integer):
                clusters = folds
            is_held_out = folds[rows] == np.arange(folds.max() + 1)[:, None]
            model_weights = np.vstack([merged_weights, merged_weights * ~is_held_out])

        _, renumbered_targets = np.unique(targets[rows], return_inverse=True)
        seen = np.array([np.bincount(renumbered_targets, row_weights) > 0 for row_weights in model_weights])
        return cls(X, holdout, rows, renumbered_targets, model_weights, seen, seed, row_keys, groups, folds, clusters)

    @property
    def n_classes(self) -> int:
        """The number of classes that occur in the training rows."""
        return self.seen.shape[1]


class MultiLabelTrainingSet(TrainingSet):
    """Training rows that have many labels each, so that the classes are independent labels.

    `targets` has the shape (n_positions, n_labels), and holds 0, 1, and -1 for a missing label. A model has `seen` a
    label if it trains on rows with that label and on rows without it.
    """

    @classmethod
    def from_rows(
        cls,
        X: Activations,
        targets: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        cv: CrossValidation | None,
        seed: int,
        holdout: Activations | None = None,
    ) -> TrainingSet:
        """Merge the copies among the rows, and assign folds, as if each set of labels were one class."""
        data = super().from_rows(X, number_label_sets(targets, weights), weights, groups, cv, seed, holdout)
        labels = targets[data.rows]
        seen = []
        for model_weights in data.weights:
            trained = labels[model_weights > 0]
            seen.append((trained == 1).any(axis=0) & (trained == 0).any(axis=0))
        return replace(data, targets=labels, seen=np.array(seen))

    def without_labels(self) -> TrainingSet:
        """Return the same rows as if they were all of one class."""
        targets = np.zeros(len(self.rows), np.intp)
        seen = np.ones((len(self.seen), 1), bool)
        return replace(TrainingSet(**vars(self)), targets=targets, seen=seen)


def _merge_copies(keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one row for each distinct pair of key and class, in order of key, and the total weight of each pair.

    Rows of zero weight are left out, and the totals are scaled to a mean of one.
    """
    order = np.lexsort((targets, keys))
    order = order[weights[order] > 0]
    differs_from_previous = (np.diff(keys[order]) != 0) | (np.diff(targets[order]) != 0)
    starts = np.flatnonzero(np.r_[True, differs_from_previous])
    totals = np.add.reduceat(weights[order], starts)
    return order[starts], totals / totals.mean()
