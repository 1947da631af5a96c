"""Which class a label names, as people and programs write it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.files.numbers import whole_number
from skprobe.files.tables import folded, is_parquet, is_workbook, read_table
from skprobe.files.tables.text_file import TextFile
from skprobe.messages import listing

NAME_THEM = "name the class of every column, in order, with --classes (classes=)"

_HEADERS = ("class", "classes", "class name", "class names", "label", "labels", "name", "names")
_PADDING = re.compile(r"^[+-]?(0+)\d")


def label_key(text: str) -> str | int:
    """What all spellings of a label share."""
    number = whole_number(text)
    return folded(text) if number is None else number


class ClassIndex:
    """Finds a label's column by its class's name, else by an alias, else by the column's number."""

    def __init__(self, names: Sequence[str], n_classes: int, aliases: Sequence[Sequence[str]] = ()) -> None:
        self._names = names
        self._exact = {name: [column] for column, name in enumerate(names)}
        by_alias = _index((folded(alias), column) for column, each in enumerate(aliases) for alias in each)
        self._named = by_alias | _index((label_key(name), column) for column, name in enumerate(names))
        # Where classes are called by numbers, as stars 1 to 5 are, a number is a name and never a column.
        self.is_numbered = all(whole_number(name) in (None, column) for column, name in enumerate(names))
        numbers = {column: [column] for column in range(n_classes) if self.is_numbered}
        self._by_key = numbers | self._named

    def is_name(self, label: str) -> bool:
        return label_key(label) in self._named

    def candidates(self, label: str) -> list[int]:
        return self._exact.get(label) or self._by_key.get(label_key(label), [])

    def columns(self, labels: Sequence[str]) -> np.ndarray:
        """The column of each of some distinct labels, and -1 for one that names none."""
        found = {label: self.candidates(label) for label in labels}
        for label, columns in found.items():
            if len(columns) > 1:
                names = self._names or range(max(columns) + 1)
                choices = " or ".join(f"{names[column]!r} (column {column})" for column in columns)
                raise ValueError(f"The label {label!r} is ambiguous: it may be {choices}. Use that name or number.")
        _check_padding(found)
        return np.array([found[label][0] if found[label] else -1 for label in labels], np.intp)


def listed_labels(given: Sequence[Any] | str | os.PathLike[str]) -> list[Any] | None:
    """The labels in a sequence, in a file with one a line, or between commas. None if it is none of those."""
    if not isinstance(given, str | os.PathLike):
        return np.asarray(given).ravel().tolist()
    if os.path.isfile(path := os.path.expanduser(given)):
        return _listed_in(Path(path))
    if isinstance(given, str) and "," in given:
        return [name.strip() for name in given.split(",")]
    return None


def refuse_unlabelled(unmatched: Iterable[str], owner: str) -> None:
    """A negative number that names no class marks a row without a label. Made a class, it would shift the rest."""
    if marks := [label for label in unmatched if (whole_number(label) or 0) < 0]:
        raise ValueError(
            f"{owner} has rows labelled {listing(marks)}, which is no class: a negative number usually marks a row "
            "without a label. Drop those rows. If they do have a class, label them with its name or column number."
        )


def given_classes(classes: Sequence[Any] | str | os.PathLike[str], n_classes: int) -> list[Any]:
    """The name of every column, as --classes gives them."""
    names = listed_labels(classes)
    if names is None:
        raise FileNotFoundError(f"--classes {str(classes)!r} is neither a file of names nor a list such as cat,dog.")
    if len(names) != n_classes or len(set(names)) != n_classes or "" in names:
        raise ValueError(
            f"--classes (classes=) must name each of the {n_classes:,} classes once, but it has "
            f"{len(set(names)):,} different names among {len(names):,}: {listing(names)}."
        )
    return names


def sorted_classes(labels: Sequence[str], n_classes: int, owner: str) -> list[str]:
    """Exactly as many distinct labels as columns name them in sorted order, as scikit-learn numbers them."""
    refuse_unlabelled(labels, owner)
    spellings = {folded(label): label for label in sorted(labels, reverse=True)}
    names = [spellings[key] for key in sorted(spellings)]
    if len(names) != n_classes:
        raise ValueError(
            f"{owner} has {len(names):,} different labels ({listing(names, 50)}) for {n_classes:,} classes, and "
            f"nothing else names the classes. Correct the labels, or {NAME_THEM}."
        )
    if len(labels) == n_classes and names != sorted(names):
        raise ValueError(
            f"{owner} has the labels {listing(names)}, which sort in another order with their capitals and "
            f"underscores than without. To say which order the columns have, {NAME_THEM}."
        )
    return names


def _listed_in(path: Path) -> list[str]:
    """A line of a text file is one name, commas and all."""
    if not (is_workbook(path) or is_parquet(path)):
        return [line.strip() for line in TextFile(path, None).lines() if line.strip()]
    table = read_table(path, header=False)
    if len(table.header) > 1:
        raise ValueError(f"{path} has {len(table.header)} columns. Keep only the one of names, in the classes' order.")
    names = [cells[0] for _, cells in table.rows()]
    return names[1:] if names and is_workbook(path) and folded(names[0]) in _HEADERS else names


def _index(pairs: Iterable[tuple[str | int, int]]) -> dict[str | int, list[int]]:
    index = defaultdict(set)
    for key, column in pairs:
        index[key].add(column)
    return {key: sorted(columns) for key, columns in index.items()}


def _check_padding(found: dict[str, list[int]]) -> None:
    """`01` may be a padded 1, but not in data that has both."""
    first: dict[int, str] = {}
    for label, columns in found.items():
        if columns and whole_number(label) is not None:
            other = first.setdefault(columns[0], label)
            if _PADDING.findall(label) != _PADDING.findall(other):
                raise ValueError(
                    f"The labels {other!r} and {label!r} would be the same class. Write them alike, or {NAME_THEM}."
                )
