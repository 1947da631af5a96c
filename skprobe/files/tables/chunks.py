"""Chunks of consecutive rows, which convert a column to texts or numbers only when it is asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute, csv

# The number of the line on which a row starts, and the row's cells.
Row = tuple[int, list[str]]


def rows_per_chunk(n_columns: int) -> int:
    """Return how many rows a chunk should have, so that its numbers take at most 4 MB."""
    return max(1, min(2**13, 2**19 // max(n_columns, 1)))


class RowChunk(ABC):
    """Some rows of a table. `lines` has the number by which messages call each row."""

    lines: Sequence[int]

    def __len__(self) -> int:
        return len(self.lines)

    @abstractmethod
    def texts(self, column: int) -> list[str]:
        """Return the cells of one column. A missing value is an empty text."""

    @abstractmethod
    def take(self, indices: Sequence[int]) -> RowChunk:
        """Return a chunk of the rows at these indices."""

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """Parse some columns in bulk, into an array of shape (rows, columns).

        This raises a ValueError unless Python could read every cell as a float. A missing value may also become NaN.
        """
        by_column = np.array([self.texts(column) for column in columns], dtype=np.float64)
        return np.ascontiguousarray(by_column.T)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each row, with its cells in some columns."""
        by_column = [self.texts(column) for column in columns]
        for line, *cells in zip(self.lines, *by_column, strict=True):
            yield line, cells

    def filled_cells(self, columns: Iterable[int]) -> Iterator[tuple[int, Sequence[int], list[str]]]:
        """Yield each of some columns with its lines and its cells. Empty cells may be left out."""
        for column in columns:
            yield column, self.lines, self.texts(column)


class CellChunk(RowChunk):
    """Rows that are already split into cells. A row may be shorter than the others."""

    def __init__(self, rows: list[Row]) -> None:
        self.split_rows = rows
        self.lines = [line for line, _ in rows]

    def texts(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.split_rows]

    def take(self, indices: Sequence[int]) -> CellChunk:
        return CellChunk([self.split_rows[index] for index in indices])

    @property
    def n_bytes(self) -> int:
        """About how much memory the chunk takes. Python needs some 60 bytes for a text, besides its characters."""
        return sum(60 * (len(cells) + 2) + sum(map(len, cells)) for _, cells in self.split_rows)


class PlainChunk(RowChunk):
    """Lines of text that each have `width` cells and no quotes. Arrow splits them, and parses their numbers.

    Arrow gives exactly the numbers that Python's `float` and numpy.loadtxt give, in about a tenth of the time.
    """

    def __init__(self, lines: Sequence[int], cells: pyarrow.Table) -> None:
        self.lines = lines
        self.width = cells.num_columns
        self._cells = cells

    @classmethod
    def split(cls, block: str, lines: Sequence[int], delimiter: str) -> PlainChunk | None:
        """Split a block of text. Return None if a line is blank, or if the lines differ in their numbers of cells."""

        width = block.count(delimiter, 0, block.find("\n")) + 1
        names = list(map(str, range(width)))
        content = block.encode()
        try:
            cells = csv.read_csv(
                pyarrow.BufferReader(content),
                csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
                csv.ParseOptions(delimiter=delimiter, quote_char=False),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string()), check_utf8=False),
            )
        except ValueError:
            return None
        chunk = cls(lines, cells)
        if cells.num_rows != len(lines) or (width == 1 and chunk.find_first_cells([""])):
            return None
        return chunk

    def texts(self, column: int) -> list[str]:
        return list(map(str.strip, self._cells.column(column).to_numpy().tolist()))

    def take(self, indices: Sequence[int]) -> PlainChunk:
        lines = [self.lines[index] for index in indices]
        return PlainChunk(lines, self._cells.take(np.array(indices, np.int64)))

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:

        cells = pyarrow.chunked_array([part for column in columns for part in self._cells.column(column).chunks])
        by_column = cells.cast(pyarrow.float64()).to_numpy().reshape(len(columns), len(self))
        return by_column.T.copy()

    def find_first_cells(self, texts: list[str]) -> list[int]:
        """Return the indices of the rows whose first cell is one of these texts."""

        first_cells = compute.utf8_trim_whitespace(self._cells.column(0))
        is_found = compute.is_in(first_cells, value_set=pyarrow.array(texts))
        return np.flatnonzero(is_found.to_numpy()).tolist()

    @property
    def n_bytes(self) -> int:
        """About how much memory the chunk takes."""
        return self._cells.get_total_buffer_size()

    @property
    def split_rows(self) -> list[Row]:
        """The rows, with all their cells."""
        return list(self.rows(range(self.width)))


class RenumberedChunk(RowChunk):
    """Another chunk, of which only some columns count. Column `i` here is column `kept[i]` there."""

    def __init__(self, chunk: RowChunk, kept: Sequence[int]) -> None:
        self.lines = chunk.lines
        self._chunk = chunk
        self._kept = kept

    def texts(self, column: int) -> list[str]:
        return self._chunk.texts(self._kept[column])

    def take(self, indices: Sequence[int]) -> RenumberedChunk:
        return RenumberedChunk(self._chunk.take(indices), self._kept)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        return self._chunk.numbers([self._kept[column] for column in columns])
