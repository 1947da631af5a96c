"""Leave out rows such as "Total" and "Mean", which sum up a table and are not data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from skprobe.common.numbers import parse_number
from skprobe.files.tables.chunks import Row
from skprobe.files.tables.table import Table
from skprobe.labels.matching import normalised
from skprobe.messages import warn

_SUMMARY_WORD = re.compile(
    r"(?:(?:grand|column|overall|macro|weighted) )?(?P<word>(?:sub ?)?totals?|sum|means?|average|avg|median|std|stdev"
    r"|min|max|count|overall|all|summe|gesamt|mittelwert|moyenne|promedio|合计|合計|平均|итого)"
    r"(?: rows| count)? ?(?:[:=(].{0,20})?"
)
_MAX_WORD_LENGTH = 49
_QUARTILES = ["25%", "50%", "75%"]


@dataclass
class _ColumnTotals:
    """What one column holds in the rows that are certainly data."""

    sought: set[str]  # The suspected rows' cells in this column, in lower case.
    found: set[str]  # Those of them that also occur in the rows of data.
    n_rows: int = 0
    n_filled: int = 0
    n_numbers: int = 0
    total: float = 0
    last_value: float | None = None

    def add(self, cells: list[str]) -> None:
        values = [parse_number(cell) for cell in cells]
        numbers = [value for value in values if value is not None]
        self.found |= self.sought.intersection(map(str.casefold, cells))
        self.n_rows += len(cells)
        self.n_filled += len(cells) - cells.count("")
        self.n_numbers += len(numbers)
        self.total += sum(numbers)
        self.last_value = values[-1]

    def has(self, cell: str) -> bool:
        """Tell whether a suspected row's cell also occurs in the data."""
        return cell.casefold() in self.found

    def is_unlike_data(self, cell: str) -> bool:
        """Tell whether a cell is a gap in a full column, or a word in a column of numbers."""
        if not cell:
            return 0 < self.n_filled == self.n_rows
        return parse_number(cell) is None and 0 < self.n_numbers == self.n_rows

    def is_statistic(self, cell: str) -> bool:
        """Tell whether a cell is the column's sum, mean or count, and not just one more label or the next id."""
        value = parse_number(cell)
        if value is None or self.has(cell):
            return False
        if self.last_value is not None and value == self.last_value + 1:
            return False
        statistics: list[float] = [self.n_rows]
        if self.n_numbers:
            statistics += [self.total, self.total / self.n_numbers]
        decimals = re.search(r"[.,](\d+)", cell)
        rounding = 10.0 ** -len(decimals[1]) if decimals else 0
        return any(abs(value - statistic) <= rounding + 1e-6 * abs(statistic) for statistic in statistics)


def without_summary(table: Table) -> Table:
    """Return a table without any summary in its first row or its last rows, and warn of each row that may be one.

    A word alone is no proof, since a review may read "Average". So a table that has such a word is read once more, to
    see whether the row's other cells are sums, means or gaps.
    """
    survey = table.survey
    if survey.first_row is None:
        return table
    header_words = {word for name in table.normalised_header for word in re.split(r"\W+", name)}
    suspects = dict([survey.first_row, *survey.last_rows])
    word_columns = {line: _find_summary_word(cells, header_words) for line, cells in suspects.items()}
    suspects = {line: cells for line, cells in suspects.items() if word_columns[line] is not None}
    if not suspects:
        return table

    left_out = _quartile_lines(survey.last_rows)
    if left_out:
        warn(f"{table.path}: {table.list_lines(left_out)} give the quartiles, so they are left out.")
    totals = _column_totals(table.without_rows([*left_out, *suspects]), survey.columns, list(suspects.values()))
    for line, cells in suspects.items():
        column = word_columns[line]
        assert column is not None
        word = cells[column]
        n_suspects_with_word = sum(other[column] == word for other in suspects.values())
        if totals[column].has(word) or n_suspects_with_word > 1:  # A word that recurs is a label or a text.
            continue
        start = f"{table.locate(line)} reads {word!r}"
        if _sums_up(cells, totals):
            left_out.append(line)
            warn(f"{start} and seems to sum up the other rows, so it is left out.")
        else:
            warn(f"{start}, and is kept as a row. If it sums up the other rows, remove it.")
    return table.without_rows(left_out)


def _find_summary_word(cells: list[str], header_words: set[str]) -> int | None:
    """Return the column in which a row has a word such as "Total". A word of the header is a class, and is ignored."""
    for column, cell in enumerate(cells):
        if not 0 < len(cell) <= _MAX_WORD_LENGTH:
            continue
        match = _SUMMARY_WORD.fullmatch(normalised(cell))
        if match and match["word"] not in header_words:
            return column
    return None


def _quartile_lines(last_rows: list[Row]) -> list[int]:
    """Return the lines of the three quartiles, if the table ends in the output of pandas' describe()."""
    percentages = {line: cells[0] for line, cells in last_rows if cells[0].endswith("%")}
    return list(percentages) if list(percentages.values()) == _QUARTILES else []


def _column_totals(data: Table, columns: Sequence[int], suspects: list[list[str]]) -> dict[int, _ColumnTotals]:
    totals = {column: _ColumnTotals({cells[column].casefold() for cells in suspects}, set()) for column in columns}
    for chunk in data.chunks(columns):
        for column in columns:
            totals[column].add(chunk.texts(column))
    return totals


def _sums_up(cells: list[str], totals: dict[int, _ColumnTotals]) -> bool:
    """Tell whether half of a row's numbers are statistics of their columns, or any of its cells is unlike the data."""
    n_numbers = sum(parse_number(cells[column]) is not None for column in totals)
    n_statistics = sum(each.is_statistic(cells[column]) for column, each in totals.items())
    if 2 * n_statistics >= max(n_numbers, 1):
        return True
    return any(each.is_unlike_data(cells[column]) for column, each in totals.items())
