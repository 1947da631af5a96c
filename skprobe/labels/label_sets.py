"""Turn labels of which a row may have several into a matrix of 0, 1 and -1, whatever form they come in.

Estimators, score files and extraction all use `read_label_sets`. These rules decide where a form could mean two things:

- An array with two axes is a matrix. So are lists that all have an entry of 0, 1 or -1 for each label. Other lists of
  numbers hold the labels' column numbers.
- NaN, None, -1 and an empty cell in a label's own column are missing. An empty list, or an empty cell of names, means
  that no label applies.
- A cell is split into as few known names as possible, so a name may hold a separator.
- Labels between 0 and 1 are refused. So are missing labels without any 0, which is how a coding of -1 and +1 looks.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skprobe.common.arrays import as_numpy
from skprobe.labels.headers import counts_from
from skprobe.labels.label_cells import Listed, cell_text, number_in, split_cell, texts_in_list
from skprobe.labels.matching import ClassIndex, how_to_name_classes, label_key, label_text, whole_number
from skprobe.labels.named_columns import as_records, columns_by_name, header_and_values
from skprobe.labels.order import Label
from skprobe.labels.unknown import refuse_unknown_class
from skprobe.messages import counted, listing, option, warn

MISSING = -1  # The entry of a label that is not known for its row.


@dataclass(frozen=True)
class LabelSets:
    """The labels of some rows, and how they were read."""

    matrix: NDArray[np.int8]  # The shape is (n_rows, n_labels), with 1, 0 or MISSING, in the order of the logits.
    names: list[Label] | None  # The name of each column: as given, or else as the labels themselves show.
    form: str  # What the labels were, in words that can follow "The labels are".
    has_named_columns: bool = False  # Whether a header or the data's own list gave the names, and not sorting.
    is_reordered: bool = False  # Whether named columns came in another order than the logits have.

    def summary(self) -> str:
        """Return the form and the counts, for the block that says what was read."""
        n_positive = np.count_nonzero(self.matrix == 1)
        text = f"{self.form}; {n_positive / max(len(self.matrix), 1):.3g} a row on average"
        n_missing = np.count_nonzero(self.matrix == MISSING)
        if n_missing:
            text += f"; {n_missing:,} of {self.matrix.size:,} are missing, and left out"
        return text


def read_label_sets(
    labels: object,
    n_labels: int | None,
    names: Sequence[Label] | None = None,
    aliases: Sequence[Sequence[str]] = (),
    *,
    own_names: Sequence[Label] | None = None,
    unknown: Label | None = None,
    is_whole: bool = True,
    may_lack_columns: bool = False,
) -> LabelSets:
    """Read a matrix, named columns, lists of names or numbers, or cells such as "joy,love".

    `names` and `aliases` are those of the logit columns. Without names, the labels name the columns: by their header,
    or in sorted order. `n_labels` is None if there are no logits. `unknown` is a label, such as "No Finding", that
    marks a row to which none applies. `is_whole=False` is for one batch, which is too small to judge the coding by.
    `own_names` is the data's own list of labels, which its numbers and vectors follow, as those of a ClassLabel do.
    `may_lack_columns` drops the warning about labels that have no column.

    >>> read_label_sets(["joy,love", "", ["anger"]], 3, ["anger", "joy", "love"]).matrix.tolist()
    [[0, 1, 1], [0, 0, 0], [1, 0, 0]]
    """
    if n_labels is None and names is not None:
        n_labels = len(names)
    if unknown is not None and names is not None:
        refuse_unknown_class(unknown, names)
    reader = _Reader(n_labels, None if names is None else list(names), aliases, unknown, is_whole, may_lack_columns)
    if own_names is None or list(own_names) == reader.names:
        sets = reader.read(labels)
    else:
        in_own_order = replace(reader, n_labels=len(own_names), names=list(own_names), aliases=()).read(labels)
        sets = reader.read(as_records([label_text(name) for name in own_names], in_own_order.matrix.T))
        sets = replace(sets, form="numbered as in the data's own list of labels, which is matched by name")
    if is_whole:
        check_coding(sets.matrix)
    return sets


def check_coding(matrix: NDArray[np.int8]) -> None:
    """Refuse labels of which some are missing and none is 0. What looks missing then usually means "no"."""
    if (matrix == MISSING).any() and not (matrix == 0).any():
        raise ValueError(
            "No label is 0, and some are -1, NaN or empty, which mark a missing label. If those mean that the label "
            "does not apply, as in a coding of -1 and +1, replace them by 0."
        )


def are_entries(cells: Iterable[str]) -> bool:
    """Tell whether cells may be one label's column: some are 0 or 1, and all others are missing."""
    has_known = False
    for value in map(number_in, set(cells)):
        if value in (0, 1):
            has_known = True
        elif value is None or not (value == MISSING or np.isnan(value)):
            return False
    return has_known


