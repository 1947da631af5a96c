"""The rows that thresholds are set on: independent of each other, and new to the calibrator."""

from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array, check_random_state

from skprobe.activations import Activations
from skprobe.calibrators.holdout import stray_rows
from skprobe.calibrators.pipelines import steps_of
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys, logit_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.notes import warn_of
from skprobe.rows.sketches import overlap_note, shared_rows
from skprobe.rows.validation import check_groups, source_of

_MOST_COPIES = 20
_REMEDY = "Thresholds set on them would promise too much. Give the policy other rows, or an unfitted calibrator."


class Split(NamedTuple):
    fitting: np.ndarray  # The calibrator's rows.
    thresholds: np.ndarray  # One row of each other cluster.


def checked_rows(X: Any) -> Any:
    """X in a form whose rows can be told apart, and picked."""
    if isinstance(X, ProbeLogits) and not X.sketches:
        raise ValueError(
            "X is the output of probes that may have been fitted on its rows, so none can be set aside. Put the "
            "probes inside the policy: DecisionPolicy(make_pipeline(probes, calibrator))."
        )
    if isinstance(source_of(X), Activations):
        return X
    refuse_raw_inputs(X)
    X = X.detach().cpu().double().numpy() if hasattr(X, "detach") else X
    array = check_array(X, ensure_all_finite=False)
    return X if hasattr(X, "iloc") else array


def refuse_raw_inputs(X: Any) -> None:
    """Texts, paths and images, in a list, an array or a Series."""
    is_sequence = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    first = next(iter(X), 0) if is_sequence else 0
    if isinstance(first, str | PathLike) or hasattr(first, "getpixel"):
        raise TypeError("A policy takes activations or logits. For raw inputs: make_pipeline(extractor, policy).")


def split_rows(X: Any, y: np.ndarray, groups: Any, share: float, random_state: Any) -> Split:
    """Set this share of the clusters aside, at random. Each gives one random row, so that those are independent."""
    clusters = _clusters(source_of(X), y, groups)
    random = check_random_state(random_state)
    n_clusters = clusters.max() + 1
    chosen = random.permutation(n_clusters)[: max(1, int(share * n_clusters))]
    is_aside = np.isin(clusters, chosen)
    shuffled = random.permutation(np.flatnonzero(is_aside))
    firsts = np.unique(clusters[shuffled], return_index=True)[1]
    return Split(np.flatnonzero(~is_aside), np.sort(shuffled[firsts]))


def unseen_probabilities(calibrator: Any, X: Any) -> tuple[np.ndarray, np.ndarray]:
    """Which rows a fitted calibrator never saw, and their probabilities. More than a few others are refused."""
    *before, final = steps_of(calibrator)
    for step in before:
        X = step.transform(X) if hasattr(step, "transform") else X
    if hasattr(final, "probe_logits"):
        X = final.probe_logits(X)
    if not isinstance(X, ProbeLogits):
        return np.arange(len(X)), final.predict_proba(X)
    n_seen, found = shared_rows(X.trained_on, X.sketches, X.source)
    if n_seen > stray_rows(len(X)):
        raise ValueError(f"The probes were trained on {n_seen:,} of these {len(X):,} rows. {_REMEDY}")
    warn_of(overlap_note(found, "policy", "probes' training set"))
    unseen = np.flatnonzero(~X.trained_on)
    return unseen, final.predict_proba(X[unseen])


def refuse_calibration_rows(final: Any, X: Any, y: np.ndarray) -> None:
    """A calibrator knows a sample of its hold-out rows by their logits, unless it was read from a saved file."""
    sample = getattr(final, "_holdout_keys", None)
    if sample is None:
        return
    source = source_of(final.checked(X) if not isinstance(source_of(X), Activations) else X)
    keys = logit_keys(source.shifted_logits())
    is_shared = np.isin(sample, keys)
    if is_shared.sum() > stray_rows(len(sample)) and not _are_coarse(keys, y):
        raise ValueError(f"These rows include about {is_shared.mean():.0%} of the calibrator's own. {_REMEDY}")


def _clusters(X: Any, y: np.ndarray, groups: Any) -> np.ndarray:
    """Copies of a row, near copies and the rows of a group share a number."""
    if isinstance(X, Activations):
        keys = content_keys(X)[1]
    else:
        keys = logit_keys(np.asarray(X))
        X = Activations(logits=np.asarray(X))
    groups = check_groups(groups, X)
    if X.block_names:
        groups, note = with_near_copies(X, np.ones(len(X)), groups)
        warn_of(note)
    elif _are_coarse(keys, y):
        keys = np.arange(len(X))
    return find_clusters(keys, groups)


def _are_coarse(keys: np.ndarray, y: np.ndarray) -> bool:
    """Whether different inputs share scores, as rounded ones and votes do. Equal rows are then no copies."""
    _, firsts, members, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    return bool(counts.max() > _MOST_COPIES or (y != y[firsts][members]).sum() > stray_rows(len(y)))
