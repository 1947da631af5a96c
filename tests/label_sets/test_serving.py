"""A calibrator of many labels gives the same probabilities from the commands, a module, a file and a pipeline."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from torch import nn

import skprobe
from extract import extract_activations
from skprobe import CalibratedModel, DecisionPolicy, MultiLabelCalibrator, calibrated_pipeline
from skprobe.calibrators.catalogue import MULTILABEL_METHODS
from skprobe.serving.agreement import check_exported
from tests import hugging_face as hf
from tests.manual.pages import run_commands

NAMES = ["joy", "anger", "love"]
INPUTS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3), nn.Sigmoid())
    model[3].weight.data *= 5
    return model.eval()


def labelled(inputs):
    """Return labels that the hidden layer shows better than the logits do."""
    log_odds = network()[:4](inputs).detach().numpy() + 2 * inputs[:, :3].numpy()
    return inputs, np.random.default_rng(0).random(log_odds.shape) < expit(log_odds)


def extracted(data, out=None, **options):
    return extract_activations(network(), data, out, classes=NAMES, dtype="float32", progress=False, **options)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    extracted(labelled(INPUTS), folder / "holdout.h5")
    extracted(labelled(-INPUTS), folder / "train.h5")
    return folder


@pytest.mark.parametrize("flags", [*MULTILABEL_METHODS, "probe --train train.h5", "auto --min-recall 0.8"])
def test_fit_predict_and_the_served_module_agree(caches, monkeypatch, flags):
    monkeypatch.chdir(caches)
    run_commands(
        f"skprobe fit holdout.h5 --method {flags} -o fitted.h5 --force\n"
        "skprobe info fitted.h5\nskprobe info holdout.h5\nskprobe predict fitted.h5 holdout.h5 -o out.csv"
    )
    table = pd.read_csv("out.csv", keep_default_na=False)
    proba = table[[f"p_{name}" for name in NAMES]].to_numpy()
    assert table["predicted"].tolist() == ["|".join(np.array(NAMES)[row > 0.5]) for row in proba]
    outputs = CalibratedModel(network(), skprobe.load("fitted.h5"))(INPUTS)
    if "recall" in flags:
        assert_array_equal(table["n_flagged"], outputs["flag"].sum(dim=1))
        outputs = outputs["logits"]
    assert_allclose(outputs.sigmoid().detach(), proba, atol=1e-4)


def test_a_calibrator_of_a_score_file_takes_later_files_without_the_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = extracted(labelled(INPUTS))
    scores = pd.DataFrame(expit(X.logits.astype(float)), columns=NAMES).add_prefix("p_")
    table = scores.join(pd.DataFrame(y, columns=NAMES))
    table.to_csv("holdout.csv", index=False)
    table.iloc[:, ::-1].to_csv("new.csv", index=False)
    run_commands(
        "skprobe fit holdout.csv --probabilities --task multilabel --method platt -o fitted.h5\n"
        "skprobe predict fitted.h5 new.csv --probabilities -o out.npz\n"
        "skprobe fit holdout.csv --probabilities --task multilabel --min-recall 0.8 -o policy.h5\n"
        "skprobe check policy.h5 new.csv --probabilities"
    )
    expected = MultiLabelCalibrator(method="platt").fit(X, y).predict_proba(X)
    assert_allclose(np.load("out.npz")["probabilities"], expected, atol=1e-5)


def test_dropout_averages_each_label_s_own_probability():
    X, _ = extracted((INPUTS[:4], None), mc_dropout=200)
    torch.manual_seed(1)
    sampled = network().train()
    assert_allclose(expit(X.logits), sampled(INPUTS[:4].expand(5000, 4, 4)).mean(dim=0).detach(), atol=0.05)


@pytest.mark.slow
def test_an_exported_program_says_to_apply_a_sigmoid(tmp_path):
    X, y = extracted(labelled(INPUTS))
    policy = DecisionPolicy(min_recall=0.8).fit(X, y)
    report = skprobe.export(network(), policy, tmp_path / "model.pt2")
    assert "Apply a sigmoid" in str(report)
    metadata = {"activation": ""}
    outputs = torch.export.load(tmp_path / "model.pt2", extra_files=metadata).module()(INPUTS)
    assert json.loads(metadata["activation"]) == "sigmoid"
    assert_allclose(outputs["logits"].sigmoid().detach(), policy.predict_proba(X), atol=1e-4)
    assert_array_equal(outputs["flag"], policy.flag(X))


def test_the_check_of_a_file_notices_a_shift_that_a_softmax_would_hide():
    X, y = extracted(labelled(INPUTS))
    calibrator = MultiLabelCalibrator(method="pooled").fit(X, y)
    assert check_exported({"logits": calibrator.decision_function(X)}, calibrator, X) < 1e-9
    with pytest.raises(ValueError, match="differs from predict_proba"):
        check_exported({"logits": calibrator.decision_function(X) + 1}, calibrator, X)


def test_a_pipeline_of_images_lists_each_label_with_its_flag():
    model = hf.vit()
    pictures = hf.pictures(80)
    X, _ = extract_activations(model, pictures, task="multilabel", dtype="float32", progress=False)
    policy = DecisionPolicy(min_recall=0.5).fit(X, X.logits > np.median(X.logits, axis=0))
    results = calibrated_pipeline(model, policy)(pictures[:10])
    for entries, proba, flags in zip(results, policy.predict_proba(X[:10]), policy.flag(X[:10]), strict=True):
        by_name = {entry["label"]: entry for entry in entries}
        assert_allclose([by_name[name]["score"] for name in X.class_names], proba, atol=1e-3)
        assert [by_name[name]["flag"] for name in X.class_names] == flags.tolist()


@pytest.mark.gpu
def test_extraction_and_serving_on_a_gpu():
    X, y = extracted(labelled(INPUTS), device="cuda")
    calibrator = MultiLabelCalibrator().fit(X, y)
    served = CalibratedModel(network(), calibrator).cuda()
    assert_allclose(served(INPUTS.cuda()).sigmoid().detach().cpu(), calibrator.predict_proba(X), atol=1e-3)
