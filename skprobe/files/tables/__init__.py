"""Read CSV, TSV, JSON, Parquet and workbooks as people save them.

A table is read in two passes. `read_table` makes the first, which checks every row and keeps a small `Survey`. The
caller then chooses columns, and `Table.chunks` or `Table.columns` reads only those, as texts or as numbers.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from skprobe.files.compression import inner_suffix
from skprobe.files.tables.delimited import read_delimited
from skprobe.files.tables.grid import GridOptions, HeaderChoice
from skprobe.files.tables.json_tables import read_json
from skprobe.files.tables.parquet import ParquetTable, is_parquet
from skprobe.files.tables.table import Table
from skprobe.files.tables.text_file import TextFile
from skprobe.files.tables.workbook import is_workbook, read_workbook
from skprobe.labels.matching import normalised

__all__ = ["Table", "always_has_header", "is_parquet", "is_workbook", "read_table"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_KEPT_BYTES = 256_000_000


def read_table(
    path: str | os.PathLike[str],
    *,
    expected: Iterable[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header: HeaderChoice = True,
    numeric: bool = False,
    keep_rows: bool = False,
) -> Table:
    """Check a whole table and return it. The rows stay on the disk until they are asked for, except a workbook's.

    `expected` are names that the header may hold, which help to tell it from a title above it.

    With `header=False` the first row is data, and the columns are called "1", "2", and so on. `header` may also be a
    function that tells from the cells of the first row whether they are a header.

    With `numeric=True` the survey describes the numbers in each column, and the table may be laid out as
    numpy.savetxt writes one.

    `keep_rows` is for a caller that will hold all rows anyway. A CSV file then stays in memory unless it is very large,
    which saves splitting it again.
    """
    path = Path(path)
    if is_parquet(path):
        return ParquetTable(path)
    options = GridOptions(frozenset(map(normalised, expected)), header, numeric, _MAX_KEPT_BYTES if keep_rows else 0)
    if is_workbook(path):
        return read_workbook(path, sheet, options)
    file = TextFile(path, encoding)
    if inner_suffix(path) in _JSON_SUFFIXES:
        return file.decode_with(lambda: read_json(file, numeric))
    return file.decode_with(lambda: read_delimited(file, delimiter, options))


def always_has_header(path: Path) -> bool:
    """Tell whether a file's format stores the names of the columns apart from the rows."""
    return is_parquet(path) or inner_suffix(path) in _JSON_SUFFIXES
