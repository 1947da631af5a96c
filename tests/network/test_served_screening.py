"""Flags, accepted classes and the turning away of unfamiliar rows, wherever a policy is served."""

import itertools
import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import skprobe
from extract import extract_activations
from skprobe import CalibratedModel, DecisionPolicy, TemperatureCalibrator
from skprobe.cli.describe import as_text, describe_calibrator
from skprobe.serving.agreement import check_exported
from tests import hugging_face as hf
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore:The first images have values")  # The rows of no class are that bright.
NAMES = np.array(["top", "base", "middle"])  # Sorting these is a permutation that is not its own inverse.


def traffic(n_rows, seed):
    """Return images and their labels. One in five is far brighter than any in training, and is of no class."""
    inputs, columns = images(n_rows, seed)
    labels = NAMES[columns].astype(object)
    inputs[::5] *= 4
    labels[::5] = "junk"
    return inputs, labels.astype(str)


@pytest.fixture(scope="module")
def case():
    """A network, its policy, and new inputs with their activations."""
    model = trained_cnn()
    inputs, labels = traffic(2000, seed=0)
    X, _ = extract_activations(model, (inputs, None), dtype="float32", classes=NAMES.tolist())
    options = {"min_recall": 0.9, "positive": "top", "max_error": 0.1, "accept_classes": ["base"], "unknown": "junk"}
    policy = DecisionPolicy(TemperatureCalibrator(), **options).fit(X, labels)
    new_inputs, _ = traffic(200, seed=1)
    new, _ = extract_activations(model, (new_inputs, None), dtype="float32", classes=NAMES.tolist())
    return model, policy, new_inputs, new


def assert_decides_as_the_policy(outputs, policy, X):
    accept, flag, logits = (np.asarray(outputs[name]) for name in ("accept", "flag", "logits"))
    assert_array_equal(accept, policy.accept(X))
    assert_array_equal(flag, policy.flag(X))
    predicted = NAMES[logits.argmax(axis=1)]
    assert_array_equal(predicted, policy.predict(X))
    assert set(predicted[accept]) == {"base"}
    assert flag[predicted == "top"].mean() > 0.8 > 0.2 > flag[predicted != "top"].mean()
    is_confident_junk = policy.predict_proba(X)[::5, 0] >= policy.accept_thresholds_[0]
    assert is_confident_junk.sum() > 5
    assert accept[::5].sum() <= 1


def test_the_served_model_decides_as_the_policy_does(case):
    model, policy, inputs, X = case
    with torch.no_grad():
        assert_decides_as_the_policy(CalibratedModel(model, policy)(torch.tensor(inputs)), policy, X)


def test_info_says_that_unfamiliar_rows_are_turned_away(case, tmp_path):
    skprobe.save(case[1], tmp_path / "policy.h5")
    facts = describe_calibrator(skprobe.load(tmp_path / "policy.h5"), tmp_path / "policy.h5")
    assert (facts["policy"]["positive"], facts["policy"]["accept_classes"]) == (["top"], ["base"])
    assert "never accepted rows that look unfamiliar" in as_text(tmp_path / "policy.h5", facts)


@pytest.mark.slow
def test_an_exported_file_decides_so_too_and_states_the_guarantees(case, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, policy, inputs, X = case
    skprobe.export(model, policy, tmp_path / "model.onnx")
    session = runtime.InferenceSession(str(tmp_path / "model.onnx"))
    names = [output.name for output in session.get_outputs()]
    assert_decides_as_the_policy(dict(zip(names, session.run(names, {"input": inputs}), strict=True)), policy, X)
    stated = " ".join(json.loads(session.get_modelmeta().custom_metadata_map["guarantees"]))
    assert "at least 90% of the rows of 'top' are flagged" in stated
    assert "Only predictions of 'base' are accepted" in stated


@pytest.mark.parametrize("fault", ["flags another class", "accepts any class", "accepts unfamiliar rows"])
def test_the_check_of_an_export_finds_wrong_decisions(case, fault):
    model, policy, inputs, X = case
    outputs = CalibratedModel(model, policy)(torch.tensor(inputs))
    outputs = {name: values.numpy(force=True) for name, values in outputs.items()}
    check_exported(outputs, policy, X)
    proba = policy.predict_proba(X)
    name, values = {
        "flags another class": ("flag", proba[:, 0] >= policy.flag_threshold_),
        "accepts any class": ("accept", outputs["accept"] | outputs["flag"]),
        "accepts unfamiliar rows": ("accept", proba[:, 0] >= policy.accept_thresholds_[0]),
    }[fault]
    with pytest.raises(ValueError, match=f"'{name}' differs"):
        check_exported(outputs | {name: values}, policy, X)


def test_a_pipeline_gives_the_decisions_with_the_predicted_class():
    texts = [" ".join(words) for words in itertools.product(hf.WORDS[:6], repeat=3)]
    model = hf.bert()
    X, _ = extract_activations(model, (texts, None), tokenizer=hf.tokenizer(), dtype="float32")
    y = X.logits.argmax(axis=1)
    y[5::20] = (y[5::20] + 1) % X.logits.shape[1]
    policy = DecisionPolicy(skprobe.Uncalibrated(), coverage=0.8, max_error=0.3, min_recall=0.6, positive=int(y[0]))
    policy.fit(X, y)
    classify = skprobe.calibrated_pipeline(model, policy, tokenizer=hf.tokenizer())
    some = slice(0, None, 9)
    results = classify(texts[some], batch_size=5, top_k=None)
    assert 0 < policy.flag(X[some]).mean() < 1
    assert [first["flag"] for first, *_ in results] == policy.flag(X[some]).tolist()
    assert [first["accept"] for first, *_ in results] == policy.accept(X[some]).tolist()
    for (first, *others), is_member in zip(results, policy.predict_set(X[some]), strict=True):
        assert first["prediction_set"] == [entry["label"] for entry in (first, *others)][: is_member.sum()]
        assert all(entry.keys() == {"label", "score"} for entry in others)
    [alone] = json.loads(json.dumps(classify(texts[0])))
    assert alone.keys() == results[0][0].keys() == {"label", "score", "accept", "flag", "prediction_set", "familiarity"}
