"""Run one job for each probe, on several threads where that helps, and again if the device runs out of memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from skprobe.common.ranks import current_ranks
from skprobe.common.reuse import reusing_in_threads
from skprobe.common.torch_settings import limit_new_thread, usual_torch

T = TypeVar("T")

_MAX_THREADS = 8  # Each thread holds a block in memory.
_MIN_THREADED_VALUES = 2**20  # Less data than this is not worth starting threads for.
_MAX_RETRIES = 10


@usual_torch()
def for_each_probe(job: Callable[[str, int], T], names: Sequence[str], device: torch.device, n_values: int) -> list[T]:
    """Return `job(name, retries)` for each name, computed without gradients.

    `retries` counts the times that this job has run out of device memory, so that the job can ask for less.
    `n_values` is the size of the data. One probe's matrix products are too small to keep several cores busy, so on a
    CPU several jobs run at once and divide torch's threads among them.
    """
    # Ranks must take the same steps in the same order, which rules out both retries and threads.
    is_distributed = current_ranks().size > 1
    max_retries = 0 if is_distributed else _MAX_RETRIES

    @torch.no_grad()
    def run(name: str) -> T:
        for retries in range(max_retries):
            try:
                return job(name, retries)
            except torch.OutOfMemoryError:
                pass  # The exception holds on to the job's tensors until this clause ends.
            torch.cuda.empty_cache()
        return job(name, max_retries)

    n_cores = torch.get_num_threads()
    n_threads = min(n_cores, len(names), _MAX_THREADS)
    if n_threads < 2 or device.type != "cpu" or is_distributed or n_values < _MIN_THREADED_VALUES:
        return [run(name) for name in names]

    pool = ThreadPoolExecutor(n_threads, initializer=limit_new_thread, initargs=(n_cores // n_threads,))
    try:
        return list(pool.map(reusing_in_threads(run, n_threads), names))
    finally:
        pool.shutdown(cancel_futures=True)
