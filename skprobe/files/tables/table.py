"""The interface that every table has, whatever the format of its file."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from skprobe.files.tables.chunks import Row, RowChunk
from skprobe.files.tables.survey import Survey, Surveyor
from skprobe.labels.matching import normalised
from skprobe.messages import listing

MAX_CELL_LENGTH = 10_000_000  # In characters. "War and Peace" has a third of that.
MAX_NAME_LENGTH = 4096  # Every row's label, id, group or path is stored at the width of the longest.


class NamedColumns:
    """The names of a table's columns, or of the arrays in a file. A column is known by its index in `header`."""

    def __init__(self, path: Path, header: list[str]) -> None:
        self.path = path
        self.header = header

    def find(self, names: Iterable[str]) -> list[int]:
        """Return the columns that have any of these names, whatever their letter case, underscores and spaces."""
        found = {column for name in names for column in self._columns_by_name.get(normalised(name), ())}
        return sorted(found)

    def names(self, columns: Iterable[int]) -> list[str]:
        """Return the names of some columns."""
        return [self.header[column] for column in columns]

    @cached_property
    def normalised_header(self) -> list[str]:
        """The names in lower case, with single spaces in place of underscores."""
        return [normalised(name) for name in self.header]

    @cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        columns = defaultdict(list)
        for column, name in enumerate(self.normalised_header):
            columns[name].append(column)
        return columns


class Table(NamedColumns, ABC):
    """A table whose rows are read when they are asked for.

    Cells are as written, without the spaces around them. Empty rows are left out, and so are columns that have
    neither a name nor a value.
    """

    unit = "line"  # What messages call the position of a row.
    has_header = True
    n_repeated_headers = 0  # Files that were joined repeat their header, and those rows are left out.
    label_names: Mapping[int, list[str]] = {}  # For a column of class numbers, what 0, 1, ... stand for.
    index_columns: Sequence[int] = ()  # The columns that were the named index of a DataFrame.

    def __init__(self, path: Path, header: list[str], survey: Survey | None = None) -> None:
        super().__init__(path, header)
        self._survey = survey
        self._columns_to_survey: Sequence[int] = range(len(header))
        self._left_out_lines: frozenset[int] = frozenset()

    @abstractmethod
    def _read_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Yield all rows, in chunks that hold at least these columns."""

    def chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Read the file again, and yield its rows in chunks. Only these columns may be asked of the chunks."""
        for chunk in self._read_chunks(columns):
            if self._left_out_lines and not self._left_out_lines.isdisjoint(chunk.lines):
                kept = [index for index, line in enumerate(chunk.lines) if line not in self._left_out_lines]
                chunk = chunk.take(kept)
            if len(chunk):
                yield chunk

    def rows(self, columns: Sequence[int] | None = None) -> Iterator[Row]:
        """Yield each row, with its cells in some columns, or in all."""
        if columns is None:
            columns = range(len(self.header))
        for chunk in self.chunks(columns):
            yield from chunk.rows(columns)

    def columns(self, columns: Iterable[int]) -> tuple[list[int], dict[int, list[str]]]:
        """Return the line of each row, and the cells of some columns. No other column is converted or kept."""
        lines: list[int] = []
        cells: dict[int, list[str]] = {column: [] for column in columns}
        for chunk in self.chunks(list(cells)):
            lines += chunk.lines
            for column, texts in cells.items():
                texts += chunk.texts(column)
        return lines, cells

    def first_texts(self, columns: Sequence[int], n_rows: int) -> dict[int, list[str]]:
        """Return the first cells of some columns. A format with types leaves out those that cannot hold texts."""
        chunk = next(self.chunks(columns), None) if columns else None
        if chunk is None:
            return {}
        first = chunk.take(range(min(n_rows, len(chunk))))
        return {column: list(first.texts(column)) for column in columns}

    @property
    def survey(self) -> Survey:
        """The result of the first pass. A format that needs no checking, such as Parquet, makes it on first use."""
        if self._survey is None:
            self._survey = self._make_survey(self._columns_to_survey)
        return self._survey

    def survey_only(self, columns: Sequence[int]) -> None:
        """Say that only these columns are of interest, in case the survey is still to be made."""
        self._columns_to_survey = columns

    def without_rows(self, lines: Iterable[int]) -> Self:
        """Return this table without the rows on some lines."""
        left_out = self._left_out_lines.union(lines)
        if left_out == self._left_out_lines:
            return self
        table = copy.copy(self)
        table._left_out_lines = left_out
        table._survey = None
        return table

    def locate(self, line: int) -> str:
        """Return the start of a message about one row, as in "scores.csv, line 7"."""
        return f"{self.path}, {self.unit} {line}"

    def list_lines(self, lines: Sequence[int]) -> str:
        """Name some rows for a message, as in "line 7" and "lines 7, 9"."""
        ending = "" if len(lines) == 1 else "s"
        return f"{self.unit}{ending} {listing(lines)}"

    def _make_survey(self, columns: Sequence[int]) -> Survey:
        surveyor = Surveyor(with_profiles=True)
        for chunk in self.chunks(columns):
            surveyor.add(chunk, columns)
        return surveyor.finish(range(len(self.header)), columns)


def cell_too_long(path: Path, line: int, unit: str = "line") -> ValueError:
    """Return the error for a cell that is longer than the limit."""
    return ValueError(
        f"{path}, {unit} {line}: a cell is over the limit of {MAX_CELL_LENGTH:,} characters. "
        "Shorten it, or close the quote that it opens."
    )
