"""Read a cache lazily, verifying each stripe of rows the first time that a process touches it."""

import io
import os
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.activations import Activations, Rows
from skprobe.common.arrays import decoded
from skprobe.schema import Schema
from skprobe.storage import hdf5
from skprobe.storage.cache import layout
from skprobe.storage.cache.layout import KIND, STRIPE, VERSION

_WINDOW_BYTES = 2**25  # The most of a file that is mapped at a time.
_SPARSE_BYTES = 2**20  # Mapping a window for less than this is not worth it.


def load_cache(path: str | os.PathLike[str]) -> tuple[Activations, np.ndarray | None]:
    """Open a cache that `extract` wrote. No features are read until they are needed.

    Returns
    -------
    X : Activations
    y : array of shape (n_rows,), or None for unlabelled data
        Each label is the number of its logit column.
    """
    store = CacheStore(Path(path))
    return Activations.from_store(store), store.dataset("labels", slice(None))


class CacheFile:
    """One finished file: a whole cache, a shard, or a manifest of shards. It holds no open handle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with hdf5.opened(path, KIND, VERSION) as (file, self.header):
            self.n_rows: int = self.header["n_rows"]
            self.schema = layout.schema_from_json(self.header)
            if "shards" in self.header:
                return
            self._extents = layout.find_extents(file, self.header)
            done = int(file["rows_done"][0])
            self._checksums = {key: file[f"checksums/{key}"][()] for key in self.header["datasets"]}
        if done != self.n_rows or path.suffix in (".partial", ".new"):
            raise ValueError(
                f"The cache {path} is unfinished: {done:,} of {self.n_rows:,} rows are done. "
                "Run the same extraction again, which resumes it."
            )
        self._verified = {key: np.zeros(len(sums), bool) for key, sums in self._checksums.items()}

    def read(self, key: str, rows: np.ndarray, columns: np.ndarray | None, out: np.ndarray, places: np.ndarray) -> None:
        """Copy the sorted `rows` of a dataset to `out[places]`."""
        extent = self._extents[key]
        window = max(1, _WINDOW_BYTES // (extent.row_bytes * STRIPE)) * STRIPE
        bounds = np.searchsorted(rows, np.arange(0, self.n_rows + window, window))
        in_order = out.dtype == extent.dtype and bool((np.diff(places) == 1).all())
        with self.path.open("rb", buffering=0) as file:
            sparse = len(rows) * extent.row_bytes < _SPARSE_BYTES * np.count_nonzero(np.diff(bounds))
            if sparse and in_order and columns is None and extent.row_bytes >= 256 and len(rows):
                self._read_runs(file, key, rows, out[places[0] : places[-1] + 1])
                return
            for index in np.flatnonzero(np.diff(bounds)):
                part = slice(bounds[index], bounds[index + 1])
                start = int(rows[part][0]) // STRIPE * STRIPE
                stop = min((int(rows[part][-1]) // STRIPE + 1) * STRIPE, self.n_rows)
                with extent.mapped(file.fileno(), start, stop) as values:
                    self._verify(key, values, start, rows[part])
                    if columns is not None:
                        out[places[part]] = values.take(columns, axis=1)[rows[part] - start]
                    elif in_order:  # Straight into place; "clip" spares numpy a buffer.
                        target = out[places[part][0] : places[part][-1] + 1]
                        values.take(rows[part] - start, axis=0, out=target, mode="clip")
                    else:
                        out[places[part]] = values[rows[part] - start]

    def _read_runs(self, file: io.FileIO, key: str, rows: np.ndarray, out: np.ndarray) -> None:
        """One read for each run of neighbours. For rows far apart, that is quicker than mapping the file."""
        extent = self._extents[key]
        for stripe in np.unique(rows[~self._verified[key][rows // STRIPE]] // STRIPE).tolist():
            start = stripe * STRIPE
            with extent.mapped(file.fileno(), start, min(start + STRIPE, self.n_rows)) as values:
                self._verify(key, values, start, np.array([start]))
        firsts, target = np.flatnonzero(np.diff(rows, prepend=-2) != 1), out.reshape(-1).view(np.uint8).data
        edges = (np.r_[firsts, len(rows)] * extent.row_bytes).tolist()
        for row, (first, last) in zip(rows[firsts].tolist(), pairwise(edges), strict=True):
            file.seek(extent.offset + row * extent.row_bytes)
            if file.readinto(target[first:last]) != last - first:
                raise hdf5.damaged(self.path, KIND, f"{key} ends before row {row}")

    def _verify(self, key: str, values: np.ndarray, start: int, rows: np.ndarray) -> None:
        stripes = rows // STRIPE
        for stripe in np.unique(stripes[~self._verified[key][stripes]]).tolist():
            first = stripe * STRIPE
            if hdf5.checksum(values[first - start : first - start + STRIPE]) != self._checksums[key][stripe]:
                raise hdf5.damaged(self.path, KIND, f"{key} fails its checksum near row {first}")
            self._verified[key][stripe] = True


@lru_cache(maxsize=256)
def _cached_file(path: Path, stamp: tuple[int, ...]) -> CacheFile:
    return CacheFile(path)


def open_file(path: Path) -> CacheFile:
    """The file as it is now. What is known of it is reused for as long as it is untouched."""
    if not path.exists():
        if layout.partial_path(path).exists() or path.with_name(f"{path.name}.shards").exists():
            raise FileNotFoundError(
                f"The cache {path} is unfinished: its extraction is still running, or was stopped. "
                "Run the same extraction again, which resumes it."
            )
        return CacheFile(path)
    status = path.stat()
    return _cached_file(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@dataclass(init=False)
class CacheStore:
    """A cache by path and id. It pickles as those two, and notices when the file is replaced."""

    path: Path
    id: str
    n_rows: int
    schema: Schema

    def __init__(self, path: Path, expected_id: str | None = None) -> None:
        self.path = path.expanduser().resolve()
        file = open_file(self.path)
        self.id = expected_id or file.header["id"]
        self.n_rows = file.n_rows
        self.schema = deepcopy(file.schema)  # `file` is shared by all who open this path.
        if expected_id is None and "shard" in file.header:
            raise ValueError(f"{path} is one shard of a cache. Open the manifest beside its folder instead.")
        self.parts()

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheStore, (self.path, self.id)

    def parts(self) -> list[CacheFile]:
        """The files that hold the rows, in order."""
        file = open_file(self.path)
        if file.header["id"] != self.id:
            raise ValueError(f"The cache {self.path} was replaced after it was loaded. Call load_cache on it again.")
        if "shards" not in file.header:
            return [file]
        shards = []
        for name, shard_id in file.header["shards"]:
            path = self.path.parent / name
            if not path.exists():
                raise FileNotFoundError(
                    f"The shard {path} of the cache {self.path} is missing. Keep the shards' folder beside "
                    "the cache, under its first name."
                )
            shards.append(open_file(path))
            if shards[-1].header["id"] != shard_id:
                raise hdf5.damaged(self.path, KIND, f"its shard {name} belongs to another extraction")
        return shards

    def dataset(self, key: str, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray | None:
        parts = self.parts()
        if key not in parts[0].header["datasets"]:
            return None
        wanted = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows
        dtype = np.result_type(*(part.header["datasets"][key][1] for part in parts))
        row_shape = parts[0].header["datasets"][key][0] if columns is None else columns.shape
        out = np.empty((len(wanted), *row_shape), dtype)
        places = np.argsort(wanted, kind="stable")
        wanted, start = wanted[places], 0
        for part in parts:
            inside = slice(*np.searchsorted(wanted, [start, start + part.n_rows]))
            part.read(key, wanted[inside] - start, columns, out, places[inside])
            start += part.n_rows
        return out

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        values = self.dataset(layout.block_key(block), rows, columns)
        assert values is not None
        return values

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        values = self.dataset(name, rows)
        return None if values is None else decoded(values)


def left_out(X: Activations) -> list[str]:
    """The ids of the rows that extraction skipped, if X is a cache."""
    parts = X.store.parts() if isinstance(X.store, CacheStore) else []
    return [name for part in parts for name in part.header.get("left_out", [])]
