"""Excel workbooks: choose the sheet, and read its cells as text."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from skprobe.common.extras import require
from skprobe.files.packing import check_archive, check_expansion
from skprobe.files.tables.grid import Grid, count_known, first_row
from skprobe.files.tables.table import Row, Table
from skprobe.messages import listing, warn

SUFFIXES = (".xlsx", ".xlsm")

_CHOOSE = "--sheet (sheet=)"
_TOO_WIDE = "Give every column a name, or clear the cells beside the table."
_Place = tuple[int, int]  # A cell's row and column, from 1.


def read_workbook(path: Path, expected: set[str], sheet: str | None, header: bool) -> Table:
    with _opened(path, values=False) as book:
        visible = [each.title for each in book.worksheets if each.sheet_state == "visible"]
        names = visible if sheet is None else [_named(path, [each.title for each in book.worksheets], sheet)]
        sheets = {name: _read_sheet(path, book[name]) for name in names}
    filled = {name: rows for name, (rows, _) in sheets.items() if rows}
    if not filled:
        raise ValueError(f"{path} is empty. Check the path, or name a sheet with {_CHOOSE}.")
    name = _choose(path, filled, expected)
    rows, formulas = sheets[name]
    if formulas:
        _fill_in_results(path, name, dict(rows), formulas)
    return _grid(path, rows).table(expected, header)


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    """openpyxl gives either the formulas or their stored `values`."""
    openpyxl = require("openpyxl")
    with _explained(path):
        check_archive(path)
        book = openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)
    with closing(book):
        yield book


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles.
            yield
    except Exception as error:  # A damaged file fails in many ways.
        if str(error).startswith(str(path)) or getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{path} is damaged, has a password, or is no {path.suffix} workbook ({error}). Save it again, or as CSV."
        ) from error


def _named(path: Path, names: list[str], wanted: str) -> str:
    for name in names:
        if name.strip().casefold() == wanted.strip().casefold():
            return name
    raise ValueError(f"{path} has no sheet called {wanted!r}: it has {listing(names, 20)}. Correct {_CHOOSE}.")


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    return sheet.iter_rows()


def _read_sheet(path: Path, sheet: Any) -> tuple[list[Row], set[_Place]]:
    """The rows that hold something, and where the formulas are."""
    rows = []
    formulas = set()
    width = 0
    with _explained(path):
        for number, cells in enumerate(_cells(sheet), 1):
            texts = [_as_text(cell.value) for cell in cells]
            formulas |= {(number, column) for column, cell in enumerate(cells, 1) if cell.data_type == "f"}
            if texts:
                rows.append((number, texts))
            width = max(width, len(texts))
            check_expansion(path, 8 * width * len(rows) + number)
    padded = [(number, texts + [""] * (width - len(texts))) for number, texts in rows]
    return padded if any(any(texts) for _, texts in rows) else [], formulas


def _choose(path: Path, sheets: dict[str, list[Row]], expected: set[str]) -> str:
    if len(sheets) == 1:
        return next(iter(sheets))
    samples = {name: _grid(path, rows).sample() for name, rows in sheets.items()}
    likely = [name for name, rows in samples.items() if count_known(rows[first_row(rows, expected)][1], expected)]
    if len(likely) != 1:
        raise ValueError(f"{path} has the sheets {listing(sheets, 20)}. Choose one with {_CHOOSE}.")
    others = listing(name for name in sheets if name != likely[0])
    warn(f"{path}: the sheet {likely[0]!r} is read, and not {others}. Choose another with {_CHOOSE}.")
    return likely[0]


def _fill_in_results(path: Path, name: str, rows: dict[int, list[str]], formulas: set[_Place]) -> None:
    with _opened(path, values=True) as book, _explained(path):
        results = {
            (number, column): cell
            for number, cells in enumerate(_cells(book[name]), 1)
            for column, cell in enumerate(cells, 1)
            if (number, column) in formulas
        }
    missing = [place for place, cell in results.items() if cell.value is None and cell.data_type != "str"]
    if all(cell.value == 0 and cell.data_type == "n" for cell in results.values()):  # XlsxWriter stores 0 for each.
        missing = list(results)
    if missing:
        row, column = missing[0]
        cell = f"{require('openpyxl').utils.get_column_letter(column)}{row}"
        raise ValueError(
            f"{path}, sheet {name!r}: the formula in {cell} has no stored result. Open the workbook in a spreadsheet "
            "program, recalculate and save it; or write values in place of formulas, and text as text."
        )
    for (row, column), cell in results.items():
        rows[row][column - 1] = _as_text(cell.value)


def _grid(path: Path, rows: list[Row]) -> Grid:
    return Grid(path, lambda: iter(rows), _TOO_WIDE, unit="row")


def _as_text(value: Any) -> str:
    if isinstance(value, str):  # A workbook spells a control character as _x000D_.
        return require("openpyxl.utils.escape").unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
