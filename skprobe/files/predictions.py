"""Write predictions as CSV or .npz, a chunk of rows at a time."""

import itertools
import re
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from skprobe.common.atomic import written_whole


class Chunk(NamedTuple):
    ids: np.ndarray
    proba: np.ndarray  # (n_rows, n_classes)
    decisions: dict[str, np.ndarray]  # By name: one value a row, or a set as booleans of the shape of `proba`.


Chunks = Iterable[Chunk]

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")  # Longer ones are shown, and saved, as 1.23457E+11.
_FORMULA = re.compile(r"\s*[=+\-@']|[\t\r\n]")
_VALUE = re.compile(rf"(?=.*\d)(?:[\d\s.,:/%$€£()+-]|(?<=\d)[et](?=[\d+-])|[ap]m|{_MONTH})+|true|false|#\S+", re.I)


def write_predictions(path: Path, classes: list[Any], ids: Callable[[], Iterator[np.ndarray]], chunks: Chunks) -> None:
    """`ids` gives the row ids ahead of `chunks`: a file's first bytes depend on all of them."""
    write = _write_npz if path.suffix.lower() == ".npz" else _write_csv
    with written_whole(path) as temporary:
        write(temporary, classes, ids(), chunks)


def spreadsheet_text(value: Any) -> str:
    """A CSV cell. What a spreadsheet would run as a formula, or turn into a number or date, gets an apostrophe."""
    text = str(value)
    if _PLAIN_INTEGER.fullmatch(text):
        return text
    plain = unicodedata.normalize("NFKC", text)
    if _FORMULA.match(plain) or _VALUE.fullmatch(plain):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _write_csv(path: Path, classes: list[Any], ids: Iterator[np.ndarray], chunks: Chunks) -> None:
    names = [spreadsheet_text(name) for name in classes]
    first, chunks = _peeked(chunks)
    header = ["id", "predicted", "confidence"]
    for title, values in first.items():
        header += [title] if values.ndim == 1 else ["set_size", title]
    header += [spreadsheet_text(f"p_{name}") for name in classes]
    # Excel needs a byte order mark to read UTF-8. Other programs may trip on one, so ASCII goes without.
    is_ascii = "".join(names).isascii() and all(part.dtype.kind != "U" or "".join(part).isascii() for part in ids)
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        file.write(",".join(header) + "\n")
        for row_ids, proba, decisions in chunks:
            columns = [_cells(values, proba, classes) for values in decisions.values()]
            for row_id, best, row, *cells in zip(row_ids.tolist(), proba.argmax(axis=1), proba, *columns, strict=True):
                shares = list(map(repr, row.tolist()))
                file.write(",".join([spreadsheet_text(row_id), names[best], shares[best], *cells, *shares]) + "\n")


def _cells(values: np.ndarray, proba: np.ndarray, classes: list[Any]) -> list[str]:
    """One decision's CSV text for each row. A set takes two cells: its size, and its classes from the likeliest."""
    if values.ndim == 1:
        return list(map(repr, (values.astype(int) if values.dtype == bool else values).tolist()))
    cells = []
    for is_member, row in zip(values, proba, strict=True):
        members = np.flatnonzero(is_member)
        ranked = members[np.argsort(-row[members], kind="stable")]
        cells.append(f"{len(members)},{spreadsheet_text('|'.join(str(classes[column]) for column in ranked))}")
    return cells


def _peeked(chunks: Chunks) -> tuple[dict[str, np.ndarray], Chunks]:
    """The first chunk's decisions, which show what columns there are; and all the chunks."""
    rest = iter(chunks)
    first = next(rest, None)
    return ({}, []) if first is None else (first.decisions, itertools.chain([first], rest))


def _write_npz(path: Path, classes: list[Any], ids: Iterator[np.ndarray], chunks: Chunks) -> None:
    names = np.array(classes)
    parts = [(len(part), part.dtype) for part in ids]
    n_rows = sum(length for length, _ in parts)
    id_type = np.result_type(*{dtype for _, dtype in parts} or {np.dtype(bool)})
    first, chunks = _peeked(chunks)
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        # An archive takes one member at a time, so the small ones wait in files beside it.
        types = {"id": id_type, "predicted": names.dtype, "confidence": np.dtype(np.float64)}
        types |= {name: values.dtype for name, values in first.items()}
        widths = {name: values.shape[1:] for name, values in first.items()}
        waiting = {name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for name in types}
        with _member(archive, "probabilities", (n_rows, len(names)), np.dtype(np.float64)) as member:
            for row_ids, proba, decisions in chunks:
                member.write(proba.tobytes())
                waiting["id"].write(row_ids.astype(id_type).tobytes())
                waiting["predicted"].write(names[proba.argmax(axis=1)].tobytes())
                waiting["confidence"].write(proba.max(axis=1).tobytes())
                for name, values in decisions.items():
                    waiting[name].write(values.tobytes())
        for name, file in waiting.items():
            file.seek(0)
            with _member(archive, name, (n_rows, *widths.get(name, ())), types[name]) as member:
                shutil.copyfileobj(file, member)
        with _member(archive, "classes", names.shape, names.dtype) as member:
            member.write(names.tobytes())


def _member(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    npy.write_array_header_1_0(member, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return member
