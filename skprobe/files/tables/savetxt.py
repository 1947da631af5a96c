"""Tables of numbers as numpy.savetxt and R's write.table write them.

numpy puts spaces between the numbers, and writes the header and the footer as comments. R numbers the rows, and
leaves the name of that column out of its header.
"""

import re
from collections.abc import Iterator
from itertools import islice

from skprobe.common.numbers import parse_number
from skprobe.files.tables.chunks import CellChunk, Row
from skprobe.files.tables.grid import GridChunk

COMMENT = "# "

_SAMPLE_LINES = 100
_OTHER_DELIMITER = re.compile(r"[,;|\t]")


def is_separated_by_spaces(lines: Iterator[str]) -> bool:
    """Tell whether most of the first lines hold several numbers, with only spaces between them."""
    sample = [line for line in islice(lines, _SAMPLE_LINES) if line.strip() and not line.startswith(COMMENT)]
    n_spaced = sum(not _OTHER_DELIMITER.search(line) and _count_numbers(line.split()) > 1 for line in sample)
    return n_spaced > 0 and n_spaced >= len(sample) / 2


def without_comments(
    chunks: Iterator[GridChunk], delimiter: str, has_header: bool, starts_with_quote: bool
) -> Iterator[GridChunk]:
    """Yield the chunks without their comments. The last comment above the numbers may become their header."""
    top: list[Row] = []
    first_row = None
    for chunk in chunks:
        rows = chunk.split_rows
        if first_row is None:
            first_row = next((row for row in rows if any(row[1]) and not _is_comment(row[1], delimiter)), None)
        top += rows
        if first_row is not None and len(top) >= 2:
            break
    if first_row is None:
        yield CellChunk(top)
        return
    if starts_with_quote and delimiter in " \t" and len(top) >= 2:
        _add_name_for_row_numbers(top[0][1], top[1][1])

    first_line, first_cells = first_row
    has_numbers = _count_numbers(first_cells) > 0
    comments = [(line, cells) for line, cells in top if line < first_line and any(cells)]
    header = []
    if has_header and comments and (has_numbers or len(first_cells) == 1):
        names = _names_in_comment(comments[-1][1], delimiter, len(first_cells))
        if names is not None:
            header = [(comments[-1][0], names)]

    def data_rows(rows: list[Row]) -> list[Row]:
        return [row for row in rows if not (has_numbers and _is_footer(row[1], delimiter))]

    yield CellChunk(header + data_rows([row for row in top if row[0] >= first_line]))
    for chunk in chunks:
        # Only a block without any "#" is left as plain lines.
        yield CellChunk(data_rows(chunk.split_rows)) if isinstance(chunk, CellChunk) else chunk


def _add_name_for_row_numbers(header: list[str], first_row: list[str]) -> None:
    """Put an empty name at the start of a header that R wrote with one cell too few."""
    if 1 < len(header) == len(first_row) - 1 and first_row[0].isdigit() and first_row[-1]:
        header.insert(0, "")


def _names_in_comment(cells: list[str], delimiter: str, n_columns: int) -> list[str] | None:
    """Return the names in a comment if it has one for each column. Typed by hand, it may have another delimiter."""
    text = delimiter.join(cells).removeprefix(COMMENT).strip()
    readings = [_OTHER_DELIMITER.split(text), text.split()]
    if delimiter != " ":
        readings.insert(0, [cells[0].removeprefix(COMMENT), *cells[1:]])
    for names in readings:
        if len(names) == n_columns:
            return [name.strip() for name in names]
    return None


def _is_comment(cells: list[str], delimiter: str) -> bool:
    if delimiter == " ":
        return cells[0] == COMMENT.strip()
    return cells[0].startswith(COMMENT)


def _is_footer(cells: list[str], delimiter: str) -> bool:
    """Tell whether a row among the numbers is a comment, and not a row of data whose first cell starts like one."""
    return (delimiter == " " or len(cells) == 1) and _is_comment(cells, delimiter)


def _count_numbers(cells: list[str]) -> int:
    return sum(parse_number(cell) is not None for cell in cells)
