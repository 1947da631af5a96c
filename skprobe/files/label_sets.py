"""Find and read the columns of a table that hold many labels a row. Extraction and score files both use this."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np

from skprobe.files.roles import INPUT_ROLES, find_named, find_usual
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.labels.label_sets import are_entries
from skprobe.labels.named_columns import as_records, columns_by_name
from skprobe.labels.order import Label
from skprobe.messages import option

_USUAL_NAMES = [*INPUT_ROLES["label"], ("targets", "tags", "classes", "categories", "finding labels")]
_MAX_SPELLINGS = 32  # A column with more different cells than this holds more than 0, 1 and missing values.


def find_label_columns(
    table: Table, given: str | None, names: Sequence[Label] | None, taken: Collection[int] = ()
) -> list[int]:
    """Return the columns of labels among those that are not `taken`. The list is empty if there are none.

    The first of these rules that finds columns decides:

    1. The columns that the option `label_column` has `given`.
    2. Several columns that are named after labels, whose names are `names`.
    3. A column of a usual name, such as "labels".
    4. One column that is named after a label.
    5. Several columns that hold only 0, 1 and missing values.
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
    binary = _binary_columns(table, free)
    return binary if len(binary) > 1 else []


def _binary_columns(table: Table, columns: list[int]) -> list[int]:
    """Return the columns that hold only 0, 1 and missing values.

    All rows are read, because a rare label may be missing in all the first ones.
    """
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
