"""What the first pass over a table keeps: its size, its first and last rows, and what kind of value each column has."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from skprobe.common.numbers import parse_number
from skprobe.files.tables.chunks import Row, RowChunk

# "1,250" and "1.250" may each be a fraction, or a whole number with a separator for thousands.
MAYBE_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE%])")

_N_LAST_ROWS = 8  # A summary has at most as many rows as pandas' describe() gives.
_MAX_DISTINCT = 4096
_MAX_DISTINCT_LENGTH = 256
# No number has these letters, not even "1e5" or "Infinity". Searching for them is much quicker than a failed parse.
_LETTER_OF_NO_NUMBER = re.compile(r"[a-dg-hj-mo-su-xzA-DG-HJ-MO-SU-XZ]")


@dataclass
class ColumnProfile:
    """What kind of values a column holds. Its later cells are not looked at once it `is_complete`."""

    has_numbers: bool = False
    has_fractions: bool = False
    has_only_bits: bool = True  # Every number is 0 or 1.
    is_increasing: bool = True
    distinct: set[str] = field(default_factory=set)  # Up to a few thousand of its different short cells.
    # These three help to decide whether a cell such as "1,250" is a fraction.
    first_ambiguous: tuple[int, str] | None = None  # The line and the text of the first such cell.
    has_clear_decimal: bool = False  # Some cell, such as "0,5", can only have a decimal separator.
    largest_plain: float = -1  # The largest magnitude among the numbers that have no separator.
    _previous: float = -math.inf

    @property
    def is_complete(self) -> bool:
        """Whether the column is known to hold fractions, which is all that matters about a column of scores."""
        return self.has_fractions and self.has_clear_decimal

    def add(self, lines: Sequence[int], cells: list[str]) -> None:
        """Take account of more cells. Each different cell is parsed only once."""
        distinct = dict.fromkeys(cells)
        if len(distinct) < len(cells):
            self.is_increasing = False
        for cell in filterfalse(_LETTER_OF_NO_NUMBER.search, distinct):
            value = parse_number(cell)
            if value is None:
                continue
            self._add_number(value)
            if "." not in cell and "," not in cell:
                if math.isfinite(value):
                    self.largest_plain = max(self.largest_plain, abs(value))
            elif (match := MAYBE_THOUSANDS.search(cell)) is None:
                self.has_clear_decimal = True
            elif self.first_ambiguous is None:
                self.first_ambiguous = (lines[cells.index(cell)], match[0])
            if self.is_complete:
                return
        short_cells = (cell for cell in distinct if 0 < len(cell) <= _MAX_DISTINCT_LENGTH)
        self.distinct.update(islice(short_cells, _MAX_DISTINCT - len(self.distinct)))

    def _add_number(self, value: float) -> None:
        self.has_numbers = True
        if not value.is_integer():
            self.has_fractions = True
        if value not in (0, 1):
            self.has_only_bits = False
        if value <= self._previous:
            self.is_increasing = False
        self._previous = value


@dataclass(frozen=True)
class Survey:
    """The result of the first pass. A column that was not surveyed has empty cells here, and an empty profile."""

    n_rows: int
    first_row: Row | None
    last_rows: list[Row]  # The first row is never among them.
    columns: Sequence[int]  # The columns that were surveyed.
    profiles: list[ColumnProfile]  # One for each column of the table.


class Surveyor:
    """Builds a `Survey` from a table's chunks, in memory that does not grow with the number of rows."""

    def __init__(self, with_profiles: bool) -> None:
        self.n_rows = 0
        self._with_profiles = with_profiles
        self._profiles: dict[int, ColumnProfile] = defaultdict(ColumnProfile)
        self._complete: set[int] = set()
        self._first: RowChunk | None = None
        self._last: deque[RowChunk] = deque()  # These are just enough chunks to hold the last rows.

    def add(self, chunk: RowChunk, columns: Iterable[int]) -> None:
        """Take account of the next chunk, which has values in at most these columns."""
        if self._first is None:
            self._first = chunk.take([0])
        self._last.append(chunk)
        while sum(map(len, self._last)) - len(self._last[0]) >= _N_LAST_ROWS:
            self._last.popleft()
        self.n_rows += len(chunk)
        if not self._with_profiles:
            return
        for column, lines, cells in chunk.filled_cells(set(columns) - self._complete):
            profile = self._profiles[column]
            profile.add(lines, cells)
            if profile.is_complete:
                self._complete.add(column)

    def finish(self, kept: Sequence[int], surveyed: Sequence[int] | None = None) -> Survey:
        """Return the survey of a table whose columns are the chunks' columns `kept`."""
        first_row = None if self._first is None else next(self._first.rows(kept))
        tails = [chunk.take(range(len(chunk))[-_N_LAST_ROWS:]) for chunk in self._last]
        last_rows = [row for tail in tails for row in tail.rows(kept) if row != first_row][-_N_LAST_ROWS:]
        profiles = [self._profiles[column] for column in kept]
        return Survey(self.n_rows, first_row, last_rows, range(len(kept)) if surveyed is None else surveyed, profiles)
