"""Choose the rows that set a policy's thresholds. They must be independent, and unseen by the calibrator.

Equal rows may be copies of one observation, or an input that really recurs. So there are two samples: one row of each
input, which is right for copies, and rows as they come, which is right for real traffic. A threshold must hold on both.
"""

from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step, network_order, steps_of
from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.repeats import labels_tell_rows_apart, repeat_clusters
from skprobe.labels.headers import header_of
from skprobe.labels.order import Label
from skprobe.labels.targets import columns_of
from skprobe.labels.unknown import has_label, unknown_rows
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.identity import logit_keys
from skprobe.rows.near_copies import overlap_note, shared_rows, tolerated_overlap
from skprobe.rows.notes import warn_of
from skprobe.rows.validation import check_groups, check_labels, source_of
from skprobe.schema import Schema
from skprobe.tasks import POSITION_TASKS

# Rows that can be counted and indexed: Activations, ProbeLogits, a numpy array or a DataFrame. They share no type.
IndexableRows = Any

_RECURRING_SHARE = 0.1  # Short texts recur, so two sets may have this share of their words in common.
_LEAK_REMEDY = (
    "Thresholds that are set on such rows would not keep their guarantees. Give the policy other rows, or an "
    "unfitted calibrator."
)


class PolicySplit(NamedTuple):
    """The indices of the hold-out rows that a policy uses for each purpose."""

    fitting: np.ndarray  # The rows that the calibrator is fitted on.
    planning: np.ndarray  # Those rows and the rows of no class beside them, on which the tests are planned.
    thresholds: np.ndarray  # One row from each cluster that the calibrator never sees.
    traffic: np.ndarray  # The threshold rows, and a like share of the repeats of every cluster.
    share: float  # The share of the rows that was set aside.


class Observations(NamedTuple):
    """Which hold-out rows belong together. Each array has a number from zero for each row."""

    units: np.ndarray  # A unit is a group, or a row if there are no groups.
    clusters: np.ndarray  # A cluster joins the units that may be copies of each other.
    has_groups: bool

    @property
    def n_units(self) -> int:
        """The number of groups, or of rows if there are no groups."""
        return int(self.units.max()) + 1

    @property
    def n_clusters(self) -> int:
        """The number of units that are left when repeats are merged."""
        return int(self.clusters.max()) + 1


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


