"""Run a job into a cache file, under a lock, and keep whatever an earlier run of the same job has done.

Under torchrun each rank writes a range of the rows to a shard of its own, and the cache lists the shards.
"""

import errno
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from extract.job import Job
from extract.positions import check_has_rows
from extract.resuming import holds_job, resumed_writer
from extract.run import input_ids, run
from extract.summary import tell
from skprobe.common.atomic import NO_ROOM, write_error, writing
from skprobe.common.ranks import current_ranks
from skprobe.messages import option, warn
from skprobe.storage.cache.layout import schema_to_json
from skprobe.storage.cache.reader import open_file
from skprobe.storage.cache.writer import CacheWriter, cache_bytes, make_room, write_manifest

_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)  # A file system without locks gives one of these errors.
_FIRST_CAPACITY = 1024  # A cache for a stream of unknown length starts with room for this many rows, and grows.
_DIGEST_LENGTH = 12  # A shard's name begins with this many characters of the job's digest.


class _Shard(NamedTuple):
    """A finished shard, as the cache lists it."""

    path: str  # It is relative to the folder of the cache, so that both can be moved together.
    id: str
    n_rows: int


def run_to_disk(job: Job, path: Path) -> None:
    """Make `path` a finished cache of the job's rows. Under torchrun, every rank must call this."""
    ranks = current_ranks()
    if path.is_dir():
        raise IsADirectoryError(f"The output {path} is a folder. Name a file, such as {path / 'cache.h5'}.")
    if path.suffix in (".partial", ".new", ".lock"):
        raise ValueError(f"Names that end in {path.suffix} are kept for unfinished work. End the output in .h5.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path) if ranks.rank == 0 else nullcontext():
        # The first rank looks at the file, and tells the others.
        is_finished = ranks.rank == 0 and _is_finished(job, path)
        is_finished = ranks.gather(is_finished)[0]
        if is_finished:
            tell(job, f"{path} is already finished, from the same model, data and options. There is nothing to do.")
        elif ranks.size == 1:
            _write(job, path, 0, job.source.n_rows)
            _remove_shards(path, keep=set())
        else:
            _write_shards(job, path)


def _write(job: Job, path: Path, start: int, stop: int | None, **header_entries: int) -> None:
    """Write the rows from `start` up to `stop` to one file, or the rest of them if that file is unfinished."""
    capacity = _FIRST_CAPACITY if stop is None else job.expected_rows(stop - start)
    resumed, n_done = resumed_writer(job, path, start, stop)
    if resumed is None:
        make_room(path, cache_bytes(capacity, job.datasets))

    def open_writer() -> CacheWriter:
        return resumed or CacheWriter.create(path, job.header(capacity) | header_entries)

    # The header needs the digest of the data, which is slow. With a thread for that, the network can start at once.
    with ThreadPoolExecutor(1) as thread:
        opening = thread.submit(open_writer)
        try:
            run(job, lambda rows: opening.result().append(rows), start, stop, n_done)
        except BaseException as error:
            if opening.exception() is None:
                _keep_for_resuming(opening.result(), error)
            raise
    with closing(opening.result()) as writer:
        if "shard" not in header_entries:  # Another rank's shard may have the rows.
            check_has_rows(job.source, writer.done)
        if stop is not None and not job.source.has_positions and writer.done != stop - start:
            raise ValueError(f"The data promised {stop - start:,} rows but gave {writer.done:,}. Check its collate_fn.")
        _finish(job, writer)


def _finish(job: Job, writer: CacheWriter) -> None:
    """Finish a file. Rows that were skipped as unreadable are dropped, and the header lists their ids."""
    origin = job.final_schema().origin
    if "skipped" in job.datasets:
        is_skipped = writer.read("skipped", 0, writer.done) != 0
        if is_skipped.any():
            skipped_ids = writer.read("row_ids", 0, writer.done)[is_skipped]
            writer.finish(np.flatnonzero(~is_skipped), left_out=input_ids(job, skipped_ids), origin=origin)
            return
    if origin != job.schema.origin:
        # A new header means a copy of the file. Export can do without it, so it is dropped if the disk has no room.
        try:
            writer.finish(origin=origin)
            return
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
    writer.finish()


def _keep_for_resuming(writer: CacheWriter, error: BaseException) -> None:
    """Save the rows so far, and say so in a note on the error. If the file has failed, its last checkpoint stands."""
    with suppress(OSError, ValueError), closing(writer):
        writer.checkpoint()
        error.add_note(f"{writer.done:,} rows are kept; the same command resumes.")


def _is_finished(job: Job, path: Path) -> bool:
    """Tell whether `path` already holds the job's result. Any other file there is refused, unless `force` is set."""
    if job.options.force or not path.exists():
        return False
    fix = f"Choose another path, or overwrite it with {option('force', True)}."
    try:
        is_same = holds_job(job, path, 0, job.source.n_rows)
    except (ValueError, OSError) as error:
        raise FileExistsError(f"{path} exists and cannot be reused. {fix} Reading it gave: {error}") from error
    if not is_same:
        raise FileExistsError(f"{path} exists, and was made from another model, data or options. {fix}")
    return True


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other processes from writing `path` while the block runs."""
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
        # Remove the file while it is still locked. That is safe, as filelock never accepts a lock on a removed file.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _write_shards(job: Job, path: Path) -> None:
    """Write this rank's shard. The first rank then writes the list of all shards to `path`."""
    ranks = current_ranks()
    if job.source.n_rows is None:
        raise ValueError("Ranks share rows by number, so under torchrun the data needs a length and indexing.")
    if len(set(ranks.gather(job.digest))) > 1:
        raise ValueError("The ranks built different models or data. Load fixed weights, and seed what is random.")
    own_shard = _write_own_shard(job, path, job.source.n_rows)
    shards = [shard for shard in ranks.gather(own_shard) if shard is not None]
    check_has_rows(job.source, sum(shard.n_rows for shard in shards))
    if ranks.rank == 0:
        header = schema_to_json(job.final_schema()) | {
            "n_rows": sum(shard.n_rows for shard in shards),
            "shards": [(shard.path, shard.id) for shard in shards],
            "job": job.digest,
        }
        write_manifest(path, header)
        _remove_shards(path, keep={Path(shard.path).name for shard in shards})
    ranks.gather(None)  # No rank may go on to read the cache before it is written.


def _write_own_shard(job: Job, path: Path, n_rows: int) -> _Shard | None:
    """Write this rank's share of the rows. Return None if there are too few batches for it to have any."""
    ranks = current_ranks()
    # Each rank takes whole batches, so that every row meets the same arithmetic as in a single process.
    n_batches = math.ceil(n_rows / job.batch_size)
    start = min(n_rows, math.ceil(ranks.rank * n_batches / ranks.size) * job.batch_size)
    stop = min(n_rows, math.ceil((ranks.rank + 1) * n_batches / ranks.size) * job.batch_size)
    shard = _shard_folder(path) / f"{job.digest[:_DIGEST_LENGTH]}-{ranks.rank}-of-{ranks.size}.h5"
    with writing(path):
        shard.parent.mkdir(exist_ok=True)
    if start == stop:
        return None
    with _locked(shard):
        if job.options.force or not _is_finished_shard(job, shard, start, stop):
            _write(job, shard, start, stop, shard=ranks.rank)
    file = open_file(shard)
    return _Shard(f"{shard.parent.name}/{shard.name}", file.header["id"], file.n_rows)


def _is_finished_shard(job: Job, shard: Path, start: int, stop: int) -> bool:
    try:
        return holds_job(job, shard, start, stop)
    except (ValueError, OSError):  # The shard is missing or damaged, so it is written again.
        return False


def _shard_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards")


def _remove_shards(path: Path, keep: set[str]) -> None:
    """Remove the shards that earlier runs to this path left, except those named in `keep`, and no other file."""
    folder = _shard_folder(path)
    digest_pattern = "[0-9a-f]" * _DIGEST_LENGTH
    for file in folder.glob(f"*{digest_pattern}-*-of-*.h5*"):
        if file.name not in keep:
            file.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
