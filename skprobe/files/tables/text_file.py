"""The lines of a text file, in whatever encoding it has."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from skprobe.files.tables.table import MAX_CELL_LENGTH, cell_too_long
from skprobe.messages import warn

FENCE = re.compile(r"```[a-z]*\s*")  # The line above and below a table that was copied from Markdown.

_MAX_LINE_LENGTH = 10 * MAX_CELL_LENGTH
_CHUNK = 2**20
_MARKS = {  # UTF-32's first, since one of them starts as UTF-16's does.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
}
_REMEDY = "Save it as UTF-8, or name its encoding with --encoding (encoding=), such as cp1251 or shift_jis."


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding or _detect(path)
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None

    def lines(self) -> Iterator[str]:
        """Every kind of line ending comes as a line feed."""
        with self.path.open(encoding=self.encoding) as file:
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


def _detect(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for start, kind in _NOT_TEXT.items():
        if head.startswith(start):
            raise ValueError(f"{path} is {kind}, not a text table. Save it as CSV.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    line = _first_line_not_utf8(path)
    if line is None:
        return "utf-8"
    if b"\0" in head or not _looks_western(path):
        raise ValueError(f"{path}, line {line}: it is not UTF-8, and the file does not look Windows-1252. {_REMEDY}")
    warn(f"{path} is not UTF-8, so it is read as Windows-1252. If it is something else, pass --encoding (encoding=).")
    return "cp1252"


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK), b"")


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for chunk in _chunks(path):
            decoder.decode(chunk)
            line += chunk.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _looks_western(path: Path) -> bool:
    """Accents stand alone among ASCII letters. Other alphabets come in runs, and damaged UTF-8 mostly decodes."""
    high = in_runs = as_utf8 = 0
    for chunk in _chunks(path):
        high += len(chunk) - len(chunk.decode("ascii", "ignore"))
        in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{3,}", chunk)))
        as_utf8 += len(chunk.decode("utf-8", "ignore").encode()) - len(chunk.decode("ascii", "ignore"))
    return in_runs < high / 3 and as_utf8 < high / 10