def labels_and_unknown(X: IndexableRows, y: ArrayLike, unknown: Label | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the checked labels, and which rows are of no class. Those rows get another row's label as a stand-in.

    So the labels are all of one type, even if y has numbers for the classes and a word for no class.
    """
    is_unknown = np.zeros(len(X), bool)
    may_be_mixed = isinstance(y, list | tuple) or getattr(y, "dtype", None) == np.dtype(object)
    if unknown is not None and may_be_mixed and np.shape(y) == is_unknown.shape:
        values = np.asarray(y, object)
        is_unknown = has_label(values, unknown)
        y = np.where(is_unknown, values[[is_unknown.argmin()]], values)
    labels = check_labels(y, len(X))
    source = source_of(X)
    is_unknown |= unknown_rows(labels, source.schema if isinstance(source, Activations) else None, unknown)
    if is_unknown.all():
        raise ValueError("Every row is of no class, so there is nothing to calibrate. Add rows of the classes.")
    return np.where(is_unknown, labels[[is_unknown.argmin()]], labels), is_unknown


def label_columns(y: np.ndarray, schema: Schema, calibrator: BaseEstimator, owner: str) -> np.ndarray:
    """Return the index of each label in the calibrator's `classes_`. `schema` is that of the labels' rows.

    Where the columns have names, labels may be those names or column numbers, whichever the calibrator was fitted on.
    `owner` says whose classes they are, for the error message.
    """
    classes = calibrator.classes_
    if not schema.class_names and y.dtype.kind in "UO":
        schema = last_step(calibrator).schema_
    if schema.class_names and not set(y.tolist()) <= set(classes.tolist()):
        with suppress(ValueError):  # The error below lists the labels that the calibrator knows.
            _, columns = schema.resolve_classes(y)
            return network_order(calibrator)[columns]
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


def find_observations(X: IndexableRows, y: np.ndarray, groups: ArrayLike | None) -> Observations:
    """Find the groups and the repeats. To pass a different group for every row says that no row is a copy."""
    source = source_of(X)
    if isinstance(source, Activations):
        numbers = check_groups(groups, source)
    else:
        source = np.asarray(source)
        numbers = check_groups(groups, Activations(logits=source))
    rows = np.arange(len(y))
    if numbers is None:
        return Observations(rows, repeat_clusters(source, y, None), has_groups=False)
    has_blocks = bool(getattr(source, "block_names", ()))
    if groups is not None and numbers.max() == rows[-1] and not has_blocks:
        return Observations(rows, rows, has_groups=False)
    return Observations(numbers, repeat_clusters(source, y, numbers), has_groups=True)


def split_rows(
    observations: Observations,
    is_unknown: np.ndarray,
    share: float,
    random_state: int | np.random.RandomState | None,
) -> PolicySplit:
    """Set a random share of the rows aside for the thresholds, and leave the others for the calibrator.

    A random row of each cluster decides the cluster's side. Each of its other units joins the traffic with the same
    chance, whichever side that is, so a common input has its true weight there even if the calibrator has seen it.
    """
    units, clusters, _ = observations
    random = check_random_state(random_state)
    n_aside = max(1, int(share * observations.n_clusters))
    is_aside = np.isin(clusters, random.permutation(observations.n_clusters)[:n_aside])
    shuffled_aside = random.permutation(np.flatnonzero(is_aside))
    shuffled = np.concatenate([shuffled_aside, random.permutation(np.flatnonzero(~is_aside))])
    deciding_rows = first_row_per_cluster(clusters, shuffled)

    is_in_traffic = random.random_sample(observations.n_units) < share
    is_in_traffic[units[deciding_rows]] = is_aside[deciding_rows]
    planning = np.flatnonzero(~is_aside & ~is_in_traffic[units])
    return PolicySplit(
        fitting=planning[~is_unknown[planning]],
        planning=planning,
        thresholds=np.sort(deciding_rows[is_aside[deciding_rows]]),
        traffic=np.sort(first_row_per_cluster(units, shuffled)[is_in_traffic]),
        share=share,
    )


def probabilities_and_overlap(
    calibrator: BaseEstimator, X: IndexableRows, must_be_unseen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of X, and whether the calibrator's probes were trained on each row.

    X is refused if they were trained on more than a stray few of the rows with the indices `must_be_unseen`.
    """
    *earlier_steps, final_step = steps_of(calibrator)
    for step in earlier_steps:
        if hasattr(step, "transform"):
            X = step.transform(X)
    if hasattr(final_step, "probe_logits"):
        X = final_step.probe_logits(X)
    if not isinstance(X, ProbeLogits):
        return final_step.predict_proba(X), np.zeros(len(X), bool)
    _refuse_training_rows(X[must_be_unseen])
    # The other rows that the probes know are inputs that recur, as they will in use. They need no warning.
    unmarked = replace(X, trained_on=np.zeros(len(X), bool))
    return final_step.predict_proba(unmarked), X.trained_on


def _refuse_training_rows(X: ProbeLogits) -> None:
    n_seen, overlap = shared_rows(X.trained_on, X.sketches, X.source)
    if n_seen > tolerated_overlap(len(X)):
        raise ValueError(f"The probes were trained on {n_seen:,} of these {len(X):,} rows. {_LEAK_REMEDY}")
    warn_of(overlap_note(overlap, "policy", "probes' training set"))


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
    logits = source_of(X).shifted_logits()
    keys = logit_keys(logits)
    is_shared = np.isin(np.unique(remembered_keys), keys)  # An input that recurs in both sets counts once.
    tolerated = tolerated_overlap(len(is_shared))
    if source_of(X).schema.task in POSITION_TASKS:
        tolerated = max(tolerated, _RECURRING_SHARE * len(is_shared))
    if is_shared.sum() <= tolerated or labels_tell_rows_apart(keys, logits, y):
        return
    overlap = f"about {is_shared.mean():.0%} of the rows that the calibrator was fitted on"
    if len(np.unique(keys)) > len(keys) / 2:
        raise ValueError(f"These rows include {overlap}. {_LEAK_REMEDY}")
    # Most of these rows repeat each other, so equal scores do not prove that two rows are the same.
    warn(f"These rows have the scores of {overlap}. Unless the scores are rounded, that is a leak. {_LEAK_REMEDY}")
