"""The lines of a text file, in whatever encoding it has."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import charset_normalizer

from skprobe.files.packing import check_packed, is_packed, open_unpacked
from skprobe.files.tables.table import MAX_CELL_LENGTH, cell_too_long
from skprobe.messages import warn

FENCE = re.compile(r"```[a-z]*\s*")  # The line above and below a table that was copied from Markdown.

_MAX_LINE_LENGTH = 10 * MAX_CELL_LENGTH
# Given every encoding that it knows, charset-normalizer takes short Western texts for other alphabets.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive, not a text table. Name a workbook .xlsx, and unpack an archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook, not a text table. Save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed with gzip. End its name in .gz, or unpack it",
    b"\xfd7zXZ": "compressed with xz. End its name in .xz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"PAR1\x15": "a Parquet file, not a text table. Unpack it if it is compressed, and end its name in .parquet",
    b"ARROW1\0": "an Arrow or Feather file. Save it as Parquet or CSV",
    b"\x93NUMPY": "an array of numpy's, not a text table. Unpack it if it is compressed, and end its name in .npy",
    b"\x80\x04\x95": "a pickle, and reading one could run any code. Save it as CSV or with numpy.savez",
    b"\x80\x05\x95": "a pickle, and reading one could run any code. Save it as CSV or with numpy.savez",
}
_REMEDY = "Save it as UTF-8, or name its encoding with --encoding (encoding=), such as cp1251 or shift_jis."


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        if is_packed(path):
            check_packed(path)
        _refuse_other_formats(path)
        self.path = path
        self.encoding = encoding or ("utf-8" if _is_utf8(path) else _other_encoding(path))
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None

    def lines(self) -> Iterator[str]:
        """Every kind of line ending comes as a line feed."""
        with open_unpacked(self.path, "rt", self.encoding) as file:
            try:
                for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_LENGTH), ""), 1):
                    if len(line) == _MAX_LINE_LENGTH:
                        raise cell_too_long(self.path, number)
                    if "\0" in line:
                        raise ValueError(f"{self.path}, line {number}: it holds NUL, so it is not text. {_REMEDY}")
                    # Files that were joined have a mark at each seam, and DOS ends a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a")
            except UnicodeError as error:
                raise ValueError(f"{self.path} is not {self.encoding} text. {_REMEDY}") from error


def _refuse_other_formats(path: Path) -> None:
    with open_unpacked(path) as file:
        head = file.read(8)
    for start, kind in _NOT_TEXT.items():
        if head.startswith(start):
            raise ValueError(f"{path} is {kind}.")


def _is_utf8(path: Path) -> bool:
    """charset-normalizer cannot be asked this: it takes UTF-8 numbers with true minus signs for Windows-1252."""
    with open_unpacked(path, "rt", "utf-8") as file, suppress(UnicodeDecodeError):
        return not any("\0" in chunk for chunk in iter(partial(file.read, 2**16), ""))
    return False


def _other_encoding(path: Path) -> str:
    with open_unpacked(path) as file:
        match = charset_normalizer.from_bytes(file.read(), cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise ValueError(f"{path} is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. {_REMEDY}")
    if match.encoding == "cp1252":
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, pass --encoding (encoding=).")
    return match.encoding
