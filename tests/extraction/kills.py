"""Kill an extraction at random moments, and check what it leaves. The tests and a benchmark share this."""

import multiprocessing
import time
from collections import Counter

import numpy as np
import torch
from numpy.testing import assert_array_equal

from extract import extract_activations
from skprobe import load_cache
from skprobe.storage.cache import writer
from tests.synthetic import images, small_cnn


def _extract(path, n_rows, started):
    torch.set_num_threads(1)
    writer._CHECKPOINT_SECONDS = 0.02  # Many checkpoints, so that kills land inside them too.
    X, y = images(n_rows)
    X[n_rows * 3 // 4] *= 1e6  # This overflows float16, so the file is rebuilt on the way.
    started.set()
    extract_activations(small_cnn(), (X, y), path, batch_size=50, device="cpu", progress=False)


def _run(path, n_rows, kill_after=None):
    """Extract in another process. Return whether it finished, and how many seconds it worked."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "extract.api"])
    started = context.Event()
    process = context.Process(target=_extract, args=(path, n_rows, started))
    process.start()
    assert started.wait(120)
    start = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == 0, time.monotonic() - start


def kill_and_resume(folder, n_kills, n_rows):
    """Count what each kill left: a whole cache, or an error. Anything else fails."""
    _, duration = _run(folder / "unbroken.h5", n_rows)
    X, y = load_cache(folder / "unbroken.h5")
    expected = X.to_numpy()
    random = np.random.default_rng(0)
    outcomes = Counter()
    attempt = 0
    while True:
        path = folder / f"killed{attempt}.h5"
        is_last = outcomes.total() >= n_kills  # The last run is not killed, and must finish the cache.
        finished, _ = _run(path, n_rows, None if is_last else random.uniform(0, 0.9 * duration))
        try:
            found, labels = load_cache(path)
        except FileNotFoundError as error:
            outcome = "unfinished" if "unfinished" in str(error) else "nothing"
        else:
            assert_array_equal(found.to_numpy(), expected)
            assert_array_equal(labels, y)
            outcome = "whole"
            attempt += 1
            path.unlink()
        assert outcome == "whole" or not finished
        if is_last:
            return outcomes
        if not finished:
            outcomes[outcome] += 1
