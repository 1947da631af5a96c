"""Tell whether a finished or unfinished cache holds a job's own rows, so that the job need not extract them again.

The job's digest must match the cache's. But the digest cannot see code that the model imports, so the first batch is
also run again. Nor can it see inside a Dataset, so there the input of every stored row is read again.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from extract.job import Job
from extract.run import metadata_rows, network_rows
from extract.sources.base import Batch
from extract.summary import tell
from skprobe.common.arrays import row_chunks
from skprobe.messages import option, warn
from skprobe.storage.cache.layout import partial_path
from skprobe.storage.cache.reader import CacheStore, open_file
from skprobe.storage.cache.writer import CacheWriter

# A function that reads one dataset of a cache, given its key and the rows to start and stop at. It returns None
# for a dataset that is not to be compared.
_ReadRows = Callable[[str, int, int], np.ndarray | None]


def holds_job(job: Job, path: Path, start: int) -> bool:
    """Tell whether a finished file holds the job's rows from `start` on. Damage raises ValueError or OSError."""
    header = open_file(path).header
    if header["job"] != job.digest:
        return False
    store = CacheStore(path, header["id"])

    # The digest leaves out the groups that items name. A cache without a reading is from before they were recorded.
    lacks_item_groups = job.source.has_item_groups and store.schema.provenance.reading is None
    if not lacks_item_groups and store.parts()[0].header["datasets"].keys() != job.datasets.keys():
        return False

    def read(key: str, first: int, stop: int) -> np.ndarray | None:
        if key == "groups" and lacks_item_groups:
            return None
        return store.dataset(key, slice(first, stop))

    # Reading every row verifies every checksum.
    for key, (shape, _) in store.parts()[0].header["datasets"].items():
        for rows in row_chunks(store.n_rows, math.prod(shape)):
            read(key, rows.start, rows.stop)
    n_left_out = sum(len(part.header.get("left_out", [])) for part in store.parts()) * job.source.rows_per_input
    is_same = _count_reusable_rows(job, read, start, store.n_rows, n_left_out, is_finished=True) == store.n_rows
    if is_same and lacks_item_groups:
        warn(
            f"{path} is from an earlier version, which did not record the groups of the Dataset's items. To record "
            f"them, extract again with {option('force', True)}."
        )
    return is_same


def resumed_writer(job: Job, path: Path, start: int) -> CacheWriter | None:
    """Return a writer that continues the unfinished cache at `path`, or None if the job must start from nothing."""
    if not partial_path(path).exists():
        return None
    try:
        writer = CacheWriter(path)
    except ValueError:
        tell(job, "The unfinished cache is damaged. Starting again.")
        return None
    n_reusable = None
    if writer.header["job"] == job.digest and writer.header["datasets"].keys() == job.datasets.keys():
        n_reusable = _count_reusable_rows(job, writer.read, start, writer.done, n_left_out=0, is_finished=False)
    if n_reusable is None:
        writer.close()
        tell(job, "The model, data or options have changed since the unfinished run. Starting again.")
        return None
    writer.rewind(n_reusable)
    tell(job, f"Resuming after {n_reusable:,} rows.")
    return writer


def _count_reusable_rows(
    job: Job, read: _ReadRows, start: int, n_stored: int, n_left_out: int, is_finished: bool
) -> int | None:
    """Return how many of the stored rows the job would give again, or None if it gives other rows.

    `start` is the job's number for the file's first row. Of an unfinished file only whole batches count, and it still
    has a place for each unreadable row. A finished file has dropped those, and `n_left_out` is their number.
    """
    stop = job.source.n_rows
    if stop is not None:
        n_batches = math.ceil((n_stored + n_left_out) / job.batch_size)
        stop = min(stop, start + n_batches * job.batch_size)
    n_checked = 0
    for first_row, batch in job.batches(start, stop):
        dropped = list(batch.skipped) if is_finished else []
        n_rows = len(batch) - len(dropped)
        if n_rows == 0:
            continue
        if n_checked + n_rows > n_stored:
            return None if is_finished else n_checked
        if not _is_stored(job, first_row, batch, dropped, read, offset=n_checked):
            return None
        n_checked += n_rows
        if job.source.has_identity:  # The digest covers the inputs of all later batches.
            return n_stored if is_finished else n_stored - n_stored % job.batch_size
    return n_checked


def _is_stored(job: Job, first_row: int, batch: Batch, dropped: list[int], read: _ReadRows, offset: int) -> bool:
    """Tell whether the file has this batch, without the rows `dropped`, at the row `offset`.

    The network runs only for the file's first batch.
    """
    batch = replace(batch, later=[])  # The first forward pass shows as much as all of them would.
    rows = metadata_rows(job, first_row, batch)
    if offset == 0:
        rows |= network_rows(job, job.launch(first_row, batch), job.source.row_ids)
    compared = slice(None) if batch.order is None else batch.indices
    for key, values in rows.items():
        fresh = np.delete(values, dropped, axis=0)
        stored = read(key, offset, offset + len(fresh))
        if stored is not None and not _are_close(fresh[compared], stored[compared]):
            return False
    return True


def _are_close(fresh: np.ndarray, stored: np.ndarray) -> bool:
    """Compare values, with room in floats for the rounding of float16 and for another processor's arithmetic."""
    if fresh.dtype.kind != "f":
        return np.array_equal(fresh, stored)
    scale = float(np.abs(fresh[np.isfinite(fresh)]).max(initial=0))
    return np.allclose(fresh.astype(np.float64), stored.astype(np.float64), rtol=2e-3, atol=1e-3 * scale)
