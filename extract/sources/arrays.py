"""Inputs and labels that are arrays, in memory or in an .npz file."""

import os
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike
from scipy import sparse

from extract.sources.base import Batch
from extract.sources.workers import IndexedSource
from skprobe.common.arrays import as_numpy, raw_bytes, row_chunks
from skprobe.common.devices import as_tensor
from skprobe.labels.headers import counts_from, header_of
from skprobe.labels.label_sets import is_list
from skprobe.labels.named_columns import as_records
from skprobe.messages import listing, option
from skprobe.network.inputs import Inputs

_HASH_CHUNK_BYTES = 2**24  # Caches record a hash of the hashes of such chunks, so this size must not change.
_ZIP_LENGTHS_OFFSET = 26  # A zip member's header gives the lengths of its name and its extra field at this byte.


class ArraySource(IndexedSource):
    """Rows whose `inputs` are one array, or a dict that holds an array for each of the model's keyword arguments."""

    def __init__(
        self,
        inputs: ArrayLike | Mapping[str, ArrayLike],
        labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> None:
        # An array that goes to the model by position lies under the key None.
        self._arrays: dict[str | None, np.ndarray]
        if isinstance(inputs, Mapping):
            self._arrays = {name: _as_numeric_array(values) for name, values in inputs.items()}
        else:
            self._arrays = {None: _as_numeric_array(inputs)}
        self.input_header = _input_header(inputs)
        self.labels = as_labels(labels)
        self.groups = as_column(groups, "groups")

        lengths = {name or "inputs": len(values) for name, values in self._arrays.items()}
        if self.labels is not None:
            lengths["labels"] = len(self.labels)
        if self.groups is not None:
            lengths["groups"] = len(self.groups)
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"The data's lengths differ: {counts} rows. Give each array one entry for every row.")
        self.n_rows = next(iter(lengths.values()))

    @property
    def has_identity(self) -> bool:
        return True

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        """A hash of all the inputs. Several threads compute it, because one core hashes slower than a GPU infers."""
        digest = xxhash.xxh3_128()
        for name, values in self._arrays.items():
            digest.update(repr((name, values.shape, values.dtype.str)).encode())
            row_bytes = values[:1].nbytes
            chunks = (values[rows] for rows in row_chunks(len(values), row_bytes, _HASH_CHUNK_BYTES))
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                digest.update(b"".join(pool.map(_hash_array, chunks)))
        return digest.hexdigest()

    def row_key(self, row: int) -> bytes:
        """Return a hash of one row's inputs."""
        digest = xxhash.xxh3_128()
        for name, values in self._arrays.items():
            digest.update(repr((name, values.shape[1:], values.dtype.str)).encode())
            digest.update(raw_bytes(values[row : row + 1]))
        return digest.digest()

    def _read(self, rows: Sequence[int]) -> Batch:
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)  # A slice copies nothing.
        if None in self._arrays:
            return Batch(Inputs((as_tensor(self._arrays[None][index]),)))
        return Batch(Inputs((), {str(name): as_tensor(values[index]) for name, values in self._arrays.items()}))


def _input_header(inputs: object) -> list[str] | None:
    """Return the column names of a DataFrame, or those of each one in a dict, after its key.

    The result is None if nothing has names, apart from the numbers that pandas gives to columns by default.
    """
    if isinstance(inputs, Mapping):
        return [f"{key}: {name}" for key in sorted(inputs) for name in _input_header(inputs[key]) or ()] or None
    header = header_of(inputs)
    return None if header is None or counts_from(header, 0) else header


