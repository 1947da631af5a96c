"""Run one job for each probe, within the cores and the device memory that there are."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from skprobe.common.ranks import current_ranks
from skprobe.common.torch_settings import limit_new_thread, usual_torch

T = TypeVar("T")

_MOST_THREADS = 8  # Each holds a block in memory.
_MOST_RETRIES = 10


@usual_torch()
def for_each_probe(job: Callable[[str, int], T], names: Sequence[str], device: torch.device, n_values: int) -> list[T]:
    """`job` takes a probe's name, and the number of times that it has run out of device memory.

    A probe's products are too thin to keep several cores busy, so on a CPU the probes share torch's threads.
    """

    most_retries = _MOST_RETRIES if current_ranks().size == 1 else 0  # Ranks must keep in step.

    @torch.no_grad()
    def attempt(name: str) -> T:
        for retries in range(most_retries):
            try:
                return job(name, retries)
            except torch.OutOfMemoryError:
                pass  # Leaving this clause frees what the attempt held.
            torch.cuda.empty_cache()
        return job(name, most_retries)

    cores = torch.get_num_threads()
    threads = min(cores, len(names), _MOST_THREADS)
    if threads < 2 or device.type != "cpu" or current_ranks().size > 1 or n_values < 2**20:
        return [attempt(name) for name in names]

    pool = ThreadPoolExecutor(threads, initializer=limit_new_thread, initargs=(cores // threads,))
    try:
        return list(pool.map(attempt, names))
    finally:
        pool.shutdown(cancel_futures=True)
