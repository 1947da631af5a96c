"""Turn the cells of a score table into arrays: of scores, of lists of scores, and of labels, ids or groups."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from skprobe.common.numbers import parse_number
from skprobe.files.tables import Table
from skprobe.files.tables.chunks import CellChunk, RowChunk
from skprobe.files.tables.survey import MAYBE_THOUSANDS
from skprobe.files.tables.table import MAX_NAME_LENGTH
from skprobe.messages import warn

_LIST = re.compile(r"(?:tensor\(|array\()?\[+(?P<items>[^\[\]]+)\]+(?:(?:,[^\[\]]*)?\))?")
_WRAPPED_NUMBER = re.compile(r"(?:np\.(?:float|int)\d+|tensor)\(([^(),]+)(?:,[^()]*)?\)")  # list(array) prints these.
_MAX_ARRAY_CHARACTERS = 2**26  # In an array of texts, each takes as much room as the longest.


class ScoreParser:
    """Parses the score columns of a table during one pass. With `list_length`, one column holds a list in each row."""

    def __init__(self, table: Table, columns: list[int], list_length: int | None = None) -> None:
        self._table = table
        self._columns = columns
        self._list_length = list_length
        self._separators: set[str] = set()

    def parse(self, chunk: RowChunk) -> NDArray[np.float64]:
        """Return the scores of a chunk, and refuse any cell that is not a number."""
        chunk, columns = self._with_one_score_a_cell(chunk)
        with suppress(ValueError):
            scores = chunk.numbers(columns)
            if not np.isnan(scores).any():
                self._note_separators({"."})
                return scores
        # Some cells have decimal commas or other formatting, or they are not numbers.
        by_column = [chunk.texts(column) for column in columns]
        self._note_separators(_separators_in(by_column))
        scores = np.column_stack([parse_numbers(cells) for cells in by_column])
        if np.isnan(scores).any():
            row, index = np.argwhere(np.isnan(scores))[0]
            name = self._table.header[self._columns[0 if self._list_length else index]]
            raise ValueError(
                f"{self._table.locate(chunk.lines[row])}: the column {name!r} holds {by_column[index][row][:60]!r}, "
                "not a number. Correct or remove that row. If that column is no class, name the score columns with "
                "--score-columns."
            )
        return scores

    def _with_one_score_a_cell(self, chunk: RowChunk) -> tuple[RowChunk, Sequence[int]]:
        if self._list_length is None:
            return chunk, self._columns
        return split_lists(self._table, chunk, self._columns[0], self._list_length), range(self._list_length)

    def _note_separators(self, separators: set[str]) -> None:
        was_mixed = len(self._separators) == 2
        self._separators |= separators
        if len(self._separators) == 2 and not was_mixed:
            self._check_mixed_separators()

    def _check_mixed_separators(self) -> None:
        """Refuse a cell such as "1,250" among scores that have both points and commas. This reads the table again."""
        separators: set[str] = set()
        ambiguous = None
        for chunk in self._table.chunks(self._columns):
            chunk, columns = self._with_one_score_a_cell(chunk)
            for line, cells in chunk.rows(columns):
                separators |= _separators_in([cells])
                match = None if ambiguous else MAYBE_THOUSANDS.search("\t".join(cells))
                if match:
                    ambiguous = f"{self._table.locate(line)}: {match[0]!r}"
                if ambiguous and len(separators) == 2:
                    raise ValueError(
                        f"{ambiguous} may be a fraction or thousands, because the scores mix points and commas. "
                        "Write them all with one decimal separator, and none for thousands."
                    )


def _separators_in(groups_of_cells: list[list[str]]) -> set[str]:
    text = "".join(map("".join, groups_of_cells))
    return {separator for separator in ".," if separator in text}


def parse_numbers(cells: list[str]) -> NDArray[np.float64]:
    """Return the value of each cell, however it is formatted, with NaN where a cell is not a number."""
    try:
        return np.array([cell.replace(",", ".") for cell in cells], np.float64)
    except ValueError:
        return np.array([parse_number(cell) for cell in cells], np.float64)


def check_thousands(table: Table, columns: list[int]) -> None:
    """Refuse logits such as "1,250", or warn of them, unless another such as "0,5" shows that they are fractions."""
    profiles = [table.survey.profiles[column] for column in columns]
    ambiguous = [profile.first_ambiguous for profile in profiles if profile.first_ambiguous]
    if not ambiguous or any(profile.has_clear_decimal for profile in profiles):
        return
    line, text = min(ambiguous, key=lambda cell: cell[0])
    largest_plain = max(profile.largest_plain for profile in profiles)
    cause = f"{table.locate(line)}: {text!r} may be a fraction or thousands, and no other score shows which."
    fix = "Write the scores with a decimal point, and no separator for thousands."
    if "," in text and largest_plain > 0:
        raise ValueError(f"{cause} {fix}")
    if "," in text or largest_plain >= 100:
        warn(f"{cause} It is read as a fraction. {fix}")


def list_items(cell: str) -> list[str] | None:
    """Return the items of a list of numbers, as JSON, Python, numpy or torch prints one, or None for any other cell."""
    match = _LIST.fullmatch(cell)
    if match is None:
        return None
    items = re.findall(r'[^\s,"]+', _WRAPPED_NUMBER.sub(r"\1", match["items"]))
    if not items or parse_number(items[0]) is None:
        return None
    return items


def split_lists(table: Table, chunk: RowChunk, column: int, length: int) -> CellChunk:
    """Return a chunk whose cells are the items of the lists in one column. Each list must have this length."""
    rows = []
    for line, cell in zip(chunk.lines, chunk.texts(column), strict=True):
        items = list_items(cell) or []
        if len(items) != length or "..." in items:
            raise ValueError(
                f"{table.locate(line)}: the column {table.header[column]!r} holds {cell[:60]!r}, not a whole list of "
                f"{length:,} numbers. Correct or remove that row."
            )
        rows.append((line, items))
    return CellChunk(rows)


def text_array(table: Table, chunk: RowChunk, column: int, role: str, n_rows: int) -> NDArray[np.str_]:
    """Return one column of a chunk as an array. `n_rows` is how many rows will be joined into one such array."""
    cells = chunk.texts(column)
    longest = max(cells, key=len)
    if len(longest) > MAX_NAME_LENGTH and (role == "label" or len(longest) * n_rows > _MAX_ARRAY_CHARACTERS):
        raise ValueError(
            f"{table.locate(chunk.lines[cells.index(longest)])}: the {role} is over the limit of "
            f"{MAX_NAME_LENGTH:,} characters. Shorten it, or close the quote that it opens."
        )
    return np.array(cells)


def filled_array(table: Table, chunk: RowChunk, column: int, role: str) -> NDArray[np.str_]:
    """Return a chunk's labels or groups as an array. An empty cell is refused, by an error that lists them all."""
    texts = text_array(table, chunk, column, role, table.survey.n_rows)
    if (texts == "").any():
        empty_lines = [line for line, [cell] in table.rows([column]) if not cell]
        raise ValueError(
            f"{table.path}: the column {table.header[column]!r} is empty on {table.list_lines(empty_lines)}. "
            "Fill or remove those rows."
        )
    return texts
