"""Decide whether the first row of a score table is its header. That can be hard, as classes may be named by numbers."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from skprobe.common.numbers import parse_number
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.tables import Table, always_has_header, read_table
from skprobe.files.tables.table import NamedColumns
from skprobe.messages import listing, warn

_SAMPLE_ROWS = 1000
_SAMPLE_CELLS = 2**17


def read_score_table(
    path: Path, options: ScoreOptions, count_labels: Callable[[], int | None], keep_rows: bool
) -> Table:
    """Return the table in a score file. `count_labels` counts the labels of another file, if there is one."""
    read = partial(
        read_table,
        path,
        delimiter=options.delimiter,
        encoding=options.encoding,
        sheet=options.sheet,
        numeric=True,
        keep_rows=keep_rows,
    )
    if options.header is False:
        return read(header=False)
    given = (options.label_column, options.id_column, options.group_column)
    named = [name for name in given if name and not name.isdigit()]
    expected = [*names_in(*SCORE_ROLES.values()), *named]
    if options.header or always_has_header(path):
        return read(expected=expected)

    def may_be_header(cells: list[str]) -> bool:
        return _numbers_may_be_names(cells) or bool(NamedColumns(path, cells).find(expected))

    table = read(expected=expected, header=may_be_header)
    if table.has_header and _numbers_in(table.header) and _header_is_data(table, expected, options, count_labels):
        return read(header=False)
    return table


def _numbers_may_be_names(cells: list[str]) -> bool:
    """Tell whether the numbers in a row could name classes. No class is called 0.25, and no two are called alike."""
    numbers = [cell for cell in cells if parse_number(cell) is not None]
    return len(set(numbers)) == len(numbers) and all(re.fullmatch(r"[+-]?\d+", cell) for cell in numbers)


def _header_is_data(
    table: Table, expected: list[str], options: ScoreOptions, count_labels: Callable[[], int | None]
) -> bool:
    """Tell whether a header that has numbers in it is really the first row of data."""
    n_rows = max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(table.header)))
    body = [cells for _, cells in islice(table.rows(), n_rows)]
    if _has_recurring_text(table.header, body):
        return True
    if table.find(expected) or not _may_be_scores(table.header, body, options):
        return False

    # Both readings are possible. The number of labels may decide, and any other choice gets a warning.
    n_labels = count_labels()
    if n_labels == table.survey.n_rows:
        return False
    labels_count_first_row = n_labels == table.survey.n_rows + 1 + table.n_repeated_headers
    numbers = _numbers_in(table.header)
    is_sorted = numbers == sorted(numbers)
    body_is_whole = not any(value % 1 for cells in body for value in _numbers_in(cells))
    looks_like_scores = not is_sorted and (options.probabilities or body_is_whole)
    start = f"{table.path}: the first row, {listing(table.header)}, may be scores or the names of classes."
    if not (labels_count_first_row or table.n_repeated_headers or looks_like_scores):
        warn(f"{start} It is read as names. If it is scores, pass --no-header.")
        return False
    if is_sorted or not labels_count_first_row:
        warn(f"{start} It is read as scores. If it is names, pass --header.")
    return True


def _has_recurring_text(first: list[str], body: list[list[str]]) -> bool:
    """Tell whether a text of the first row occurs again in its column, as a label does and a column's name does not."""
    text_columns = [column for column, cell in enumerate(first) if cell and parse_number(cell) is None]
    return any(cells[column] == first[column] for column in text_columns for cells in body)


def _may_be_scores(first: list[str], body: list[list[str]], options: ScoreOptions) -> bool:
    """Tell whether a row of different whole numbers, and perhaps texts, could stand among the rows of the body."""
    if not body or "" in first:
        return False
    above_fractions = []
    for cell, cells_below in zip(first, zip(*body, strict=True), strict=True):
        value = parse_number(cell)
        values_below = [parse_number(each) for each in cells_below]
        if value is None and None not in values_below:  # A text above numbers can only be their name.
            return False
        if value is not None and any(each and each % 1 for each in values_below):
            above_fractions.append(value)
    if options.probabilities:
        return set(above_fractions or _numbers_in(first)) <= {0, 1}
    return not (above_fractions and _counts_up(_numbers_in(first)))


def _counts_up(numbers: list[float]) -> bool:
    """Tell whether numbers count up from 0 or 1, as the names do that pandas gives to columns."""
    start = numbers[0]
    return start in (0, 1) and numbers == [start + index for index in range(len(numbers))]


def _numbers_in(cells: list[str]) -> list[float]:
    values = map(parse_number, cells)
    return [value for value in values if value is not None]
