"""What a fit with many labels costs, beside a single-label fit, and as the labels grow in number."""

import time

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.timing import side_by_side
from skprobe import Activations, LinearProbes, MemoryProbes, MultiLabelCalibrator, ProbeScalingCalibrator

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

N_BLOCKS = 6
WIDTH = 384  # These are the blocks of all-MiniLM-L6-v2.


def rows(n_rows, n_outputs):
    """Return one X, and for it both a class for each row and a matrix with about two labels a row."""
    random = np.random.default_rng(0)
    factors = random.normal(size=(n_rows, 32))
    blocks = {
        f"block{index}": factors @ random.normal(size=(32, WIDTH)) + noise * random.normal(size=(n_rows, WIDTH))
        for index, noise in enumerate(np.geomspace(30, 5, N_BLOCKS))
    }
    log_odds = (
        factors @ random.normal(0, 0.35, (32, n_outputs)) + random.normal(0, 1, n_outputs) - np.log(4 * n_outputs)
    )
    logits = 1.3 * (log_odds + random.normal(size=log_odds.shape))
    X = Activations({name: block.astype(np.float32) for name, block in blocks.items()}, logits.astype(np.float32))
    classes = (log_odds + random.gumbel(size=log_odds.shape)).argmax(axis=1)
    return X, classes, (random.random(log_odds.shape) < expit(log_odds)).astype(np.int8)


@pytest.mark.parametrize("probes", [None, [LinearProbes(), MemoryProbes()]], ids=["linear", "linear and memory"])
def test_28_labels_take_at_most_twice_as_long_as_28_classes(probes, benchmark, report):
    X, classes, labels = rows(5000, 28)
    jobs = {
        "classes": lambda: ProbeScalingCalibrator(probes=probes).fit(X, classes),
        "labels": lambda: MultiLabelCalibrator(probes=probes).fit(X, labels),
    }
    seconds = side_by_side(benchmark, jobs, rounds=3, warm_up=False, clock=time.process_time)
    ratio = seconds["labels"] / seconds["classes"]
    report(f"28 labels take {seconds['labels']:.2f} s of CPU time, {ratio:.2f} times as long as 28 classes")
    assert ratio <= 2


def test_1000_labels_take_at_most_twelve_times_as_long_as_100(benchmark, report):
    (X_few, _, few), (X_many, _, many) = rows(2000, 100), rows(2000, 1000)
    jobs = {
        "100": lambda: MultiLabelCalibrator().fit(X_few, few),
        "1000": lambda: MultiLabelCalibrator().fit(X_many, many),
    }
    seconds = side_by_side(benchmark, jobs, rounds=3, warm_up=False, clock=time.process_time)
    ratio = seconds["1000"] / seconds["100"]
    report(f"1,000 labels take {seconds['1000']:.1f} s of CPU time, {ratio:.1f} times as long as 100")
    assert ratio <= 12