def is_list(cell: object) -> bool:
    """Tell whether one row's labels are a list, a set or a vector, and not a single value."""
    return isinstance(cell, list | tuple | Set) or getattr(cell, "ndim", 0) > 0


@dataclass(frozen=True)
class _Reader:
    """Reads labels for one set of logit columns."""

    n_labels: int | None
    names: list[Label] | None
    aliases: Sequence[Sequence[str]]
    unknown: Label | None
    is_whole: bool
    may_lack_columns: bool

    def read(self, labels: object) -> LabelSets:
        """Return the labels in the order of the logit columns, from any of their forms."""
        columns = header_and_values(labels)
        if columns is not None:
            return self._from_columns(*columns)
        if sparse.issparse(labels):
            labels = sparse.coo_array(labels).toarray()
        if isinstance(labels, np.ma.MaskedArray):
            labels = np.ma.filled(labels.astype(float), np.nan)
        if not hasattr(labels, "shape"):
            if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
                raise ValueError(f"The labels must have an entry for each row, but they are {labels!r}.")
            return self._from_rows(list(labels))
        array = as_numpy(labels)
        if array.ndim not in (1, 2):
            raise ValueError(f"The labels must have the shape (n_rows, n_labels), but theirs is {array.shape}.")
        if array.ndim == 2 and array.dtype.kind in "biuf":
            return self._from_matrix(array)
        return self._from_rows(array.tolist())

    def _from_matrix(self, values: np.ndarray) -> LabelSets:
        """Read a matrix whose columns are in the order of the logits."""
        if self.n_labels not in (None, values.shape[1]):
            raise ValueError(
                f"The labels have {counted(values.shape[1], 'column')}, but there are {self.n_labels:,} logit columns. "
                "Give a column of 0 and 1 for each, in their order; or name the columns; or list each row's labels."
            )
        return LabelSets(_entries(values, self.names), self.names, "a matrix of 0 and 1, in the order of the logits")

    def _from_columns(self, header: list[str], values: np.ndarray) -> LabelSets:
        """Read a table. Its columns are matched by name if both they and the logit columns have names."""
        found = columns_by_name(header, self.names or (), self.aliases)
        if len(header) == 1 and not found and self.n_labels != 1:
            return self._from_rows(values[:, 0].tolist())
        if counts_from(header, 0) and len(found) < len(header):
            return self._from_matrix(values)
        if self.names is None and self.n_labels not in (None, len(header)):
            raise ValueError(
                f"The labels have {counted(len(header), 'column')}, {listing(header, 20)}, but there are "
                f"{self.n_labels:,} logit columns, which have no names. To match them, {how_to_name_classes()}."
            )
        if self.names is None:
            sets = replace(self, names=list(header))._from_matrix(values)
            return replace(sets, form="a column for each, taken to be in the logits' order", has_named_columns=True)
        if not found:
            cause = f"None of the labels' columns, {listing(header)}, is named as one of {listing(self.names)}."
            if len(header) != len(self.names):
                raise ValueError(f"{cause} Rename the columns, or {how_to_name_classes()}.")
            warn(f"{cause} They are taken to be in the same order. If they are not, rename them.")
            return self._from_matrix(values)
        return self._from_matched_columns(header, values, found)

    def _from_matched_columns(self, header: list[str], values: np.ndarray, found: dict[int, int]) -> LabelSets:
        """Read a table whose column i holds the logit column `found[i]`. A label without a column is missing."""
        assert self.names is not None
        matrix = np.full((len(values), len(self.names)), MISSING, np.int8)
        matrix[:, list(found.values())] = _entries(values[:, list(found)], [header[position] for position in found])
        form = "a column for each, matched by name"
        others = [name for position, name in enumerate(header) if position not in found]
        if others:
            warn(f"The columns {listing(others)} name none of the labels {listing(self.names)}, and are left out.")
        matched = set(found.values())
        absent = [name for column, name in enumerate(self.names) if column not in matched]
        if absent:
            form += f", but none for {listing(absent)}"
        if absent and not self.may_lack_columns:
            warn(
                f"There is no column for the labels {listing(absent)}, so they count as missing in every row. Add "
                f"their columns, or leave them out of the extraction with {option('keep_classes')}."
            )
        is_reordered = list(found.values()) != sorted(found.values())
        return LabelSets(matrix, self.names, form, is_reordered=is_reordered)

    def _from_rows(self, cells: list[object]) -> LabelSets:
        """Read an entry for each row: a list, a set, a dict, a text or one number."""
        if cells and all(isinstance(cell, Mapping) for cell in cells):
            records = [dict(cell) for cell in cells if isinstance(cell, Mapping)]
            keys = dict.fromkeys(key for record in records for key in record)
            return self.read({key: [record.get(key) for record in records] for key in keys})
        index = self._index()
        split = cache(lambda text: split_cell(text, index))
        rows = [texts_in_list(cell) if is_list(cell) else split(label_text(cell)) for cell in cells]
        if not any(isinstance(cell, Set) for cell in cells) and self._are_vectors(rows):
            width = max(len(row or ()) for row in rows)
            all_missing = ("",) * width
            return self._from_matrix(np.array([row or all_missing for row in rows], object))
        if self.is_whole and not any(map(is_list, cells)):
            self._check_cells(cells, rows)
        return self._from_lists(rows)

    def _are_vectors(self, rows: list[Listed]) -> bool:
        """Tell whether each row has a value for every label, and is not a list of the labels that apply."""
        distinct = {row for row in rows if row is not None}
        widths = {len(row) for row in distinct}
        if len(widths) != 1 or widths == {0}:
            return False
        texts = _texts_of(distinct)
        if self._has_word_name(texts):
            return False
        values = [number_in(text) for text in texts]
        if any(value is None or value > 1 for value in values):
            return False
        # Column numbers do not repeat in a row, so longer rows of 0 and 1 are vectors, if only of the wrong length.
        return self.n_labels is None or widths == {self.n_labels} or min(widths) > 2

    def _check_cells(self, cells: list[object], rows: list[Listed]) -> None:
        """Refuse or warn of single cells that usually mean something other than lists of labels."""
        texts = _texts_of(rows)
        are_single = all(row is None or len(row) <= 1 for row in rows)
        are_zero_or_one = bool(texts) and all(number_in(text) in (0, 1) for text in texts)
        if are_single and are_zero_or_one and not self._has_word_name(texts):
            raise ValueError(
                f"Each row has one label of {listing(sorted(texts))}, but there are {self.n_labels} independent logit "
                "columns. If that says whether one of the labels applies, give it in a column that is named after the "
                "label. If those are column numbers, write them as lists, such as [0] and [1]."
            )
        unlabelled = [label_text(cell) for cell, row in zip(cells, rows, strict=True) if row is None]
        n_null = sum(number_in(text) != MISSING for text in unlabelled)  # Only a -1 was surely meant as missing.
        if n_null and () not in rows:
            warn(
                f"The cell of labels is NaN or None in {counted(n_null)}, so all labels of those rows count as "
                "missing. pandas reads an empty cell so: if no label applies to those rows, use .fillna('')."
            )

    def _has_word_name(self, texts: set[str]) -> bool:
        """Tell whether one of the texts is the name of a label, and is not a number."""
        index = self._index()
        return any(index.is_name(text) and whole_number(text) is None for text in texts)

    def _from_lists(self, rows: list[Listed]) -> LabelSets:
        """Read the names or the column numbers that each row lists."""
        texts = sorted(text for text in _texts_of(rows) if text and not self._means_none(text))
        are_numbers = all(whole_number(text) is not None for text in texts)
        if self.names is None and not are_numbers:
            names = self._sorted_names(texts)
            return replace(self, names=names, n_labels=len(names))._from_lists(rows)
        if self.n_labels is None:
            n_labels = 1 + max((whole_number(text) or 0 for text in texts), default=0)
            return replace(self, n_labels=n_labels)._from_lists(rows)

        index = self._index()
        # A text such as "0010" is more likely a row of bits than the number 10.
        usable = [text for text in texts if index.is_name(text) or not re.fullmatch(r"0\d+", text)]
        columns = dict(zip(usable, index.columns(usable).tolist(), strict=True))
        unmatched = [text for text in texts if columns.get(text, -1) < 0]
        if unmatched:
            raise self._unmatched_error(unmatched, rows)
        matrix = np.zeros((len(rows), self.n_labels), np.int8)
        for number, row in enumerate(rows):
            if row is None:
                matrix[number] = MISSING
            elif are_numbers and len(set(row)) < len(row):
                raise ValueError(
                    f"Row {number}, counted from 0, has the labels {listing(row)}. Give a 0 or 1 for each of the "
                    f"{self.n_labels:,} labels, or the number of each label that applies, once."
                )
            else:
                matrix[number, [columns[text] for text in row if text in columns]] = 1

        are_names = any(index.is_name(text) for text in texts)
        form = "lists of names" if are_names else "lists of column numbers, counted from 0"
        if () in rows:
            form += f", which are empty in {counted(rows.count(()))}, where no label applies"
        return LabelSets(matrix, self.names, form)

    def _sorted_names(self, texts: list[str]) -> list[Label]:
        """Return the names in sorted order, which is that of scikit-learn's MultiLabelBinarizer.

        Spellings of one name, such as "Joy" and "joy", are one label, unless there is a logit column for each.
        """
        if self.n_labels != len(texts):
            texts = sorted({label_key(text): text for text in texts}.values())
        if self.n_labels not in (None, len(texts)):
            raise ValueError(
                f"The rows list {counted(len(texts), 'label')}, {listing(texts)}, but there are {self.n_labels:,} "
                f"logit columns, which have no names. To match them, {how_to_name_classes()}."
            )
        return list(texts)

    def _means_none(self, text: str) -> bool:
        """Tell whether a text is the label `unknown`, which marks a row to which no label applies."""
        return self.unknown is not None and label_key(text) == label_key(label_text(self.unknown))

    def _index(self) -> ClassIndex:
        """Return the index that finds a logit column by any spelling of its name, or by its number."""
        names = [label_text(name) for name in self.names or ()]
        return ClassIndex(names, self.n_labels or 0, self.aliases)

    def _unmatched_error(self, unmatched: list[str], rows: list[Listed]) -> ValueError:
        """Return the error for labels that match no logit column."""
        first = next(number for number, row in enumerate(rows) if unmatched[0] in (row or ()))
        known = f"The labels are {listing(self.names or ())}."
        if self.names is None:
            known = f"The columns have no names, and their numbers are 0 to {(self.n_labels or 0) - 1}."
        return ValueError(
            f"These labels match none of the {self.n_labels:,} logit columns: {listing(unmatched, 50)}, as in row "
            f"{first}, counted from 0. {known} Correct the labels, or {how_to_name_classes()}. If one means that no "
            f"label applies, leave those rows empty, or give it as {option('unknown')} when the rows are read."
        )


