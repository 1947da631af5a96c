"""Whether the first row of a table of scores names its columns. Classes may be called by numbers."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from skprobe.files.numbers import parse_number
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.tables import Table, names_its_columns, read_table
from skprobe.messages import listing, warn

_SAMPLE_ROWS = 1000


def read_score_table(path: Path, options: ScoreOptions, count_labels: Callable[[], int | None]) -> tuple[Table, bool]:
    """The table, and whether it has a header. `count_labels` counts those of another file, if there is one."""
    read = partial(
        read_table, path, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet, numeric=True
    )
    if options.header is False and not names_its_columns(path):
        return read(header=False), False
    named = [name for name in (options.label_column, options.id_column) if name and not name.isdigit()]
    expected = [*names_in(*SCORE_ROLES.values()), *named]
    table = read(expected=expected)
    if options.header or names_its_columns(path) or all(parse_number(name) is None for name in table.header):
        return table, True
    body = [cells for _, cells in islice(table.rows(), _SAMPLE_ROWS)]
    if not _has_recurring_text(table.header, body):
        if table.find(expected):
            return table, True
        if not _has_other_numbers_than_names(table.header):
            if not _may_be_scores(table.header, body, options):
                return table, True
            return _settle(table, read(header=False), count_labels(), options)
    return read(header=False), False


def _has_recurring_text(first: list[str], body: list[list[str]]) -> bool:
    """As a label has."""
    texts = [place for place, cell in enumerate(first) if cell and parse_number(cell) is None]
    return any(cells[place] == first[place] for place in texts for cells in body)


def _has_other_numbers_than_names(first: list[str]) -> bool:
    """No class is called 0.25, and no two are called alike."""
    numbers = [cell for cell in first if parse_number(cell) is not None]
    return len(set(numbers)) < len(numbers) or not all(re.fullmatch(r"[+-]?\d+", cell) for cell in numbers)


def _may_be_scores(first: list[str], body: list[list[str]], options: ScoreOptions) -> bool:
    """Whether a row of different whole numbers, and perhaps texts, could stand among the others."""
    values = list(map(parse_number, first))
    columns = [list(map(parse_number, cells)) for cells in zip(*body, strict=True)]
    if not columns or "" in first:
        return False
    if any(value is None and None not in column for value, column in zip(values, columns, strict=True)):
        return False
    pairs = zip(values, columns, strict=True)
    scores = [value for value, column in pairs if value is not None and any(each and each % 1 for each in column)]
    if options.probabilities:
        return set(scores or [value for value in values if value is not None]) <= {0, 1}
    return not (scores and _counts_up(first))


def _counts_up(first: list[str]) -> bool:
    """As the names do that pandas gives to columns."""
    numbers = _numbers(first)
    return numbers[0] in (0, 1) and numbers == [numbers[0] + place for place in range(len(numbers))]


def _settle(headed: Table, bare: Table, n_labels: int | None, options: ScoreOptions) -> tuple[Table, bool]:
    """Both readings are possible. The number of labels may tell; any other choice is announced."""
    n_headed = sum(1 for _ in headed.rows())
    n_bare = sum(1 for _ in bare.rows())
    if n_labels == n_headed:
        return headed, True
    numbers = _numbers(headed.header)
    is_sorted = numbers == sorted(numbers)
    recurs = n_bare > n_headed + 1
    is_data = n_labels == n_bare or recurs or (not is_sorted and (options.probabilities or _is_all_whole(headed)))
    start = f"{headed.path}: the first row, {listing(headed.header)}, may be scores or the names of classes."
    if not is_data:
        warn(f"{start} It is read as names. If it is scores, pass --no-header.")
        return headed, True
    if is_sorted or n_labels != n_bare:
        warn(f"{start} It is read as scores. If it is names, pass --header.")
    return bare, False


def _is_all_whole(table: Table) -> bool:
    return not any(value % 1 for _, cells in islice(table.rows(), _SAMPLE_ROWS) for value in _numbers(cells))


def _numbers(cells: list[str]) -> list[float]:
    return [value for cell in cells if (value := parse_number(cell)) is not None]
