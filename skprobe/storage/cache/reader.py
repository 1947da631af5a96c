"""Read a cache lazily. Each stripe of rows is verified the first time that a process reads from it.

A cache is one file or, after an extraction by several processes, a manifest that lists one shard file for each.
`CacheFile` reads one file, and `CacheStore` joins the files of a cache into the store behind its `Activations`.
"""

import io
import os
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from skprobe.activations import Activations, Rows
from skprobe.common.arrays import decoded
from skprobe.messages import advice
from skprobe.schema import Schema
from skprobe.storage import hdf5
from skprobe.storage.cache import layout
from skprobe.storage.cache.layout import KIND, STRIPE, VERSION

_WINDOW_BYTES = 2**25  # At most this much of a file is mapped at a time, which keeps the resident memory small.
# Plain reads are quicker than mapping when little of each window is wanted, unless the rows are very short.
_MIN_MAPPED_BYTES = 2**20
_MIN_READ_BYTES = 256

_HOW_TO_RESUME = "Run the same extraction again, which resumes it."


def load_cache(path: str | os.PathLike[str]) -> tuple[Activations, np.ndarray | None]:
    """Open a cache that `extract` wrote. No features are read until they are needed.

    Returns
    -------
    X : Activations
    y : array of shape (n_rows,), or None for unlabelled data
        Each label is the number of its logit column, or -1 for a row of no class.
    """
    store = CacheStore(Path(path))
    return Activations.from_store(store), store.dataset("labels", slice(None))


