"""Labels that a table gives as one column of 0s and 1s for each class, or as such a list."""

import re

import numpy as np

from skprobe.files.labels import label_key
from skprobe.files.numbers import parse_number
from skprobe.files.scores.cells import list_items, spread_list
from skprobe.files.scores.titles import class_titles
from skprobe.files.tables import Table
from skprobe.messages import listing

_TRUTHS = {"true": 1.0, "false": 0.0}
_WORD = r"(?:y[ _]true|true[ _]label|is|y|labels?|targets?|true|truth|class|actual|one[ _]?hot)"
_PREFIX = re.compile(rf"^{_WORD}(?:[ _.:=]+|(?=\d))|[ _.]{_WORD}$", re.IGNORECASE)


def as_bit(cell: str) -> float | None:
    """pandas writes its dummies as True and False."""
    return _TRUTHS.get(cell.casefold(), parse_number(cell))


def is_one_hot(cells: list[str]) -> bool:
    bits = list(map(as_bit, cells))
    return len(bits) > 1 and bits.count(1) == 1 and bits.count(0) == len(bits) - 1


def from_columns(table: Table, places: list[int], score_titles: list[str] | None) -> np.ndarray:
    """The classes' names, where the score columns have the same; or else the columns' numbers."""
    titles = [table.header[place] for place in places]
    classes = set(map(label_key, class_titles(score_titles or [])))
    bare = [_PREFIX.sub("", title, count=1) for title in titles]
    unshared = [title.rpartition("_")[2] for title in titles]
    names = next((each for each in (titles, bare, unshared) if set(map(label_key, each)) == classes), None)
    if names is None and all(isinstance(key, str) for key in classes) and classes & set(map(label_key, bare)):
        names = bare  # Some differ, which matching the labels will say.
    numbers = _hot_places(table, places)
    if names is None and set(map(label_key, bare)) == set(range(len(bare))):
        names = bare
    return numbers if names is None else np.array(names)[numbers]


def from_lists(table: Table, place: int) -> np.ndarray | None:
    """None if the column holds no one-hot lists."""
    items = next((list_items(cells[place]) for _, cells in table.rows()), None)
    if items is None or not is_one_hot(items):
        return None
    spread = spread_list(table, place, len(items))
    return _hot_places(spread, list(range(len(table.header), len(spread.header))))


def _hot_places(table: Table, places: list[int]) -> np.ndarray:
    numbers = []
    for line, row in table.rows():
        cells = [row[place] for place in places]
        if not is_one_hot(cells):
            raise ValueError(
                f"{table.path}, {table.unit} {line}: the one-hot labels {listing(table.header[p] for p in places)} "
                "must hold one 1 and otherwise 0s. Give each row one class."
            )
        numbers.append(list(map(as_bit, cells)).index(1))
    return np.array(numbers, np.intp)
