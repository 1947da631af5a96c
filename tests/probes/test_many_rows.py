"""The solver for large training sets. benchmarks/test_solver_sweep.py tries it on more problems."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from skprobe import Activations, LinearProbes
from skprobe.probes.training import loader, sgd
from skprobe.probes.training.objective import CrossEntropy
from tests.synthetic import network_activations

# The logits of `many_rows` are all zero, since only the probes matter here.
pytestmark = pytest.mark.filterwarnings("ignore:.*about that of guessing")


def many_rows(frequencies, n_rows=2**15):
    random = np.random.default_rng(0)
    y = random.choice(len(frequencies), n_rows, p=frequencies)
    features = random.normal(size=(len(frequencies), 16))[y] / 2 + random.normal(size=(n_rows, 16))
    mixed = features @ (random.normal(size=(16, 16)) / np.arange(1, 17)[:, None] ** 0.5)
    return Activations({"block": mixed.astype(np.float32)}, np.zeros((n_rows, len(frequencies)))), y


def objective(probes, X, y, weights):
    probe = probes.probes_["block"]
    log_p = log_softmax((X.block("block") - probe["mean"]) / probe["scale"] @ probe["weight"].T + probe["bias"], axis=1)
    return -np.average(log_p[np.arange(len(y)), y], weights=weights) + probes.alpha / 2 * np.sum(probe["weight"] ** 2)


def assert_ends_near_the_optimum(frequencies, alpha):
    X, y = many_rows(frequencies)
    weights = 1 + np.arange(len(y)) % 3
    quick, converged = (LinearProbes(alpha=alpha, solver=solver).fit(X, y, weights) for solver in ("auto", "lbfgs"))
    assert quick.n_iter_ == 4
    assert objective(quick, X, y, weights) == pytest.approx(objective(converged, X, y, weights), abs=5e-3)


@pytest.mark.parametrize(
    ("frequencies", "alpha"), [([0.5, 0.5], 100.0), ([0.99, 0.01], 1e-4), ([0.6, 0.2, 0.1, 0.05, 0.05], 1e-2)]
)
def test_the_solver_ends_near_the_optimum(frequencies, alpha):
    assert_ends_near_the_optimum(frequencies, alpha)


@pytest.fixture
def as_if_many(monkeypatch):
    monkeypatch.setattr(sgd, "_MANY_ROWS", 0)
    return network_activations(4000)


def out_of_fold(X, y):
    return LinearProbes().fit_transform(X, y).stack(slice(None))


def test_the_order_of_the_rows_does_not_matter(as_if_many):
    X, y = as_if_many
    order = np.random.default_rng(0).permutation(len(y))
    assert_allclose(out_of_fold(X[order], y[order]), out_of_fold(X, y)[:, order], atol=1e-4)


def test_micro_batches_give_the_same_probes(as_if_many, monkeypatch):
    expected = out_of_fold(*as_if_many)
    slopes = CrossEntropy.slopes

    def cramped(self, log_p, positions):
        if len(positions) > 300:
            raise torch.OutOfMemoryError
        return slopes(self, log_p, positions)

    monkeypatch.setattr(CrossEntropy, "slopes", cramped)
    assert_allclose(out_of_fold(*as_if_many), expected, atol=1e-3)


def test_streamed_rows_give_as_good_a_probe(monkeypatch):
    X, y = many_rows([0.3, 0.3, 0.4])
    kept = objective(LinearProbes(alpha=1e-4).fit(X, y), X, y, None)
    monkeypatch.setattr(loader, "_KEPT_VALUES", 0)
    assert objective(LinearProbes(alpha=1e-4).fit(X, y), X, y, None) == pytest.approx(kept, abs=1e-3)
