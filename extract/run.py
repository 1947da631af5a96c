"""How a batch becomes rows of a cache.

For each batch that the source reads, `run` does four things:

1. `Job.launch` starts the network on the inputs, and does not wait for it (see `extract.forward`).
2. Meanwhile `metadata_rows` makes what needs no network: the labels, ids and groups.
3. `network_rows` waits for the features and the logits, checks them, and puts them in the batch's order.
4. `store` appends both to a cache (see `extract.to_disk`), or to lists in memory.

Steps 3 and 4 are on a thread of their own, so that the device works on the next batches while earlier ones are stored.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from extract.forward import HostOutput
from extract.job import Job, PendingBatch, Rows
from extract.positions import batch_digests, check_has_rows, position_columns, position_labels
from extract.sources.base import Batch
from skprobe.activations import Activations, ArrayStore
from skprobe.common.arrays import decoded
from skprobe.common.ranks import current_ranks
from skprobe.messages import option
from skprobe.storage.cache.layout import block_key
from skprobe.storage.cache.writer import cache_bytes
from skprobe.terminal.progress import progress_bar

# The network may run ahead of the store by this many batches, or by as many as hold these bytes if that is more. It
# then goes on while the store waits for the disk, or for the digest of the data.
_MIN_BATCHES_AHEAD = 3
_BYTES_AHEAD = 2**26


def run(job: Job, store: Callable[[Rows], None], start: int, stop: int | None, n_done: int = 0) -> None:
    """Extract the rows from `start` up to `stop`, except the first `n_done`, and pass them to `store` in order."""
    shows_progress = job.options.progress and current_ranks().rank == 0
    n_rows = None if stop is None else stop - start
    max_ahead = max(_MIN_BATCHES_AHEAD, _BYTES_AHEAD // cache_bytes(job.expected_rows(job.batch_size), job.datasets))
    unstored: deque[Future[None]] = deque()
    has_failed = False

    def finish(pending: PendingBatch, metadata: Rows) -> None:
        nonlocal has_failed
        if has_failed or pending.n_rows == 0:  # After a failure, this batch would be written in the failed one's place.
            return
        try:
            store(metadata | network_rows(job, pending, job.source.row_ids))
        except BaseException:
            has_failed = True
            raise

    with (
        progress_bar("Extracting", n_rows, n_done, shows_progress) as advance,
        ThreadPoolExecutor(1) as storing_thread,
        ThreadPoolExecutor(1) as metadata_thread,
    ):
        for first_row, batch in job.batches(start + n_done, stop):
            metadata = metadata_thread.submit(metadata_rows, job, first_row, batch)
            pending = job.launch(first_row, batch, advance)
            # Wait for the metadata before the next batch is read, because a loader may overwrite this batch's memory.
            unstored.append(storing_thread.submit(finish, pending, metadata.result()))
            while unstored and (unstored[0].done() or len(unstored) > max_ahead):
                unstored.popleft().result()
        for future in unstored:
            future.result()


def metadata_rows(job: Job, first_row: int, batch: Batch) -> Rows:
    """Return what a cache stores of a batch apart from the network's outputs. Call it before the next batch is read."""
    rows = {key: column[first_row : first_row + len(batch)] for key, column in job.known_columns.items()}
    rows |= batch.columns
    if batch.groups is not None:
        rows["groups"] = batch.groups
    if "input_digests" in job.datasets:
        rows["input_digests"] = _input_digests(batch) if batch.positions is None else batch_digests(batch)
    if "skipped" in job.datasets:
        rows["skipped"] = np.array([index in batch.skipped for index in range(len(batch))], np.uint8)
    if batch.positions is not None:
        rows = position_columns(rows, first_row, batch)
        if "labels" in job.datasets:
            rows["labels"] = position_labels(job.source, job.kept_classes, first_row, batch)
    if "labels" in job.datasets and "labels" not in rows:
        if batch.labels is None:
            raise ValueError(f"Row {first_row} has no label, though the first rows have. Label all rows, or none.")
        rows["labels"] = job.kept_classes.stored_labels(batch.labels)
    return rows


