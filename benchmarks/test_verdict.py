"""The verdict finds a real gain, and rarely finds one that is not there."""

from collections import Counter

import pytest

from benchmarks.reference import activations
from skprobe import compare
from tests.synthetic import network_activations

N_RUNS = 200


def test_probe_scaling_is_better_on_the_reference_resnet(report):
    result = compare(*activations("resnet", "holdout"), test=activations("resnet", "test"))
    probe, baseline = (result.scores["test"][method] for method in ("probe", "temperature"))
    low, high = probe["nll_interval"]
    report(f"{result.verdict}: NLL {probe['nll']:.4f} against {baseline['nll']:.4f} [{low:+.4f}, {high:+.4f}]")
    assert result.verdict == "better"


@pytest.mark.parametrize("n_test", [2000, 0], ids=["test set", "cross-validation"])
def test_blocks_of_noise_are_rarely_called_better(n_test, report):
    verdicts = Counter()
    for seed in range(N_RUNS):
        X, y = network_activations(500 + n_test, signal=0, seed=seed)
        test = (X[500:], y[500:]) if n_test else None
        verdicts[compare(X[:500], y[:500], test=test, methods=["probe"]).verdict] += 1
    report(f'"better" in {verdicts["better"] / N_RUNS:.1%} of {N_RUNS} runs, "worse" in {verdicts["worse"]}')
    assert verdicts["better"] <= 0.05 * N_RUNS
