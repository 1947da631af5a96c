"""The argument `train=`, which gives probes the network's training rows beside the hold-out rows.

`join` puts the training rows after the hold-out rows, and reads neither set into memory.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

import skprobe
from skprobe.activations import Activations, ArrayStore, Rows
from skprobe.common.arrays import as_numpy, row_chunks, spread_over
from skprobe.common.reuse import reusable
from skprobe.common.statistics import is_near_chance
from skprobe.labels.matching import label_text
from skprobe.labels.order import Label
from skprobe.labels.permutations import misnumbered_class
from skprobe.messages import listing, option, warn
from skprobe.rows.identity import content_keys
from skprobe.rows.label_matrix import as_multilabel, check_label_matrix
from skprobe.rows.near_copies import overlap_note, shared_rows, sketch_of, tolerated_overlap
from skprobe.rows.notes import warn_of
from skprobe.rows.traits import row_traits
from skprobe.rows.validation import check_activations, check_groups, check_labels, check_weights, leave_out_unknown
from skprobe.schema import Schema
from skprobe.tasks import POSITION_TASKS

# The forms that the argument `train` takes: a cache's path, or (X, y) with any sample_weight and groups after them.
Train: TypeAlias = str | os.PathLike[str] | tuple[Activations | ArrayLike | None, ...]

_NO_GROUP = -1
_MAX_COMPARED_ROWS = 4096  # The training labels are compared with the network's predictions on at most this many rows.
_MIN_COMPARED_ROWS = 100  # A training set with fewer rows is not compared at all.


class TrainingRows(NamedTuple):
    """The argument `train`, with a name for each of its parts. It is itself a valid value of that argument."""

    X: Activations  # Until `check_train` has seen it, this may be a plain array.
    y: ArrayLike
    weights: np.ndarray
    groups: np.ndarray | None
    has_column_numbers: bool = False  # Whether y is known to number the logit columns, as a cache's labels do.

    @classmethod
    def of(cls, train: Train) -> TrainingRows:
        """Return the parts of the argument, with the default weights and groups filled in."""
        if isinstance(train, TrainingRows):
            return train
        if isinstance(train, str | os.PathLike):
            return cls.of(skprobe.load_cache(train))._replace(has_column_numbers=True)
        if not (isinstance(train, tuple | list) and 2 <= len(train) <= 4):
            raise TypeError(
                "train must be a pair (X, y), as load_cache returns, or the path of a cache; got "
                f"{train!r:.100}. A sample_weight and groups may follow y."
            )
        X = cast(Activations, train[0])
        y = cast(ArrayLike, train[1])
        sample_weight, groups = (*train[2:], None, None)[:2]
        with _errors_in():
            weights = check_weights(sample_weight, len(X))
            if groups is not None:
                check_groups(groups, X)
                groups = as_numpy(groups)
            elif isinstance(X, Activations) and not _are_groups_input_numbers(X):
                groups = X.groups
        return cls(X, y, weights, groups)

    def with_group_numbers(self, names: ArrayLike | None, numbers: np.ndarray | None) -> TrainingRows:
        """Return these rows with each group numbered as it is in the hold-out set, or with -1 if it is not there.

        `names` and `numbers` hold the name and the number of each hold-out row's group.
        """
        if names is None or numbers is None or self.groups is None:
            return self._replace(groups=np.full(len(self.weights), _NO_GROUP))
        of_each_set = [as_numpy(names), self.groups]
        if self.groups.dtype == object or self.groups.dtype.kind != of_each_set[0].dtype.kind:
            of_each_set = [_group_texts(each) for each in of_each_set]
        distinct, indices = np.unique(np.concatenate(of_each_set), return_inverse=True)
        number_of_name = np.full(len(distinct), _NO_GROUP)
        number_of_name[indices[: len(numbers)]] = numbers
        return self._replace(groups=number_of_name[indices[len(numbers) :]])

    def for_fit_on(self, numbers: np.ndarray | None) -> TrainingRows:
        """Return the rows for a fit on the hold-out groups with these numbers. Call `with_group_numbers` first.

        The other hold-out groups will judge that fit, so their training rows get a weight of zero.
        """
        if numbers is None or self.groups is None:
            return self
        is_usable = (self.groups == _NO_GROUP) | np.isin(self.groups, numbers)
        return self._replace(weights=self.weights * is_usable)

    def with_label_matrix(self, names: np.ndarray) -> TrainingRows:
        """Return checked rows of many labels, with y as a matrix whose columns are the hold-out set's `names`."""
        classes = None if _unless_numbered(names) is None else names
        with _errors_in():
            _, matrix = check_label_matrix(self.y, as_multilabel(self.X), classes)
        return self._replace(y=matrix)


