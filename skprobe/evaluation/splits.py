"""The labelled sets of a comparison, checked to come from the same network and not to overlap."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.frozen import FrozenEstimator

from skprobe.activations import Activations
from skprobe.calibrators.base import without_masked_labels
from skprobe.calibrators.class_prior import ClassPrior, resolve_prior
from skprobe.calibrators.uncalibrated import Uncalibrated
from skprobe.common.arrays import as_numpy, row_chunks
from skprobe.decisions.threshold_rows import Observations, find_observations
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS, refuse_unknown_class, unknown_rows, warn_of_no_unknown_rows
from skprobe.messages import option, warn
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.probes.logits import network_scores
from skprobe.reading import Reading
from skprobe.rows.folds import deal_folds, find_clusters
from skprobe.rows.identity import content_keys, keys_of_inputs
from skprobe.rows.label_matrix import as_multilabel, check_label_matrix, has_many_labels, number_label_sets
from skprobe.rows.near_copies import (
    Overlap,
    Sketch,
    overlap_note,
    shared_rows,
    sketch_of,
    tolerated_overlap,
    with_near_copies,
)
from skprobe.rows.notes import Note
from skprobe.rows.traits import RowTraits, row_traits
from skprobe.rows.validation import check_activations, check_groups, check_labels

LabelledPair = tuple[Activations | ArrayLike, ArrayLike]  # (X, y), as the user gives it.

_N_FOLDS = 5


class Subset(NamedTuple):
    """Some rows of a `LabelledSet`, with only the fields that a fit needs."""

    X: Activations
    columns: np.ndarray
    groups: np.ndarray | None


class UnknownRows(NamedTuple):
    """The rows of a set that are of no class."""

    X: Activations
    group_names: np.ndarray | None


@dataclass(frozen=True)
class LabelledSet:
    """The hold-out set, the training set or a test set."""

    description: str  # What messages call it, as in "hold-out set".
    X: Activations
    columns: np.ndarray  # The logit column of each row's label.
    groups: np.ndarray | None  # Each row's group number. After `ready_to_score`, near copies share one too.
    group_names: np.ndarray | None  # Each row's group as the user gave it, or as extraction recorded it.
    labels: np.ndarray | None  # The label of each logit column, unless the labels are column numbers.
    groups_source: str | None = None  # Where the groups were read, as in "the column 'speaker'".
    unknown: UnknownRows | None = None  # These rows are in none of the fields above.
    near_copies_note: Note | None = None

    @classmethod
    def checked(
        cls,
        description: str,
        data: LabelledPair,
        classes: ArrayLike | None,
        groups: ArrayLike | None = None,
        like: LabelledSet | None = None,
        unknown: Label | None = None,
    ) -> LabelledSet:
        """Validate the user's pair (X, y). If `like` is given, X must have the same columns as that set."""
        _check_pair(description, data)
        try:
            X = check_activations(Uncalibrated(), data[0], reset=True, plain="logits")
            y = check_labels(data[1], len(X))
            group_numbers = check_groups(groups, X)
            group_names = X.groups if groups is None else as_numpy(groups)
            is_unknown = unknown_rows(y, X.schema, unknown)
            set_aside = None
            if is_unknown.any():
                if is_unknown.all():
                    raise ValueError("Every row is of no class. Add rows of the network's classes.")
                set_aside = UnknownRows(X[is_unknown], _select(group_names, is_unknown))
                X = X[~is_unknown]
                y = check_labels(y[~is_unknown], len(X))
                group_names = _select(group_names, ~is_unknown)
                group_numbers = check_groups(group_names, X)
            has_text_labels = _are_texts(y)
            if like is not None:
                like.X.schema.check(X.schema, labels=like.labels)
                if like.labels is not None and (classes is not None or has_text_labels == _are_texts(like.labels)):
                    classes = like.labels  # A header may have put them in another order than the option's.
            labels, columns = X.schema.resolve_classes(y, classes)
            are_column_numbers = classes is None and labels.tolist() == list(range(len(labels)))
            refuse_unknown_class(unknown, [*labels.tolist(), *(X.class_names or [])])
        except ValueError as error:
            raise ValueError(f"In the {description}: {error}") from None
        return cls(
            description,
            X,
            columns,
            groups=group_numbers,
            group_names=group_names,
            labels=None if are_column_numbers else labels,
            groups_source=_recorded_groups_source(X) if groups is None else option("groups"),
            unknown=set_aside,
        )

    def ready_to_score(self) -> LabelledSet:
        """Return this set without the rows whose label has a masked logit, and with near copies put in groups."""
        label_logits = np.empty(len(self.X))
        for rows in row_chunks(len(self.X), self.X.schema.n_logits or 1):
            logits = self.X.shifted_logits(rows)
            label_logits[rows] = logits[np.arange(len(logits)), self.columns[rows]]
        is_kept = without_masked_labels(label_logits, np.ones(len(self.X))) > 0
        X = self.X if is_kept.all() else self.X[is_kept]
        groups, note = with_near_copies(X, np.ones(len(X)), _select(self.groups, is_kept), self.description)
        return replace(
            self,
            X=X.without_header(),  # The methods are given column numbers as labels.
            columns=self.columns[is_kept],
            groups=groups,
            group_names=_select(self.group_names, is_kept),
            near_copies_note=note,
            unknown=None if self.unknown is None else self.unknown._replace(X=self.unknown.X.without_header()),
        )

    @property
    def class_names(self) -> list[object]:
        """What the user calls each logit column: its label, its name in X, or else its index."""
        if self.labels is not None:
            return self.labels.tolist()
        return list(self.X.class_names or range(self.X.schema.n_classes or 0))

    @property
    def strata(self) -> np.ndarray:
        """A number for each row, by which the folds are balanced."""
        return self.columns

    @property
    def traits(self) -> RowTraits:
        return row_traits(self.X.schema.task)

    @cached_property
    def n_inputs(self) -> int:
        """The number of texts or images that the rows come from. In other tasks, each row is an input."""
        return len(self.X) if self.traits.input is None else len(np.unique(self.X.row_ids))

    @cached_property
    def group_noun(self) -> str:
        """What a sentence calls one group: "text" or "image" if the groups are the inputs, and otherwise "group"."""
        if self.traits.input is None or (self.groups is not None and len(np.unique(self.groups)) != self.n_inputs):
            return "group"
        return self.traits.input

    @cached_property
    def clusters(self) -> np.ndarray:
        """Each row's cluster number. The copies of an input, and the rows of a group, are in the same cluster."""
        # Different inputs can have equal logits, so it takes hidden layers to recognise a copy.
        keys = self._row_keys if self.X.block_names else np.arange(len(self.X))
        return find_clusters(keys_of_inputs(self.X, keys), self.groups)

    @property
    def n_unknown(self) -> int:
        return 0 if self.unknown is None else len(self.unknown.X)

    @cached_property
    def observations(self) -> Observations:
        """Which rows a policy would take to belong together. The rows of no class come after the others."""
        parts: list[LabelledSet | UnknownRows] = [self] if self.unknown is None else [self, self.unknown]
        names = [part.group_names for part in parts if part.group_names is not None]
        groups = None
        if names:
            _, groups = np.unique(np.concatenate(names).astype(str), return_inverse=True)
        if not self.X.block_names:
            logits = np.concatenate([part.X.logits for part in parts])
            return find_observations(
                logits, np.pad(self.columns, (0, self.n_unknown), constant_values=NO_CLASS), groups
            )
        keys = self.clusters  # These already join near copies, which are slow to find.
        if self.unknown is not None:
            unknown_keys = find_clusters(content_keys(self.unknown.X)[1], None)
            keys = np.concatenate([keys, len(keys) + unknown_keys])
        units = np.arange(len(keys)) if groups is None else groups
        return Observations(units, find_clusters(keys, groups), has_groups=groups is not None)

    def take(self, rows: np.ndarray | slice) -> Subset:
        return Subset(self.X[rows], self.columns[rows], _select(self.groups, rows))

    def resolve_prior(self, class_prior: ClassPrior) -> np.ndarray:
        """Return the user's `class_prior` as frequencies in the order of the logit columns."""
        labels = np.arange(self.X.schema.n_classes or 0) if self.labels is None else self.labels
        return resolve_prior(class_prior, labels, self.X.class_names)

    def weights_for_prior(self, frequencies: np.ndarray) -> np.ndarray:
        """Return row weights with a mean of one, under which the classes have these frequencies."""
        weights = frequencies[self.columns] / np.bincount(self.columns)[self.columns]
        if not weights.any():
            raise ValueError(
                f"{option('class_prior')} gives a frequency of zero to every class in the {self.description}. Give at "
                "least one of them a positive frequency."
            )
        return weights / weights.mean()

    def check_overlap(self, other: LabelledSet) -> Note | None:
        """Refuse more than a stray few rows that are also in `other`, and return a note if there are near copies."""
        n_shared, overlap = self._shared_with(other._row_keys, other._sketch)
        n_allowed: float = tolerated_overlap(min(len(self.X), len(other.X)))
        if not self.X.block_names:
            n_allowed += self._most_matches_by_chance(other)
        finding = (
            f"{n_shared:,} of the {len(self.X):,} rows of the {self.description} are also in the {other.description}."
        )
        if n_shared > n_allowed:
            raise ValueError(
                f"{finding} That overlap would make methods that memorise rows look better than they are. Use sets "
                "that have no rows in common."
            )
        if n_shared and self.X.block_names:
            warn(f"{finding} So few are probably duplicates in the data, and they are kept.")
        return overlap_note(overlap, self.description, other.description)

    def check_unseen_by(self, probes: FrozenEstimator) -> Note | None:
        """Refuse more than a stray few rows that the probes were trained on, and return a note on near copies."""
        n_shared, overlap = self._shared_with(probes.training_keys_, probes.training_sketch_)
        if n_shared > tolerated_overlap(min(len(self.X), len(probes.training_keys_))):
            raise ValueError(
                f"The frozen probes were trained on {n_shared:,} of the {len(self.X):,} rows of the "
                f"{self.description}. That overlap would make them look better than they are. Use other rows."
            )
        return overlap_note(overlap, self.description, "probes' training set")

    def _most_matches_by_chance(self, other: LabelledSet) -> float:
        """Return how many rows may match one of `other` by chance: the mean plus four standard deviations.

        Rounded or saturated logits repeat by chance, about as often between two sets as within one.
        """
        _, counts = np.unique(other._row_keys, return_counts=True)
        n_repeated = counts[counts > 1].sum()
        mean = len(self.X) * n_repeated / len(other.X)
        variance = mean * (1 + 2 * len(self.X) / len(other.X))
        return mean + 4 * np.sqrt(variance)

    def _shared_with(self, keys: np.ndarray, sketch: Sketch | None) -> tuple[int, Overlap]:
        """Count this set's rows that are in another set, which is known by its hashes and its sketch."""
        return shared_rows(np.isin(self._row_keys, keys), [sketch], self.X)

    @cached_property
    def _content_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return content_keys(self.X)

    @property
    def _row_keys(self) -> np.ndarray:
        """A hash of each whole row."""
        return self._content_keys[1]

    @cached_property
    def _sketch(self) -> Sketch | None:
        """A small projection of the distinct rows, by which their near copies in other sets are found."""
        feature_keys, row_keys = self._content_keys
        _, distinct_rows = np.unique(feature_keys, return_index=True)
        return sketch_of(self.X, distinct_rows, len(np.unique(row_keys)))