def network_rows(job: Job, pending: PendingBatch, row_ids: np.ndarray | None) -> Rows:
    """Wait for a launched batch, and return the features of each block and the logits, in the batch's order.

    Skipped rows are zeros here, and are removed at the end of the run. `row_ids` name the rows in error messages.
    """
    blocks = [*job.schema.block_sizes, None]  # None stands for the logits.
    rows = {}
    if pending.outputs is None:
        for block in blocks:
            shape, dtype = job.datasets[block_key(block)]
            rows[block_key(block)] = np.zeros((pending.n_rows, *shape), dtype)
        return rows
    is_in_order = np.array_equal(pending.indices, np.arange(pending.n_rows))
    for block, output in zip(blocks, pending.outputs.wait(), strict=True):
        key = block_key(block)
        (width,), _ = job.datasets[key]
        _check_output(output, block, width, pending.source_rows, row_ids)
        if is_in_order:
            rows[key] = output.values
        else:
            rows[key] = np.zeros((pending.n_rows, width), output.values.dtype)
            rows[key][pending.indices] = output.values
    return rows


def run_in_memory(job: Job) -> tuple[Activations, np.ndarray | None, list[str]]:
    """Return a job's activations, its labels, and the ids of the inputs that were left out as unreadable."""
    parts: dict[str, list[np.ndarray]] = {key: [] for key in job.datasets}
    unreadable: list[str] = []

    def store(rows: Rows) -> None:
        is_kept = rows["skipped"] == 0 if "skipped" in rows else np.ones(len(rows["logits"]), bool)
        if not is_kept.all():
            unreadable.extend(input_ids(job, rows["row_ids"][~is_kept]))
        for key, values in rows.items():
            parts[key].append(values[is_kept])

    run(job, store, 0, job.source.n_rows)
    check_has_rows(job.source, sum(map(len, parts["logits"])))
    whole = {key: np.concatenate(parts.pop(key)) for key in job.datasets}  # Each list is freed as soon as it is joined.
    arrays = {block: whole[block_key(block)] for block in [*job.schema.block_sizes, None]}
    column_names = ("row_ids", "groups", "positions", "responses")
    columns: Rows = {key: decoded(whole[key]) for key in column_names if key in whole}
    X = Activations.from_store(ArrayStore(job.final_schema(), len(whole["logits"]), arrays, columns))
    return X, whole.get("labels"), unreadable


def input_ids(job: Job, stored_row_ids: np.ndarray) -> list[str]:
    """Return the ids of the inputs that these rows came from. An input and its augmented copies count once."""
    return decoded(stored_row_ids[:: job.source.rows_per_input]).tolist()


def _check_output(
    output: HostOutput, block: str | None, width: int, row_numbers: NDArray[np.int64], row_ids: np.ndarray | None
) -> None:
    """Refuse an output of the wrong shape, or with NaN or inf. Only a logit may be -inf, which masks its class."""
    is_logits = block is None
    name = "the logits" if is_logits else f"the block {block!r}"
    values = output.values
    expected = (len(row_numbers), width)
    if values.shape != expected:
        raise ValueError(
            f"From row {row_numbers[0]} on, the shape of {name} is {values.shape}, not {expected}. Give all inputs one "
            f"size, or set {option('max_features')} so that blocks are pooled."
        )
    if output.max < np.inf and (is_logits or output.min > -np.inf):  # A NaN fails these comparisons too.
        return
    is_valid = values < np.inf if is_logits else np.isfinite(values)
    row = row_numbers[np.flatnonzero(~is_valid.all(axis=1))[0]]
    where = f"row {row}" if row_ids is None else f"row {row} ({row_ids[row]})"
    raise ValueError(f"The network gave NaN or inf in {name} for {where}. Check that input, and the weights.")


def _input_digests(batch: Batch) -> NDArray[np.uint64]:
    """Return a digest of each row's inputs. A resumed run compares these, if the source has no digest of its own."""
    digests = [xxhash.xxh3_64() for _ in range(len(batch))]
    tensors = batch.inputs.tensors() if batch.inputs else []
    for tensor in tensors:
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        has_rows = tensor.dim() > 0 and len(tensor) == len(batch)
        for index, digest in enumerate(digests):
            part = data.reshape(len(batch), -1)[index] if has_rows else data
            digest.update(part.data)
    return np.array([digest.intdigest() for digest in digests], "<u8")
