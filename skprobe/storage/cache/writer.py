"""Write a cache so that a kill at any moment leaves either nothing, or rows that can be trusted.

The HDF5 library lays the file out once, and is then closed. Rows are written straight to their offsets, so no structure
of HDF5 is ever half updated. The counter `rows_done` moves only after the rows and their checksums are on the disk.

A cache has up to three names in turn. It is laid out as the scratch file "NAME.new", filled as "NAME.partial", from
which an extraction can resume, and renamed to "NAME" when it is finished.
"""

import errno
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from skprobe.common import atomic
from skprobe.common.arrays import raw_bytes, row_chunks
from skprobe.messages import advice, size_text
from skprobe.storage import hdf5
from skprobe.storage.cache import layout
from skprobe.storage.cache.layout import KIND, STRIPE, VERSION, checksums_key, stripe_start
from skprobe.storage.hdf5 import Header

_CHECKPOINT_SECONDS = 1.0  # A kill loses at most this much work, and the batch that is being computed.


def cache_bytes(n_rows: int, datasets: Mapping[str, Sequence]) -> int:
    """Return the size of this many rows. `datasets` gives the shape of one row, and the type, of each dataset."""
    row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in datasets.values())
    return n_rows * row_bytes


class CacheWriter:
    """Append rows to the partial file of the cache `path`. The caller must hold the lock on `path`.

    Attributes
    ----------
    header : dict
        The header of the open file.
    done : int
        The number of rows written so far.
    """

    def __init__(self, path: Path, file: Path | None = None) -> None:
        """Open the existing partial file, or `file` if one is given, to go on after its last verified row."""
        self.path = path
        self._lock = threading.RLock()  # After a second Ctrl-C, two threads may use the file at once.
        self._open(file or layout.partial_path(path))
        counter = int(self.read("rows_done", 0, 1)[0])
        self.done = self._count_intact_rows(min(max(counter, 0), self.capacity))
        self._n_checksummed = self.done  # The rows before this one are in whole stripes whose checksums are stored.

    @classmethod
    def create(cls, path: Path, header: Header) -> Self:
        """Return the writer of a new partial file, with room for `header["n_rows"]` rows of `header["datasets"]`."""
        with _scratch_file(path) as scratch:
            _lay_out(path, {**header, "id": uuid.uuid4().hex})
            atomic.publish(scratch, layout.partial_path(path))
        return cls(path)

    @property
    def capacity(self) -> int:
        """The number of rows that the file has room for."""
        return int(self.header["n_rows"])

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Return a range of rows of the dataset `key`, without verifying them."""
        extent = self._extents[key]
        self._file.seek(extent.offset_of(start))
        data = self._file.read((stop - start) * extent.row_bytes)
        return np.frombuffer(data, extent.dtype).reshape(-1, *extent.shape[1:])

    def rewind(self, row: int) -> None:
        """Forget the rows from `row` on."""
        self.done = row
        self._n_checksummed = min(self._n_checksummed, stripe_start(row))
        self._write_counter(self._n_checksummed)

    def append(self, rows: Mapping[str, np.ndarray]) -> None:
        """Add rows to every dataset, by its name. The file is rebuilt if they need more room or a wider type."""
        with self._lock, atomic.writing(self.path):
            self._rebuild_to_fit(rows)
            for key in self.header["datasets"]:
                self._write(key, self.done, rows[key])
            self.done += len(rows["logits"])
            if time.monotonic() - self._checkpoint_time > _CHECKPOINT_SECONDS:
                self.checkpoint()

    def checkpoint(self) -> None:
        """Make the whole stripes written so far survive a kill or a power cut."""
        with self._lock, atomic.writing(self.path):
            # Only the last stripe of a full file may be short.
            stop = self.done if self.done == self.capacity else stripe_start(self.done)
            for key in self.header["datasets"]:
                for first, last in self._runs_of_stripes(key, self._n_checksummed, stop):
                    checksums = layout.stripe_checksums(self.read(key, first, last))
                    self._write(checksums_key(key), first // STRIPE, checksums)
            self._file.flush()
            os.fsync(self._file.fileno())
            self._write_counter(stop)
            self._file.flush()
            self._n_checksummed = stripe_start(stop)
            self._checkpoint_time = time.monotonic()

    def finish(self, keep: np.ndarray | None = None, **header_entries: object) -> None:
        """Give the cache its final name. With `keep`, it has only those rows. `header_entries` join its header."""
        partial = layout.partial_path(self.path)
        with atomic.writing(self.path):
            if keep is None and not header_entries and self.done == self.capacity:
                self.checkpoint()
                self.close()
                atomic.publish(partial, self.path)
                return
            if keep is None:
                keep = np.arange(self.done)
            self._rebuild({**self.header, **header_entries, "n_rows": len(keep)}, keep, self.path)
            partial.unlink()

    def close(self) -> None:
        """Close the file. The rows written since the last checkpoint will not be resumed from."""
        with atomic.writing(self.path):
            self._file.close()

    def _open(self, path: Path) -> None:
        with hdf5.opened(path, KIND, VERSION) as (file, header):
            self.header = header
            self._extents = layout.find_extents(file, header)
        with atomic.writing(self.path):
            self._file = path.open("rb+")
        self._checkpoint_time = time.monotonic()

    def _write(self, key: str, start: int, values: np.ndarray) -> None:
        extent = self._extents[key]
        self._file.seek(extent.offset_of(start))
        self._file.write(raw_bytes(np.asarray(values, extent.dtype)))

    def _write_counter(self, n_rows: int) -> None:
        self._write("rows_done", 0, np.array([n_rows]))

    def _runs_of_stripes(self, key: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut a range of rows into ranges of whole stripes, each of which is small enough to hold in memory."""
        stripe_bytes = self._extents[key].row_bytes * STRIPE
        for stripes in row_chunks(layout.n_stripes(stop - start), stripe_bytes):
            yield start + stripes.start * STRIPE, min(start + stripes.stop * STRIPE, stop)

    def _count_intact_rows(self, n_claimed: int) -> int:
        """Return how many of the first `n_claimed` rows are in whole stripes before any that fails its checksum."""
        n_intact = n_claimed
        for key in self.header["datasets"]:
            for first, last in self._runs_of_stripes(key, 0, n_intact):
                stored = self.read(checksums_key(key), first // STRIPE, layout.n_stripes(last))
                failures = np.flatnonzero(layout.stripe_checksums(self.read(key, first, last)) != stored)
                if len(failures):
                    n_intact = first + int(failures[0]) * STRIPE
                    break
        return stripe_start(n_intact)

    def _rebuild_to_fit(self, rows: Mapping[str, np.ndarray]) -> None:
        """Replace the partial file with a larger one, if it has no room for these rows or too narrow a type."""
        datasets = {}
        for key, (row_shape, dtype) in self.header["datasets"].items():
            datasets[key] = [row_shape, np.promote_types(dtype, rows[key].dtype).str]
        capacity = self.capacity
        n_needed = self.done + len(rows["logits"])
        if n_needed > capacity:
            capacity = 2 * n_needed  # Doubling keeps the total cost of copying linear in the number of rows.
        if datasets != self.header["datasets"] or capacity != self.capacity:
            partial = layout.partial_path(self.path)
            self._rebuild({**self.header, "datasets": datasets, "n_rows": capacity}, np.arange(self.done), partial)
            self._open(partial)

    def _rebuild(self, header: Header, keep: np.ndarray, destination: Path) -> None:
        """Write a new file with this header and the rows `keep`, close the old one, and name the new `destination`.

        The old file stays valid until the new one is whole.
        """
        self.checkpoint()
        with _scratch_file(self.path) as scratch:
            _lay_out(self.path, header)
            with closing(CacheWriter(self.path, scratch)) as new:
                for key in header["datasets"]:
                    for chunk in row_chunks(len(keep), self._extents[key].row_bytes):
                        new._write(key, chunk.start, self._read_rows(key, keep[chunk]))
                new.done = len(keep)
                new.checkpoint()
            self.close()  # Windows cannot replace a file that is open or mapped.
            atomic.publish(scratch, destination)

    def _read_rows(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Return these sorted rows, with one read for each run of consecutive rows."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self.read(key, int(run[0]), int(run[-1]) + 1) for run in runs])


def write_manifest(path: Path, header: Header) -> None:
    """Write a cache that has only a header, and whose rows lie in the files that `header["shards"]` lists."""
    with _scratch_file(path) as scratch:
        with hdf5.created(scratch, KIND, layout.version_for(header), {**header, "id": uuid.uuid4().hex}):
            pass
        atomic.publish(scratch, path)


def make_room(path: Path, n_bytes: int) -> None:
    """Remove any unfinished cache of `path`, and raise an error if a new one of this size would not fit."""
    layout.partial_path(path).unlink(missing_ok=True)
    with _reserved_scratch_file(path, n_bytes) as scratch:
        scratch.unlink(missing_ok=True)


@contextmanager
def _scratch_file(path: Path) -> Iterator[Path]:
    """Yield the path at which a new file for the cache `path` is built. A failure removes it, as nothing resumes it."""
    scratch = path.with_name(f"{path.name}.new")
    try:
        with atomic.writing(path):
            yield scratch
    except BaseException:
        with suppress(OSError):
            scratch.unlink()
        raise


@contextmanager
def _reserved_scratch_file(path: Path, n_bytes: int) -> Iterator[Path]:
    """Yield the path of the scratch file, once the disk is known to have room for this many bytes of it."""
    with _scratch_file(path) as scratch:
        scratch.unlink(missing_ok=True)
        free_bytes = shutil.disk_usage(path.parent).free
        try:
            if n_bytes > free_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            _reserve(scratch, n_bytes)
            yield scratch
        except OSError as error:
            if error.errno not in atomic.NO_ROOM:
                raise
            max_features = advice(shell="--max-features", python="max_features")
            blocks = advice(shell="--blocks", python="blocks")
            raise atomic.WriteError(
                error.errno,
                f"The cache {path} needs {size_text(n_bytes)}, and there is no room for that ({error.strerror}; "
                f"{size_text(free_bytes)} free). Free some space, write elsewhere, or choose fewer blocks with "
                f"{blocks}. If the blocks are pooled, you can also lower {max_features}.",
            ) from error


def _lay_out(path: Path, header: Header) -> None:
    """Create the scratch file of the cache `path`, with room for every row."""
    with _reserved_scratch_file(path, cache_bytes(header["n_rows"], header["datasets"])) as scratch:
        with hdf5.created(scratch, KIND, layout.version_for(header), header) as file:
            for key, (shape, dtype) in layout.expected_datasets(header).items():
                # Allocating early fixes the dataset's offset in the file before any row is written.
                options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                file.create_dataset(key, shape, dtype, dcpl=options, fill_time="never")
        _reserve(scratch, scratch.stat().st_size)


def _reserve(path: Path, n_bytes: int) -> None:
    """Claim the disk space now. HDF5 leaves the file sparse, so a full disk might otherwise show only hours later."""
    if not hasattr(os, "posix_fallocate") or n_bytes == 0:
        return
    with path.open("ab") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, n_bytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # These mean that the file system cannot reserve.
                raise
