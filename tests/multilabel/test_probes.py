"""Probes that learn many labels a row."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from skprobe import Activations, LinearProbes, MemoryProbes, MLPProbes
from skprobe.probes.memory.formula import SHARPNESSES
from skprobe.probes.training import sgd
from tests.multilabel.rows import nll, tagged_rows

ROWS, COMPLETE, _ = tagged_rows(500)
X = Activations({"late": ROWS.block("late")}, ROWS.logits)
Y = np.where(np.random.default_rng(0).random(COMPLETE.shape) < 0.1, -1, COMPLETE)
NEW_ROWS, Y_NEW, _ = tagged_rows(1000, seed=1)
X_NEW = Activations({"late": NEW_ROWS.block("late")}, NEW_ROWS.logits)


def first_probe(probe_logits):
    return probe_logits.stack(slice(None))[0]


def test_a_linear_probe_is_a_logistic_regression_on_the_rows_that_know_each_label():
    probes = LinearProbes(solver="lbfgs", alpha=0.02).fit(X, Y)
    parameters = probes.probes_["late"]
    features = (X.block("late").astype(float) - parameters["mean"]) / parameters["scale"]
    for column, known in enumerate((Y >= 0).T):
        n_known = known.sum()
        targets = (n_known * Y[known, column] + 0.5) / (n_known + 1)
        regression = LogisticRegression(C=1 / (0.02 * len(Y)), tol=1e-10, max_iter=1000)
        regression.fit(np.tile(features[known], (2, 1)), np.repeat([1, 0], n_known), np.r_[targets, 1 - targets])
        assert_allclose(parameters["weight"][column], regression.coef_[0], atol=1e-4)
        assert parameters["bias"][column] == pytest.approx(regression.intercept_[0], abs=1e-4)


@pytest.mark.parametrize("many_rows", [sgd._MANY_ROWS, 0], ids=["preconditioned", "natural"])
def test_the_stochastic_solvers_come_close_to_the_optimum(many_rows, monkeypatch):
    monkeypatch.setattr(sgd, "_MANY_ROWS", many_rows)
    fits = [LinearProbes(solver="lbfgs"), LinearProbes(max_iter=60 if many_rows == 0 else None)]
    best, own = (nll(Y_NEW, expit(first_probe(probes.fit(X, Y).transform(X_NEW)))) for probes in fits)
    assert own < 1.02 * best


@pytest.mark.slow
def test_an_mlp_probe_learns_the_labels():
    log_odds = first_probe(MLPProbes(hidden_units=16).fit(X, Y).transform(X_NEW))
    assert nll(Y_NEW, expit(log_odds)) < 0.85 * nll(Y_NEW, Y_NEW.mean(axis=0))


def test_a_memory_probe_is_a_vote_of_the_rows_that_know_each_label():
    probes = MemoryProbes().fit(X, Y)
    stored = probes.probes_["memory"]
    labels = stored["labels"].reshape(-1, 5)
    is_real = stored["votes"].ravel() > 0
    assert sorted(map(tuple, labels[is_real])) == sorted(map(tuple, Y))

    points, _ = probes._memory().embed([torch.tensor(X_NEW.block("late"))])
    cosines = points.double().numpy() @ (stored["rows"] * stored["row_scales"][:, None]).T
    frequencies = ((Y == 1).sum(axis=0) + 0.5) / ((Y >= 0).sum(axis=0) + 1)
    for sharpness, log_odds in zip(SHARPNESSES, probes.transform(X_NEW).stack(slice(None)), strict=False):
        kernel = np.exp(sharpness * (cosines + stored["row_biases"])) * is_real
        shares = kernel @ (labels == 1) / (kernel @ (labels >= 0))
        assert_allclose(log_odds, logit((shares + 0.01 * frequencies) / 1.01), atol=2e-3)


@pytest.mark.parametrize("probes", [LinearProbes(), MemoryProbes()])
def test_the_only_positive_of_a_label_gets_the_networks_logit_out_of_fold(probes):
    labels = Y.copy()
    labels[:, 0] = np.arange(len(Y)) == 3
    labels[:, 1] = 0
    log_odds = first_probe(probes.fit_transform(X, labels))
    assert log_odds[3, 0] == X.logits[3, 0]
    assert_array_equal(log_odds[:, 1], X.logits[:, 1])
    assert probes.seen_.tolist() == [True, False, True, True, True]
