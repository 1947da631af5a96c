"""The out-of-fold votes of many rows, in which the distant stored rows are sampled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax

from skprobe import Activations, MemoryProbes
from skprobe.probes.memory import voting
from skprobe.probes.memory.formula import Memory
from tests.multilabel.rows import tagged_rows
from tests.synthetic import network_activations


@pytest.fixture
def start_sampling(monkeypatch):
    def start():
        monkeypatch.setattr(voting, "_MAX_EXACT_ROWS", 100)
        monkeypatch.setattr(voting, "_CELL_POINTS", 32)

    return start


def out_of_fold(X, y, device="cpu", **arguments):
    return MemoryProbes(device=device).fit_transform(X, y, **arguments).stack(slice(None))[:-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_many_labels", [False, True])
def test_the_sampled_vote_is_close_to_the_exact_one(has_many_labels, device, start_sampling):
    X, y = tagged_rows(1000, width=4)[:2] if has_many_labels else network_activations(1000, widths=(3, 3))
    link = expit if has_many_labels else np.exp
    weights = 1 + np.arange(1000) % 3
    exact = link(out_of_fold(X, y, sample_weight=weights))
    start_sampling()
    sampled = link(out_of_fold(X, y, device, sample_weight=weights))
    assert 0 < np.abs(sampled - exact).mean() < 0.02


def test_a_sample_of_every_row_gives_the_exact_vote(start_sampling, monkeypatch):
    X, y = network_activations(400)
    exact = out_of_fold(X, y)
    start_sampling()
    monkeypatch.setattr(voting, "_NEAR_CELLS", 1000)
    assert_allclose(out_of_fold(X, y), exact, atol=1e-4)


def test_no_row_hears_its_group(start_sampling):
    start_sampling()
    X, y = network_activations(300, signal=0, widths=(50,))
    groups = np.repeat(np.arange(300), 3)
    X = Activations({"a": np.random.default_rng(0).normal(X.block("block0")[groups], 0.6)}, X.logits[groups])
    assert np.mean(out_of_fold(X, y[groups], groups=groups)[-1].argmax(axis=1) == y[groups]) < 0.35
    assert np.mean(out_of_fold(X, y[groups])[-1].argmax(axis=1) == y[groups]) > 0.7


def test_a_probe_abstains_only_on_a_class_that_has_no_other_row(start_sampling):
    start_sampling()
    X, y = network_activations(800)
    y = np.r_[3, 2, 2, y[3:] % 2]
    is_the_networks = np.isclose(out_of_fold(X, y)[0], log_softmax(X.logits, axis=1), rtol=0, atol=1e-5)
    assert np.argwhere(is_the_networks[:, 2:]).tolist() == [[0, 1]]


def test_the_work_grows_nearly_in_proportion_to_the_rows(start_sampling, monkeypatch):
    start_sampling()
    pairs = []
    tally = Memory.tally

    def counting_tally(self, points, is_excluded):
        pairs[-1] += is_excluded.numel()
        return tally(self, points, is_excluded)

    monkeypatch.setattr(Memory, "tally", counting_tally)
    for n_rows in (500, 2000):
        pairs.append(0)
        out_of_fold(*network_activations(n_rows))
    assert pairs[1] < 8 * pairs[0]  # The exact vote would have 16 times the pairs.


def test_predictions_are_never_sampled(start_sampling):
    X, y = network_activations(400)
    probes = MemoryProbes().fit(X, y)
    exact = np.asarray(probes.transform(X))
    start_sampling()
    assert_array_equal(probes.transform(X), exact)


def test_spans_and_chunks_of_rows_do_not_change_the_vote(monkeypatch):
    X, y = network_activations(400)
    whole = out_of_fold(X, y)
    monkeypatch.setattr("skprobe.probes.memory.estimator._SPAN_VALUES", 150 * 1024)
    monkeypatch.setattr("skprobe.probes.memory.estimator._CHUNK_VALUES", 3000)
    assert_allclose(out_of_fold(X, y), whole, atol=1e-3)
