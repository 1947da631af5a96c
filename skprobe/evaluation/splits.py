"""The labelled sets of a comparison: checked, of one network, and apart from each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.calibrators.base import without_masked_labels
from skprobe.calibrators.class_prior import resolve_prior
from skprobe.calibrators.holdout import stray_rows
from skprobe.calibrators.uncalibrated import Uncalibrated
from skprobe.common.arrays import row_chunks
from skprobe.messages import listing, warn
from skprobe.rows.classes import resolve_classes
from skprobe.rows.folds import deal_folds, find_clusters
from skprobe.rows.identity import content_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.notes import Note
from skprobe.rows.sketches import Overlap, Sketch, overlap_note, shared_rows, sketch_of
from skprobe.rows.validation import check_activations, check_groups, check_labels

_OUTER_FOLDS = 5


@dataclass(frozen=True)
class Split:
    title: str
    X: Activations
    columns: np.ndarray
    groups: np.ndarray | None
    labels: np.ndarray | None  # Of the columns, if y or classes= named them.
    headers: list[str]  # Of a DataFrame of logits.
    near_copies: Note | None = None  # If there is one, `groups` ties them together.
    group_names: np.ndarray | None = None  # As the user gave them, or extraction recorded them.

    @classmethod
    def checked(cls, title: str, data: Any, classes: Any, groups: Any = None, like: Split | None = None) -> Split:
        if not (isinstance(data, tuple | list) and len(data) == 2):
            raise TypeError(f"The {title} must be a pair (X, y), as load_cache returns, not {type(data).__name__}.")
        try:
            checker = Uncalibrated()
            X = check_activations(checker, data[0], reset=True, plain="logits")
            headers = list(getattr(checker, "feature_names_in_", []))
            y = check_labels(data[1], len(X))
            if like is not None:
                like.X.schema.check(X.schema)
                if headers and like.headers and headers != like.headers:
                    raise ValueError(
                        f"X has the columns {listing(headers)}, but the {like.title} has {listing(like.headers)}. "
                        "Give both the same columns, in the same order."
                    )
                classes = like.labels if classes is None and y.dtype.kind in "USO" else classes
            labels, columns = resolve_classes(y, X.schema.n_classes, X.class_names, classes)
            named = classes is not None or y.dtype.kind in "USO"
            numbered = check_groups(groups, X)
            names = X.groups if groups is None else np.asarray(groups)
            return cls(title, X, columns, numbered, labels if named else None, headers, group_names=names)
        except ValueError as error:
            raise ValueError(f"In the {title}: {error}") from None

    def ready_to_score(self) -> Split:
        """Without the rows whose own label is masked, and with near copies as groups."""
        of_label = np.empty(len(self.X))
        for rows in row_chunks(len(self.X), self.X.schema.n_logits or 1):
            of_label[rows] = np.take_along_axis(self.X.shifted_logits(rows), self.columns[rows, None], axis=1)[:, 0]
        kept = without_masked_labels(of_label, np.ones(len(self.X))) > 0
        X = self.X if kept.all() else self.X[kept]
        groups = None if self.groups is None else self.groups[kept]
        groups, note = with_near_copies(X, np.ones(len(X)), groups, self.title)
        names = None if self.group_names is None else self.group_names[kept]
        return replace(self, X=X, columns=self.columns[kept], groups=groups, near_copies=note, group_names=names)

    @property
    def class_titles(self) -> list[Any]:
        """What the user calls each column."""
        if self.labels is not None:
            return self.labels.tolist()
        return self.X.class_names or list(range(self.X.schema.n_classes or 0))

    def frequencies_of(self, class_prior: Any) -> np.ndarray:
        """In the network's order."""
        labels = np.arange(self.X.schema.n_classes or 0) if self.labels is None else self.labels
        return resolve_prior(class_prior, labels, self.X.class_names)

    def weighted_to(self, frequencies: np.ndarray) -> np.ndarray:
        """A weight for each row, under which the classes have these frequencies."""
        weights = frequencies[self.columns] / np.bincount(self.columns)[self.columns]
        if not weights.any():
            raise ValueError(f"class_prior gives no frequency to any class of the {self.title}. Correct it.")
        return weights / weights.mean()

    @cached_property
    def sketch(self) -> Sketch | None:
        feature_keys, keys = self._content_keys
        return sketch_of(self.X, np.unique(feature_keys, return_index=True)[1], len(np.unique(keys)))

    @property
    def keys(self) -> np.ndarray:
        return self._content_keys[1]

    @cached_property
    def _content_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return content_keys(self.X)

    @cached_property
    def clusters(self) -> np.ndarray:
        """Copies of a row, and rows of a group, are one unit. Equal logits alone do not make a copy."""
        return find_clusters(self.keys if self.X.block_names else np.arange(len(self.X)), self.groups)

    def take(self, rows: np.ndarray | slice) -> tuple[Activations, np.ndarray, np.ndarray | None]:
        """X, each label's column, and the groups, of some rows."""
        return self.X[rows], self.columns[rows], None if self.groups is None else self.groups[rows]

    def check_apart(self, other: Split) -> Note | None:
        """Refuse more than a stray few of `other`'s rows in this set, and note near copies of them."""
        shared, found = self._shared_with(other.keys, other.sketch)
        allowed = stray_rows(min(len(self.X), len(other.X)))
        if not self.X.block_names:  # Rounded or saturated logits repeat by chance, as often as within one set.
            counts = np.unique(other.keys, return_counts=True)[1]
            by_chance = len(self.X) * counts[counts > 1].sum() / len(other.X)
            allowed += by_chance + 4 * np.sqrt(by_chance * (1 + 2 * len(self.X) / len(other.X)))
        message = f"{shared:,} of the {len(self.X):,} rows of the {self.title} are also in the {other.title}."
        if shared > allowed:
            raise ValueError(f"{message} That overlap would flatter the methods that memorise. Use separate rows.")
        if shared and self.X.block_names:
            warn(f"{message} So few are taken for duplicates in the data.")
        return overlap_note(found, self.title, other.title)

    def check_unseen(self, probes: Any) -> Note | None:
        """Refuse more than a stray few of the rows that frozen probes were trained on."""
        shared, found = self._shared_with(probes.training_keys_, probes.training_sketch_)
        if shared > stray_rows(min(len(self.X), len(probes.training_keys_))):
            raise ValueError(
                f"The frozen probes were trained on {shared:,} of the {len(self.X):,} rows of the {self.title}. "
                "That overlap would flatter them. Use separate rows."
            )
        return overlap_note(found, self.title, "probes' training set")

    def _shared_with(self, keys: np.ndarray, sketch: Sketch | None) -> tuple[int, Overlap]:
        return shared_rows(np.isin(self.keys, keys), [sketch], self.X)


