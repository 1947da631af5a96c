"""Time jobs side by side."""

import time

import numpy as np
import torch


def side_by_side(benchmark, jobs, rounds, warm_up=True, clock=time.perf_counter):
    """The median seconds of each job."""
    seconds = _take_turns(benchmark, jobs, rounds, warm_up, clock)
    medians = {name: float(np.median(times)) for name, times in seconds.items()}
    benchmark.extra_info.update(medians)
    return medians


def relative_time(benchmark, job, peer, rounds):
    """The median over the rounds of the job's time over its peer's, and the peer's median seconds.

    A shared machine's speed drifts by more than the few percent that serving adds. It mostly cancels within a round.
    """
    seconds = _take_turns(benchmark, {"peer": peer, "job": job}, rounds, True, time.perf_counter)
    ratio = float(np.median(np.divide(seconds["job"], seconds["peer"])))
    benchmark.extra_info["ratio"] = ratio
    return ratio, float(np.median(seconds["peer"]))


def _take_turns(benchmark, jobs, rounds, warm_up, clock):
    """The seconds of each job in each round. They take turns, so that a busy moment costs them all alike."""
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
    return {name: times[warm_up:] for name, times in seconds.items()}
