"""Read CSV, TSV, JSON Lines and Parquet as people save them. Cells stay text; the caller says what they mean."""

import os
from collections.abc import Iterable
from pathlib import Path

from skprobe.files.tables.delimited import read_delimited
from skprobe.files.tables.json_lines import read_json_lines
from skprobe.files.tables.table import Table, folded
from skprobe.files.tables.text_file import TextFile
from skprobe.files.tables.typed import read_parquet


def read_table(
    path: str | os.PathLike[str],
    *,
    expected: Iterable[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool = True,
) -> Table:
    """Check a whole table, and leave its rows on the disk until they are asked for.

    `expected` are names that the header may hold; they help to tell it from a title above it. With
    `header=False` the first row is data, and the columns are called "1", "2", ...
    """
    if Path(path).suffix.lower() in (".parquet", ".pq"):
        return read_parquet(Path(path))
    file = TextFile(Path(path), encoding)
    if file.path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(file)
    return read_delimited(file, {folded(name) for name in expected}, delimiter, header)
