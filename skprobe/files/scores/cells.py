"""What the cells of a table of scores say: numbers, lists of numbers, labels and ids."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from skprobe.files.numbers import parse_number
from skprobe.files.tables import Table
from skprobe.files.tables.table import MAX_NAME_LENGTH, Row
from skprobe.messages import listing, warn

CHOOSE = "Name the score columns with --score-columns"

_MAYBE_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE%])")
_LIST = re.compile(r"(?:tensor\(|array\()?\[+(?P<items>[^\[\]]+)\]+(?:(?:,[^\[\]]*)?\))?")
_SCALAR = re.compile(r"(?:np\.(?:float|int)\d+|tensor)\(([^(),]+)(?:,[^()]*)?\)")  # An item of list(array).
_MOST_CHARACTERS = 2**26  # Of an array of ids, in which each takes the room of the longest.
_Item = TypeVar("_Item")


def parsed(table: Table, places: list[int]) -> Iterator[list[float | None]]:
    marks: set[str] = set()
    doubt = None
    for line, row in table.rows():
        cells = [row[place] for place in places]
        text = "\t".join(cells)
        marks.update(mark for mark in ".," if mark in text)
        if doubt is None and (match := _MAYBE_THOUSANDS.search(text)):
            doubt = f"{table.unit} {line}: {match[0]!r}"
        if doubt and len(marks) > 1:
            raise ValueError(
                f"{table.path}, {doubt} may be a fraction or thousands, as the scores mix points and commas. "
                "Write them all with one decimal mark, and no mark for thousands."
            )
        values = list(map(parse_number, cells))
        if None in values:
            place = places[values.index(None)]
            raise ValueError(
                f"{table.path}, {table.unit} {line}: the column {table.header[place]!r} holds {row[place][:60]!r}, "
                f"not a number. Correct or remove that row. If that is no class, {CHOOSE.lower()}."
            )
        yield values


def check_thousands(table: Table, places: list[int]) -> None:
    """1,250 is a fraction where another logit, such as 0,5, shows the comma to be a decimal one."""
    first = None
    largest_plain = -1.0
    for line, row in table.rows():
        for cell in (row[place] for place in places):
            value = parse_number(cell)
            if match := _MAYBE_THOUSANDS.search(cell):
                first = first or (line, match[0])
            elif value is not None and ("." in cell or "," in cell):
                return
            elif value is not None and np.isfinite(value):
                largest_plain = max(largest_plain, abs(value))
    if first is None:
        return
    line, text = first
    doubt = (
        f"{table.path}, {table.unit} {line}: {text!r} may be a fraction or thousands, and no other score shows which."
    )
    remedy = "Write the scores with a decimal point, and no mark for thousands."
    if "," in text and largest_plain > 0:
        raise ValueError(f"{doubt} {remedy}")
    if "," in text or largest_plain >= 100:
        warn(f"{doubt} It is read as a fraction. {remedy}")


def list_items(cell: str) -> list[str] | None:
    """The numbers in a list, as JSON, Python, numpy or torch prints one. None for any other cell."""
    match = _LIST.fullmatch(cell)
    items = re.findall(r'[^\s,"]+', _SCALAR.sub(r"\1", match["items"])) if match else []
    return items if items and parse_number(items[0]) is not None else None


def spread_list(table: Table, place: int, width: int) -> Table:
    """The table with `width` more columns at its end, for the items of the lists in one."""

    def rows() -> Iterator[Row]:
        for line, cells in table.rows():
            items = list_items(cells[place]) or []
            if len(items) != width or "..." in items:
                raise ValueError(
                    f"{table.path}, {table.unit} {line}: the column {table.header[place]!r} holds "
                    f"{cells[place][:60]!r}, not a whole list of {width:,} numbers. Correct or remove that row."
                )
            yield line, cells + items

    names = [f"{table.header[place]}[{item}]" for item in range(width)]
    return Table(table.path, table.header + names, rows, unit=table.unit)


def filled_column(table: Table, place: int, role: str) -> np.ndarray:
    """All of a column of labels or groups."""
    cells = []
    empty = []
    for line, row in table.rows():
        if role == "label" and len(row[place]) > MAX_NAME_LENGTH:
            raise _too_long(table, line, role)
        cells.append((line, row[place]))
        if not row[place]:
            empty.append(line)
    if empty:
        raise ValueError(
            f"{table.path}: the column {table.header[place]!r} is empty on {table.unit}{'s' * (len(empty) > 1)} "
            f"{listing(empty)}. Fill or remove those rows."
        )
    return _as_array(table, cells, role)


def text_chunks(table: Table, place: int, step: int, role: str) -> Iterator[np.ndarray]:
    cells = ((line, row[place]) for line, row in table.rows())
    return (_as_array(table, batch, role) for batch in batches(cells, step))


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def _as_array(table: Table, cells: list[tuple[int, str]], role: str) -> np.ndarray:
    line, longest = max(cells, key=lambda cell: len(cell[1]), default=(0, ""))
    if len(longest) > MAX_NAME_LENGTH and len(longest) * len(cells) > _MOST_CHARACTERS:
        raise _too_long(table, line, role)
    return np.array([text for _, text in cells])


def _too_long(table: Table, line: int, role: str) -> ValueError:
    return ValueError(
        f"{table.path}, {table.unit} {line}: the {role} is over the limit of {MAX_NAME_LENGTH:,} characters. "
        "Shorten it, or close the quote that it opens."
    )
