"""Read CSV, TSV, JSON Lines, Parquet and workbooks as people save them.

Cells stay text; the caller says what they mean.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from skprobe.files.packing import inner_suffix
from skprobe.files.tables import workbook
from skprobe.files.tables.delimited import read_delimited
from skprobe.files.tables.json_lines import read_json_lines
from skprobe.files.tables.table import Table, folded
from skprobe.files.tables.text_file import TextFile
from skprobe.files.tables.typed import read_parquet

_JSON = (".jsonl", ".ndjson", ".json")


def read_table(
    path: str | os.PathLike[str],
    *,
    expected: Iterable[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header: bool = True,
    numeric: bool = False,
) -> Table:
    """Check a whole table, and leave its rows on the disk until they are asked for. A workbook's are in memory.

    `expected` are names that the header may hold; they help to tell it from a title above it. With
    `header=False` the first row is data, and the columns are called "1", "2", ... With `numeric=True` the
    table may also be as numpy.savetxt writes one.
    """
    path = Path(path)
    names = {folded(name) for name in expected}
    if is_parquet(path):
        return read_parquet(path)
    if is_workbook(path):
        return workbook.read_workbook(path, names, sheet, header)
    file = TextFile(path, encoding)
    if inner_suffix(path) in _JSON:
        return read_json_lines(file)
    return read_delimited(file, names, delimiter, header, numeric)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in workbook.SUFFIXES


def names_its_columns(path: Path) -> bool:
    """Whether the format has a header of its own, apart from the rows."""
    return is_parquet(path) or inner_suffix(path) in _JSON
