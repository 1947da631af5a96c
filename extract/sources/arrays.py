"""Inputs and labels as arrays, in memory or in an .npz file."""

import struct
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from extract.sources.base import Batch
from extract.sources.workers import IndexedSource
from skprobe.common.arrays import raw_bytes, row_chunks
from skprobe.common.devices import as_tensor
from skprobe.messages import listing
from skprobe.network.inputs import Inputs

_HASHED_BYTES = 2**24


class ArraySource(IndexedSource):
    """`inputs` is an array, or a dict of the model's keyword arguments."""

    def __init__(self, inputs: Any, labels: Any = None, groups: Any = None) -> None:
        named: Mapping[Any, Any] = inputs if isinstance(inputs, Mapping) else {None: inputs}
        self._arrays = {name: _numeric(values) for name, values in named.items()}
        self.labels = as_column(labels, "labels")
        self.groups = as_column(groups, "groups")
        lengths = {name or "inputs": len(values) for name, values in self._arrays.items()}
        lengths |= {name: len(v) for name, v in (("labels", self.labels), ("groups", self.groups)) if v is not None}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"The data's lengths differ: {counts} rows. Give one of each for every row.")
        self.n_rows = next(iter(lengths.values()))

    @property
    def has_identity(self) -> bool:
        return True

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        digest = xxhash.xxh3_128()
        for name, values in self._arrays.items():
            digest.update(repr((name, values.shape, values.dtype.str)).encode())
            chunks = (values[rows] for rows in row_chunks(len(values), values[:1].nbytes, _HASHED_BYTES))
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # One core hashes slower than a GPU infers.
                digest.update(b"".join(pool.map(lambda chunk: xxhash.xxh3_128_digest(raw_bytes(chunk)), chunks)))
        return digest.hexdigest()

    def row_key(self, row: int) -> bytes:
        digest = xxhash.xxh3_128()
        for name, values in self._arrays.items():
            digest.update(repr((name, values.shape[1:], values.dtype.str)).encode())
            digest.update(raw_bytes(values[row : row + 1]))
        return digest.digest()

    def _read(self, rows: Sequence[int]) -> Batch:
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)  # A slice copies nothing.
        tensors = {name: as_tensor(values[chosen]) for name, values in self._arrays.items()}
        return Batch(Inputs((tensors[None],)) if None in tensors else Inputs((), tensors))


def read_npz(path: Path) -> list[Any]:
    """The arrays X, y and groups, with None for the last two if they are not there."""
    arrays = []
    try:
        with np.load(path, allow_pickle=False) as file:
            names = list(file)
            if "X" in names and ("y" in names or set(names) <= {"X", "groups"}):
                inputs = _mapped(path, "X")
                arrays = [file["X"] if inputs is None else inputs, file.get("y"), file.get("groups")]
    except (ValueError, zipfile.BadZipFile, EOFError, TypeError) as error:
        raise ValueError(
            f"{path} cannot be read as an .npz of plain arrays ({error}). Save it with "
            "numpy.savez(path, X=inputs, y=labels), with text labels as str and not as objects."
        ) from error
    if not arrays:
        raise ValueError(
            f"{path} must hold the arrays 'X' and 'y' (or 'X' alone, if unlabelled), but it holds "
            f"{listing(names)}. Save it with numpy.savez(path, X=inputs, y=labels)."
        )
    return arrays


def as_column(values: Any, title: str) -> np.ndarray | None:
    if values is None:
        return None
    column = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        advice = _advice_on_labels(column) if title == "labels" else "Give one for each row."
        raise ValueError(f"The {title} must be one value a row, but their shape is {column.shape}. {advice}")
    return column


def _advice_on_labels(labels: np.ndarray) -> str:
    """An argmax would make a class of anything, so it is advised only for rows that hold one."""
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        if (labels.sum(axis=1) == 1).all():
            return "For one-hot labels, pass labels.argmax(axis=1)."
        return "If a row may have several classes, or none, that is multi-label data, which skprobe does not calibrate."
    return "Give each row its one true class, after its inputs."


def _numeric(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"The inputs must be an array of numbers with one entry a row, not {array.dtype} {array.shape}."
        )
    return array


def _mapped(path: Path, name: str) -> np.ndarray | None:
    """An uncompressed member, left on the disk so that memory does not grow with the rows."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        member = archive.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        with archive.open(member) as stream:  # Reading to the end checks the CRC.
            while stream.read(2**22):
                pass
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        if np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject or 0 in shape or not shape:
            return None
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")
