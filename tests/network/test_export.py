"""An exported file gives the calibrator's probabilities. benchmarks/test_exports.py tries more combinations."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch.utils.data import TensorDataset

from extract import extract_activations
from skprobe import CalibratedModel, ProbeScalingCalibrator
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.network.loading import LoadedModel
from skprobe.serving.export import export_verified
from skprobe.serving.model import _WithModelSignature
from tests.exported import run_exported
from tests.network.test_tapping import MaskedText
from tests.synthetic import images, trained_cnn

# Extraction and fitting warn about an untrained network, and about a class that the rows lack.
WITH_POOR_ROWS = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def activations(model, inputs, labels=None, **options):
    return extract_activations(model, (inputs, labels), dtype="float32", device="cpu", **options)


def check_export(model, calibrator, path, batches, **options):
    """Export the model, and compare the file with `predict_proba` on each of the `batches`."""
    assert export_verified(calibrator, LoadedModel(model), path).difference < 1e-4
    for inputs in batches:
        expected = calibrator.predict_proba(activations(model, inputs, **options)[0])
        assert_allclose(softmax(run_exported(path, inputs), axis=1), expected, atol=1e-5)
    assert list(path.parent.iterdir()) == [path]


def with_all_probes(X, y):
    """Return a calibrator in which every probe has weight. Fitting may give them none, and none would be exported."""
    calibrator = ProbeScalingCalibrator().fit(X, y)
    calibrator.weights_[:] = 0.3
    return calibrator


@pytest.mark.slow
@pytest.mark.parametrize("method", ["platt", "isotonic", "matrix", "memory"])
def test_a_calibrator_exports_to_onnx(method, tmp_path):
    """Each of these has a formula of its own. The tests below export probe scaling."""
    model = trained_cnn()
    calibrator = make_calibrator(method).fit(*activations(model, *images(300), max_features=40))
    check_export(model, calibrator, tmp_path / "model.onnx", [images(n, seed=1)[0] for n in (1, 20)], max_features=40)


@pytest.mark.slow
@WITH_POOR_ROWS
@pytest.mark.parametrize("suffix", [".onnx"])
def test_mc_dropout_and_abstention(tmp_path, suffix):
    model, (X, y) = trained_cnn(0.3), images(300)
    calibrator = with_all_probes(*activations(model, X[y != 1], y[y != 1], mc_dropout=2))
    check_export(model, calibrator, tmp_path / f"model{suffix}", [X[:1], X[:9]], mc_dropout=2)


@pytest.mark.slow
@WITH_POOR_ROWS
@pytest.mark.parametrize("suffix", [".onnx"])
def test_text_of_any_length(tmp_path, suffix):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    model, random = transformers.DistilBertForSequenceClassification(config), np.random.default_rng(0)

    def texts(n_rows, length):
        mask = np.arange(length) < random.integers(1, length + 1, size=(n_rows, 1))
        return {"input_ids": random.integers(50, size=mask.shape), "attention_mask": mask.astype(np.int64)}

    calibrator = with_all_probes(*activations(model, texts(60, 9), np.arange(60) % 2))
    check_export(model, calibrator, tmp_path / f"model{suffix}", [texts(1, 3), texts(4, 70)])


@pytest.mark.slow
@WITH_POOR_ROWS
@pytest.mark.parametrize("suffix", [".onnx"])
def test_a_vision_transformer(tmp_path, suffix):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(8, 2, 1, 3, embed_dim=16, depth=1, num_heads=2)
    X, y = images(60)
    calibrator = with_all_probes(*activations(model, X, y, max_features=100))
    check_export(model, calibrator, tmp_path / f"model{suffix}", [X[:1], X[:9]], max_features=100)


@pytest.mark.slow
def test_a_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    model = trained_cnn()
    calibrator = ProbeScalingCalibrator().fit(*activations(model, *images(300)))
    path = tmp_path / "model.pt2"
    path.write_bytes(b"the old file")
    monkeypatch.setattr(CalibratedModel, "forward", _WithModelSignature(lambda self, x: 1.02 * self._serve(x)))
    with pytest.raises(ValueError, match="differs from predict_proba"):
        export_verified(calibrator, LoadedModel(model), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"the old file"]


def test_torch_export_sees_the_models_own_arguments():
    model, (X, y) = trained_cnn(), images(300)
    served, X = CalibratedModel(model, ProbeScalingCalibrator().fit(*activations(model, X, y))), torch.tensor(X)
    shapes = {"input": {0: torch.export.Dim("batch")}}
    program = torch.export.export(served, (X[:2],), dynamic_shapes=shapes, strict=False)
    assert_allclose(program.module()(X[:7]), served(X[:7]), atol=1e-5)


@pytest.mark.slow
@WITH_POOR_ROWS
@pytest.mark.parametrize("fixed_length", [False, True])
def test_text_with_a_positional_mask_of_the_padding(fixed_length, tmp_path):
    torch.manual_seed(0)
    model, ids = MaskedText().eval(), torch.randint(1, 9, (40, 10))
    ids[torch.arange(10) >= torch.randint(2, 10, (40, 1))] = 0
    if fixed_length:
        model.embedding = torch.nn.Sequential(model.embedding, torch.nn.LayerNorm((10, 8)))
    X, y = extract_activations(model, TensorDataset(ids, ids == 0, ids[:, 0] % 2), dtype="float32", device="cpu")
    calibrator, path = with_all_probes(X, y), tmp_path / "model.pt2"
    export_verified(calibrator, LoadedModel(model), path)
    ids = ids if fixed_length else ids[:, :9]
    logits = torch.export.load(path).module()(ids, ids == 0)
    assert_allclose(logits.detach().softmax(dim=1), calibrator.predict_proba(X), atol=1e-5)
