"""Find the table in a grid of cells, as a CSV file or a sheet holds one: below any title, and without what is empty."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from skprobe.common.numbers import parse_number
from skprobe.files.tables.chunks import CellChunk, PlainChunk, RenumberedChunk, Row, RowChunk
from skprobe.files.tables.survey import Survey, Surveyor
from skprobe.files.tables.table import MAX_NAME_LENGTH, Table
from skprobe.labels.matching import normalised
from skprobe.messages import warn

GridChunk = CellChunk | PlainChunk
# Whether the first row is a header, or a function that tells that from the row's cells.
HeaderChoice = bool | Callable[[list[str]], bool]

# A grid with more cells than this is refused if its file stores fewer than one in `MAX_SPARSITY` of them.
MAX_SPARSE_CELLS = 5_000_000
MAX_SPARSITY = 100

_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class GridOptions:
    """The arguments of `read_table` that say how to find the table. The `expected` names are normalised."""

    expected: frozenset[str]
    header: HeaderChoice
    numeric: bool
    max_kept_bytes: int


class Grid(ABC):
    """The rows of cells in a file, with any title, header and empty rows still among them."""

    path: Path
    unit = "line"
    min_width = 0  # A table without a header has at least this many columns, even if its first row is shorter.

    @abstractmethod
    def chunks(self, has_header: bool) -> Iterator[GridChunk]:
        """Yield all rows."""

    @abstractmethod
    def wide_row_fix(self) -> str:
        """Return what the user should do about a row that has more cells than the header."""

    def check_size(self, columns: Sequence[int]) -> None:  # noqa: B027
        """Refuse to read these columns, if their texts would be far larger than the file."""

    def sample(self, has_header: bool = True) -> list[Row]:
        """Return the first rows that are not empty."""
        rows = (row for chunk in self.chunks(has_header) for row in chunk.split_rows if any(row[1]))
        return list(islice(rows, _SAMPLE_ROWS))


@dataclass(frozen=True)
class _TableStart:
    """The header of a table, or its first row if it has no header."""

    line: int
    cells: list[str]
    is_header: bool


class GridTable(Table):
    """The table in a grid. Its columns are the grid's columns `kept`."""

    def __init__(self, grid: Grid, start: _TableStart, kept: list[int], survey: Survey) -> None:
        if start.is_header:
            header = [start.cells[column] for column in kept]
        else:
            header = [str(number) for number in range(1, len(kept) + 1)]
        super().__init__(grid.path, header, survey)
        self.unit = grid.unit
        self.has_header = start.is_header
        self._grid = grid
        self._start = start
        self._kept = kept
        self.chunks_in_memory: list[GridChunk] = []  # Either all the rows, or none.

    def _read_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        self._grid.check_size([self._kept[column] for column in columns])
        for chunk in self.chunks_in_memory or _Body(self._grid, self._start).chunks():
            yield RenumberedChunk(chunk, self._kept)


def find_table(grid: Grid, options: GridOptions) -> Table:
    """Check every row of a grid, and return the table in it."""
    has_header = options.header is not False
    sample = grid.sample(has_header)
    if not sample:
        raise ValueError(f"{grid.path} is empty. Check the path.")
    n_title_rows = count_title_rows(sample, options.expected)
    line, cells = sample[n_title_rows]
    if callable(options.header) and not options.header(cells):
        return find_table(grid, replace(options, expected=frozenset(), header=False))
    start = _TableStart(line, cells, has_header)

    body = _Body(grid, start)
    surveyor = Surveyor(with_profiles=options.numeric)
    chunks_in_memory: list[GridChunk] = []
    room = options.max_kept_bytes
    for chunk in body.chunks():
        surveyor.add(chunk, body.used_columns)
        if room > 0:
            room -= chunk.n_bytes
            chunks_in_memory.append(chunk)
        else:
            chunks_in_memory.clear()
    kept = sorted(body.used_columns)
    table = GridTable(grid, start, kept, surveyor.finish(kept))
    table.n_repeated_headers = body.n_repeated_headers
    table.chunks_in_memory = chunks_in_memory

    if body.inner_empty_lines:  # pandas writes a row of missing values so.
        warn(f"{grid.path}: every cell is empty on {table.list_lines(body.inner_empty_lines)}, so it is left out.")
    if any(_may_be_data(title, cells) for _, title in sample[:n_title_rows]):
        role = "header" if has_header else "first row"
        warn(f"{grid.path}: {grid.unit} {line} is taken as the {role}, and what is above it as a title.")
    return table


