"""Rows such as "Total" and "Mean", which sum a table up and are no part of it."""

import re
from collections import deque
from dataclasses import dataclass, replace
from itertools import islice

from skprobe.files.numbers import parse_number
from skprobe.files.tables.table import Row, Table, folded
from skprobe.messages import listing, warn

_WORD = re.compile(
    r"(?:(?:grand|column|overall|macro|weighted) )?(?P<word>(?:sub ?)?totals?|sum|means?|average|avg|median|std|stdev"
    r"|min|max|count|overall|all|summe|gesamt|mittelwert|moyenne|promedio|合计|合計|平均|итого)"
    r"(?: rows| count)? ?(?:[:=(].{0,20})?"
)
_QUARTILES = ("25%", "50%", "75%")
_MOST_ROWS = 8  # As many as pandas' describe() gives.


@dataclass
class _Column:
    """What a column holds in the other rows, as far as it bears on one cell."""

    cell: str
    n_rows: int = 0
    n_filled: int = 0
    n_numbers: int = 0
    total: float = 0
    last: float | None = None
    has_cell: bool = False

    def add(self, cell: str) -> None:
        self.n_rows += 1
        self.n_filled += bool(cell)
        self.has_cell |= cell.casefold() == self.cell.casefold()
        self.last = parse_number(cell)
        if self.last is not None:
            self.n_numbers += 1
            self.total += self.last

    def is_out_of_place(self) -> bool:
        """Whether the cell is a gap in a full column, or a word among numbers."""
        if not self.cell:
            return 0 < self.n_filled == self.n_rows
        return parse_number(self.cell) is None and 0 < self.n_numbers == self.n_rows

    def is_figure(self) -> bool:
        """Whether it is the sum, the mean or the count; and not just one more label, or the next id."""
        value = parse_number(self.cell)
        if value is None or self.has_cell or (self.last is not None and value == self.last + 1):
            return False
        decimals = re.search(r"[.,](\d+)", self.cell)
        rounding = 10.0 ** -len(decimals[1]) if decimals else 0
        figures = [self.total, self.total / self.n_numbers] if self.n_numbers else []
        return any(abs(value - figure) <= rounding + 1e-6 * abs(figure) for figure in [*figures, self.n_rows])


def without_summary(table: Table) -> Table:
    """The table less such rows at its top and foot. A word alone is no proof: a review may read "Average"."""
    rows = table.rows()
    top = list(islice(rows, 1))
    foot = list(deque(rows, _MOST_ROWS))
    suspects = {line: cells for line, cells in [*top, *foot] if _word_place(table, cells) >= 0}
    if not suspects:
        return table
    left_out = set(_quartiles(foot))
    if left_out:
        warn(f"{table.path}: {table.unit}s {listing(sorted(left_out))} give the quartiles, so they are left out.")
    columns = _survey(_without(table, left_out), suspects)
    for line, cells in suspects.items():
        place = _word_place(table, cells)
        if columns[line][place].has_cell or sum(other[place] == cells[place] for other in suspects.values()) > 1:
            continue
        start = f"{table.path}, {table.unit} {line} reads {cells[place]!r}"
        if _sums_up(columns[line]):
            left_out.add(line)
            warn(f"{start} and seems to sum up the other rows, so it is left out.")
        else:
            warn(f"{start}, and is kept as a row. If it sums up the other rows, remove it.")
    return _without(table, left_out)


def _without(table: Table, lines: set[int]) -> Table:
    return replace(table, rows=lambda: (row for row in table.rows() if row[0] not in lines))


def _quartiles(foot: list[Row]) -> list[int]:
    """The rows that pandas' describe() calls so."""
    named = [(line, cells[0]) for line, cells in foot if cells[0].endswith("%")]
    return [line for line, _ in named] if tuple(name for _, name in named) == _QUARTILES else []


def _sums_up(columns: list[_Column]) -> bool:
    n_numbers = sum(parse_number(column.cell) is not None for column in columns)
    n_figures = sum(column.is_figure() for column in columns)
    return 2 * n_figures >= max(n_numbers, 1) or any(column.is_out_of_place() for column in columns)


def _word_place(table: Table, cells: list[str]) -> int:
    """Where the row has such a word, or -1. A word of the header is a class's name."""
    for place, cell in enumerate(cells):
        match = _WORD.fullmatch(folded(cell)) if len(cell) < 50 else None
        if match and not any(match["word"] in re.split(r"\W+", folded(name)) for name in table.header):
            return place
    return -1


def _survey(table: Table, suspects: dict[int, list[str]]) -> dict[int, list[_Column]]:
    columns = {line: [_Column(cell) for cell in cells] for line, cells in suspects.items()}
    for _, cells in (row for row in table.rows() if row[0] not in suspects):
        for own in columns.values():
            for column, cell in zip(own, cells, strict=True):
                column.add(cell)
    return columns
