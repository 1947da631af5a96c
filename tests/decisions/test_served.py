"""A policy's decisions in CalibratedModel and in exported files."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from extract import extract_activations
from skprobe import (
    CalibratedModel,
    DecisionPolicy,
    IsotonicCalibrator,
    LinearProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    Uncalibrated,
    calibrated_pipeline,
)
from skprobe.decisions import served
from skprobe.network.loading import LoadedModel
from skprobe.serving.export import export_verified
from tests import hugging_face as hf
from tests.synthetic import images, network_activations, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
NAMES = np.array(["top", "middle", "base"])  # Not in sorted order.
ORDER = [2, 1, 0]


@pytest.fixture(scope="module")
def model():
    return trained_cnn()


@cache
def holdout_of(model):
    return extract_activations(model, images(1600), dtype="float32", classes=NAMES.tolist())


def fitted(model, calibrator=None, **options):
    X, y = holdout_of(model)
    return DecisionPolicy(calibrator, coverage=0.9, max_error=0.08, **options).fit(X, NAMES[y])


def unclear_images():
    return (images(100, seed=1)[0] + images(100, seed=2)[0]) / 2


def assert_same_decisions(outputs, policy, model, inputs):
    X = extract_activations(model, (inputs, None), like=policy, dtype="float32")[0]
    assert 0 < policy.accept(X).mean() < 1
    assert_array_equal(outputs["accept"], policy.accept(X))
    assert_array_equal(outputs["prediction_set"], policy.predict_set(X)[:, ORDER])
    assert_allclose(outputs["familiarity"], policy.familiarity(X), atol=0.01)


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("score", ["probability", "adaptive"])
@pytest.mark.parametrize("calibrator", [make_pipeline(LinearProbes(), ProbeScalingCalibrator()), IsotonicCalibrator()])
def test_the_served_model_decides_as_the_policy_does(model, calibrator, score, by_class):
    policy = fitted(model, calibrator, set_score=score, by_class=by_class)
    inputs = unclear_images()
    assert_same_decisions(CalibratedModel(model, policy)(torch.tensor(inputs)), policy, model, inputs)


@pytest.mark.parametrize("score", ["probability", "adaptive"])
@pytest.mark.parametrize("coverage", [0.5, 0.995])
def test_float32_keeps_thresholds_that_are_close_to_certainty(score, coverage):
    X, y = network_activations(2000, widths=[])
    policy = DecisionPolicy(Uncalibrated(), coverage=coverage, set_score=score).fit(3 * X.logits, y)
    logits = 3 * network_activations(500, seed=1, widths=[])[0].logits
    tensor = torch.tensor(logits).float()
    outputs = policy.served()({}, tensor, tensor)
    assert_array_equal(outputs["prediction_set"], policy.predict_set(logits))


def test_a_pipeline_of_transformers_takes_a_policy():
    texts = [" ".join(words) for words in itertools.product(hf.WORDS[:6], repeat=2)]
    model = hf.bert()
    X = extract_activations(model, (texts, None), tokenizer=hf.tokenizer(), dtype="float32")[0]
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.8).fit(X, X.logits.argmax(axis=1))
    [best] = calibrated_pipeline(model, policy, tokenizer=hf.tokenizer())(texts[0])
    assert best["score"] == pytest.approx(policy.predict_proba(X[:1]).max(), abs=1e-3)


@pytest.mark.slow
def test_an_onnx_file_has_named_outputs(model, tmp_path):
    """tests/network/test_program.py exports a policy as a .pt2 file."""
    policy = fitted(model, set_score="adaptive", by_class=True)
    path = tmp_path / "model.onnx"
    export_verified(policy, LoadedModel(model), path)
    inputs = unclear_images()
    names = ["logits", "accept", "prediction_set", "familiarity"]
    session = pytest.importorskip("onnxruntime").InferenceSession(str(path))
    outputs = dict(zip(names, session.run(names, {"input": inputs}), strict=True))
    assert_same_decisions(outputs, policy, model, inputs)


@pytest.mark.slow
def test_an_onnx_file_flags_rows_and_turns_unfamiliar_ones_away(model, tmp_path):
    inputs, y = images(1600)
    labels = NAMES[y].astype(object)
    inputs[::8] *= 4  # These are predicted with confidence, but their hidden layers are unusual.
    labels[::8] = "oos"
    X, _ = extract_activations(model, (inputs, None), dtype="float32", classes=NAMES.tolist())
    options = {"max_error": 0.08, "unknown": "oos", "min_recall": 0.6, "positive": "top"}
    policy = DecisionPolicy(TemperatureCalibrator(), **options).fit(X, labels)
    assert policy.accept(X)[::8].mean() < 0.1 < policy.accept(X).mean()
    export_verified(policy, LoadedModel(model), tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(str(tmp_path / "model.onnx"))
    is_accepted, is_flagged = session.run(["accept", "flag"], {"input": inputs[:200]})
    assert_array_equal(is_accepted, policy.accept(X[:200]))
    assert_array_equal(is_flagged, policy.flag(X[:200]))


@pytest.mark.slow
def test_an_onnx_file_has_the_familiarity_of_logits_that_are_far_apart(tmp_path):
    """The log-odds of a long response are like these. The network's own entropy is then far below its floor."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    network[2].bias.data[0] += 100
    inputs = np.random.default_rng(0).standard_normal((400, 4), np.float32)
    X, _ = extract_activations(network, (inputs, None), dtype="float32")
    policy = DecisionPolicy(coverage=0.9).fit(X, (inputs[:, 0] > 0).astype(int))
    export_verified(policy, LoadedModel(network), tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(str(tmp_path / "model.onnx"))
    assert_allclose(session.run(["familiarity"], {"input": inputs})[0], policy.familiarity(X), atol=0.02)


@pytest.mark.slow
def test_a_file_that_decides_otherwise_is_not_kept(model, tmp_path, monkeypatch):
    right = served._accepted
    monkeypatch.setattr(served, "_accepted", lambda *arguments: ~right(*arguments))
    with pytest.raises(ValueError, match="'accept' differs"):
        export_verified(fitted(model, TemperatureCalibrator()), LoadedModel(model), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
