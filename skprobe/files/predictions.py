"""Write predictions as CSV or .npz, a chunk of rows at a time."""

import codecs
import itertools
import re
import tempfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from skprobe.common.atomic import written_whole

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")  # A spreadsheet shows and saves a longer one as 1.23457E+11.
_FORMULA = re.compile(r"\s*[=+\-@']|[\t\r\n]")
# A spreadsheet would turn these into a number, a date, a time, a truth value or an error code.
_VALUE = re.compile(rf"(?=.*\d)(?:[\d\s.,:/%$€£()+-]|(?<=\d)[et](?=[\d+-])|[ap]m|{_MONTH})+|true|false|#\S+", re.I)


class PredictedRows(NamedTuple):
    """The results for one chunk of rows."""

    ids: np.ndarray
    proba: NDArray[np.float64]  # The shape is (rows, classes).
    # Each decision has one value for each row, or is a prediction set: booleans in the shape of `proba`.
    decisions: dict[str, np.ndarray]
    # These columns follow the id, and have one value for each row: its place, its predicted class and the like.
    leading: Mapping[str, np.ndarray]


def write_predictions(
    path: Path, classes: Sequence[object], n_rows: int, chunks: Iterable[PredictedRows]
) -> Counter[str]:
    """Write `n_rows` predictions to a file, in the format of its suffix. An error leaves any old file as it was.

    There must be at least one chunk, since the first shows what columns there are. Return the number of rows for
    which each yes-or-no decision, such as "accept", is yes.
    """
    counts: Counter[str] = Counter()
    with written_whole(path) as temporary:
        rest = _counting(chunks, counts)
        first = next(rest)
        chunks = itertools.chain([first], rest)
        if path.suffix.lower() == ".npz":
            _write_npz(temporary, classes, n_rows, first, chunks)
        else:
            _write_csv(temporary, classes, first, chunks)
    return counts


def spreadsheet_text(value: object) -> str:
    """Return a value as a CSV cell. It gets an apostrophe if a spreadsheet would run it or change it."""
    text = str(value)
    if _PLAIN_INTEGER.fullmatch(text):
        return text
    plain = unicodedata.normalize("NFKC", text)
    if _FORMULA.match(plain) or _VALUE.fullmatch(plain):
        text = f"'{text}"
    if re.search(r'[",;\t\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def _counting(chunks: Iterable[PredictedRows], counts: Counter[str]) -> Iterator[PredictedRows]:
    """Yield the chunks, and add to `counts` the rows for which each yes-or-no decision is yes."""
    for chunk in chunks:
        for name, values in chunk.decisions.items():
            if values.dtype == bool:  # A row with a decision for each label counts if any of them is yes.
                counts[name] += int(np.count_nonzero(values.reshape(len(values), -1).any(axis=1)))
        yield chunk


def _write_csv(path: Path, classes: Sequence[object], first: PredictedRows, chunks: Iterable[PredictedRows]) -> None:
    header = ["id", *first.leading]
    for name, values in first.decisions.items():
        header += [name] if values.ndim == 1 else ["n_flagged" if name == "flag" else "set_size", name]
    header += [spreadsheet_text(f"p_{name}") for name in classes]
    is_ascii = "".join(header).isascii()
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(",".join(header) + "\n")
        for chunk in chunks:
            for line in _csv_lines(chunk, classes):
                is_ascii = is_ascii and line.isascii()
                file.write(line)
    # Excel needs a byte-order mark to read UTF-8. Other programs may trip on one, so pure ASCII goes without.
    if not is_ascii:
        _prepend(path, codecs.BOM_UTF8)


def _csv_lines(chunk: PredictedRows, classes: Sequence[object]) -> Iterator[str]:
    leading_columns = [_leading_cells(values) for values in chunk.leading.values()]
    decision_columns = [_decision_cells(values, chunk.proba, classes) for values in chunk.decisions.values()]
    for row_id, proba, *cells in zip(chunk.ids.tolist(), chunk.proba, *leading_columns, *decision_columns, strict=True):
        yield ",".join([spreadsheet_text(row_id), *cells, *map(repr, proba.tolist())]) + "\n"


def _leading_cells(values: np.ndarray) -> list[str]:
    """Return the text of each value of a leading column. Floats are figures, and anything else is the user's text."""
    if values.dtype.kind == "f":
        return list(map(repr, values.tolist()))
    cell_of = {value: spreadsheet_text(value) for value in set(values.tolist())}
    return [cell_of[value] for value in values.tolist()]


def _decision_cells(values: np.ndarray, proba: NDArray[np.float64], classes: Sequence[object]) -> list[str]:
    """Return one decision's text for each row. A set takes two cells: its size, and its classes from the likeliest."""
    if values.ndim == 1:
        numbers = values.astype(int) if values.dtype == bool else values
        return list(map(repr, numbers.tolist()))
    cells = []
    for is_member, row in zip(values, proba, strict=True):
        members = np.flatnonzero(is_member)
        ranked = members[np.argsort(-row[members], kind="stable")]
        names = "|".join(str(classes[column]) for column in ranked)
        cells.append(f"{len(members)},{spreadsheet_text(names)}")
    return cells


def _prepend(path: Path, start: bytes) -> None:
    """Insert a few bytes at the start of a file, by moving its content one block at a time."""
    with path.open("r+b") as file:
        carried = start
        while carried:
            position = file.tell()
            block = file.read(2**20)
            file.seek(position)
            moved = carried + block
            n_written = len(block) or len(carried)
            file.write(moved[:n_written])
            carried = moved[n_written:]


class _SpooledArray:
    """An array that waits in a temporary file, chunk by chunk. Its type is known only once all chunks are there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._row_shape: tuple[int, ...] = ()
        self._chunks: list[tuple[np.dtype, int]] = []  # The type of each chunk, and its size in bytes.

    def append(self, values: np.ndarray) -> None:
        self._file.write(values.tobytes())
        self._row_shape = values.shape[1:]
        self._chunks.append((values.dtype, values.nbytes))

    def write_to(self, archive: zipfile.ZipFile, name: str, n_rows: int) -> None:
        dtype = np.result_type(*{dtype for dtype, _ in self._chunks})
        self._file.seek(0)
        with _open_member(archive, name, (n_rows, *self._row_shape), dtype) as member:
            for chunk_dtype, n_bytes in self._chunks:
                member.write(np.frombuffer(self._file.read(n_bytes), chunk_dtype).astype(dtype).tobytes())


def _write_npz(
    path: Path, classes: Sequence[object], n_rows: int, first: PredictedRows, chunks: Iterable[PredictedRows]
) -> None:
    names = np.array(classes)
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        # An archive takes one member at a time, so the small arrays wait in files beside it.
        waiting = {}
        for name in ("id", *first.leading, *first.decisions):
            waiting[name] = _SpooledArray(stack.enter_context(tempfile.TemporaryFile(dir=path.parent)))
        with _open_member(archive, "probabilities", (n_rows, len(names)), np.dtype(np.float64)) as member:
            for chunk in chunks:
                member.write(chunk.proba.tobytes())
                for name, values in {"id": chunk.ids, **chunk.leading, **chunk.decisions}.items():
                    waiting[name].append(values)
        for name, array in waiting.items():
            array.write_to(archive, name, n_rows)
        with _open_member(archive, "classes", names.shape, names.dtype) as member:
            member.write(names.tobytes())


def _open_member(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype) -> IO[bytes]:
    """Start an array in an .npz file, and return the stream that takes its values."""
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    npy.write_array_header_1_0(member, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return member
