"""Choose the rows that set a policy's thresholds. They must be independent, and unseen by the calibrator."""

from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import steps_of
from skprobe.common.statistics import first_row_per_cluster
from skprobe.labels.headers import header_of
from skprobe.labels.targets import columns_of
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys, logit_keys
from skprobe.rows.near_copies import overlap_note, shared_rows, tolerated_overlap, with_near_copies
from skprobe.rows.notes import warn_of
from skprobe.rows.validation import check_groups, source_of

# Rows that can be counted and indexed: Activations, ProbeLogits, a numpy array or a DataFrame. They share no type.
IndexableRows = Any

_MAX_COPIES = 20  # If more rows than this have equal logits, they are taken for different inputs with coarse scores.
_LEAK_REMEDY = (
    "Thresholds that are set on such rows would not keep their guarantees. Give the policy other rows, or an "
    "unfitted calibrator."
)


class PolicySplit(NamedTuple):
    """The indices of the hold-out rows that a policy uses for each purpose."""

    fitting: np.ndarray  # The rows that the calibrator is fitted on.
    thresholds: np.ndarray  # One row from each of the other clusters.


def indexable_rows(X: Activations | ArrayLike) -> IndexableRows:
    """Return X in a form that can be split by rows, or refuse it if it cannot be split safely."""
    if isinstance(X, ProbeLogits) and not X.sketches:
        raise ValueError(
            "X is the output of probes that may have been fitted on these same rows, so no unseen rows can be set "
            "aside for the thresholds. Put the probes inside the policy, as in "
            "DecisionPolicy(make_pipeline(probes, calibrator))."
        )
    if isinstance(source_of(X), Activations):
        return X
    refuse_raw_inputs(X)
    if hasattr(X, "detach"):  # A torch tensor.
        X = X.detach().cpu().double().numpy()
    array = check_array(X, ensure_all_finite=False)
    return array if header_of(X) is None else X  # A DataFrame keeps its column names.


def take_rows(X: IndexableRows, rows: np.ndarray) -> IndexableRows:
    """Return the rows with these indices, in the type of X."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    return X[rows]


def label_columns(y: np.ndarray, classes: np.ndarray, owner: str) -> np.ndarray:
    """Return the index of each label in `classes`. `owner` says whose classes they are, for the error message."""
    return columns_of(y, classes, f"{owner}'s classes", f"Use the labels that the {owner} was fitted on.")


def refuse_raw_inputs(X: IndexableRows) -> None:
    """Refuse a list, an array or a Series of texts, paths or PIL images."""
    is_sequence = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    if not is_sequence:
        return
    first = next(iter(X), None)
    if isinstance(first, str | PathLike) or hasattr(first, "getpixel"):
        raise TypeError(
            "A policy takes activations or logits, not texts, paths or images. To use it on raw inputs, put an "
            "Extractor before it, as in make_pipeline(extractor, policy)."
        )


def split_rows(
    X: IndexableRows,
    y: np.ndarray,
    groups: ArrayLike | None,
    threshold_share: float,
    random_state: int | np.random.RandomState | None,
) -> PolicySplit:
    """Set a random share of the clusters aside for the thresholds, and leave the others for the calibrator.

    Each cluster that is set aside gives one random row, so that the threshold rows are independent.
    """
    clusters = _find_row_clusters(source_of(X), y, groups)
    random = check_random_state(random_state)
    n_clusters = clusters.max() + 1
    n_aside = max(1, int(threshold_share * n_clusters))
    is_aside = np.isin(clusters, random.permutation(n_clusters)[:n_aside])
    shuffled = random.permutation(np.flatnonzero(is_aside))
    return PolicySplit(fitting=np.flatnonzero(~is_aside), thresholds=np.sort(first_row_per_cluster(clusters, shuffled)))


def unseen_probabilities(calibrator: BaseEstimator, X: IndexableRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that the calibrator's probes were not trained on, and those rows' probabilities.

    If the probes were trained on more than a stray few of the rows, X is refused.
    """
    *earlier_steps, final_step = steps_of(calibrator)
    for step in earlier_steps:
        if hasattr(step, "transform"):
            X = step.transform(X)
    if hasattr(final_step, "probe_logits"):
        X = final_step.probe_logits(X)
    if not isinstance(X, ProbeLogits):
        return np.arange(len(X)), final_step.predict_proba(X)
    n_seen, overlap = shared_rows(X.trained_on, X.sketches, X.source)
    if n_seen > tolerated_overlap(len(X)):
        raise ValueError(f"The probes were trained on {n_seen:,} of these {len(X):,} rows. {_LEAK_REMEDY}")
    warn_of(overlap_note(overlap, "policy", "probes' training set"))
    unseen = np.flatnonzero(~X.trained_on)
    return unseen, final_step.predict_proba(X[unseen])


def refuse_calibration_rows(calibrator: BaseEstimator, X: IndexableRows, y: np.ndarray) -> None:
    """Refuse X if it holds more than a stray few of the rows that the calibrator was fitted on.

    A calibrator remembers a sample of those rows by hashes of their logits. One that `skprobe.load` read has no such
    sample, and nothing is checked.
    """
    remembered_keys = getattr(calibrator, "_holdout_keys", None)
    if remembered_keys is None:
        return
    if not isinstance(source_of(X), Activations):
        X = calibrator.checked(X)
    keys = logit_keys(source_of(X).shifted_logits())
    is_shared = np.isin(remembered_keys, keys)
    if is_shared.sum() > tolerated_overlap(len(remembered_keys)) and not _are_scores_coarse(keys, y):
        raise ValueError(
            f"These rows include about {is_shared.mean():.0%} of the rows that the calibrator was fitted on. "
            f"{_LEAK_REMEDY}"
        )


def _find_row_clusters(X: IndexableRows, y: np.ndarray, groups: ArrayLike | None) -> np.ndarray:
    """Return each row's cluster number. Copies, near copies and the rows of a group are in the same cluster."""
    if isinstance(X, Activations):
        _, keys = content_keys(X)
    else:
        keys = logit_keys(np.asarray(X))
        X = Activations(logits=np.asarray(X))
    group_numbers = check_groups(groups, X)
    if X.block_names:
        group_numbers, note = with_near_copies(X, np.ones(len(X)), group_numbers)
        warn_of(note)
    elif _are_scores_coarse(keys, y):
        keys = np.arange(len(X))
    return find_clusters(keys, group_numbers)


def _are_scores_coarse(keys: np.ndarray, y: np.ndarray) -> bool:
    """Tell whether different inputs get equal scores, as with rounded scores or votes. Equal rows are then not copies.

    The evidence is that very many rows have one key, or that rows with one key have different labels.
    """
    _, first_rows, key_indices, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    first_label_of_key = y[first_rows]
    n_conflicts = (y != first_label_of_key[key_indices]).sum()
    return bool(counts.max() > _MAX_COPIES or n_conflicts > tolerated_overlap(len(y)))
