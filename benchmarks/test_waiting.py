"""How long a user waits for `compare` and for a cross-fitted fit, on one thread and in CPU time."""

import time
from functools import partial

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from threadpoolctl import threadpool_limits

from benchmarks.reference import activations
from benchmarks.timing import side_by_side
from skprobe import ProbeScalingCalibrator, compare
from tests.synthetic import network_activations


@pytest.fixture(autouse=True)
def one_thread():
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(n_threads)


def first_rows(n_rows):
    X, y = activations("resnet", "holdout")
    return X[:n_rows], y[:n_rows]


def test_compare_beside_the_gram_matrices(benchmark, report):
    X, y = first_rows(800)
    blocks = [torch.from_numpy(X.block(name)) for name in X.block_names]

    def decompose():
        for features in blocks:
            torch.linalg.eigh(features @ features.T)

    jobs = {"compare": partial(compare, X, y), "eigh": decompose}
    seconds = side_by_side(benchmark, jobs, rounds=3, warm_up=False, clock=time.process_time)
    ratio = seconds["compare"] / seconds["eigh"]
    report(f"{ratio:.1f}x: {seconds['compare']:.2f} s against {seconds['eigh']:.2f} s")
    assert ratio <= 14


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_cross_fitted_fit_beside_logistic_regression(benchmark, report):
    X, y = first_rows(1000)
    blocks = [X.block(name) for name in X.block_names]

    def regress():
        for features in blocks:
            cross_val_predict(LogisticRegression(), features, y, cv=5, method="predict_log_proba")

    jobs = {"ours": lambda: ProbeScalingCalibrator(device="cpu").fit(X, y), "scikit-learn": regress}
    seconds = side_by_side(benchmark, jobs, rounds=3, warm_up=False, clock=time.process_time)
    ratio = seconds["scikit-learn"] / seconds["ours"]
    report(f"{ratio:.1f}x faster: {seconds['ours']:.2f} s against {seconds['scikit-learn']:.2f} s")
    assert ratio >= 5


def test_memory_probes_on_ten_times_the_rows(benchmark, report):
    """The blocks are narrow, so that the vote, which compares pairs of rows, takes most of the time."""
    fit_seconds = {}

    def comparison(n_rows):
        X, y = network_activations(n_rows, 10, widths=(64,) * 4)

        def run():
            (scores,) = compare(X, y, methods={"probe": "memory"}).scores.values()
            fit_seconds[n_rows] = scores["probe"]["fit_seconds"]

        return run

    comparison(500)()
    jobs = {"small": comparison(5000), "large": comparison(50_000)}
    seconds = side_by_side(benchmark, jobs, rounds=1, warm_up=False, clock=time.process_time)
    ratio = seconds["large"] / seconds["small"]
    report(
        f"{ratio:.1f}x: {seconds['large']:.1f} s against {seconds['small']:.2f} s; "
        f"the fits alone: {fit_seconds[50_000] / fit_seconds[5000]:.1f}x"
    )
    assert ratio <= 15
