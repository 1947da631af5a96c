"""Read CSV and TSV files: find the delimiter and the way of quoting, and split the lines into cells."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from skprobe.files.compression import inner_suffix
from skprobe.files.tables import savetxt
from skprobe.files.tables.chunks import CellChunk, PlainChunk, Row
from skprobe.files.tables.grid import Grid, GridChunk, GridOptions, count_expected, count_title_rows, find_table
from skprobe.files.tables.table import MAX_CELL_LENGTH, Table, cell_too_long
from skprobe.files.tables.text_file import CODE_FENCE, BlockReader, TextFile, split_lines
from skprobe.messages import listing, option, warn

_DELIMITERS = "\t;|,"  # If two fit equally well, the earlier wins, since it is rarer inside a text or a number.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_TAB_SUFFIXES = (".tsv", ".tab", ".txt")
_SEP_LINE = re.compile(r'"?sep=(.)"?\1* *\n?', re.IGNORECASE)  # Excel names the delimiter so, on the first line.


class _BadQuote(ValueError):
    """The quotes of a file do not pair up as CSV requires."""


def read_delimited(file: TextFile, delimiter: str | None, options: GridOptions) -> Table:
    """Check a CSV or TSV file, and return its table. The delimiter is detected unless it is given."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    delimiter = _stated_delimiter(file, delimiter) or _detect_delimiter(file, options)
    grid = _DelimitedGrid(file, delimiter, options.numeric)
    try:
        table = find_table(grid, options)
    except _BadQuote:
        if delimiter != "\t":
            raise
        return find_table(_DelimitedGrid(file, delimiter, options.numeric, has_quoting=False), options)
    # With one column there are no tabs to count, so two stray quotes look just like a cell with line breaks.
    if delimiter == "\t" and len(table.header) == 1 and grid.multiline_rows:
        lines = listing(sorted(grid.multiline_rows))
        warn(f"{file.path}: quotes join lines into one cell, from line {lines}. Remove them if they are stray.")
    return table


