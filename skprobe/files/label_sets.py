"""Find and read the columns of a table that hold many labels a row. Extraction and score files both use this."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np

from skprobe.files.roles import INPUT_ROLES, find_named, find_usual
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.labels.label_sets import are_entries, as_records, columns_by_name
from skprobe.labels.order import Label
from skprobe.messages import option

_USUAL_NAMES = [*INPUT_ROLES["label"], ("targets", "tags", "classes", "categories", "finding labels")]
_MAX_SPELLINGS = 32  # A column with more different cells than this holds more than 0, 1 and gaps.


def find_label_columns(
    table: Table, given: str | None, names: Sequence[Label] | None, taken: Collection[int] = ()
) -> list[int]:
    """Return the columns of labels among those that are not `taken`. The list is empty if there are none.

    They are the first of these: what the option `label_column` has `given`; the columns that are named after several of
    the labels' `names`; a column of a usual name, such as "labels"; and the columns that hold only 0, 1 and gaps.
    """
    if given is not None:
        return _given_columns(table, given)
    free = [column for column in range(len(table.header)) if column not in taken]
    named = [free[position] for position in columns_by_name(table.names(free), names or ())]
    if len(named) > 1:
        return named
    usual = find_usual(table, "labels", _USUAL_NAMES, taken, option("label_column"))
    if usual is not None:
        return [usual]
    if named:
        return named
    bits = _columns_of_bits(table, free)
    return bits if len(bits) > 1 else []


def _columns_of_bits(table: Table, columns: list[int]) -> list[int]:
    """Return the columns that hold only 0, 1 and gaps. All rows count, since a rare label's first may all be gaps."""
    if not columns:
        return []
    cells: dict[int, set[str]] = {column: set() for column in columns}
    for chunk in table.chunks(columns):
        cells = {column: seen.union(chunk.texts(column)) for column, seen in cells.items()}
        cells = {column: seen for column, seen in cells.items() if len(seen) <= _MAX_SPELLINGS}
        if not cells:
            break
    return [column for column, seen in cells.items() if are_entries(seen)]


def read_label_columns(table: Table, columns: list[int]) -> np.ndarray:
    """Return a record for each row, with a field for each of these columns, as `read_label_sets` takes them."""
    if isinstance(table, TypedTable):
        values = [table.values(column) for column in columns]
    else:
        values = list(table.columns(columns)[1].values())
    return as_records(table.names(columns), values)


def _given_columns(table: Table, given: str) -> list[int]:
    """Return the columns of an option that is one name, or several names or patterns with commas between them."""
    if given in table.header:
        return [table.header.index(given)]
    columns = []
    for name in map(str.strip, given.split(",")):
        matches = [column for column, each in enumerate(table.header) if fnmatchcase(each, name)]
        columns += matches or [find_named(table, name, option("label_column"))]
    return list(dict.fromkeys(columns))
