"""Extract to a cache: lock it, keep or resume what the same job left, and share the rows among ranks."""

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from extract.job import Job
from extract.run import run
from skprobe.common.arrays import row_chunks
from skprobe.common.atomic import write_error, writing
from skprobe.common.ranks import current_ranks
from skprobe.messages import warn
from skprobe.storage.cache.layout import partial_path, schema_to_json
from skprobe.storage.cache.reader import CacheStore, open_file
from skprobe.storage.cache.writer import CacheWriter, cache_bytes, make_room, write_manifest
from skprobe.terminal.progress import say

Reader = Callable[[str, int, int], np.ndarray]

_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)


def run_to_disk(job: Job, path: Path) -> None:
    ranks = current_ranks()
    if path.is_dir():
        raise IsADirectoryError(f"The output {path} is a folder. Name a file, such as {path / 'cache.h5'}.")
    if path.suffix in (".partial", ".new", ".lock"):
        raise ValueError(f"Names that end in {path.suffix} are kept for unfinished work. End the output in .h5.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path) if ranks.rank == 0 else nullcontext():
        if ranks.gather(ranks.rank == 0 and _is_done(job, path))[0]:
            _tell(job, f"{path} is already finished, from the same model, data and options. Nothing to do.")
            return
        if ranks.size == 1:
            _fill(job, path, 0, job.source.n_rows)
            _remove_shards(path, keep=set())
        else:
            _fill_shards(job, path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another process is writing {path}. Wait for it, or choose another path.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise write_error(path, error) from error
        warn(f"The file system of {path} has no locks ({error.strerror}). Let no other process write it meanwhile.")
    try:
        yield
    finally:
        with suppress(OSError):  # While it is still held: filelock never accepts a lock on a removed file.
            Path(lock.lock_file).unlink()
        lock.release()


def _tell(job: Job, message: str) -> None:
    if job.options.progress and current_ranks().rank == 0:
        say(message)


def _is_done(job: Job, path: Path) -> bool:
    """Whether `path` already holds this job's result. Anything else there is kept unless forced."""
    if job.options.force or not path.exists():
        return False
    remedy = "Choose another path, or overwrite it with --force (force=True)."
    try:
        same = _holds(job, path, 0)
    except (ValueError, OSError) as error:
        raise FileExistsError(f"{path} exists and cannot be reused. {remedy} Reading it gave: {error}") from error
    if not same:
        raise FileExistsError(f"{path} exists, and was made from another model, data or options. {remedy}")
    return True


def _holds(job: Job, path: Path, start: int) -> bool:
    """Whether a finished file holds this job's rows from `start` on. All of it is verified."""
    header = open_file(path).header
    if header["job"] != job.identity:
        return False
    store = CacheStore(path, header["id"])

    def read(key: str, first: int, last: int) -> np.ndarray:
        values = store.dataset(key, slice(first, last))
        assert values is not None
        return values

    for key, (shape, _) in store.parts()[0].header["datasets"].items():
        for rows in row_chunks(store.n_rows, int(np.prod(shape))):
            read(key, rows.start, rows.stop)
    if any(part.header.get("left_out") for part in store.parts()):
        return True  # Its rows no longer line up with the source's; the identity covers every file.
    return _agreed_rows(job, read, start, store.n_rows, whole=True) == store.n_rows


def _agreed_rows(job: Job, read: Reader, start: int, stored: int, whole: bool = False) -> int | None:
    """How many stored rows, in whole batches, this job would give again; None if it gives others.

    The identity cannot see code that the model imports, so the first batch is run again. Nor can it see
    inside a Dataset, so there every stored row's input is read again.
    """
    n_rows = job.source.n_rows
    stop = None if n_rows is None else min(n_rows, start + stored + (-stored % job.batch_size))
    agreed = 0
    for first, batch in job.batches(start, stop):
        if agreed + len(batch) > stored:
            return None if whole else agreed
        batch = replace(batch, later=[])  # One pass shows as much as all of them.
        rows = job.bookkeeping(first, batch)
        if agreed == 0:
            rows |= job.results(job.launch(first, batch), job.source.row_ids)
        seen = slice(None) if batch.order is None else batch.places
        if not all(_same(values[seen], read(key, agreed, agreed + len(batch))[seen]) for key, values in rows.items()):
            return None
        agreed += len(batch)
        if job.source.has_identity:
            return stored if whole else stored - stored % job.batch_size
    return agreed


def _same(fresh: np.ndarray, stored: np.ndarray) -> bool:
    if fresh.dtype.kind != "f":
        return np.array_equal(fresh, stored)
    scale = float(np.abs(fresh[np.isfinite(fresh)]).max(initial=0))
    # Room for float16's rounding and for another processor's arithmetic.
    return np.allclose(fresh.astype(np.float64), stored.astype(np.float64), rtol=2e-3, atol=1e-3 * scale)


def _resumed(job: Job, path: Path, start: int) -> CacheWriter | None:
    if not partial_path(path).exists():
        return None
    try:
        writer = CacheWriter(path)
    except ValueError:
        _tell(job, "The unfinished cache is damaged. Starting again.")
        return None
    agreed = _agreed_rows(job, writer.read, start, writer.done) if writer.header["job"] == job.identity else None
    if agreed is None:
        writer.close()
        _tell(job, "The model, data or options have changed since the unfinished run. Starting again.")
        return None
    writer.rewind(agreed)
    _tell(job, f"Resuming after {agreed:,} rows.")
    return writer


def _fill(job: Job, path: Path, start: int, stop: int | None, **notes: int) -> None:
    capacity = 1024 if stop is None else stop - start
    resumed = _resumed(job, path, start)
    if resumed is None:
        make_room(path, cache_bytes(capacity, job.datasets))
    done = 0 if resumed is None else resumed.done
    with ThreadPoolExecutor(1) as thread:  # The header needs the digest of the data, and the network does not.
        opening = thread.submit(lambda: resumed or CacheWriter.create(path, job.header(capacity) | notes))
        try:
            run(job, lambda rows: opening.result().append(rows), start, stop, done)
        except BaseException as error:
            if opening.exception() is None:
                _keep_for_resuming(opening.result(), error)
            raise
    with closing(opening.result()) as writer:
        if stop is not None and writer.done != stop - start:
            raise ValueError(f"The data promised {stop - start:,} rows but gave {writer.done:,}. Check its collate_fn.")
        skipped = writer.read("skipped", 0, writer.done) if "skipped" in job.datasets else np.zeros(0)
        if skipped.any():
            left_out = writer.read("row_ids", 0, writer.done)[skipped != 0]
            writer.finish(np.flatnonzero(skipped == 0), left_out=job.unreadable(left_out))
        else:
            writer.finish()


def _keep_for_resuming(writer: CacheWriter, error: BaseException) -> None:
    with suppress(OSError, ValueError), closing(writer):  # If the file is what failed, its last checkpoint stands.
        writer.checkpoint()
        error.add_note(f"{writer.done:,} rows are kept; the same command resumes.")


def _fill_shards(job: Job, path: Path) -> None:
    ranks = current_ranks()
    n_rows = job.source.n_rows
    if n_rows is None:
        raise ValueError("Ranks share rows by number, so under torchrun the data needs a length and indexing.")
    if len(set(ranks.gather(job.identity))) > 1:
        raise ValueError("The ranks built different models or data. Load fixed weights, and seed what is random.")
    # Whole batches for each rank, so that every row meets the same arithmetic as in one process.
    n_batches = -(-n_rows // job.batch_size)
    start, stop = (
        min(n_rows, -(-rank * n_batches // ranks.size) * job.batch_size) for rank in (ranks.rank, ranks.rank + 1)
    )
    shard = _shard_folder(path) / f"{job.identity[:12]}-{ranks.rank}-of-{ranks.size}.h5"
    with writing(path):
        shard.parent.mkdir(exist_ok=True)
    entry = None
    if stop > start:
        with _locked(shard):
            if job.options.force or not _is_reusable(job, shard, start):
                _fill(job, shard, start, stop, shard=ranks.rank)
        file = open_file(shard)
        entry = (f"{shard.parent.name}/{shard.name}", file.header["id"], file.n_rows)
    entries = [entry for entry in ranks.gather(entry) if entry is not None]
    if ranks.rank == 0:
        header = {"n_rows": sum(entry[2] for entry in entries), "shards": [entry[:2] for entry in entries]}
        write_manifest(path, {**schema_to_json(job.schema), **header, "job": job.identity})
        _remove_shards(path, keep={Path(entry[0]).name for entry in entries})
    ranks.gather(None)


def _is_reusable(job: Job, shard: Path, start: int) -> bool:
    try:
        return _holds(job, shard, start)
    except (ValueError, OSError):
        return False


def _shard_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards")


def _remove_shards(path: Path, keep: set[str]) -> None:
    """Remove the shards that earlier runs to this path left, and nothing else."""
    folder = _shard_folder(path)
    for file in folder.glob(f"*{'[0-9a-f]' * 12}-*-of-*.h5*"):
        if file.name not in keep:
            file.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
