"""Time jobs side by side."""

import time

import numpy as np
import torch


def side_by_side(benchmark, jobs, rounds, warm_up=True, clock=time.perf_counter):
    """The median seconds of each job. They take turns, so that a busy moment costs them all alike."""
    seconds = {name: [] for name in jobs}

    def one_round():
        for name, job in jobs.items():
            started = clock()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(clock() - started)

    if warm_up:
        one_round()
    benchmark.pedantic(one_round, rounds=rounds)
    medians = {name: float(np.median(times[warm_up:])) for name, times in seconds.items()}
    benchmark.extra_info.update(medians)
    return medians