def _texts_of(rows: Iterable[Listed]) -> set[str]:
    """Return every text that some row lists."""
    return {text for row in rows for text in row or ()}


def _entries(values: np.ndarray, names: Sequence[Label] | None) -> NDArray[np.int8]:
    """Return a matrix of numbers, truth values or their texts as 1, 0 and MISSING. `names` are for messages."""
    numbers = values
    if values.dtype.kind not in "biuf":
        value_of = cache(number_in)
        parsed = [value_of(cell_text(cell)) for cell in values.ravel().tolist()]
        # A word becomes infinity, which is refused below.
        numbers = np.array([np.inf if value is None else value for value in parsed]).reshape(values.shape)
    is_empty = np.isnan(numbers)
    is_marked = numbers == MISSING
    is_valid = is_empty | is_marked | (numbers == 0) | (numbers == 1)
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        fix = "Give 1 where a label applies, 0 where it does not, and -1 or NaN where that is not known."
        if 0 < numbers[row, column] < 1:
            fix = "Soft labels are not supported: round them, as with labels >= 0.5."
        name = column if names is None else names[column]
        raise ValueError(
            f"The label {listing([name])} is {listing([values[row, column]])} in row {row}, counted from 0. {fix}"
        )
    if is_empty.any() and is_marked.any():
        warn(
            "Some labels are -1 and others are empty or NaN, and both count as missing. If they differ, as CheXpert's "
            "uncertain and unmentioned findings do, replace those that mean 'no' by 0, and those that mean 'yes' by 1."
        )
    matrix = (numbers == 1).astype(np.int8)
    matrix[is_empty | is_marked] = MISSING
    return matrix
