"""Probes on fewer rows than features, which are trained through the Gram matrix."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.model_selection import KFold

from skprobe import LinearProbes, MemoryProbes, ProbeScalingCalibrator, compare
from skprobe.common.reuse import reusing
from skprobe.probes.training import gram, scheduling
from skprobe.probes.training.gram import Gram
from tests.multilabel.rows import tagged_rows
from tests.synthetic import network_activations, rebuilt

N_ROWS = 120


def wide_rows(n_classes=4):
    """Return rows whose features are correlated, as a network's are."""
    X, y = network_activations(N_ROWS, n_classes, signal=2, widths=(20, 20))
    random = np.random.default_rng(0)
    blocks = {
        name: (X.block(name) @ random.normal(size=(20, 150)) + random.normal(size=(N_ROWS, 150))).astype(np.float32)
        for name in X.block_names
    }
    return rebuilt(X, blocks=blocks), y


def out_of_fold(probes, X, y, **arguments):
    return probes.fit_transform(X, y, **arguments).stack(slice(None))[:-1]


@pytest.fixture
def grams(monkeypatch):
    """The shape of the features of each Gram matrix that has been formed."""
    shapes = []
    of = Gram.of

    def recording_of(features, *arguments):
        shapes.append(tuple(features.shape))
        return of(features, *arguments)

    monkeypatch.setattr(Gram, "of", recording_of)
    return shapes


def test_the_matrix_and_the_components_are_numpys():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 40)) * np.geomspace(10, 1, 40) @ random.normal(size=(40, 400))
    found = Gram.of(torch.tensor(features).float(), seed=0)
    _, lengths, directions = np.linalg.svd(features, full_matrices=False)
    assert_allclose(found.matrix, features @ features.T, atol=1)
    assert_allclose(found.spectrum.variances[:40], lengths[:40] ** 2 / 300, rtol=1e-3)
    assert_allclose(np.abs(found.spectrum.directions[:40].numpy() @ directions[:40].T), np.eye(40), atol=0.01)
    assert found.spectrum.directions[40:].norm(dim=1).max() < 0.01  # The rows span no further direction.


@pytest.mark.parametrize("case", ["plain", "weights", "groups", "unseen class", "many classes", "many labels"])
def test_the_probes_approach_the_converged_ones(case, grams):
    X, y = wide_rows(40 if case == "many classes" else 4)
    arguments = {}
    if case == "weights":
        arguments["sample_weight"] = np.random.default_rng(0).choice([0, 1, 5], N_ROWS)
    if case == "groups":
        arguments["groups"] = np.arange(N_ROWS) // 7
    if case == "unseen class":  # No model sees class 3, and one model does not see class 2.
        y = np.r_[2, y[1:] % 2]
    if case == "many labels":
        X, y, _ = tagged_rows(N_ROWS, width=150)
        y[::5, 0] = -1
    link = expit if case == "many labels" else np.exp
    converged = link(out_of_fold(LinearProbes(solver="lbfgs"), X, y, **arguments))
    assert not grams
    assert_allclose(link(out_of_fold(LinearProbes(max_iter=60), X, y, **arguments)), converged, atol=2e-3)
    assert np.abs(link(out_of_fold(LinearProbes(), X, y, **arguments)) - converged).mean() < 0.01
    assert len(grams) == 4


def test_a_folds_logits_do_not_depend_on_its_labels():
    X, y = wide_rows()
    fold = slice(N_ROWS // 4)
    changed = y.copy()
    changed[fold] = (y[fold] + 1) % 4
    before, after = (out_of_fold(LinearProbes(cv=KFold(4)), X, labels) for labels in (y, changed))
    assert_array_equal(before[:, fold], after[:, fold])
    assert np.abs(before - after).max() > 0.5


def test_a_rows_vote_does_not_depend_on_its_label():
    X, y = wide_rows()
    changed = np.r_[(y[0] + 1) % 4, y[1:]]
    before, after = (np.exp(out_of_fold(MemoryProbes(), X, labels)) for labels in (y, changed))
    assert_allclose(before[:, 0], after[:, 0], atol=5e-3)  # The order of the stored rows affects rounding.
    assert np.abs(before - after).max() > 0.5


@pytest.mark.parametrize("kind", [LinearProbes, MemoryProbes])
@pytest.mark.parametrize("n_rows", [1, 30])
def test_constant_features_give_finite_logits_and_novelty(kind, n_rows):
    X, y = wide_rows()
    constant = rebuilt(X, blocks={name: np.ones((N_ROWS, 150)) for name in X.block_names})
    R = kind().fit(constant[:n_rows], y[:n_rows]).transform(X)
    assert np.isfinite(R.stack(slice(None))).all()
    assert np.isfinite(R.novelty).all()


def test_compare_forms_each_matrix_once_for_all_methods(grams):
    compare(*wide_rows(), methods=["last layer", "probe", "memory"])
    assert sum(width == 150 for _, width in grams) == 2 * 5


@pytest.mark.parametrize("n_threads", [1, 2])
def test_kinds_share_a_matrix_without_changing_their_results(n_threads, grams, monkeypatch):
    X, y = wide_rows()
    monkeypatch.setattr(scheduling, "_MIN_THREADED_VALUES", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    monkeypatch.setattr(scheduling, "limit_new_thread", lambda n_threads: None)
    _, shared = ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()]).fit(X, y).probes_
    assert grams.count((N_ROWS, 150)) == 2
    assert shared.fit_id_ == MemoryProbes().fit(X, y).fit_id_


def test_other_weights_or_seeds_get_their_own_matrix(grams):
    X, y = wide_rows()
    with reusing():
        LinearProbes().fit(X, y)
        LinearProbes(alpha=1).fit(X, y)
        LinearProbes().fit(X, y, sample_weight=1 + y)
        LinearProbes(random_state=1).fit(X, y)
    assert len(grams) == 2 * 3


def test_large_matrices_are_not_kept(grams, monkeypatch):
    monkeypatch.setattr(gram, "_MAX_VALUES", N_ROWS * 150)
    ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()]).fit(*wide_rows())
    assert grams.count((N_ROWS, 150)) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [LinearProbes, MemoryProbes])
def test_a_gpu_gives_the_cpus_logits(kind):
    X, y = wide_rows()
    on_cpu, on_gpu = (np.exp(out_of_fold(kind(device=device), X, y)) for device in ("cpu", "cuda"))
    assert_allclose(on_gpu, on_cpu, atol=0.05)
