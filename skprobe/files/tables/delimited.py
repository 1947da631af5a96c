"""CSV and its kin: find the delimiter, the header and the way of quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from skprobe.files.tables.table import MAX_CELL_LENGTH, Row, Table, cell_too_long, folded
from skprobe.files.tables.text_file import FENCE, TextFile
from skprobe.messages import listing, warn

_DELIMITERS = "\t;|,"  # When two fit, the earlier wins: it is the less likely to be in a text or a number.
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 30


class _BadQuote(ValueError):
    """The quotes of a file do not pair up as CSV's do."""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True  # Otherwise a quote is a character like any other, as in most TSV.


def read_delimited(file: TextFile, expected: set[str], delimiter: str | None, header: bool) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    dialect = _Dialect(_named_delimiter(file, delimiter) or _guess_delimiter(file, expected))
    try:
        return _read(file, dialect, expected, header)
    except _BadQuote:
        if dialect.delimiter != "\t":
            raise
    return _read(file, replace(dialect, quoted=False), expected, header)


def _read(file: TextFile, dialect: _Dialect, expected: set[str], header: bool) -> Table:
    sample = list(islice(_records(file, dialect), _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{file.path} is empty. Check the path.")
    start = _first_row(sample, expected)
    first_line, first = sample[start]
    names = first if header else [""] * len(first)

    def body() -> Iterator[Row]:
        for line, cells in islice(_records(file, dialect), start + header, None):
            if cells != names or len(names) == 1:  # Files that were joined repeat the header.
                yield line, cells + [""] * (len(names) - len(cells))

    # A trailing delimiter on the header must not make room for a cell that a stray one has split.
    width = max(place for place, cell in enumerate(first) if cell) + 1 if header else len(first)
    used = {place for place, name in enumerate(names) if name}
    for line, cells in body():
        if any(cells[width:]):
            raise ValueError(
                f"{file.path}, line {line}: it has {len(cells)} cells, but line {first_line} has {width}. Put "
                f"quotes round a cell that holds {dialect.delimiter!r}, give every column a name, or set the "
                "delimiter with --delimiter (delimiter=)."
            )
        if len(used) < width:
            used.update(place for place, cell in enumerate(cells) if cell)
    if any(_filled(cells) >= _filled(first) for _, cells in sample[:start]):
        warn(f"{file.path}: line {first_line} is taken as the header, and what is above it as a title.")
    if dialect.delimiter == "\t" and width == 1:  # With no tabs to count, stray quotes look like a cell's own.
        joined = [line for line, cells in body() if "\n" in cells[0]]
        if joined:
            warn(f"{file.path}: quotes join lines into one cell, from line {listing(joined)}. Remove stray ones.")
    kept = sorted(used)
    titles = [names[place] if header else str(number) for number, place in enumerate(kept, 1)]
    return Table(file.path, titles, lambda: ((line, [cells[place] for place in kept]) for line, cells in body()))


def _records(file: TextFile, dialect: _Dialect) -> Iterator[Row]:
    """The rows that are not empty."""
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
            if max(map(len, cells), default=0) > MAX_CELL_LENGTH:
                raise cell_too_long(file.path, line)
            if any(cells) and not FENCE.fullmatch(raw[0]) and not (line == 1 and _declared(raw[0])):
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


def _guess_delimiter(file: TextFile, expected: set[str]) -> str:
    scores = {delimiter: _score(_sample(file, delimiter), expected) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    splits = scores[best][1]
    return best if splits else "\t" if file.path.suffix.lower() in (".tsv", ".tab", ".txt") else ","


def _sample(file: TextFile, delimiter: str) -> list[Row]:
    with suppress(_BadQuote):
        return list(islice(_records(file, _Dialect(delimiter)), _SAMPLE_ROWS))
    return list(islice(_records(file, _Dialect(delimiter, quoted=False)), _SAMPLE_ROWS))


def _score(sample: list[Row], expected: set[str]) -> tuple[int, bool, float]:
    """Expected names in the header; whether it is split at all; the share of the file that is split alike."""
    if not sample:
        return 0, False, 0
    start = _first_row(sample, expected)
    first = sample[start][1]
    alike = sum(len(cells) == len(first) for _, cells in sample[start:])
    # In a table of numbers, rows passed over as a title count against a delimiter, but only a little.
    return _known(first, expected), len(first) > 1, alike / (len(sample) - start) - start / 1000


def _first_row(sample: list[Row], expected: set[str]) -> int:
    """Where the table starts, below any title."""
    top = [cells for _, cells in sample[:_MOST_TITLE_ROWS]]
    counts = Counter(_filled(cells) for _, cells in sample)
    usual = max(counts, key=lambda count: (counts[count], count))
    by_shape = next((place for place, cells in enumerate(top) if _filled(cells) > usual / 2), 0)
    known = [_known(cells, expected) for cells in top]
    by_name = max(range(len(top)), key=lambda place: (known[place], place == by_shape))
    # One expected name further down may be a text or a label that happens to read so.
    is_header = known[by_name] > 1 or by_name < by_shape or (usual == 1 and by_name <= 3)
    return by_name if known[by_name] and is_header else by_shape


def _known(cells: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(folded, cells))) if expected else 0


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")
