"""The contract that all kinds of probe share."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.frozen import FrozenEstimator

from extract import extract_activations
from skprobe import (
    Activations,
    CalibratedModel,
    LinearProbes,
    MemoryProbes,
    MLPProbes,
    NeighborProbes,
    ProbeScalingCalibrator,
    load,
    save,
)
from skprobe.network.loading import LoadedModel
from skprobe.probes.training import loader
from skprobe.serving.export import export_verified
from tests.synthetic import ABSENT_CLASSES, images, network_activations, trained_cnn

KINDS = [LinearProbes, MemoryProbes, MLPProbes, NeighborProbes]
every = pytest.mark.parametrize("kind", KINDS)


def first_probe(R):
    """Return the first probe's log-probabilities, or the sharpest probe's in the case of memory probes."""
    return R.stack(slice(None))[3 if R.names[0].startswith("sharpness") else 0]


@every
def test_out_of_fold_logits_know_nothing_of_their_rows(kind):
    X, y = network_activations(200, signal=0, widths=(100,))
    rows, probes = np.tile(np.arange(200), 2), kind()
    assert np.mean(first_probe(probes.fit_transform(X[rows], y[rows])).argmax(1) == y[rows]) < 0.35
    assert np.mean(first_probe(probes.transform(X)).argmax(1) == y) > 0.6
    with pytest.raises(ValueError, match="trained on 200"):
        ProbeScalingCalibrator(probes=FrozenEstimator(probes)).fit(X, y)


@every
def test_a_probe_abstains_on_a_class_that_it_never_saw(kind, train, unseen):
    X, y = train[0][:200], train[1][:200]
    log_p = first_probe(kind().fit(X[y != 2], y[y != 2]).transform(unseen[0]))
    assert_allclose(log_p[:, 2], log_softmax(unseen[0].logits, axis=1)[:, 2], atol=1e-5)
    assert_allclose(np.exp(log_p).sum(axis=1), 1, atol=1e-5)

    rows = np.r_[np.flatnonzero(y == 2)[:1], np.flatnonzero(y != 2)]  # Its one row is held out.
    log_p = first_probe(kind().fit_transform(X[rows], y[rows]))
    assert log_p[0, 2] == pytest.approx(log_softmax(X[rows].logits[0])[2], abs=1e-5)


@every
@pytest.mark.filterwarnings("ignore:.*hold-out")
@pytest.mark.parametrize("n_rows", [1, 4])
def test_very_few_rows(kind, n_rows, holdout):
    X, y = holdout
    assert np.isfinite(ProbeScalingCalibrator(probes=kind()).fit(X[:n_rows], y[:n_rows]).predict_log_proba(X)).all()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("kind", "accuracy"), [(LinearProbes, 0.5), (MemoryProbes, 0.95), (MLPProbes, 0.95), (NeighborProbes, 0.95)]
)
def test_non_linear_kinds_learn_what_a_line_cannot(kind, accuracy, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(loader, "_KEPT_VALUES", 0)
    x = np.random.default_rng(0).normal(size=(3000, 3))
    X, y = Activations({"a": x}), (x[:, 0] * x[:, 1] > 0).astype(int)
    found = first_probe(kind().fit(X[:2000], y[:2000]).transform(X[2000:])).argmax(axis=1)
    assert np.mean(found == y[2000:]) == pytest.approx(accuracy, abs=0.1 if kind is LinearProbes else 0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings(f"ignore:{ABSENT_CLASSES}")
@pytest.mark.parametrize(("lacking", "suffix"), [(None, ".onnx"), (1, ".pt2")])
def test_all_kinds_are_saved_served_and_exported(lacking, suffix, tmp_path):
    model, (inputs, labels) = trained_cnn(), images(500)
    X, y = extract_activations(model, (inputs, labels), blocks=["0", "1"], dtype="float32", device="cpu")
    rows = np.flatnonzero(y[:400] != lacking)
    calibrator = ProbeScalingCalibrator(probes=[kind() for kind in KINDS]).fit(X[rows], y[rows])
    calibrator.weights_[:] = 0.15
    save(calibrator, tmp_path / "calibrator.h5")
    loaded = load(tmp_path / "calibrator.h5")
    served = CalibratedModel(model, loaded)(torch.tensor(inputs[400:])).softmax(dim=1)
    assert_allclose(served, calibrator.predict_proba(X[400:]), atol=1e-5)
    assert export_verified(loaded, LoadedModel(model), tmp_path / f"model{suffix}").difference < 1e-4


@pytest.mark.parametrize("probes", [MLPProbes(dropout=1), MLPProbes(hidden_units=0), NeighborProbes(n_neighbors=2.5)])
def test_a_bad_option_is_named(probes, train):
    with pytest.raises(ValueError, match="(dropout|hidden_units|n_neighbors) must be"):
        probes.fit(*train)
