"""`IndexedSource`, which can prepare batches in worker processes that are silent and end with their parent."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection

import torch
from joblib import cpu_count
from torch.utils import data

from extract.options import Options
from extract.sources.base import Batch, Source
from skprobe.common.devices import resolve_device
from skprobe.common.torch_settings import usual_torch

_MAX_WORKERS = 16
_SHARED_BYTES_PER_WORKER = 2**28  # A worker's waiting batches lie in /dev/shm. This holds two of 64 images at 384 px.


def count_workers(options: Options) -> int:
    """Return the number of workers that the user asked for, or else as many as the cores and shared memory allow."""
    if options.workers is not None:
        return options.workers
    # Workers that cannot be forked would run the user's script again, so the user must ask for them.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or not os.path.isdir("/dev/shm"):
        return 0
    n_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    n_cores = cpu_count() // n_ranks  # joblib's count respects CPU affinity and a container's quota.
    # A network on the CPU needs most of the cores itself.
    spare_cores = n_cores // 4 if resolve_device(options.device).type == "cpu" else n_cores - 1
    fitting_in_memory = shutil.disk_usage("/dev/shm").free // (n_ranks * _SHARED_BYTES_PER_WORKER)
    return max(0, min(spare_cores, _MAX_WORKERS, fitting_in_memory))


class IndexedSource(Source):
    """Rows that can be read in any order. A subclass defines `_read`, and sets `_workers` to read in parallel."""

    n_rows: int
    _workers = 0

    @abstractmethod
    def _read(self, rows: Sequence[int]) -> Batch:
        """Return these rows as one batch. This may run in a worker process."""

    def row_key(self, row: int) -> bytes:
        """Return a digest of a row's input. Only sources that can do so without preparing the row define this."""
        raise NotImplementedError

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        return self.batches_of(range(self.n_rows)[start:stop], size)

    def batches_of(self, rows: Sequence[int], size: int) -> Iterator[Batch]:
        """Yield any rows in the given order, `size` at a time."""
        starts = range(0, len(rows), size)
        rows_by_batch = (rows[start : start + size] for start in starts)
        if self._workers == 0 or len(starts) < 2:
            yield from map(self._read, rows_by_batch)
            return
        loader = data.DataLoader(
            _WorkerDataset(self._read),
            batch_size=None,
            sampler=list(rows_by_batch),
            num_workers=min(self._workers, len(starts)),
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # Otherwise the loader draws from the user's global generator.
        )
        with usual_torch():  # A forked worker cannot use a GPU, so a GPU must not be its default device.
            results = iter(loader)
        try:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            del results  # This stops the workers, even while a traceback keeps this frame alive.


class _WorkerDataset(data.Dataset):
    """A Dataset whose index is a list of rows, and whose item is their batch.

    It returns an error and does not raise it, because torch would paste the worker's traceback into the message.
    """

    def __init__(self, read: Callable[[Sequence[int]], Batch]) -> None:
        self._read = read

    def __getitem__(self, rows: Sequence[int]) -> Batch | Exception:
        try:
            return self._read(rows)
        except Exception as error:
            return _picklable(error)


def _picklable(error: Exception) -> Exception:
    """Return the error if it can be sent to the parent process, and otherwise a RuntimeError with its message."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _start_worker(worker_id: int) -> None:
    # A terminal sends these signals to the parent too, which then stops its workers.
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker as soon as its parent has ended.

    A forked worker holds the cache's lock, which a new run needs at once. torch's own check takes seconds.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent_id = os.getppid()
    while os.getppid() == parent_id:
        if connection.wait([parent.sentinel], timeout=0.05):
            break
    os._exit(1)
