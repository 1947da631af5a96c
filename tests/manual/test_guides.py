"""The guides, run as they are written, but for a tiny model in place of the one that each names."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import softmax

import skprobe
from extract import extract_activations
from skprobe.decisions.acceptance import rows_for_error
from tests.exported import run_exported
from tests.manual.pages import ROOT, blocks, read, run_commands, run_page
from tests.photos import SIZES, photo
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_MODEL = """
import torch
from torch import nn
from torchvision import transforms as T

def build():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(n_in, 6, 3), nn.ReLU()) for n_in in (3, 6)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 4))
    model.class_names = ["owl", "emu", "cat", "dog"]
    return model, T.Compose([T.Resize((8, 8)), T.ToTensor()])
"""


@pytest.fixture(autouse=True)
def in_a_checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    monkeypatch.chdir(tmp_path)


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_photos(folder, seeds, tint):
    Path(folder).mkdir(parents=True)
    for seed in seeds:
        photo(seed, SIZES[seed % len(SIZES)], tint).save(f"{folder}/{seed}.jpg")


@pytest.mark.slow
def test_an_image_classifier():
    pytest.importorskip("onnxruntime")
    transforms = pytest.importorskip("torchvision.transforms")
    Path("net.py").write_text(IMAGE_MODEL)
    for column, name in enumerate(["cat", "dog", "owl"]):
        tint = 12 * np.eye(3, dtype=int)[column]
        write_photos(f"photos/val/{name}", range(column, 90, 3), tint)
        write_photos(f"photos/train/{name}", range(90 + column, 180, 3), tint)
    write_photos("photos/new", range(200, 204), (12, 0, 0))
    names = run_page(read("docs/guides/images.md").replace("timm:resnet18.a1_in1k", "net.py:build"))

    rows = rows_of("predictions.csv")
    predicted = [[float(row[f"p_{name}"]) for name in names["X"].class_names] for row in rows]
    prepare = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    inputs = torch.stack([prepare(Image.open(f"photos/new/{row['id']}")) for row in rows]).numpy()
    assert names["X"].class_names == ["owl", "cat", "dog"]
    assert np.ptp(predicted, axis=0).max() > 0.02  # Or any images would pass.
    assert_allclose(softmax(run_exported(Path("calibrated.onnx"), inputs), axis=1), predicted, atol=5e-3)
    assert names["probabilities"].shape == (4, 3)
    assert skprobe.load("stronger.h5").probes_[1].remembered_rows() == 90


@pytest.mark.slow
def test_a_text_classifier():
    pytest.importorskip("onnxruntime")
    pytest.importorskip("pandas")
    from tests import hugging_face as hf

    folder = hf.saved("tiny", hf.bert(), hf.tokenizer())
    names = run_page(read("docs/guides/text.md").replace(DISTILBERT, folder))
    assert names["best"]["score"] == pytest.approx(names["served"][names["best"]["label"]], abs=1e-3)
    assert np.isfinite(names["losses"]).all()
    assert_allclose(names["again"], names["probabilities"], atol=1e-6)
    by_class = dict(zip(np.char.upper(names["pipeline"].classes_.astype(str)), names["probabilities"][0], strict=True))
    assert names["served"] == pytest.approx(by_class, abs=1e-3)


@pytest.mark.slow
def test_a_text_classifier_with_the_pretrained_model():
    pytest.importorskip("onnxruntime")
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(DISTILBERT)
    except OSError:
        pytest.skip("needs to download a model from Hugging Face")
    page = read("docs/guides/text.md")
    names = {}
    run_commands(blocks(page, "sh")[0])
    exec(blocks(page, "python")[0], names)
    assert names["served"]["POSITIVE"] > 0.5 > names["served"]["NEGATIVE"]


@pytest.mark.slow
def test_a_prompted_model():
    pytest.importorskip("onnxruntime")
    from tests.language_models import language_model, saved

    folder = saved("tiny", language_model(max_position_embeddings=256))
    names = run_page(read("docs/guides/prompting.md").replace("HuggingFaceTB/SmolLM2-135M-Instruct", folder))
    assert names["record"]["prompt"] == "Review: {text}\nSentiment (positive or negative):"
    assert list(names["served"]) == ["negative", "positive"]
    assert_allclose(list(names["served"].values()), names["probabilities"][0], atol=1e-3)


@pytest.mark.slow
def test_decisions():
    model = trained_cnn()
    extract_activations(model, images(2000), "holdout.h5")
    extract_activations(model, images(500, seed=1), "new.h5", no_labels=True)
    names = run_page(read("docs/guides/decisions.md"))
    assert {row["accept"] for row in rows_of("decisions.csv")} == {"0", "1"}
    assert 0 < len(names["automatic"]) < len(names["lists"]) == 500
    assert names["by_class"].n_threshold_rows_ == 1500


def test_the_rows_that_decisions_need():
    needed = " | ".join(f"{rows_for_error(bound):,}" for bound in (0.1, 0.05, 0.02, 0.01, 0.001))
    assert needed in read("docs/guides/decisions.md")


def test_monitoring_finds_a_changed_mix(capsys):
    names = run_page(read("docs/monitoring.md"))
    assert capsys.readouterr().out.startswith("Drift: class mix")
    assert names["result"].class_prior == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert names["is_unfamiliar"].mean() == pytest.approx(0.01, abs=0.01)
