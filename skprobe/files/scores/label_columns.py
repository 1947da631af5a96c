"""Read the labels of a table: from one column of names or numbers, from one-hot columns, or from one-hot lists."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from skprobe.common.numbers import parse_number
from skprobe.files.scores.cells import filled_array, list_items, split_lists
from skprobe.files.tables import Table
from skprobe.files.tables.chunks import RowChunk
from skprobe.labels.headers import class_names_in, without_label_affix
from skprobe.labels.matching import label_key, truth_value
from skprobe.messages import listing


class LabelColumns:
    """The labels in some columns of a table. Several columns are one-hot. `score_names` name the score columns."""

    def __init__(self, table: Table, columns: list[int], score_names: list[str] | None = None) -> None:
        self._table = table
        self._columns = columns
        classes = {label_key(name) for name in class_names_in(score_names or [])}
        self._one_hot_names = _one_hot_names(table.names(columns), classes) if len(columns) > 1 else None
        self._list_length = None
        if len(columns) == 1 and table.survey.first_row is not None:
            items = list_items(table.survey.first_row[1][columns[0]])
            if items is not None and is_one_hot(items):
                self._list_length = len(items)
        # The numbers of a ClassLabel stand for its names, in whatever order the score columns have those names.
        declared = table.label_names.get(columns[0], [])
        self._declared_names = {}
        if {label_key(name) for name in declared} == classes:
            self._declared_names = {str(number): name for number, name in enumerate(declared)}

    def read(self, chunk: RowChunk) -> np.ndarray:
        """Return the label of each row of a chunk, as a text or as the number of a column."""
        if len(self._columns) > 1:
            numbers = self._hot_indices(chunk, self._columns)
            return numbers if self._one_hot_names is None else np.array(self._one_hot_names)[numbers]
        [column] = self._columns
        if self._list_length is not None:
            items = split_lists(self._table, chunk, column, self._list_length)
            return self._hot_indices(items, range(self._list_length))
        labels = filled_array(self._table, chunk, column, "label")
        if self._declared_names:
            return np.array([self._declared_names.get(label, label) for label in labels.tolist()])
        return labels

    def _hot_indices(self, chunk: RowChunk, columns: Sequence[int]) -> NDArray[np.intp]:
        bits = np.column_stack([_parse_bits(chunk.texts(column)) for column in columns])
        is_valid = np.isin(bits, (0, 1)).all(axis=1) & (bits.sum(axis=1) == 1)
        if not is_valid.all():
            raise ValueError(
                f"{self._table.locate(chunk.lines[int(is_valid.argmin())])}: the one-hot labels "
                f"{listing(self._table.names(self._columns))} must hold one 1 and otherwise 0s. "
                "Give each row one class, or pass --task multilabel if it may have several."
            )
        return bits.argmax(axis=1)


def parse_bit(cell: str) -> float | None:
    """Return the number in a cell. pandas writes one-hot columns as True and False, which count as 1 and 0."""
    value = truth_value(cell) if len(cell) <= len("false") else None
    return parse_number(cell) if value is None else value


def is_one_hot(cells: list[str]) -> bool:
    """Tell whether there are several cells, of which one is 1 and the others are 0."""
    bits = [parse_bit(cell) for cell in cells]
    return len(bits) > 1 and bits.count(1) == 1 and bits.count(0) == len(bits) - 1


def _parse_bits(cells: list[str]) -> NDArray[np.float64]:
    values = {cell: parse_bit(cell) for cell in set(cells)}
    return np.array([values[cell] for cell in cells], np.float64)


def _one_hot_names(names: list[str], classes: set[str | int]) -> list[str] | None:
    """Return the class that each one-hot column names, or None if the columns are only in the classes' order."""
    without_affix = [without_label_affix(name) for name in names]
    last_words = [name.rpartition("_")[2] for name in names]
    for spellings in (names, without_affix, last_words):
        if set(map(label_key, spellings)) == classes:
            return spellings
    keys = set(map(label_key, without_affix))
    if keys == set(range(len(names))):
        return without_affix
    if keys & classes and all(isinstance(key, str) for key in classes):
        return without_affix  # Some names differ from the scores', and matching the labels will report those.
    return None
