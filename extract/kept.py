"""The option `keep_classes`: which of the network's logit columns a cache keeps, and what they are called there."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from extract.labels import LabelMap
from skprobe.files.labels import LabelList, listed_labels
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS
from skprobe.messages import listing, option
from skprobe.provenance import KeptClassesRecord


class KeptClasses:
    """The logit columns that are kept, in the network's order. They are all of them if `keep_classes` is None.

    `label_batches` gives all the labels of the data. It is read only if `keep_classes` is "present".
    """

    label_format: tuple[list[int], str] = ([], "<i8")  # The shape and the type of one row's label in a cache.

    def __init__(
        self, label_map: LabelMap, keep_classes: LabelList | None, label_batches: Iterable[np.ndarray | None]
    ) -> None:
        self._label_map = label_map
        if keep_classes is None:
            self._columns = list(range(label_map.n_classes))
        elif isinstance(keep_classes, str) and keep_classes == "present":
            self._columns = sorted(_present_columns(label_batches, self._columns_in))
        else:
            self._columns = sorted(_listed_columns(keep_classes, label_map))
        # For each of the network's columns, its index among the kept ones, or -1 if it is dropped.
        self._indices = np.full(label_map.n_classes, -1, "<i8")
        self._indices[self._columns] = np.arange(len(self._columns))

    @property
    def n_classes(self) -> int:
        return len(self._columns)

    @property
    def class_names(self) -> list[Label] | None:
        """The names of the kept classes. If only some unnamed columns are kept, their numbers in the network serve."""
        return self._label_map.class_names if self._keeps_all else self._names_of(self._columns)

    def record(self) -> KeptClassesRecord | None:
        """Return what the provenance records. Keeping every column is recorded as if the option were not given."""
        if self._keeps_all:
            return None
        labels = self._columns if self._label_map.accepts_column_numbers else self._names_of(self._columns)
        return {"columns": self._columns, "of": self._label_map.n_classes, "labels": labels}

    def stored_labels(self, labels: np.ndarray) -> NDArray[np.int64]:
        """Return the index of each label's class among the kept columns, or -1 for a row of no class.

        This is the label that a cache stores.
        """
        columns = self._label_map.columns(labels)
        is_known = columns != NO_CLASS
        indices = np.where(is_known, self._indices[columns], NO_CLASS)
        is_dropped = is_known & (indices < 0)
        if is_dropped.any():
            dropped = self._names_of(np.unique(columns[is_dropped]).tolist())
            raise ValueError(
                f"The data has rows of classes that are not kept: {listing(dropped, 50)}. Add those classes to "
                f"{option('keep_classes')}, or drop their rows."
            )
        return indices

    def _columns_in(self, labels: np.ndarray) -> list[int]:
        return self._label_map.columns(labels).tolist()

    @property
    def _keeps_all(self) -> bool:
        return len(self._columns) == self._label_map.n_classes

    def _names_of(self, columns: list[int]) -> list[Label]:
        names = self._label_map.class_names
        return list(columns) if names is None else [names[column] for column in columns]


def _present_columns(
    label_batches: Iterable[np.ndarray | None], columns_in: Callable[[np.ndarray], list[int]]
) -> set[int]:
    """Return the columns of the classes that occur in the data."""
    present: set[int] = set()
    for batch in label_batches:
        if batch is None:
            raise ValueError(
                f"{option('keep_classes', 'present')} needs labels, but the data has rows without labels. List the "
                "classes to keep instead; for a calibrator, skprobe info shows that list."
            )
        present.update(columns_in(batch))
    present.discard(NO_CLASS)
    if len(present) < 2:
        raise ValueError(
            f"{option('keep_classes', 'present')} found only one class in the data, and a classifier needs at least "
            "two. List the classes to keep instead."
        )
    return present


def _listed_columns(keep_classes: LabelList, label_map: LabelMap) -> list[int]:
    """Return the columns of the classes that the option lists."""
    name = option("keep_classes")
    labels = listed_labels(keep_classes)
    if labels is None:
        raise ValueError(
            f"{name} must be 'present', at least two labels such as cat,dog, or a file with one label a line. "
            f"{str(keep_classes)!r} is none of these."
        )
    if len(labels) < 2:
        raise ValueError(f"{name} must list at least two classes, but it has {listing(labels)}.")
    columns = label_map.find(labels)
    unknown = [label for label, column in zip(labels, columns, strict=True) if column < 0]
    if unknown:
        raise ValueError(
            f"{name} lists labels that match none of the {label_map.n_classes:,} classes: {listing(unknown, 50)}. "
            f"{label_map.describe_classes()} Correct the list."
        )
    counts = Counter(columns)
    repeated = [label for label, column in zip(labels, columns, strict=True) if counts[column] > 1]
    if repeated:
        raise ValueError(f"{name} lists a class more than once: {listing(repeated, 50)}. Give each class once.")
    return columns