class _DelimitedGrid(Grid):
    """The cells of a text file. Without `has_quoting`, a quote is an ordinary character, as in most TSV files."""

    def __init__(self, file: TextFile, delimiter: str, numeric: bool, has_quoting: bool = True) -> None:
        self.path = file.path
        self.multiline_rows: set[int] = set()  # Where such rows start, if they have a single cell.
        self._file = file
        self._delimiter = delimiter
        self._numeric = numeric
        self._has_quoting = has_quoting
        # The csv module accepts spaces before a quoted cell, but not after it. This pattern finds them. It matches
        # every quoted cell, even one that goes on in the next line, so that no match starts inside a cell.
        escaped = re.escape(delimiter)
        self._padded_cell = re.compile(rf'((?:^|{escaped}) *"(?:[^"]|"")*+"?)(?: +(?={escaped}|$))?')

    def wide_row_fix(self) -> str:
        return (
            f"Put quotes round a cell that holds {self._delimiter!r}, give every column a name, or set the delimiter "
            f"with {option('delimiter')}."
        )

    def chunks(self, has_header: bool) -> Iterator[GridChunk]:
        chunks = self._split_blocks()
        if not self._numeric:
            return chunks
        starts_with_quote = _first_line(self._file).startswith('"')
        return savetxt.without_comments(chunks, self._delimiter, has_header, starts_with_quote)

    def _split_blocks(self) -> Iterator[GridChunk]:
        with self._file.open() as reader:
            line = 1
            for block in reader.blocks():
                chunk = self._as_plain_lines(block, line, reader.next_line)
                yield CellChunk(self._parse(block, line, reader)) if chunk is None else chunk
                line = reader.next_line

    def _as_plain_lines(self, block: str, line: int, next_line: int) -> PlainChunk | None:
        """Return a block as a chunk of plain lines, or None if anything in it needs the csv module."""
        may_have_comments = self._numeric and "#" in block
        may_have_fence = "`" in block
        is_at_either_end = line == 1 or not block.endswith("\n")
        if is_at_either_end or may_have_comments or may_have_fence or len(block) > MAX_CELL_LENGTH:
            return None
        if self._has_quoting and '"' in block:
            if not _has_only_needless_quotes(block, self._delimiter):
                return None
            block = block.replace('"', "")
        if self._delimiter == " " and any(spaces in f"\n{block}" for spaces in ("  ", "\n ", " \n")):
            return None
        return PlainChunk.split(block, range(line, next_line), self._delimiter)

    def _parse(self, block: str, line: int, reader: BlockReader) -> list[Row]:
        """Split a block with the csv module. If it ends inside a quoted cell, read on to the end of that row."""
        waiting = deque(split_lines(block))
        current: list[str] = []  # The lines of the row that is being read.

        def feed() -> Iterator[str]:
            while waiting or current:
                text = waiting.popleft() + "\n" if waiting else reader.read()
                if not text:
                    return
                current.append(text)
                yield self._without_padding(text) if len(current) == 1 else text

        quoting = csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE
        records = csv.reader(feed(), delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
        rows = []
        try:
            for record in records:
                if len(current) > 1:
                    self._check_multiline_row(line, current, len(record))
                if not _is_decoration(current[0], line):
                    rows.append((line, self._cells(record, line, current)))
                line += len(current)
                current.clear()
        except csv.Error as error:
            if "field limit" in str(error) and len(current) == 1:
                raise cell_too_long(self.path, line) from None
            raise _BadQuote(
                f"{self.path}, line {line}: a quoted cell is not closed where it should be ({error}). Close it, and "
                'write a quote inside it as "". Or save the table with tabs, where quotes need no care.'
            ) from None
        return rows

    def _without_padding(self, text: str) -> str:
        if self._has_quoting and self._delimiter != " " and '" ' in text:
            return self._padded_cell.sub(r"\1", text)
        return text

    def _cells(self, record: list[str], line: int, raw_lines: list[str]) -> list[str]:
        cells = list(map(str.strip, record))
        if self._delimiter == " " and raw_lines[-1].rstrip("\n").endswith(" "):  # Spaces at the end start no cell.
            cells.pop()
        may_be_too_long = len(raw_lines) > 1 or len(raw_lines[0]) > MAX_CELL_LENGTH
        if may_be_too_long and max(map(len, cells), default=0) > MAX_CELL_LENGTH:
            raise cell_too_long(self.path, line)
        return cells

    def _check_multiline_row(self, line: int, raw_lines: list[str], n_cells: int) -> None:
        """Notice where two stray quotes have joined whole rows of a TSV file."""
        if self._delimiter != "\t":
            return
        if n_cells == 1:
            self.multiline_rows.add(line)
        elif min(raw_lines[0].count("\t"), raw_lines[-1].count("\t")) >= n_cells - 1:
            raise csv.Error("a quote swallows rows")


def _has_only_needless_quotes(block: str, delimiter: str) -> bool:
    """Tell whether every pair of quotes encloses a whole cell that would read the same without them, as R writes."""
    parts = block.split('"')
    n_pairs, n_unpaired = divmod(len(parts) - 1, 2)
    quoted = "".join(parts[1::2])
    if n_unpaired or delimiter in quoted or "\n" in quoted:
        return False
    framed = f"\n{block}"
    n_opening = framed.count(f'{delimiter}"') + framed.count('\n"')
    n_closing = framed.count(f'"{delimiter}') + framed.count('"\n')
    return n_opening == n_closing == n_pairs


def _is_decoration(text: str, line: int) -> bool:
    """Tell whether a line is no row at all: a blank line, a Markdown code fence, or Excel's `sep=` line."""
    if not text.strip(" \n") or CODE_FENCE.fullmatch(text):
        return True
    return line == 1 and _SEP_LINE.fullmatch(text) is not None


def _first_line(file: TextFile) -> str:
    with file.open() as reader:
        return reader.read()


def _stated_delimiter(file: TextFile, given: str | None) -> str | None:
    """Return the delimiter that the user or the file's `sep=` line states, or None if neither does."""
    if given is None:
        match = _SEP_LINE.fullmatch(_first_line(file))
        return match[1] if match else None
    delimiter = _DELIMITER_NAMES.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"The delimiter must be one character, such as ';', or 'tab'; got {given!r}.")
    return delimiter


class _DelimiterFit(NamedTuple):
    """How well a delimiter splits the top of a file. The fields are compared in this order."""

    n_expected_names: int
    splits_header: bool
    regularity: float


def _detect_delimiter(file: TextFile, options: GridOptions) -> str:
    if options.numeric and savetxt.is_separated_by_spaces(file.iterate_lines()):
        return " "
    fits = {delimiter: _fit(file, delimiter, options) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    if fits[best].splits_header:
        return best
    return "\t" if inner_suffix(file.path) in _TAB_SUFFIXES else ","


def _fit(file: TextFile, delimiter: str, options: GridOptions) -> _DelimiterFit:
    try:
        sample = _DelimitedGrid(file, delimiter, options.numeric).sample()
    except _BadQuote:
        sample = _DelimitedGrid(file, delimiter, options.numeric, has_quoting=False).sample()
    if not sample:
        return _DelimiterFit(0, False, 0)
    n_title_rows = count_title_rows(sample, options.expected)
    rows = [cells for _, cells in sample[n_title_rows:]]
    header = rows[0]
    fraction_like_header = sum(len(cells) == len(header) for cells in rows) / len(rows)
    # Rows that are passed over as a title count against a delimiter, but only enough to break a tie.
    regularity = fraction_like_header - n_title_rows / 1000
    return _DelimiterFit(count_expected(header, options.expected), len(header) > 1, regularity)
