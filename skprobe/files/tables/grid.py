"""Find the table in rows of cells, as a CSV file or a sheet has them: below any title, less what is empty."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from skprobe.files.numbers import parse_number
from skprobe.files.tables.table import Row, Table, folded
from skprobe.messages import listing, warn

_SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 30


@dataclass(frozen=True)
class Grid:
    path: Path
    records: Callable[[], Iterator[Row]]
    too_wide: str  # The remedy for a row with more cells than the header.
    unit: str = "line"

    def filled(self) -> Iterator[Row]:
        return (record for record in self.records() if any(record[1]))

    def sample(self) -> list[Row]:
        return list(islice(self.filled(), _SAMPLE_ROWS))

    def table(self, expected: set[str], header: bool) -> Table:
        sample = self.sample()
        if not sample:
            raise ValueError(f"{self.path} is empty. Check the path.")
        start = first_row(sample, expected)
        first_line, first = sample[start]
        names = first if header else [""] * len(first)

        def body() -> Iterator[Row]:
            for line, cells in self.records():
                is_header = header and len(names) > 1 and cells == names  # Files that were joined repeat it.
                if line >= first_line + header and not is_header:
                    yield line, cells + [""] * (len(names) - len(cells))

        kept = self._used_columns(body(), sample[start], header)
        if any(_may_be_data(cells, first) for _, cells in sample[:start]):
            role = "header" if header else "first row"
            warn(f"{self.path}: {self.unit} {first_line} is taken as the {role}, and what is above it as a title.")
        titles = [names[place] if header else str(number) for number, place in enumerate(kept, 1)]

        def rows() -> Iterator[Row]:
            return ((line, [cells[place] for place in kept]) for line, cells in body() if any(cells))

        return Table(self.path, titles, rows, unit=self.unit)

    def _used_columns(self, body: Iterator[Row], first: Row, header: bool) -> list[int]:
        """The columns with a name or a value. Every row is checked on the way."""
        first_line, names = first
        # A trailing delimiter on the header must not make room for a cell that a stray one has split.
        width = max(place for place, cell in enumerate(names) if cell) + 1 if header else len(names)
        used = {place for place, name in enumerate(names) if name}
        empty = []
        n_inside = 0
        for line, cells in body:
            if not any(cells):
                empty.append(line)
                continue
            n_inside = len(empty)
            if any(cells[width:]):
                raise ValueError(
                    f"{self.path}, {self.unit} {line}: it has {len(cells)} cells, but {self.unit} {first_line} has "
                    f"{width}. {self.too_wide}"
                )
            if len(used) < width:
                used.update(place for place, cell in enumerate(cells) if cell)
        if n_inside:  # That is how pandas writes a row of missing values.
            warn(f"{self.path}: every cell is empty on {self.unit} {listing(empty[:n_inside])}, which is left out.")
        return sorted(used)


def first_row(sample: list[Row], expected: set[str]) -> int:
    """Where the table starts, below any title."""
    top = [cells for _, cells in sample[:_MOST_TITLE_ROWS]]
    counts = Counter(_filled(cells) for _, cells in sample)
    usual = max(counts, key=lambda count: (counts[count], count))
    by_shape = next((place for place, cells in enumerate(top) if _filled(cells) > usual / 2), 0)
    known = [count_known(cells, expected) for cells in top]
    by_name = max(range(len(top)), key=lambda place: (known[place], place == by_shape))
    # One expected name further down may be a text or a label that happens to read so.
    is_header = (
        known[by_name] > 1 or by_name < by_shape or (usual == 1 and by_name <= 3 and top.count(top[by_name]) == 1)
    )
    return by_name if known[by_name] and is_header else by_shape


def count_known(cells: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(folded, cells))) if expected else 0


def _may_be_data(cells: list[str], first: list[str]) -> bool:
    return _filled(cells) >= _filled(first) or any(parse_number(cell) is not None for cell in cells)


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")