def _group_texts(names: np.ndarray) -> np.ndarray:
    """Return the names of groups as texts, so that 7, 7.0 and "7" are equal whichever type each set has."""
    texts = []
    for name in names.tolist():
        is_whole_float = isinstance(name, float | np.floating) and float(name).is_integer()
        texts.append(label_text(int(name) if is_whole_float else name))
    return np.array(texts)


def _are_groups_input_numbers(X: Activations) -> bool:
    """Tell whether the groups only count the texts or images of X, so that they mean nothing in another set."""
    if X.schema.task not in POSITION_TASKS or X.groups is None:
        return False
    return X.groups.dtype.kind in "iu" and np.array_equal(X.groups, X.row_ids)


def check_train(estimator: BaseEstimator, train: Train) -> TrainingRows:
    """Return the training rows, and refuse them unless they have the columns of the estimator's fit."""
    rows = TrainingRows.of(train)
    expected = estimator.schema_
    if not expected.block_sizes:
        raise ValueError("train= is for the probes, but X has no hidden layers to probe. Leave it out.")
    with _errors_in():
        X = check_activations(estimator, rows.X, reset=False, plain="block")
        if X.schema.n_logits != expected.n_logits:  # The schema's own check takes one logit for two.
            raise ValueError(f"X has {X.schema.n_logits} logit columns, but the hold-out set has {expected.n_logits}.")
    if X.schema.provenance.transformed_by != expected.provenance.transformed_by:
        made_by = expected.provenance.transformed_by or X.schema.provenance.transformed_by
        raise ValueError(
            f"Only one of X and train= has gone through {made_by}, as a Pipeline does not pass train= through its "
            "steps. Give the calibrator probes=make_pipeline(Blockwise(...), LinearProbes()), which transforms both."
        )
    return rows._replace(X=X)


def check_overlap(X: Activations, weights: np.ndarray, X_train: Activations) -> None:
    """Warn of hold-out rows that are also training rows. Refuse them if rounding hides them from the folds."""
    X = X[weights > 0]
    block_keys, row_keys = content_keys(X_train)
    _, distinct_rows = np.unique(block_keys, return_index=True)
    sketch = sketch_of(X_train, distinct_rows, len(np.unique(row_keys)))
    is_identical = np.isin(content_keys(X)[1], row_keys)
    n_shared, overlap = shared_rows(is_identical, [sketch], X)
    finding = f"{n_shared:,} of the {len(X):,} hold-out rows are also in {option('train')}"
    if n_shared - is_identical.sum() > tolerated_overlap(len(X)):
        raise ValueError(
            f"{finding}, where they are rounded otherwise, so the folds cannot keep them from their own probes. Use "
            "sets that have no rows in common."
        )
    if n_shared > tolerated_overlap(len(X)):
        warn(
            f"{finding}. They are kept from their own probes. But if the network was trained on them, they cannot "
            "show how confident it should be, so take them out of the hold-out set."
        )
    warn_of(overlap_note(overlap, "hold-out set", "training set"))


