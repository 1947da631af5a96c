"""Write a cache so that a kill at any moment leaves either nothing, or rows that can be trusted.

HDF5 lays the file out once and is closed. Rows are then written straight to their offsets, so no HDF5
structure is ever half updated. The counter moves only after the rows and their checksums are on the disk.
"""

import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from skprobe.common import atomic
from skprobe.common.arrays import raw_bytes, row_chunks
from skprobe.messages import size_text
from skprobe.storage import hdf5
from skprobe.storage.cache import layout
from skprobe.storage.cache.layout import KIND, STRIPE, VERSION

_CHECKPOINT_SECONDS = 1.0  # The most work that a kill can cost, beyond the batch in hand.


def cache_bytes(n_rows: int, datasets: Mapping[str, Any]) -> int:
    return n_rows * sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in datasets.values())


class CacheWriter:
    """Append rows to the partial file of a cache. The caller holds the lock on `path`."""

    def __init__(self, path: Path) -> None:
        """Open the partial file that exists, at its last trustworthy row."""
        self.path = path
        self._busy = threading.RLock()  # After a second Ctrl-C, two threads may reach for the file at once.
        self._open()
        counter = int(self.read("rows_done", 0, 1)[0])
        self.done = self._sealed = self._intact_rows(min(max(counter, 0), self.capacity))

    @classmethod
    def create(cls, path: Path, header: dict[str, Any]) -> Self:
        """Reserve a file for `header["n_rows"]` rows of `header["datasets"]`."""
        layout.partial_path(path).unlink(missing_ok=True)
        _lay_out(_scratch_path(path), {**header, "id": uuid.uuid4().hex})
        atomic.publish(_scratch_path(path), layout.partial_path(path))
        return cls(path)

    @property
    def capacity(self) -> int:
        return int(self.header["n_rows"])

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        extent = self._extents[key]
        self._file.seek(extent.offset + start * extent.row_bytes)
        data = self._file.read((stop - start) * extent.row_bytes)
        return np.frombuffer(data, extent.dtype).reshape(-1, *extent.shape[1:])

    def rewind(self, row: int) -> None:
        """Forget the rows from `row` on."""
        self.done, self._sealed = row, min(self._sealed, row // STRIPE * STRIPE)
        self._write("rows_done", 0, np.array([self._sealed]))

    def append(self, rows: Mapping[str, np.ndarray]) -> None:
        """Add rows to every dataset. The file grows, or widens a dataset's type, if they need it."""
        with self._busy:
            count = len(rows["logits"])
            datasets = {
                key: [shape, np.promote_types(dtype, rows[key].dtype).str]
                for key, (shape, dtype) in self.header["datasets"].items()
            }
            capacity = self.capacity if self.done + count <= self.capacity else 2 * (self.done + count)
            if datasets != self.header["datasets"] or capacity != self.capacity:
                self._rebuild({**self.header, "datasets": datasets, "n_rows": capacity}, np.arange(self.done))
            for key in datasets:
                self._write(key, self.done, rows[key])
            self.done += count
            if time.monotonic() - self._checkpointed > _CHECKPOINT_SECONDS:
                self.checkpoint()

    def checkpoint(self) -> None:
        """Make the whole stripes written so far survive a kill or a power cut."""
        with self._busy:
            stop = self.done if self.done == self.capacity else self.done // STRIPE * STRIPE
            for key in self.header["datasets"]:
                for first, last in self._spans(key, self._sealed, stop):
                    sums = layout.stripe_checksums(self.read(key, first, last))
                    self._write(f"checksums/{key}", first // STRIPE, sums)
            self._file.flush()
            os.fsync(self._file.fileno())
            self._write("rows_done", 0, np.array([stop]))
            self._file.flush()
            self._sealed, self._checkpointed = stop // STRIPE * STRIPE, time.monotonic()

    def finish(self, keep: np.ndarray | None = None, **notes: Any) -> None:
        """Publish the cache. With `keep`, only those rows, and with `notes` added to its header."""
        if keep is not None or notes or self.done != self.capacity:
            keep = np.arange(self.done) if keep is None else keep
            self._rebuild({**self.header, **notes, "n_rows": len(keep)}, keep, final=True)
            self.close()
            atomic.publish(_scratch_path(self.path), self.path)
            layout.partial_path(self.path).unlink()
        else:
            self.checkpoint()
            self.close()
            atomic.publish(layout.partial_path(self.path), self.path)

    def close(self) -> None:
        self._file.close()

    def _open(self, path: Path | None = None) -> None:
        path = path or layout.partial_path(self.path)
        with hdf5.opened(path, KIND, VERSION) as (file, self.header):
            self._extents = layout.find_extents(file, self.header)
        self._file = path.open("rb+")
        self._checkpointed = time.monotonic()

    def _write(self, key: str, start: int, values: np.ndarray) -> None:
        extent = self._extents[key]
        self._file.seek(extent.offset + start * extent.row_bytes)
        self._file.write(raw_bytes(np.asarray(values, extent.dtype)))

    def _spans(self, key: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut rows into short runs of whole stripes."""
        for part in row_chunks(layout.n_stripes(stop - start), self._extents[key].row_bytes * STRIPE):
            yield start + part.start * STRIPE, min(start + part.stop * STRIPE, stop)

    def _intact_rows(self, claimed: int) -> int:
        for key in self.header["datasets"]:
            for first, last in self._spans(key, 0, claimed):
                stored = self.read(f"checksums/{key}", first // STRIPE, layout.n_stripes(last))
                wrong = np.flatnonzero(layout.stripe_checksums(self.read(key, first, last)) != stored)
                if len(wrong):
                    claimed = first + int(wrong[0]) * STRIPE
                    break
        return claimed // STRIPE * STRIPE

    def _rebuild(self, header: dict[str, Any], keep: np.ndarray, final: bool = False) -> None:
        """Go on in a new file with this header and the rows `keep`. Until it is whole, the old one stands."""
        self.checkpoint()
        scratch = _scratch_path(self.path)
        _lay_out(scratch, header)
        old_file, old_extents = self._file, self._extents
        self._open(scratch)
        with old_file:
            for key in header["datasets"]:
                extent = old_extents[key]
                for part in row_chunks(len(keep), extent.row_bytes):
                    first, last = int(keep[part][0]), int(keep[part][-1]) + 1
                    with extent.mapped(old_file.fileno(), first, last) as values:
                        self._write(key, part.start, values[keep[part] - first])
        self.done, self._sealed = len(keep), 0
        self.checkpoint()
        if not final:
            self.close()
            atomic.publish(scratch, layout.partial_path(self.path))
            self._open()


def write_manifest(path: Path, header: dict[str, Any]) -> None:
    """Publish a cache whose rows lie in the files `header["shards"]`."""
    hdf5.create(_scratch_path(path), KIND, VERSION, {**header, "id": uuid.uuid4().hex}).close()
    atomic.publish(_scratch_path(path), path)


def _scratch_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def _lay_out(path: Path, header: dict[str, Any]) -> None:
    path.unlink(missing_ok=True)
    n_rows, needed = header["n_rows"], cache_bytes(header["n_rows"], header["datasets"])
    free = shutil.disk_usage(path.parent).free
    no_room = OSError(
        errno.ENOSPC,
        f"The cache needs {size_text(needed)}, and there is no room for that in {path.parent} "
        f"({size_text(free)} free). Free some space, write elsewhere, or lower max_features",
    )
    if needed > free:
        raise no_room
    try:
        _reserve(path, needed)  # A quota or a file size limit fails here, and not inside HDF5.
        with hdf5.create(path, KIND, VERSION, header) as file:
            _allocate(file, "rows_done", (1,), "<i8")
            for key, (row_shape, dtype) in header["datasets"].items():
                _allocate(file, key, (n_rows, *row_shape), dtype)
                _allocate(file, f"checksums/{key}", (layout.n_stripes(n_rows),), "<u8")
        _reserve(path, path.stat().st_size)
    except OSError as error:
        path.unlink(missing_ok=True)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise no_room from error
        raise


def _allocate(file: h5py.File, key: str, shape: tuple[int, ...], dtype: str) -> None:
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    file.create_dataset(key, shape, dtype, dcpl=options, fill_time="never")


def _reserve(path: Path, size: int) -> None:
    """Claim the disk now: HDF5 leaves the file sparse, so a full disk would otherwise show hours later."""
    if hasattr(os, "posix_fallocate") and size:
        with path.open("ab") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # Some file systems cannot.
                    raise
