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
from extract.positions import BATCH_STARTS, inputs_of_rows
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


def holds_job(job: Job, path: Path, start: int, stop: int | None) -> bool:
    """Tell whether a finished file holds the job's rows from `start` to `stop`. Damage raises ValueError or OSError."""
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
    is_same = _count_reusable_rows(job, read, start, stop, store.n_rows, is_finished=True) == store.n_rows
    if is_same and lacks_item_groups:
        warn(
            f"{path} is from an earlier version, which did not record the groups of the Dataset's items. To record "
            f"them, extract again with {option('force', True)}."
        )
    return is_same


def resumed_writer(job: Job, path: Path, start: int, stop: int | None) -> tuple[CacheWriter | None, int]:
    """Return a writer that continues the unfinished cache at `path`, and how many of the source's rows it has.

    The writer is None if the job must start from nothing.
    """
    if not partial_path(path).exists():
        return None, 0
    try:
        writer = CacheWriter(path)
    except ValueError:
        tell(job, "The unfinished cache is damaged. Starting again.")
        return None, 0
    n_reusable = None
    if writer.header["job"] == job.digest and writer.header["datasets"].keys() == job.datasets.keys():
        n_reusable = _count_reusable_rows(job, writer.read, start, stop, writer.done, is_finished=False)
    if n_reusable is None:
        writer.close()
        tell(job, "The model, data or options have changed since the unfinished run. Starting again.")
        return None, 0
    n_rows, n_source_rows = _whole_batches(job, writer, start, n_reusable)
    writer.rewind(n_rows)
    tell(job, f"Resuming after {n_rows:,} rows.")
    return writer, n_source_rows


def _whole_batches(job: Job, writer: CacheWriter, start: int, n_rows: int) -> tuple[int, int]:
    """Return how many of the file's first `n_rows` rows are in whole batches, and the source's rows in those batches.

    Batches of words or pixels vary in size, so the last one that was stored is never taken to be whole.
    """
    if job.source.has_positions and n_rows > 0:
        batch_starts = writer.read(BATCH_STARTS, 0, n_rows)
        return int(np.searchsorted(batch_starts, batch_starts[-1])), int(batch_starts[-1]) - start
    if job.source.has_identity:  # For any other source, the rows have been counted batch by batch.
        n_rows -= n_rows % job.batch_size
    return n_rows, n_rows


def _count_reusable_rows(
    job: Job, read: _ReadRows, start: int, stop: int | None, n_stored: int, is_finished: bool
) -> int | None:
    """Return how many of the stored rows the job would give again, or None if it gives other rows.

    The file is for the source's rows from `start` up to `stop`. An unfinished file still has a place for each
    unreadable row, and a finished file has dropped those.
    """
    n_checked = 0
    for first_row, batch in job.batches(start, stop):
        source_rows = np.arange(len(batch)) if batch.positions is None else inputs_of_rows(batch)
        dropped = np.flatnonzero(np.isin(source_rows, list(batch.skipped))).tolist() if is_finished else []
        n_rows = len(source_rows) - len(dropped)
        if n_rows == 0:
            continue
        if n_checked + n_rows > n_stored:
            return None if is_finished else n_checked
        if not _is_stored(job, first_row, batch, dropped, read, offset=n_checked):
            return None
        n_checked += n_rows
        if job.source.has_identity:  # The digest covers the inputs of all later batches.
            return n_stored
        if n_checked == n_stored and not is_finished:
            break
    return n_checked


def _is_stored(job: Job, first_row: int, batch: Batch, dropped: list[int], read: _ReadRows, offset: int) -> bool:
    """Tell whether the file has this batch, without the rows `dropped`, at the row `offset`.

    The network runs only for the file's first batch.
    """
    if batch.positions is None:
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
