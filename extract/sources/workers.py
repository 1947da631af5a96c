"""Prepare batches in worker processes that neither outlive this one nor talk over it."""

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

_MOST_WORKERS = 16
_SHARED_BYTES = 2**28  # What a worker's waiting batches take of /dev/shm: two of 64 images at 384 px.


def count_workers(options: Options) -> int:
    if options.workers is not None:
        return options.workers
    # Where workers cannot be forked they run the user's script again, so they must be asked for.
    if sys.platform != "linux" or multiprocessing.current_process().daemon or not os.path.isdir("/dev/shm"):
        return 0
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cores = cpu_count() // ranks  # joblib's count heeds affinity and a container's quota.
    spare = cores // 4 if resolve_device(options.device).type == "cpu" else cores - 1
    return max(0, min(spare, _MOST_WORKERS, shutil.disk_usage("/dev/shm").free // (ranks * _SHARED_BYTES)))


class IndexedSource(Source):
    """Rows that can be read in any order, and so by several workers."""

    n_rows: int
    _workers = 0

    @abstractmethod
    def _read(self, rows: Sequence[int]) -> Batch: ...

    def row_key(self, row: int) -> bytes:
        """A digest of a row's input, from a source that knows one without preparing the row."""
        raise NotImplementedError

    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        return self.batches_of(range(self.n_rows)[start:stop], size)

    def batches_of(self, rows: Sequence[int], size: int) -> Iterator[Batch]:
        starts = range(0, len(rows), size)
        spans = (rows[first : first + size] for first in starts)
        if self._workers == 0 or len(starts) < 2:
            yield from map(self._read, spans)
            return
        loader = data.DataLoader(
            _Reader(self._read),
            batch_size=None,
            sampler=list(spans),
            num_workers=min(self._workers, len(starts)),
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # Else it draws from the user's global one.
        )
        with usual_torch():  # A forked worker cannot use a GPU, even as the default device.
            results = iter(loader)
        try:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            del results  # This stops the workers, even while a traceback keeps the frame.


class _Reader(data.Dataset):
    """Returns an error, where raising it would have torch paste a traceback into its message."""

    def __init__(self, read: Callable[[Sequence[int]], Batch]) -> None:
        self._read = read

    def __getitem__(self, rows: Sequence[int]) -> Batch | Exception:
        try:
            return self._read(rows)
        except Exception as error:
            try:
                return pickle.loads(pickle.dumps(error))
            except Exception:
                return RuntimeError(f"{type(error).__name__}: {error}")


def _start_worker(number: int) -> None:
    for name in {"SIGINT", "SIGHUP"} & signal.Signals.__members__.keys():  # A terminal sends these to the parent too.
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """At once, since a forked worker holds the cache's lock. torch's own watch takes seconds."""
    parent = multiprocessing.parent_process()
    first = os.getppid()
    assert parent is not None
    while not connection.wait([parent.sentinel], timeout=0.05) and os.getppid() == first:
        pass
    os._exit(1)