class MultiLabelSet(LabelledSet):
    """A set whose rows have many labels each. `columns` has the shape (n_rows, n_labels), and holds 0, 1 and -1."""

    @classmethod
    def checked(
        cls,
        description: str,
        data: LabelledPair,
        classes: ArrayLike | None,
        groups: ArrayLike | None = None,
        like: LabelledSet | None = None,
        unknown: Label | None = None,
    ) -> LabelledSet:
        """Validate the user's pair (X, y), and leave out the rows whose labels are all missing."""
        _check_pair(description, data)
        try:
            X = as_multilabel(check_activations(MultiLabelCalibrator(), data[0], reset=True, plain="logits"))
            network_scores(X)  # This refuses logits that are not finite.
            if like is not None:
                like.X.schema.check(X.schema, labels=like.labels)
                classes = like.labels
            labels, matrix = check_label_matrix(data[1], X, classes, unknown)
            group_numbers = check_groups(groups, X)
        except ValueError as error:
            raise ValueError(f"In the {description}: {error}") from None
        kept_rows = np.flatnonzero((matrix >= 0).any(axis=1))
        return cls(
            description,
            X[kept_rows],
            matrix[kept_rows],
            groups=_select(group_numbers, kept_rows),
            group_names=_select(X.groups if groups is None else as_numpy(groups), kept_rows),
            labels=None if labels.tolist() == list(range(len(labels))) else labels,
            groups_source=_recorded_groups_source(X) if groups is None else option("groups"),
        )

    def ready_to_score(self) -> LabelledSet:
        """Return this set with near copies put in groups."""
        groups, note = with_near_copies(self.X, np.ones(len(self.X)), self.groups, self.description)
        return replace(self, X=self.X.without_header(), groups=groups, near_copies_note=note)

    @property
    def class_names(self) -> list[object]:
        """The name of each label, or else its index."""
        return list(range(self.columns.shape[1])) if self.labels is None else self.labels.tolist()

    @property
    def strata(self) -> np.ndarray:
        """A number for each row that spreads the rare labels over the folds."""
        return number_label_sets(self.columns, np.ones(len(self.X)))

    @cached_property
    def observations(self) -> Observations:
        """Which rows belong together."""
        units = np.arange(len(self.X)) if self.groups is None else self.groups
        return Observations(units, self.clusters, has_groups=self.group_names is not None)


