"""Read one cell of labels: as the names that it lists, or as the number that says whether one label applies."""

import ast
import re
from collections.abc import Set

import numpy as np

from skprobe.common.arrays import as_numpy
from skprobe.common.numbers import parse_number
from skprobe.labels.matching import ClassIndex, label_text, whole_number

Listed = tuple[str, ...] | None  # The texts that a row lists, or None if the row is not labelled.

_MISSING_TEXTS = frozenset({"nan", "none", "null", "na", "n/a", "<na>", "#n/a", "?"})
# A cell of names that says "none" may mean that no label applies, so only the spellings of programs count as missing.
_UNLABELLED_CELLS = frozenset({"nan", "NaN", "None", "NA", "<NA>", "#N/A", "null", "NULL", "-1", "-1.0"})
_TRUTH_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SEPARATOR = re.compile(r"[,;|\t\r\n]")
# A part ends at any separator. But +, &, / and a space separate only known names, because many names hold them.
_PART = re.compile(r"[^,;|+&/\s]+")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')
_BRACKETS = ("[]", "()", "{}")


def number_in(text: str) -> float | None:
    """Return the number in a cell of one label's column. It is NaN if the cell is empty, and None if it is a word."""
    word = text.casefold()
    if not word or word in _MISSING_TEXTS:
        return np.nan
    return _TRUTH_WORDS.get(word, parse_number(text))


def cell_text(cell: object) -> str:
    """Return one value as a text. It may be a scalar of numpy or torch."""
    if hasattr(cell, "item"):
        cell = cell.item()
    return label_text(cell)


def texts_in_list(cell: object) -> tuple[str, ...]:
    """Return the text of each entry of a list, a set or a vector."""
    entries = cell if isinstance(cell, list | tuple | Set) else as_numpy(cell).tolist()
    return tuple(cell_text(entry) for entry in entries)


def split_cell(cell: str, index: ClassIndex) -> Listed:
    """Return the labels in a cell: "joy,love", "joy love", "3|17", or a list as Python, numpy or JSON writes it.

    Return None if the cell says that its row is not labelled. `index` holds the known names.
    """
    if _is_name(cell, index):
        return (cell,)
    if cell in _UNLABELLED_CELLS:
        return None
    if cell == "set()":
        return ()
    if cell[:1] + cell[-1:] in _BRACKETS:
        cell = cell[1:-1]
        outside_quotes = _QUOTED.sub("", cell)
        if not _PART.search(outside_quotes):
            return tuple(_unquoted(text) for text in _QUOTED.findall(cell))
    known = _fewest_names(cell, index)
    if known is not None:
        return known
    names: list[str] = []
    for part in map(str.strip, _SEPARATOR.split(cell)):
        if part:
            names.extend(_fewest_names(part, index) or [part])
    return tuple(names)


def _unquoted(literal: str) -> str:
    """Return the text of a string literal of Python or JSON."""
    if "\\" not in literal:
        return literal[1:-1].strip()
    return label_text(ast.literal_eval(literal.replace("\\/", "/").replace("\n", " ")))


def _is_name(text: str, index: ClassIndex) -> bool:
    """Tell whether a text names a label. "1,0" lists two numbers, and is not 1 with a decimal comma."""
    return index.is_name(text) and not ("," in text and whole_number(text) is not None)


def _fewest_names(cell: str, index: ClassIndex) -> tuple[str, ...] | None:
    """Split a cell into as few names and numbers as possible. Return None if some part of it is neither."""
    parts = list(_PART.finditer(cell))
    if all(parse_number(part[0]) is not None for part in parts) and not index.is_name(cell):
        return tuple(part[0] for part in parts)
    best: dict[int, tuple[str, ...]] = {0: ()}  # The value at n is the shortest split of the first n parts.
    for start, first in enumerate(parts):
        if start not in best:
            continue
        for stop in range(start + 1, len(parts) + 1):
            name = _name_between(cell, first.start(), parts[stop - 1].end(), index)
            if name is None:
                continue
            split = (*best[start], name)
            if stop not in best or len(split) < len(best[stop]):
                best[stop] = split
    return best.get(len(parts))


def _name_between(cell: str, start: int, stop: int, index: ClassIndex) -> str | None:
    """Return the name that `cell[start:stop]` spells, or None. It may go on with signs after that, as "C++" does."""
    rest = cell[stop:]
    n_signs = len(rest) - len(rest.lstrip("+&/"))
    for text in (cell[start : stop + n_signs], cell[start:stop]):
        if _is_name(text, index):
            return text
    return None
