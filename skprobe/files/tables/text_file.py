"""Read a text file in blocks of whole lines, in whichever of the usual encodings it has."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import charset_normalizer

from skprobe.files.compression import check_compressed, is_compressed, open_decompressed
from skprobe.files.tables.table import MAX_CELL_LENGTH, cell_too_long
from skprobe.messages import option, warn

CODE_FENCE = re.compile(r"```[a-z]*\s*")  # This line stands above and below a table that was copied from Markdown.

_MAX_LINE_LENGTH = 10 * MAX_CELL_LENGTH
_FIRST_BLOCK_LENGTH = 2**8
_MAX_BLOCK_LENGTH = 2**20
# If charset-normalizer may choose among all encodings, it takes short Western texts for other alphabets.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_PICKLE = "a pickle, and reading one could run any code. Save it as CSV or with numpy.savez"
# What a file is if it starts with these bytes, and what to do about that.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive, not a text table. Name a workbook .xlsx, and unpack an archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook, not a text table. Save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed with gzip. End its name in .gz, or unpack it",
    b"\xfd7zXZ": "compressed with xz. End its name in .xz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"PAR1\x15": "a Parquet file, not a text table. Unpack it if it is compressed, and end its name in .parquet",
    b"ARROW1\0": "an Arrow or Feather file. Save it as Parquet or CSV",
    b"\x93NUMPY": "a numpy array, not a text table. Unpack it if it is compressed, and end its name in .npy",
    b"\x80\x04\x95": _PICKLE,
    b"\x80\x05\x95": _PICKLE,
}

_Result = TypeVar("_Result")


class _WrongEncoding(ValueError):
    """The bytes of a file are not text in the encoding that was tried."""


class TextFile:
    """A text file, which may be compressed. Unless `encoding` is given, UTF-8 is tried first."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        if is_compressed(path):
            check_compressed(path)
        _refuse_other_formats(path)
        self.path = path
        self.encoding = encoding or "utf-8"
        self._is_encoding_known = bool(encoding)
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None

    def decode_with(self, read: Callable[[], _Result]) -> _Result:
        """Call a function that reads the whole file. If the file is not UTF-8, find its encoding and call it again.

        charset-normalizer cannot be asked first, because it takes UTF-8 numbers with true minus signs for Windows-1252.
        """
        try:
            return read()
        except _WrongEncoding:
            if self._is_encoding_known:
                raise
        self.encoding = _detect_encoding(self.path)
        self._is_encoding_known = True
        return read()

    def lines(self) -> list[str]:
        """Return all lines of a small file."""
        return self.decode_with(lambda: list(self.iterate_lines()))

    def iterate_lines(self) -> Iterator[str]:
        """Yield each line, without its ending."""
        with self.open() as reader:
            for block in reader.blocks():
                yield from split_lines(block)

    @contextmanager
    def open(self) -> Iterator["BlockReader"]:
        """Open the file at its start."""
        with open_decompressed(self.path, "rt", self.encoding) as stream:
            yield BlockReader(self, stream)


class BlockReader:
    """An open text file. Every kind of line ending is read as a line feed."""

    def __init__(self, file: TextFile, stream: IO[str]) -> None:
        self.next_line = 1
        self._file = file
        self._stream = stream

    def blocks(self) -> Iterator[str]:
        """Yield blocks of whole lines. The first blocks are small, so that looking at the top of a file is cheap."""
        length = _FIRST_BLOCK_LENGTH
        while block := self.read(length):
            yield block
            length = min(4 * length, _MAX_BLOCK_LENGTH)

    def read(self, length: int = 0) -> str:
        """Return the next `length` characters and the rest of their line, or an empty text at the end of the file."""
        path = self._file.path
        try:
            start = self._stream.read(length)
            rest = self._stream.readline(_MAX_LINE_LENGTH)
        except UnicodeError as error:
            raise _WrongEncoding(f"{path} is not {self._file.encoding} text. {_encoding_fix()}") from error
        block = start + rest
        if "\0" in block:
            line = self.next_line + block.count("\n", 0, block.index("\0"))
            raise _WrongEncoding(f"{path}, line {line} holds a NUL character, so it is not text. {_encoding_fix()}")
        if len(rest) == _MAX_LINE_LENGTH:
            raise cell_too_long(path, self.next_line + start.count("\n"))
        self.next_line += block.count("\n")
        # Files that were joined have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
        return block.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def split_lines(block: str) -> list[str]:
    """Split a block at its line feeds. `str.splitlines` would also split at characters that may be part of a cell."""
    lines = block.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def _encoding_fix() -> str:
    return f"Save it as UTF-8, or name its encoding with {option('encoding')}, such as cp1251 or shift_jis."


def _refuse_other_formats(path: Path) -> None:
    with open_decompressed(path) as file:
        head = file.read(8)
    for start, description in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise ValueError(f"{path} is {description}.")


def _detect_encoding(path: Path) -> str:
    with open_decompressed(path) as file:
        match = charset_normalizer.from_bytes(file.read(), cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise ValueError(f"{path} is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. {_encoding_fix()}")
    if match.encoding == "cp1252":
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, pass {option('encoding')}.")
    return match.encoding
