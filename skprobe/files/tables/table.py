"""A table, whatever form its file has."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

MAX_CELL_LENGTH = 10_000_000  # Characters. "War and Peace" has a third of that.
MAX_NAME_LENGTH = 4096  # Every row's label, id, group or path is stored at the width of the longest.

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.


def folded(name: str) -> str:
    """What is left of a name without its letter case, underscores and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Table:
    """Cells are as written, less the spaces around them. Empty rows and nameless empty columns are left out."""

    path: Path
    header: list[str]
    rows: Callable[[], Iterator[Row]]  # Reads the file again. Each row has one cell for each name in the header.
    unit: str = field(default="line", kw_only=True)  # What messages call the place of a row.

    def find(self, names: Iterable[str]) -> list[int]:
        """The columns that have any of these names."""
        wanted = {folded(name) for name in names}
        return [place for place, name in enumerate(self.header) if folded(name) in wanted]

    def columns(self, places: Iterable[int]) -> tuple[list[int], dict[int, list[str]]]:
        """Each row's line, and the cells of some columns."""
        lines: list[int] = []
        columns: dict[int, list[str]] = {place: [] for place in places}
        for line, cells in self.rows():
            lines.append(line)
            for place, column in columns.items():
                column.append(cells[place])
        return lines, columns


def cell_too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: a cell is over the limit of {MAX_CELL_LENGTH:,} characters. "
        "Shorten it, or close the quote that it opens."
    )
