"""CSV and its kin: find the delimiter, the header and the way of quoting."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from skprobe.files.packing import inner_suffix
from skprobe.files.tables.grid import Grid, count_known, first_row
from skprobe.files.tables.savetxt import is_spaced, uncommented
from skprobe.files.tables.table import MAX_CELL_LENGTH, Row, Table, cell_too_long
from skprobe.files.tables.text_file import FENCE, TextFile
from skprobe.messages import listing, warn

_DELIMITERS = "\t;|,"  # When two fit, the earlier wins: it is the less likely to be in a text or a number.
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


class _BadQuote(ValueError):
    """The quotes of a file do not pair up as CSV's do."""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True  # Otherwise a quote is a character like any other, as in most TSV.
    numeric: bool = False  # The table may be one of numpy's, with comments.


def read_delimited(file: TextFile, expected: set[str], delimiter: str | None, header: bool, numeric: bool) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    dialect = _Dialect(_named_delimiter(file, delimiter) or _guess_delimiter(file, expected, numeric), numeric=numeric)
    try:
        table = _grid(file, dialect, header).table(expected, header)
    except _BadQuote:
        if dialect.delimiter != "\t":
            raise
        table = _grid(file, replace(dialect, quoted=False), header).table(expected, header)
    if dialect.delimiter == "\t" and len(table.header) == 1:  # With no tabs to count, stray quotes look like a cell's.
        joined = [line for line, cells in table.rows() if "\n" in cells[0]]
        if joined:
            warn(f"{file.path}: quotes join lines into one cell, from line {listing(joined)}. Remove stray ones.")
    return table


def _grid(file: TextFile, dialect: _Dialect, header: bool = True) -> Grid:
    too_wide = (
        f"Put quotes round a cell that holds {dialect.delimiter!r}, give every column a name, or set the delimiter "
        "with --delimiter (delimiter=)."
    )

    def records() -> Iterator[Row]:
        found = _records(file, dialect)
        if dialect.numeric and dialect.delimiter in " \t" and next(file.lines(), "").startswith('"'):
            found = _with_row_names(found)
        return uncommented(found, dialect.delimiter, header) if dialect.numeric else found

    return Grid(file.path, records, too_wide)


def _with_row_names(records: Iterator[Row]) -> Iterator[Row]:
    """R's write.table numbers its rows, and leaves that column out of its quoted header."""
    top = list(islice(records, 2))
    if len(top) == 2:
        (line, names), (_, cells) = top
        if 1 < len(names) == len(cells) - 1 and cells[0].isdigit() and cells[-1]:
            top[0] = (line, ["", *names])
    return chain(top, records)


def _records(file: TextFile, dialect: _Dialect) -> Iterator[Row]:
    """A row for each line that is not blank, or for several that quotes join."""
    raw: list[str] = []  # The lines of the row that is being read.
    escaped = re.escape(dialect.delimiter)
    # A quoted cell, then spaces: the csv module takes spaces only before one. Every quoted cell matches, even one
    # that goes on in the next line, so that nothing inside it is taken for the start of another.
    padded = re.compile(rf'((?:^|{escaped}) *"(?:[^"]|"")*+"?)(?: +(?={escaped}|$))?')

    def lines() -> Iterator[str]:
        for text in file.lines():
            raw.append(text)
            yield padded.sub(r"\1", text) if dialect.quoted and len(raw) == 1 and '" ' in text else text

    quoting = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    line = 1
    try:
        for record in reader:
            if dialect.delimiter == "\t" and len(raw) > 1 and _are_whole_rows(raw, len(record)):
                raise csv.Error("a quote swallows rows")
            cells = [cell.strip() for cell in record]
            if dialect.delimiter == " " and raw[-1].rstrip("\n").endswith(" "):  # Spaces at the end start no cell.
                cells.pop()
            if max(map(len, cells), default=0) > MAX_CELL_LENGTH:
                raise cell_too_long(file.path, line)
            if raw[0].strip(" \n") and not FENCE.fullmatch(raw[0]) and not (line == 1 and _declared(raw[0])):
                yield line, cells
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        if "field limit" in str(error) and len(raw) == 1:
            raise cell_too_long(file.path, line) from None
        raise _BadQuote(
            f"{file.path}, line {line}: a quoted cell is not closed where it should be ({error}). Close it, and "
            'write a quote inside it as "". Or save the table with tabs, where quotes need no care.'
        ) from None


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Whether two stray quotes have joined rows of a TSV, as opposed to enclosing a cell with line breaks."""
    return width > 1 and min(lines[0].count("\t"), lines[-1].count("\t")) >= width - 1


def _declared(line: str) -> str | None:
    """The delimiter in Excel's `sep=;` line."""
    match = re.fullmatch(r'"?sep=(.)"?\1* *\n?', line, re.IGNORECASE)
    return match[1] if match else None


def _named_delimiter(file: TextFile, given: str | None) -> str | None:
    if given is None:
        return _declared(next(file.lines(), ""))
    delimiter = _SPELLED.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"The delimiter must be one character, such as ';', or 'tab'; got {given!r}.")
    return delimiter


def _guess_delimiter(file: TextFile, expected: set[str], numeric: bool) -> str:
    if numeric and is_spaced(file.lines()):
        return " "
    scores = {each: _score(_sample(file, _Dialect(each, numeric=numeric)), expected) for each in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    splits = scores[best][1]
    return best if splits else "\t" if inner_suffix(file.path) in (".tsv", ".tab", ".txt") else ","


def _sample(file: TextFile, dialect: _Dialect) -> list[Row]:
    with suppress(_BadQuote):
        return _grid(file, dialect).sample()
    return _grid(file, replace(dialect, quoted=False)).sample()


def _score(sample: list[Row], expected: set[str]) -> tuple[int, bool, float]:
    """Expected names in the header; whether it is split at all; the share of the file that is split alike."""
    if not sample:
        return 0, False, 0
    start = first_row(sample, expected)
    first = sample[start][1]
    alike = sum(len(cells) == len(first) for _, cells in sample[start:])
    # In a table of numbers, rows passed over as a title count against a delimiter, but only a little.
    return count_known(first, expected), len(first) > 1, alike / (len(sample) - start) - start / 1000