@dataclass(frozen=True)
class ComparisonSets:
    """All the labelled sets of one comparison. `tests` may be empty."""

    holdout: LabelledSet
    tests: dict[str, LabelledSet]
    training: LabelledSet | None

    @classmethod
    def checked(
        cls,
        data: LabelledPair,
        *,
        train: LabelledPair | None,
        test: LabelledPair | Mapping[str, LabelledPair] | None,
        groups: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        unknown: Label | None = None,
    ) -> ComparisonSets:
        """Validate the hold-out pair `data` and the other arguments, which are those of `compare`."""
        _check_pair("hold-out set", data)
        kind = MultiLabelSet if has_many_labels(*data) else LabelledSet
        holdout = kind.checked("hold-out set", data, classes, groups, unknown=unknown)
        if test is None:
            test = {}
        elif not isinstance(test, Mapping):
            test = {"test": test}
        tests = {
            str(name): kind.checked(f"test set {name!r}", pair, classes, like=holdout, unknown=unknown)
            for name, pair in test.items()
        }
        training = None
        if train is not None:
            training = kind.checked("training set", train, classes, like=holdout, unknown=unknown)
            training = replace(training, X=training.X.without_header())
        has_unknown_rows = any(each.n_unknown for each in (holdout, *tests.values()))
        if kind is LabelledSet and unknown is not None and not has_unknown_rows:
            warn_of_no_unknown_rows(unknown)
        return cls(holdout.ready_to_score(), {name: each.ready_to_score() for name, each in tests.items()}, training)

    @property
    def scored(self) -> dict[str, LabelledSet]:
        """The sets that the methods are scored on, by name: the test sets, or else the hold-out set."""
        return self.tests or {"cross-validation": self.holdout}

    @property
    def first_scored(self) -> LabelledSet:
        """The set that decides the verdict and the recommendation."""
        return next(iter(self.scored.values()))

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """For each fold, a mask of the hold-out rows that it scores. With a test set there are no folds."""
        if self.tests:
            return []
        rows = np.arange(len(self.holdout.X))
        fold_of_row = deal_folds(self.holdout.clusters, self.holdout.strata, rows, _N_FOLDS, seed=0)
        n_folds = fold_of_row.max() + 1
        if n_folds == 1:
            row, group = self.holdout.traits.row, self.holdout.group_noun
            raise ValueError(
                f"The hold-out set is one {row} or one {group}, so it cannot be split for cross-validation. Add other "
                f"{row}s or {group}s, or give a test set with {option('test')}."
            )
        return [fold_of_row == fold for fold in range(n_folds)]

    def check_overlap(self, frozen_probes: list[FrozenEstimator]) -> list[Note | None]:
        """Refuse sets that share rows with each other or with the probes' training sets, and note near copies."""
        notes = [test.check_overlap(self.holdout) for test in self.tests.values()]
        for labelled in (self.holdout, *self.tests.values()):
            if self.training is not None:
                notes.append(labelled.check_overlap(self.training))
            notes.extend(labelled.check_unseen_by(probes) for probes in frozen_probes)
        return notes


def _check_pair(description: str, data: object) -> None:
    if not isinstance(data, tuple | list):
        raise TypeError(f"The {description} must be a pair (X, y), as load_cache returns, not {type(data).__name__}.")
    if len(data) != 2:
        raise TypeError(
            f"The {description} must be a pair (X, y), but its length is {len(data)}. A comparison takes no sample "
            "weights, and reads this set's groups from X, so record them in its extraction."
        )


def _recorded_groups_source(X: Activations) -> str | None:
    """Return the words for the part of the user's data that the groups of X were read from, if that is recorded."""
    reading = Reading.from_provenance(X.schema.provenance)
    if reading is None or "groups" not in reading.used:
        return None
    return str(reading.used["groups"])


def _are_texts(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "USO"


def _select(values: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if values is None else values[rows]