@dataclass(frozen=True)
class Splits:
    holdout: Split
    tests: dict[str, Split]
    training: Split | None

    @classmethod
    def checked(cls, data: Any, *, train: Any, test: Any, groups: Any = None, classes: Any = None) -> Splits:
        """From the hold-out pair, and the arguments of `compare`."""
        holdout = Split.checked("hold-out set", data, classes, groups)
        if not isinstance(test, Mapping):
            test = {} if test is None else {"test": test}
        tests = {str(name): Split.checked(f"test set {name!r}", test[name], classes, like=holdout) for name in test}
        training = None if train is None else Split.checked("training set", train, classes, like=holdout)
        return cls(holdout.ready_to_score(), {name: split.ready_to_score() for name, split in tests.items()}, training)

    @property
    def scored(self) -> dict[str, Split]:
        return self.tests or {"cross-validation": self.holdout}

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """A mask of the hold-out rows that each fold scores. With a test set there are no folds."""
        if self.tests:
            return []
        rows = np.arange(len(self.holdout.X))
        fold_of = deal_folds(self.holdout.clusters, self.holdout.columns, rows, _OUTER_FOLDS, seed=0)
        if fold_of.max() == 0:
            raise ValueError(
                "The hold-out set is one row or one group, so it cannot be split. Give more, or a test set."
            )
        return [fold_of == fold for fold in range(fold_of.max() + 1)]

    def check_apart(self, frozen_probes: list[Any]) -> list[Note | None]:
        """Refuse sets that share rows, and give a note for those that share near copies."""
        notes = [split.check_apart(self.holdout) for split in self.tests.values()]
        for split in (self.holdout, *self.tests.values()):
            notes += [] if self.training is None else [split.check_apart(self.training)]
            notes += [split.check_unseen(probes) for probes in frozen_probes]
        return notes
