"""The run loop: push batches through the network while a thread stores the ones before."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from extract.job import Job, Pending, Rows
from skprobe.activations import Activations, ArrayStore
from skprobe.cli.terminal import progress_bar
from skprobe.common.arrays import decoded
from skprobe.common.ranks import current_ranks
from skprobe.storage.cache.layout import block_key

_IN_FLIGHT = 3  # Batches launched but not yet stored. It bounds the memory.


def run(job: Job, store: Callable[[Rows], None], start: int, stop: int | None, done: int = 0) -> None:
    """Extract the rows from `start + done` up to `stop`."""
    shown = job.options.progress and current_ranks().rank == 0
    total = None if stop is None else stop - start
    waiting: deque[Future[None]] = deque()
    failed = False

    def finish(pending: Pending) -> None:
        nonlocal failed
        if not failed:  # A later batch must never take the place of one that was not stored.
            failed = True
            store(job.collect(pending))
            failed = False
            advance(len(pending.batch.skipped))  # The others were counted as they ran.

    with progress_bar("Extracting", total, done, shown) as advance, ThreadPoolExecutor(1) as thread:
        for first, batch in job.batches(start + done, stop):
            waiting.append(thread.submit(finish, job.launch(first, batch, advance)))
            if len(waiting) > _IN_FLIGHT:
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