class _Body:
    """One pass over the rows of data in a grid, which checks them and notes what it leaves out."""

    def __init__(self, grid: Grid, start: _TableStart) -> None:
        self.used_columns = {column for column, cell in enumerate(start.cells) if cell}
        self.n_repeated_headers = 0
        self.inner_empty_lines: list[int] = []
        self._grid = grid
        self._start = start
        self._first_line = start.line + 1 if start.is_header else start.line
        # A trailing delimiter on the header must not make room for a cell that a stray delimiter has split.
        self._width = max(self.used_columns) + 1 if start.is_header else max(len(start.cells), grid.min_width)
        self._trailing_empty_lines: list[int] = []
        self._n_rows = 0
        self._n_stored_cells = 0

    def chunks(self) -> Iterator[GridChunk]:
        """Yield the rows of data."""
        for chunk in self._grid.chunks(self._start.is_header):
            if isinstance(chunk, PlainChunk) and self._holds_only_data(chunk):
                self._note_lines(chunk)
            else:
                chunk = CellChunk(self._data_rows(chunk.split_rows))
            self._n_rows += len(chunk)
            check_sparsity(self._grid.path, self._n_rows * len(self.used_columns), self._n_stored_cells)
            if len(chunk):
                yield chunk

    def _holds_only_data(self, chunk: PlainChunk) -> bool:
        """Tell whether every line is a sound row of data, without splitting all the lines."""
        if chunk.lines[0] < self._first_line or chunk.width < self._width:
            return False
        if any(any(chunk.texts(column)) for column in range(self._width, chunk.width)):
            return False
        # An empty row and a repeated header both show in their first cell.
        suspects = chunk.find_first_cells(["", self._start.cells[0]])
        rows = chunk.take(suspects).split_rows if suspects else []
        return all(any(cells) and not self._repeats_header(cells) for _, cells in rows)

    def _note_lines(self, chunk: PlainChunk) -> None:
        self._note_row_of_data()
        self._n_stored_cells += len(chunk) * chunk.width
        unused = set(range(self._width)) - self.used_columns
        self.used_columns.update(column for column in unused if any(chunk.texts(column)))

    def _data_rows(self, rows: list[Row]) -> list[Row]:
        kept = []
        for line, cells in rows:
            if line < self._first_line:
                continue
            if not any(cells):
                self._trailing_empty_lines.append(line)
                continue
            if self._repeats_header(cells):
                self.n_repeated_headers += 1
                continue
            if any(cells[self._width :]):
                unit = self._grid.unit
                raise ValueError(
                    f"{self._grid.path}, {unit} {line}: it has {len(cells):,} cells, but {unit} {self._start.line} has "
                    f"{self._width:,}. {self._grid.wide_row_fix()}"
                )
            if len(self.used_columns) < self._width:
                self.used_columns.update(column for column, cell in enumerate(cells) if cell)
            self._note_row_of_data()
            self._n_stored_cells += len(cells)
            kept.append((line, cells))
        return kept

    def _note_row_of_data(self) -> None:
        """Note that the empty rows so far lie inside the table, and not below it."""
        if self._trailing_empty_lines:
            self.inner_empty_lines += self._trailing_empty_lines
            self._trailing_empty_lines = []

    def _repeats_header(self, cells: list[str]) -> bool:
        return self._start.is_header and len(cells) > 1 and cells == self._start.cells


def check_sparsity(path: Path, n_cells: int, n_stored_cells: int) -> None:
    """Refuse a grid that is far larger than what its file stores, since reading it would take very long."""
    if n_cells > MAX_SPARSE_CELLS and n_cells > MAX_SPARSITY * n_stored_cells:
        raise ValueError(
            f"{path} is nearly all empty cells. The limit is {MAX_SPARSE_CELLS:,} cells, or {MAX_SPARSITY} for each "
            "that is filled if that is more. Delete the columns that are not part of the table."
        )


def count_title_rows(sample: list[Row], expected: Collection[str]) -> int:
    """Return how many rows of the sample are above the table.

    The table starts at the row with the most expected names. Failing that, it starts at the first row that has more
    than half the usual number of filled cells.
    """
    top = [cells for _, cells in sample[:_MAX_TITLE_ROWS]]
    widths = Counter(_count_filled(cells) for _, cells in sample)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    by_shape = next((index for index, cells in enumerate(top) if _count_filled(cells) > usual_width / 2), 0)
    n_expected = [count_expected(cells, expected) for cells in top]
    by_name = max(range(len(top)), key=lambda index: (n_expected[index], index == by_shape))
    if n_expected[by_name] == 0:
        return by_shape
    if n_expected[by_name] > 1 or by_name < by_shape:
        return by_name
    # One expected name further down may be a text or a label. A table of one column has no other sign of its header.
    is_lone_header = usual_width == 1 and by_name <= 3 and top.count(top[by_name]) == 1
    return by_name if is_lone_header else by_shape


def count_expected(cells: list[str], expected: Collection[str]) -> int:
    """Return how many of the expected names a row holds."""
    if not expected:
        return 0
    names = {normalised(cell) for cell in cells if len(cell) <= MAX_NAME_LENGTH}
    return len(names.intersection(expected))


def _may_be_data(title: list[str], first_row: list[str]) -> bool:
    if _count_filled(title) >= _count_filled(first_row):
        return True
    return any(parse_number(cell) is not None for cell in title)


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")
