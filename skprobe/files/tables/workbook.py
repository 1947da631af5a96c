"""Read an Excel workbook: choose the sheet, and turn its cells into texts."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from skprobe.common.extras import require
from skprobe.files.compression import check_archive, check_expansion
from skprobe.files.tables.chunks import CellChunk, Row, rows_per_chunk
from skprobe.files.tables.grid import Grid, GridOptions, check_sparsity, count_expected, count_title_rows, find_table
from skprobe.files.tables.table import MAX_CELL_LENGTH, Table, cell_too_long
from skprobe.messages import listing, option, warn

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell

_SUFFIXES = (".xlsx", ".xlsm")
_MAX_ROWS = 2**20  # This is Excel's own limit.
# A workbook may spell any character as _xHHHH_, but many programs also write such a text without escaping it, as in
# "slide_x1024_y2048.png". So only the escapes that writers really use are undone: line breaks and the underscore.
_ESCAPE = re.compile(r"_x(000[AD]|005F)_")


def is_workbook(path: Path) -> bool:
    """Tell whether a file's name is that of a workbook that can be read."""
    return path.suffix.lower() in _SUFFIXES


def read_workbook(path: Path, sheet_name: str | None, options: GridOptions) -> Table:
    """Return the table on one sheet: the one that is named, or else the only visible one that seems to hold data."""
    with _opened(path, with_results=False) as book:
        if sheet_name is None:
            names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        else:
            names = [_find_sheet(path, [sheet.title for sheet in book.worksheets], sheet_name)]
        sheets = [_SheetGrid(path, book, name) for name in names]
    filled = [sheet for sheet in sheets if not sheet.is_empty]
    if not filled:
        raise ValueError(f"{path} is empty. Check the path, or name a sheet with {option('sheet')}.")
    sheet = _choose_sheet(path, filled, options.expected)
    sheet.fill_in_results()
    check_expansion(path, max(sum(map(len, cells)) for _, cells in sheet.sample()))  # The header is among these rows.
    return find_table(sheet, options)


class _SheetGrid(Grid):
    """The cells of one sheet, in memory. A text that the workbook stores once is also held only once here."""

    unit = "row"

    def __init__(self, path: Path, book: Workbook, name: str) -> None:
        self.path = path
        self.name = name
        self._rows: list[Row] = []
        self._formulas: set[tuple[int, int]] = set()  # The row and the column of each, counted from 1.
        self._texts: dict[str, str] = {}
        with _explained(path):
            for number, filled in _filled_cells(path, book, name):
                cells = [""] * (filled[-1].column if filled else 0)
                for cell in filled:
                    cells[cell.column - 1] = self._as_text(cell)
                    if cell.data_type == "f":
                        self._formulas.add((number, cell.column))
                self._rows.append((number, cells))
        self.min_width = max((len(cells) for _, cells in self._rows), default=0)
        self.is_empty = not any(any(cells) for _, cells in self._rows)

    def chunks(self, has_header: bool) -> Iterator[CellChunk]:
        step = rows_per_chunk(self.min_width)
        for start in range(0, len(self._rows), step):
            yield CellChunk(self._rows[start : start + step])

    def wide_row_fix(self) -> str:
        return "Give every column a name, or clear the cells beside the table."

    def check_size(self, columns: Sequence[int]) -> None:
        all_rows = CellChunk(self._rows)
        check_expansion(self.path, sum(sum(map(len, all_rows.texts(column))) for column in columns))

    def fill_in_results(self) -> None:
        """Replace each formula by the result that is stored with it, and refuse a formula that has none."""
        if not self._formulas:
            return
        results: dict[tuple[int, int], ReadOnlyCell] = {}
        with _opened(self.path, with_results=True) as book, _explained(self.path):
            for number, filled in _filled_cells(self.path, book, self.name):
                results |= {(number, cell.column): cell for cell in filled if (number, cell.column) in self._formulas}
        missing = self._formulas - results.keys()
        if all(cell.value == 0 and cell.data_type == "n" for cell in results.values()):  # XlsxWriter stores 0 for each.
            missing = missing or self._formulas
        if missing:
            row, column = min(missing)
            address = f"{require('openpyxl').utils.get_column_letter(column)}{row}"
            raise ValueError(
                f"{self.path}, sheet {self.name!r}: the formula in {address} has no stored result. Open the workbook "
                "in a spreadsheet program, recalculate and save it; or write values in place of formulas, and text as "
                "text."
            )
        rows = dict(self._rows)
        for (row, column), cell in results.items():
            rows[row][column - 1] = self._as_text(cell)

    def _as_text(self, cell: ReadOnlyCell) -> str:
        value = cell.value
        if value is None:
            return ""
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            return str(value.date())
        if not isinstance(value, str):
            return str(value)
        if len(value) > MAX_CELL_LENGTH:
            raise cell_too_long(self.path, cell.row, self.unit)
        if value not in self._texts:
            unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
            self._texts[value] = unescaped.replace("\r\n", "\n").strip()
        return self._texts[value]


def _filled_cells(path: Path, book: Workbook, name: str) -> Iterator[tuple[int, list[ReadOnlyCell]]]:
    """Yield the number of each row that the sheet stores, with those of its cells that have a value."""
    sheet = book[name]
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    n_cells = 0
    n_filled = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"{path} has a cell below row {_MAX_ROWS:,}, which is the limit. Save the table as CSV.")
        if not cells:
            continue
        # The type "str" marks the result of a formula, which may be an empty text.
        filled = [cell for cell in cells if cell.value is not None or cell.data_type == "str"]
        n_cells += len(cells)
        n_filled += len(filled)
        check_sparsity(path, n_cells, n_filled)
        yield number, filled


def _find_sheet(path: Path, names: list[str], wanted: str) -> str:
    for name in names:
        if name.strip().casefold() == wanted.strip().casefold():
            return name
    raise ValueError(f"{path} has no sheet called {wanted!r}: it has {listing(names, 20)}. Correct {option('sheet')}.")


def _choose_sheet(path: Path, sheets: list[_SheetGrid], expected: frozenset[str]) -> _SheetGrid:
    """Return the only sheet, or else the only one whose header has an expected name."""
    if len(sheets) == 1:
        return sheets[0]
    likely = []
    for sheet in sheets:
        sample = sheet.sample()
        _, header = sample[count_title_rows(sample, expected)]
        if count_expected(header, expected):
            likely.append(sheet)
    if len(likely) != 1:
        names = listing((sheet.name for sheet in sheets), 20)
        raise ValueError(f"{path} has the sheets {names}. Choose one with {option('sheet')}.")
    [chosen] = likely
    others = listing(sheet.name for sheet in sheets if sheet is not chosen)
    warn(f"{path}: the sheet {chosen.name!r} is read, and not {others}. Choose another with {option('sheet')}.")
    return chosen


@contextmanager
def _opened(path: Path, with_results: bool) -> Iterator[Workbook]:
    """Open a workbook. openpyxl gives either the formulas or their stored results, and never both."""
    openpyxl = require("openpyxl")
    with _explained(path):
        check_archive(path)
        book = openpyxl.load_workbook(path, read_only=True, data_only=with_results, keep_links=False)
    with closing(book):
        yield book


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn the many errors that openpyxl raises for a damaged file into one that names the file."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # Its warnings are about styles.
            yield
    except Exception as error:
        is_ours = str(error).startswith(str(path))
        if is_ours or getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{path} is damaged, has a password, or is no {path.suffix} workbook ({error}). Save it again, or as CSV."
        ) from error
