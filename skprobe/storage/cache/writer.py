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
from contextlib import closing, contextmanager, suppress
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

    def __init__(self, path: Path, file: Path | None = None) -> None:
        """Open the partial file that exists, or else `file`, at its last trustworthy row."""
        self.path = path
        self._busy = threading.RLock()  # After a second Ctrl-C, two threads may reach for the file at once.
        self._open(file or layout.partial_path(path))
        counter = int(self.read("rows_done", 0, 1)[0])
        self.done = self._sealed = self._intact_rows(min(max(counter, 0), self.capacity))

    @classmethod
    def create(cls, path: Path, header: dict[str, Any]) -> Self:
        """Reserve a file for `header["n_rows"]` rows of `header["datasets"]`."""
        with _scratch_file(path) as scratch:
            _lay_out(path, {**header, "id": uuid.uuid4().hex})
            atomic.publish(scratch, layout.partial_path(path))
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
        with self._busy, atomic.writing(self.path):
            count = len(rows["logits"])
            datasets = {
                key: [shape, np.promote_types(dtype, rows[key].dtype).str]
                for key, (shape, dtype) in self.header["datasets"].items()
            }
            capacity = self.capacity if self.done + count <= self.capacity else 2 * (self.done + count)
            if datasets != self.header["datasets"] or capacity != self.capacity:
                partial = layout.partial_path(self.path)
                self._rebuild({**self.header, "datasets": datasets, "n_rows": capacity}, np.arange(self.done), partial)
                self._open(partial)
            for key in datasets:
                self._write(key, self.done, rows[key])
            self.done += count
            if time.monotonic() - self._checkpointed > _CHECKPOINT_SECONDS:
                self.checkpoint()

    def checkpoint(self) -> None:
        """Make the whole stripes written so far survive a kill or a power cut."""
        with self._busy, atomic.writing(self.path):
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
        with atomic.writing(self.path):
            if keep is not None or notes or self.done != self.capacity:
                keep = np.arange(self.done) if keep is None else keep
                self._rebuild({**self.header, **notes, "n_rows": len(keep)}, keep, self.path)
                layout.partial_path(self.path).unlink()
            else:
                self.checkpoint()
                self.close()
                atomic.publish(layout.partial_path(self.path), self.path)

    def close(self) -> None:
        with atomic.writing(self.path):
            self._file.close()

    def _open(self, path: Path) -> None:
        with hdf5.opened(path, KIND, VERSION) as (file, self.header):
            self._extents = layout.find_extents(file, self.header)
        with atomic.writing(self.path):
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

    def _rebuild(self, header: dict[str, Any], keep: np.ndarray, name: Path) -> None:
        """Publish as `name` a new file with this header and the rows `keep`. Until it is whole, the old one stands."""
        self.checkpoint()
        with _scratch_file(self.path) as scratch:
            _lay_out(self.path, header)
            with closing(CacheWriter(self.path, scratch)) as new:
                for key in header["datasets"]:
                    for part in row_chunks(len(keep), self._extents[key].row_bytes):
                        new._write(key, part.start, self._rows(key, keep[part]))
                new.done = len(keep)
                new.checkpoint()
            self.close()  # Windows replaces no file that is open or mapped.
            atomic.publish(scratch, name)

    def _rows(self, key: str, rows: np.ndarray) -> np.ndarray:
        """These sorted rows, read a run of neighbours at a time."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self.read(key, int(run[0]), int(run[-1]) + 1) for run in runs])


def write_manifest(path: Path, header: dict[str, Any]) -> None:
    """Publish a cache whose rows lie in the files `header["shards"]`."""
    with _scratch_file(path) as scratch:
        with hdf5.created(scratch, KIND, VERSION, {**header, "id": uuid.uuid4().hex}):
            pass
        atomic.publish(scratch, path)


def _scratch_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def make_room(path: Path, n_bytes: int) -> None:
    """Remove the unfinished cache of `path`, and raise if a new one of this size would not fit."""
    layout.partial_path(path).unlink(missing_ok=True)
    with _claimed(path, n_bytes) as scratch:
        scratch.unlink(missing_ok=True)


@contextmanager
def _scratch_file(path: Path) -> Iterator[Path]:
    """The file in which the next form of a cache is built. Nothing resumes from it, so a failure removes it."""
    scratch = _scratch_path(path)
    try:
        with atomic.writing(path):
            yield scratch
    except BaseException:
        with suppress(OSError):
            scratch.unlink()
        raise


@contextmanager
def _claimed(path: Path, n_bytes: int) -> Iterator[Path]:
    """The scratch file, once this much of the disk is known to be there for it."""
    with _scratch_file(path) as scratch:
        scratch.unlink(missing_ok=True)
        free = shutil.disk_usage(path.parent).free
        try:
            if n_bytes > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            _reserve(scratch, n_bytes)
            yield scratch
        except OSError as error:
            if error.errno not in atomic.NO_ROOM:
                raise
            raise atomic.WriteError(
                error.errno,
                f"The cache {path} needs {size_text(n_bytes)}, and there is no room for that ({error.strerror}; "
                f"{size_text(free)} free). Free some space, write elsewhere, or lower max_features.",
            ) from error


def _lay_out(path: Path, header: dict[str, Any]) -> None:
    """Make the scratch file of the cache `path`, with room for every row."""
    n_rows = header["n_rows"]
    with _claimed(path, cache_bytes(n_rows, header["datasets"])) as scratch:
        with hdf5.created(scratch, KIND, VERSION, header) as file:
            _allocate(file, "rows_done", (1,), "<i8")
            for key, (row_shape, dtype) in header["datasets"].items():
                _allocate(file, key, (n_rows, *row_shape), dtype)
                _allocate(file, f"checksums/{key}", (layout.n_stripes(n_rows),), "<u8")
        _reserve(scratch, scratch.stat().st_size)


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
