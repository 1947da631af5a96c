"""The times in the table for classes. They are CPU times on one thread, so that other programs change them little."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

_MIN_ROUNDS = 5
_MIN_SECONDS = 2.0

Value = TypeVar("Value")


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch and every numerical library that is already loaded to one thread."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(n_threads)


def timed(job: Callable[[], Value]) -> tuple[Value, float]:
    """Return the job's result and its CPU seconds."""
    started = time.process_time()
    value = job()
    return value, time.process_time() - started


@torch.no_grad()
def time_ratio(job: Callable[[], object], peer: Callable[[], object]) -> float:
    """Return the median of the job's time over its peer's, in rounds in which they take turns after a warm-up."""
    job()
    peer()
    ratios: list[float] = []
    deadline = time.process_time() + _MIN_SECONDS
    while len(ratios) < _MIN_ROUNDS or time.process_time() < deadline:
        ratios.append(timed(job)[1] / timed(peer)[1])
    return float(np.median(ratios))
