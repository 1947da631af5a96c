"""The rows that beta is fitted on: those of some weight, which no probe was trained on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skprobe.activations import Activations
from skprobe.common.reuse import reusable
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.folds import find_clusters
from skprobe.rows.notes import needs_review, warn_of
from skprobe.rows.sketches import Overlap, Sketch, overlap_note, shared_rows


@dataclass(frozen=True)
class HoldOut:
    R: ProbeLogits
    logits: np.ndarray  # The network's, with each row's largest at zero.
    targets: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray  # Copies of a row, near copies and the rows of a group share one.

    @classmethod
    def of(
        cls, R: ProbeLogits, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
    ) -> HoldOut:
        used = _unleaked_rows(R, weights)
        clusters = find_clusters(R.keys[used], None if groups is None else groups[used])
        if len(used) == len(R):
            return cls(R, logits, targets, weights, clusters)
        return cls(R[used], logits[used], targets[used], weights[used], clusters)

    @property
    def has_errors(self) -> bool:
        return bool(self.logits[np.arange(len(self.targets)), self.targets].any())

    @property
    def n_units(self) -> float:
        """Kish's effective number of clusters."""
        totals = np.bincount(self.clusters, self.weights)
        return float(totals.sum() ** 2 / (totals @ totals))


def stray_rows(n_rows: float) -> float:
    """How many rows two sets may share. Real data sets repeat a few; more is a leak."""
    return min(max(3, 0.01 * n_rows), n_rows / 2)


def _unleaked_rows(R: ProbeLogits, weights: np.ndarray) -> np.ndarray:
    n_rows = int(np.count_nonzero(weights))
    used = np.flatnonzero((weights > 0) & ~R.trained_on)
    n_identical = n_rows - len(used)
    n_leaked, found = _trained_rows(R.source, weights > 0, R.trained_on, list(R.sketches))
    if n_leaked > stray_rows(n_rows):
        raise ValueError(
            f"The probes were trained on {n_leaked:,} of these {n_rows:,} hold-out rows. That leak would make the "
            "weights trust them far too much. Fit on rows that they never saw, or let unfitted probes cross-fit."
        )
    if n_identical:
        warn(f"{n_identical} of {n_rows:,} hold-out rows were also in the probes' training set, and are left out.")
    if needs_review():
        warn_of(overlap_note(found, "hold-out set", "probes' training set"))
    return used


@reusable
def _trained_rows(
    X: Activations, counted: np.ndarray, trained_on: np.ndarray, sketches: list[Sketch]
) -> tuple[int, Overlap]:
    return shared_rows(trained_on[counted], sketches, X[counted])
