"""Chunks of consecutive rows, which convert a column to texts or numbers only when it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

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
    def take(self, indices: Sequence[int]) -> "RowChunk":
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

    def take(self, indices: Sequence[int]) -> "CellChunk":
        return CellChunk([self.split_rows[index] for index in indices])


class LineChunk(RowChunk):
    """Lines of text that each have `width` cells and no quotes, so that numpy can parse them as they are."""

    def __init__(self, lines: Sequence[int], raw_lines: list[str], delimiter: str, width: int) -> None:
        self.lines = lines
        self.width = width
        self._raw_lines = raw_lines
        self._delimiter = delimiter

    def texts(self, column: int) -> list[str]:
        # Labels and ids are usually first or last, and can be cut off without splitting the scores.
        if column == 0:
            return [text.partition(self._delimiter)[0].strip() for text in self._raw_lines]
        if column == self.width - 1:
            return [text.rpartition(self._delimiter)[2].strip() for text in self._raw_lines]
        return list(map(str.strip, self._all_cells[column :: self.width]))

    def take(self, indices: Sequence[int]) -> "LineChunk":
        lines = [self.lines[index] for index in indices]
        raw_lines = [self._raw_lines[index] for index in indices]
        return LineChunk(lines, raw_lines, self._delimiter, self.width)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        return np.loadtxt(self._raw_lines, delimiter=self._delimiter, usecols=columns, comments=None, ndmin=2)

    @property
    def split_rows(self) -> list[Row]:
        """The rows, with all their cells."""
        split = (list(map(str.strip, text.split(self._delimiter))) for text in self._raw_lines)
        return list(zip(self.lines, split, strict=True))

    @cached_property
    def _all_cells(self) -> list[str]:
        return self._delimiter.join(self._raw_lines).split(self._delimiter)


class RenumberedChunk(RowChunk):
    """Another chunk, of which only some columns count. Column `i` here is column `kept[i]` there."""

    def __init__(self, chunk: RowChunk, kept: Sequence[int]) -> None:
        self.lines = chunk.lines
        self._chunk = chunk
        self._kept = kept

    def texts(self, column: int) -> list[str]:
        return self._chunk.texts(self._kept[column])

    def take(self, indices: Sequence[int]) -> "RenumberedChunk":
        return RenumberedChunk(self._chunk.take(indices), self._kept)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        return self._chunk.numbers([self._kept[column] for column in columns])
