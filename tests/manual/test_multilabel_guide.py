"""The guide to many labels a row, run as it is written, with a tiny model in place of the published one."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from tests import hugging_face as hf
from tests.manual.pages import blocks, read, run_page

PAGE = read("docs/guides/multilabel.md")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_the_guide(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    _, *labels = blocks(PAGE, "text")[0].splitlines()[0].split(",")
    model = hf.bert(id2label=dict(enumerate(labels)), problem_type="multi_label_classification", num_hidden_layers=1)
    folder = hf.saved(tmp_path / "model", model, hf.tokenizer())
    texts = hf.texts(200)
    proba = expit(hf.own_logits(model, texts))
    truth = pd.DataFrame(np.random.default_rng(0).random(proba.shape) < proba, columns=labels).astype(int)
    truth.assign(text=texts).to_csv("holdout.csv", index=False)
    pd.DataFrame(proba, columns=labels).add_prefix("p_").join(truth).to_csv("scores.csv", index=False)
    new = ["not a very good plot", "dull film"]
    pd.DataFrame({"text": new}).to_csv("new.csv", index=False)

    names = run_page(PAGE.replace("hf:unitary/toxic-bert", folder))
    predictions = pd.read_csv("predictions.csv", keep_default_na=False)
    expected = predictions[[f"p_{label}" for label in labels]].to_numpy()
    scores = {entry["label"]: entry["score"] for entry in names["entries"]}
    assert_allclose([scores[label] for label in labels], expected[0], atol=2e-3)
    assert "|".join(names["flagged"]) == predictions["flag"][0]

    session = onnxruntime.InferenceSession("calibrated.onnx")
    tokens = hf.tokenizer()(new, padding=True, return_tensors="np")
    [logits] = session.run(["logits"], {each.name: tokens[each.name] for each in session.get_inputs()})
    assert_allclose(expit(logits), expected, atol=2e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["activation"]) == "sigmoid"