def warn_of_mismatched_labels(X: Activations, targets: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> None:
    """Warn if the network's predictions show that the labels of training rows are misnumbered or shuffled.

    `targets` holds the logit column of each row's label, and `labels` holds the label of each column.
    """
    rows = np.flatnonzero(weights)
    if len(rows) < _MIN_COMPARED_ROWS or X.schema.n_logits is None or not row_traits(X.schema.task).predicts_class:
        return
    rows = rows[spread_over(len(rows), _MAX_COMPARED_ROWS)]
    targets = targets[rows]
    logits = X.stored(None, rows)
    if X.schema.n_logits == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    predicted = logits.argmax(axis=1)

    accuracy = float(np.mean(predicted == targets))
    misnumbered = misnumbered_class(targets, predicted)
    if misnumbered is not None:
        column, predicted_column = misnumbered
        finding = f"puts most rows labelled {listing([labels[column]])} in column {predicted_column}, not {column}"
    elif is_near_chance(accuracy, len(labels), len(rows), standard_errors=3):
        finding = f"has an accuracy of {accuracy:.3f}, which is about that of guessing"
    else:
        return
    warn(
        f"In the probes' training set, the network {finding}. The probes may be learning wrong labels. Check that "
        "those labels are in the order of their rows, and that they number the classes as the network does."
    )


def join(
    X: Activations,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    train: TrainingRows,
    classes: ArrayLike | None,
) -> tuple[Activations, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return X, y, the weights and the groups of the hold-out rows followed by the checked training rows."""
    weights = check_weights(sample_weight, len(X))
    training_weights = train.weights
    if X.schema.task == "multilabel":
        names, labels = check_label_matrix(y, X, classes)
        class_names = _unless_numbered(names)
        training_labels = as_numpy(train.with_label_matrix(names).y)
    else:
        class_names = X.class_names or train.X.class_names
        labels, weights = leave_out_unknown(check_labels(y, len(X)), weights, X.schema)
        schema = replace(X.schema, class_names=class_names)
        training_labels, training_weights = _labels_like(labels, train, schema, classes)

    numbers = check_groups(groups, X)
    if numbers is not None:
        shared = as_numpy(train.with_group_numbers(X.groups if groups is None else groups, numbers).groups)
        own_groups = len(X) + np.arange(len(train.X))
        numbers = np.concatenate([numbers, np.where(shared == _NO_GROUP, own_groups, shared)])
    joined = _joined_rows(X, train.X, class_names)
    return joined, np.concatenate([labels, training_labels]), np.concatenate([weights, training_weights]), numbers


def _labels_like(
    labels: np.ndarray, train: TrainingRows, schema: Schema, classes: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training labels in the form of the hold-out `labels`, and weights without the rows of no class."""
    with _errors_in():
        given = check_labels(train.y, len(train.X))
        given, weights = leave_out_unknown(given, train.weights, train.X.schema, schema.provenance.unknown)
    if _form_of(given) == _form_of(labels) and not train.has_column_numbers:
        # Either set may lack a class, so the labels of both are matched to the columns together.
        with _errors_in(f"the hold-out set followed by the training set, whose rows start at {len(labels):,}"):
            schema.resolve_classes(np.concatenate([labels, given]), classes)
        return given, weights
    if schema.n_logits is None:
        raise ValueError(
            f"The labels are {_form_of(labels)} in y and {_form_of(given)} in train=, and there are no logits that "
            "could match them. Give both in one form."
        )
    column_labels, _ = schema.resolve_classes(labels, classes)
    with _errors_in():
        _, columns = schema.resolve_classes(given)
    return column_labels[columns], weights


def _form_of(labels: np.ndarray) -> str:
    """Return what a message calls labels of this type."""
    if labels.dtype == bool:
        return "truth values"
    return "numbers" if labels.dtype.kind in "iuf" else "names"


def _unless_numbered(names: np.ndarray) -> list[Label] | None:
    """Return the names of the logit columns as a list, or None if they are only the columns' numbers."""
    return None if names.tolist() == list(range(len(names))) else names.tolist()


@reusable
def _joined_rows(X: Activations, X_train: Activations, class_names: list[Label] | None) -> Activations:
    """Return a view of the rows of both sets. Inside `reusing`, every kind of probe gets the same object."""
    _refuse_non_finite(X)
    with _errors_in():
        _refuse_non_finite(X_train)
    schema = replace(X.schema, class_names=class_names)
    return Activations.from_store(_JoinedStore(schema, len(X) + len(X_train), X, X_train))


def _refuse_non_finite(X: Activations) -> None:
    """Refuse features in memory that are not finite. Extraction has checked those of a cache already."""
    if not isinstance(X.store, ArrayStore):
        return
    for block, size in X.schema.block_sizes.items():
        for rows in row_chunks(len(X), size):
            values = X.stored(block, rows)
            if not np.isfinite(values).all():
                X.refuse_non_finite(block, values, rows)


@dataclass
class _JoinedStore:
    """A `Store` of the rows of `first` followed by those of `second`, which reads from them only what is asked for."""

    schema: Schema
    n_rows: int
    first: Activations
    second: Activations

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.n_rows))
        is_first = rows < len(self.first)
        of_first = self.first.stored(block, rows[is_first], columns)
        of_second = self.second.stored(block, rows[~is_first] - len(self.first), columns)
        values = np.empty((len(rows), of_first.shape[1]), np.result_type(of_first, of_second))
        values[is_first] = of_first
        values[~is_first] = of_second
        return values

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        """Return "row_ids" as numbers that no two inputs share, even if both sets count theirs from zero."""
        if name != "row_ids":
            return None
        _, of_first = np.unique(self.first.row_ids, return_inverse=True)
        _, of_second = np.unique(self.second.row_ids, return_inverse=True)
        return np.concatenate([of_first, len(of_first) + of_second])[rows]


@contextmanager
def _errors_in(place: str = "the training set") -> Iterator[None]:
    """Begin the message of a ValueError with the rows that it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {place}: {error}") from None