def _hash_array(values: np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(raw_bytes(values))


def _as_numeric_array(values: ArrayLike) -> np.ndarray:
    """Return inputs as a numpy array, and refuse anything but numbers with an axis of rows."""
    array = as_numpy(values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"The inputs have the dtype {array.dtype} and the shape {array.shape}. Give an array of numbers with one "
            "entry for each row."
        )
    return array


def as_labels(values: object, is_multilabel: bool = False) -> np.ndarray | None:
    """Return labels of any form as an array with one entry for each row, or None if there are none.

    An entry is a single label, a vector, a list, or a record of named columns. Unless `is_multilabel`, one column
    counts as single labels.
    """
    if values is None:
        return None
    if sparse.issparse(values):
        values = sparse.coo_array(values).toarray()
    header = header_of(values)
    if header is not None and (is_multilabel or len(header) > 1):
        return as_records(header, as_numpy(values).reshape(-1, len(header)).T)
    if isinstance(values, Mapping):
        return as_records([str(name) for name in values], values.values())
    if isinstance(values, np.ma.MaskedArray) and values.ndim == 2:
        values = np.ma.filled(values.astype(float), np.nan)
    if not hasattr(values, "__array__") and isinstance(values, Iterable) and _are_lists(list(values), is_multilabel):
        values = np.fromiter(values, object)
    labels = as_numpy(values)
    if labels.ndim == 2 and (is_multilabel or labels.shape[1] > 1):
        return labels
    return as_column(labels, "labels")


def _are_lists(rows: list[ArrayLike], is_multilabel: bool) -> bool:
    """Tell whether some rows have a list of labels. Lists that all hold one label do not count, for one class a row."""
    if not is_multilabel and all(is_list(row) and np.shape(row) == (1,) for row in rows):
        return False
    return any(is_list(row) or isinstance(row, Mapping) for row in rows)


def refuse_label_sets(labels: np.ndarray | None) -> None:
    """Refuse the result of `as_labels` unless it has one label for each row."""
    if labels is None:
        return
    if labels.dtype.names is None and labels.dtype != object:
        as_column(labels, "labels")
        return
    rows = labels.tolist()
    lengths = {len(row) for row in rows if is_list(row) or isinstance(row, Mapping)}
    if len(lengths) == 1 and all(map(is_list, rows)):
        as_column([as_numpy(row).tolist() for row in rows], "labels")
    if lengths:
        raise ValueError(f"The labels must be one value a row, but they are lists. {_fix_for_label_sets()}")


def _fix_for_label_sets() -> str:
    return f"If a row may have several classes, or none, that is multi-label data: pass {option('task', 'multilabel')}."


def as_column(values: object, name: str) -> np.ndarray | None:
    """Return labels or groups as a one-dimensional array, or None if there are none. `name` says which they are."""
    if values is None:
        return None
    column = as_numpy(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        fix = _fix_for_labels(column) if name == "labels" else "Give one value for each row."
        raise ValueError(f"The {name} must be one value a row, but their shape is {column.shape}. {fix}")
    return column


def _fix_for_labels(labels: np.ndarray) -> str:
    """Return advice on labels that have several values in each row.

    An argmax would turn any values into a class, so it is advised only for labels that really are one-hot.
    """
    if labels.ndim == 2 and np.isin(labels, (0, 1, -1)).all():
        if (labels.sum(axis=1) == 1).all():
            return "For one-hot labels, pass labels.argmax(axis=1)."
        return _fix_for_label_sets()
    if labels.ndim > 2:
        return f"If they are masks, with a class for each pixel, pass {option('task', 'pixels')}."
    return f"Give each row its one true class, after its inputs. {_fix_for_label_sets()}"


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return the arrays X, y and groups of an .npz file. Each of the last two is None if the file lacks it."""
    try:
        with np.load(path, allow_pickle=False) as file:
            names = list(file)
            # Without "y", an array of another name may well be the labels, so such a file is refused.
            is_unlabelled = set(names) <= {"X", "groups"}
            if "X" in names and ("y" in names or is_unlabelled):
                inputs = _memory_map(path, "X")
                if inputs is None:
                    inputs = file["X"]
                return inputs, file.get("y"), file.get("groups")
    except (ValueError, zipfile.BadZipFile, EOFError, TypeError) as error:
        raise ValueError(
            f"{path} cannot be read as an .npz of plain arrays ({error}). Save it with "
            "numpy.savez(path, X=inputs, y=labels), with text labels as str and not as objects."
        ) from error
    raise ValueError(
        f"{path} must hold the arrays 'X' and 'y' (or 'X' alone, if unlabelled), but it holds "
        f"{listing(names)}. Save it with numpy.savez(path, X=inputs, y=labels)."
    )


def _memory_map(path: Path, name: str) -> np.ndarray | None:
    """Map an array of an .npz file, so that memory does not grow with the rows. Return None if that cannot be done.

    `numpy.load` ignores `mmap_mode` for an .npz file. But an uncompressed member is a plain .npy file inside the zip.
    """
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        member = archive.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        with archive.open(member) as stream:  # Reading to the end verifies the member's checksum.
            while stream.read(2**22):
                pass
        file.seek(member.header_offset + _ZIP_LENGTHS_OFFSET)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
        file.seek(name_length + extra_length, os.SEEK_CUR)
        if np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject or 0 in shape or not shape:
            return None
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran_order else "C")
