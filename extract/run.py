"""The run loop: push batches through the network while a thread stores the ones before."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from extract.job import Job, Pending, Rows
from extract.summary import describe_preprocessing
from skprobe.activations import Activations, ArrayStore
from skprobe.common.arrays import decoded
from skprobe.common.ranks import current_ranks
from skprobe.storage.cache.layout import block_key
from skprobe.storage.cache.writer import cache_bytes
from skprobe.terminal.progress import progress_bar, say

# Batches that are launched but not yet stored: this many, or as many as hold these bytes. The network then goes on
# while the store waits for the disk, or for the digest of the data.
_LEAST_WAITING = 3
_WAITING_BYTES = 2**26


def run(job: Job, store: Callable[[Rows], None], start: int, stop: int | None, done: int = 0) -> None:
    """Extract the rows from `start + done` up to `stop`."""
    shown = job.options.progress and current_ranks().rank == 0
    for line in [describe_preprocessing(job), *job.class_lines] if shown else ():
        say(line)
    total = None if stop is None else stop - start
    most_waiting = max(_LEAST_WAITING, _WAITING_BYTES // cache_bytes(job.batch_size, job.datasets))
    waiting: deque[Future[None]] = deque()
    failed = False

    def finish(pending: Pending, bookkeeping: Rows) -> None:
        nonlocal failed
        if not failed:  # A later batch must never take the place of one that was not stored.
            failed = True
            store(bookkeeping | job.results(pending, job.source.row_ids))
            failed = False
            advance(pending.n_rows - len(pending.places))  # The others were counted as they ran.

    with (
        progress_bar("Extracting", total, done, shown) as advance,
        ThreadPoolExecutor(1) as storing,
        ThreadPoolExecutor(1) as hashing,
    ):
        for first, batch in job.batches(start + done, stop):
            bookkeeping = hashing.submit(job.bookkeeping, first, batch)
            pending = job.launch(first, batch, advance)
            # Both have read the batch before the next is asked for, as a loader may use its memory again.
            waiting.append(storing.submit(finish, pending, bookkeeping.result()))
            while waiting and (waiting[0].done() or len(waiting) > most_waiting):
                waiting.popleft().result()
        for future in waiting:
            future.result()


def run_in_memory(job: Job) -> tuple[Activations, np.ndarray | None]:
    parts: dict[str, list[np.ndarray]] = {key: [] for key in job.datasets}

    def store(rows: Rows) -> None:
        keep = rows["skipped"] == 0 if "skipped" in rows else np.ones(len(rows["logits"]), bool)
        if not keep.all():
            job.left_out += job.unreadable(rows["row_ids"][~keep])
        for key, values in rows.items():
            parts[key].append(values[keep])

    run(job, store, 0, job.source.n_rows)
    whole = {key: np.concatenate(parts.pop(key)) for key in job.datasets}
    arrays = {block: whole[block_key(block)] for block in [*job.schema.block_sizes, None]}
    columns: Rows = {key: decoded(whole[key]) for key in ("row_ids", "groups") if key in whole}
    return Activations.from_store(ArrayStore(job.schema, len(whole["logits"]), arrays, columns)), whole.get("labels")