class CacheFile:
    """One finished file: a whole cache, a shard, or a manifest of shards. It keeps no file open between reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with hdf5.opened(path, KIND, VERSION) as (file, header):
            self.header = header
            self.n_rows: int = header["n_rows"]
            self.schema = layout.schema_from_json(header)
            if "shards" in header:  # A manifest has no datasets.
                return
            self._extents = layout.find_extents(file, header)
            n_done = int(file["rows_done"][0])
            self._checksums = {key: file[layout.checksums_key(key)][()] for key in header["datasets"]}
        if n_done != self.n_rows or path.suffix in (".partial", ".new"):
            raise ValueError(
                f"The cache {path} is unfinished: {n_done:,} of {self.n_rows:,} rows are done. {_HOW_TO_RESUME}"
            )
        self._is_verified = {key: np.zeros(len(checksums), bool) for key, checksums in self._checksums.items()}

    def read(
        self, key: str, rows: np.ndarray, columns: np.ndarray | None, out: np.ndarray, targets: np.ndarray
    ) -> None:
        """Copy the sorted `rows` of the dataset `key` to `out[targets]`. With `columns`, copy only those columns."""
        if not len(rows):
            return
        extent = self._extents[key]
        windows = self._split_into_windows(key, rows)
        # Whole rows of the same type, which go to consecutive rows of `out`, need no copy on the way.
        is_direct = columns is None and out.dtype == extent.dtype and bool(np.all(np.diff(targets) == 1))
        is_sparse = len(rows) * extent.row_bytes < _MIN_MAPPED_BYTES * len(windows)
        with self.path.open("rb", buffering=0) as file:
            if is_direct and is_sparse and extent.row_bytes >= _MIN_READ_BYTES:
                self._read_runs(file, key, rows, out[targets[0] : targets[-1] + 1])
                return
            for window in windows:
                wanted = rows[window]
                window_targets = targets[window]
                start = layout.stripe_start(int(wanted[0]))
                stop = min(layout.stripe_start(int(wanted[-1])) + STRIPE, self.n_rows)
                values = extent.mapped(file.fileno(), start, stop)
                for stripe in self._unverified_stripes(key, wanted):
                    first = stripe * STRIPE - start
                    self._verify(key, stripe, values[first : first + STRIPE])
                if is_direct:
                    destination = out[window_targets[0] : window_targets[-1] + 1]
                    # No index is out of range. But with any other mode, numpy would copy through a buffer.
                    values.take(wanted - start, axis=0, out=destination, mode="clip")
                elif columns is None:
                    out[window_targets] = values[wanted - start]
                elif 4 * len(wanted) < len(values):  # Copying a few rows is quicker than taking columns of all.
                    out[window_targets] = values[wanted - start].take(columns, axis=1)
                else:
                    out[window_targets] = values.take(columns, axis=1)[wanted - start]

    def _split_into_windows(self, key: str, rows: np.ndarray) -> list[slice]:
        """Return a slice of the sorted `rows` for each window of the file that holds any of them."""
        stripe_bytes = self._extents[key].row_bytes * STRIPE
        window_rows = max(1, _WINDOW_BYTES // stripe_bytes) * STRIPE
        bounds = np.searchsorted(rows, np.arange(0, self.n_rows + window_rows, window_rows))
        return [slice(first, last) for first, last in pairwise(bounds.tolist()) if first < last]

    def _read_runs(self, file: io.FileIO, key: str, rows: np.ndarray, out: np.ndarray) -> None:
        """Copy the sorted `rows` to all of `out`, with one plain read for each run of consecutive rows."""
        extent = self._extents[key]
        for stripe in self._unverified_stripes(key, rows):
            start = stripe * STRIPE
            self._verify(key, stripe, extent.mapped(file.fileno(), start, min(start + STRIPE, self.n_rows)))

        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # The first row always starts a run.
        byte_bounds = np.append(run_starts, len(rows)) * extent.row_bytes
        out_bytes = out.reshape(-1).view(np.uint8).data
        offsets = extent.offset + rows[run_starts].astype(np.int64) * extent.row_bytes
        for offset, (first, last) in zip(offsets.tolist(), pairwise(byte_bounds.tolist()), strict=True):
            file.seek(offset)
            if file.readinto(out_bytes[first:last]) != last - first:
                raise hdf5.damaged(self.path, KIND, f"{key} ends before its last row")

    def _unverified_stripes(self, key: str, rows: np.ndarray) -> list[int]:
        """Return the stripes that hold any of these rows and have not been verified yet."""
        stripes = rows // STRIPE
        return np.unique(stripes[~self._is_verified[key][stripes]]).tolist()

    def _verify(self, key: str, stripe: int, values: np.ndarray) -> None:
        """Refuse the file unless `values`, which are all the rows of this stripe, match their checksum."""
        if hdf5.checksum(values) != self._checksums[key][stripe]:
            raise hdf5.damaged(self.path, KIND, f"{key} fails its checksum near row {stripe * STRIPE}")
        self._is_verified[key][stripe] = True


def open_file(path: Path) -> CacheFile:
    """Return the file at `path`. Its header and its verified stripes are remembered until the file changes."""
    if path.exists():
        status = path.stat()
        return _remembered_file(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    shards_folder = path.with_name(f"{path.name}.shards")
    if layout.partial_path(path).exists() or shards_folder.exists():
        raise FileNotFoundError(
            f"The cache {path} is unfinished: its extraction is still running, or was stopped. {_HOW_TO_RESUME}"
        )
    return CacheFile(path)  # This raises the usual error for a missing file.


@lru_cache(maxsize=256)
def _remembered_file(path: Path, file_status: tuple[int, ...]) -> CacheFile:
    """Open the file. `file_status` is only part of the key under which the result is remembered."""
    return CacheFile(path)


@dataclass(init=False)
class CacheStore:
    """The rows of a cache, which is known by its path and its id.

    A pickle holds only those two. The id shows when the file at that path has been replaced by another extraction.
    """

    path: Path
    id: str
    n_rows: int
    schema: Schema

    def __init__(self, path: Path, expected_id: str | None = None) -> None:
        self.path = path.expanduser().resolve()
        file = open_file(self.path)
        self.id = expected_id or file.header["id"]
        self.n_rows = file.n_rows
        self.schema = deepcopy(file.schema)  # `file` is shared by everyone who opens this path.
        if expected_id is None and "shard" in file.header:
            raise ValueError(f"{path} is one shard of a cache. Open the cache's own file, beside the shards' folder.")
        self.parts()  # This checks the id, and that every shard is there.

    def __reduce__(self) -> tuple[type["CacheStore"], tuple[Path, str]]:
        return CacheStore, (self.path, self.id)

    def parts(self) -> list[CacheFile]:
        """Return the files that hold the rows, in order."""
        file = open_file(self.path)
        if file.header["id"] != self.id:
            remedy = advice(shell="Run the command again.", python="Call load_cache on it again.")
            raise ValueError(f"The cache {self.path} was replaced after it was loaded. {remedy}")
        if "shards" not in file.header:
            return [file]
        return [self._open_shard(name, shard_id) for name, shard_id in file.header["shards"]]

    def _open_shard(self, name: str, expected_id: str) -> CacheFile:
        path = self.path.parent / name
        if not path.exists():
            raise FileNotFoundError(
                f"The shard {path} of the cache {self.path} is missing. Keep the shards' folder beside the cache, and "
                "do not rename that folder."
            )
        shard = open_file(path)
        if shard.header["id"] != expected_id:
            raise hdf5.damaged(self.path, KIND, f"its shard {name} belongs to another extraction")
        return shard

    def dataset(self, key: str, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray | None:
        """Return these rows of the dataset `key`, in the order given, or None if the cache has no such dataset."""
        parts = self.parts()
        if key not in parts[0].header["datasets"]:
            return None
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.n_rows))
        # A shard may have a wider type than the others, if its values overflowed float16 or its texts are longer.
        row_shapes, dtypes = zip(*(part.header["datasets"][key] for part in parts), strict=True)
        row_shape = row_shapes[0] if columns is None else columns.shape
        out = np.empty((len(rows), *row_shape), np.result_type(*dtypes))

        targets = np.argsort(rows, kind="stable")
        sorted_rows = rows[targets]
        start = 0
        for part in parts:
            first, last = np.searchsorted(sorted_rows, [start, start + part.n_rows])
            part.read(key, sorted_rows[first:last] - start, columns, out, targets[first:last])
            start += part.n_rows
        return out

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        """Return these rows of a block's features, or of the logits if `block` is None, in their stored type."""
        values = self.dataset(layout.block_key(block), rows, columns)
        assert values is not None
        return values

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        """Return these rows of "row_ids", "groups" or "positions", with text decoded, or None if there are none."""
        values = self.dataset(name, rows)
        return None if values is None else decoded(values)


def left_out(X: Activations) -> list[str]:
    """Return the ids of the rows that the extraction skipped. The list is empty unless X comes from a cache."""
    if not isinstance(X.store, CacheStore):
        return []
    return [row_id for part in X.store.parts() for row_id in part.header.get("left_out", [])]
