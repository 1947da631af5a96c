"""Tables as numpy.savetxt writes them: spaces between the numbers, and a header and a footer that are comments."""

import re
from collections.abc import Iterator
from itertools import islice

from skprobe.files.numbers import parse_number
from skprobe.files.tables.table import Row

COMMENT = "# "

_SAMPLE_LINES = 100
_OTHER_DELIMITER = re.compile(r" *[,;|\t] *")


def is_spaced(lines: Iterator[str]) -> bool:
    """Whether most lines hold several numbers, with only spaces between them."""
    sample = [line for line in islice(lines, _SAMPLE_LINES) if line.strip() and not line.startswith(COMMENT)]
    n_spaced = sum(not _OTHER_DELIMITER.search(line) and _count_numbers(line.split()) > 1 for line in sample)
    return n_spaced > 0 and n_spaced >= len(sample) / 2


def uncommented(records: Iterator[Row], delimiter: str, header: bool) -> Iterator[Row]:
    """The last comment above the numbers is their header, if it has a name for each column."""
    comments = []
    for line, cells in records:
        if _is_comment(cells, delimiter):
            comments.append((line, cells))
        elif any(cells):
            break
    else:
        yield from comments
        return
    has_numbers = _count_numbers(cells) > 0
    if header and comments and (has_numbers or len(cells) == 1):
        yield from _header(comments[-1], delimiter, len(cells))
    yield line, cells
    for line, cells in records:
        is_text_alone = delimiter == " " or len(cells) == 1
        if not (has_numbers and is_text_alone and _is_comment(cells, delimiter)):
            yield line, cells


def _header(comment: Row, delimiter: str, width: int) -> list[Row]:
    """It is typed by hand, so it may have another delimiter than the numbers."""
    line, cells = comment
    text = delimiter.join(cells).removeprefix(COMMENT).strip()
    readings = [_OTHER_DELIMITER.split(text), text.split()]
    if delimiter != " ":
        readings.insert(0, [cells[0].removeprefix(COMMENT).strip(), *cells[1:]])
    return [(line, names) for names in readings if len(names) == width][:1]


def _is_comment(cells: list[str], delimiter: str) -> bool:
    return cells[0] == COMMENT.strip() if delimiter == " " else cells[0].startswith(COMMENT)


def _count_numbers(cells: list[str]) -> int:
    return sum(parse_number(cell) is not None for cell in cells)
