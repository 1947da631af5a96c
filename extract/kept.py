"""keep_classes: which of the network's logit columns a cache keeps, and what they are called there."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from extract.labels import LabelMap
from skprobe.files.labels import listed_labels
from skprobe.messages import listing
from skprobe.provenance import KeptClassesRecord

_OPTION = "--keep-classes (keep_classes=)"


class KeptClasses:
    """Some columns of the network, in its order."""

    def __init__(self, columns: Iterable[int], labels: LabelMap) -> None:
        self._labels = labels
        self._columns = sorted(columns)
        self._places = np.full(labels.n_classes, -1, "<i8")
        self._places[self._columns] = np.arange(len(self._columns))

    @property
    def is_all(self) -> bool:
        return len(self._columns) == self._labels.n_classes

    @property
    def n_classes(self) -> int:
        return len(self._columns)

    @property
    def class_names(self) -> list[Any] | None:
        """Without names, the kept columns go by their numbers in the network."""
        return self._labels.class_names if self.is_all else self._names_of(self._columns)

    def record(self) -> KeptClassesRecord | None:
        """What the provenance records. Keeping every column is the same as not choosing."""
        if self.is_all:
            return None
        labels = self._columns if self._labels.takes_numbers else self._names_of(self._columns)
        return {"columns": self._columns, "of": self._labels.n_classes, "labels": labels}

    def places(self, labels: np.ndarray) -> np.ndarray:
        """The place of each label among the kept columns."""
        columns = self._labels.columns(labels)
        places = self._places[columns]
        if (places < 0).any():
            outside = self._names_of(np.unique(columns[places < 0]).tolist())
            raise ValueError(
                f"The data has rows of classes that are not kept: {listing(outside, 50)}. Add those to {_OPTION}, "
                "or drop their rows."
            )
        return places

    def _names_of(self, columns: list[int]) -> list[Any]:
        names = self._labels.class_names
        return list(columns) if names is None else [names[column] for column in columns]


def columns_to_keep(wanted: Any, label_batches: Iterable[np.ndarray | None], labels: LabelMap) -> Iterable[int]:
    """`wanted` is the option. Only "present" reads `label_batches`."""
    if wanted is None:
        return range(labels.n_classes)
    if isinstance(wanted, str) and wanted == "present":
        return _present_columns(label_batches, labels)
    return _listed_columns(wanted, labels)


def _present_columns(label_batches: Iterable[np.ndarray | None], labels: LabelMap) -> list[int]:
    present: set[int] = set()
    for batch in label_batches:
        if batch is None:
            raise ValueError(
                f"{_OPTION} is 'present', but the data has rows without labels. List the classes to keep instead; "
                "for a calibrator, skprobe info shows that list."
            )
        present.update(labels.columns(batch).tolist())
    if len(present) < 2:
        raise ValueError(
            f"{_OPTION} is 'present', but the data has only one class, and a classifier needs at least two. "
            "List the classes to keep instead."
        )
    return list(present)


def _listed_columns(wanted: Sequence[Any] | str | os.PathLike[str], labels: LabelMap) -> list[int]:
    names = listed_labels(wanted)
    if names is None:
        raise ValueError(
            f"{_OPTION} must be 'present', at least two labels such as cat,dog, or a file with one a line. "
            f"{str(wanted)!r} is none of these."
        )
    if len(names) < 2:
        raise ValueError(f"{_OPTION} must list at least two classes, but it has {listing(names)}.")
    columns = labels.find(names)
    if unknown := [name for name, column in zip(names, columns, strict=True) if column < 0]:
        raise ValueError(
            f"{_OPTION} lists labels that match none of the {labels.n_classes:,} classes: {listing(unknown, 50)}. "
            f"{labels.describe_classes()}. Correct the list."
        )
    counts = Counter(columns)
    if repeated := [name for name, column in zip(names, columns, strict=True) if counts[column] > 1]:
        raise ValueError(f"{_OPTION} lists a class more than once: {listing(repeated, 50)}. Give each once.")
    return columns
