import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from torch import nn
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.cli import app
from tests import hugging_face as hf

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

IMAGES = np.random.default_rng(0).standard_normal((40, 1, 8, 8), np.float32)
LABELS = ["dog", "owl"] * 20
OPTIONS = {"blocks": ["1"], "max_features": 12, "mc_dropout": 2, "seed": 5}
CLASSES = {"classes": ["owl", "cat", "dog"], "keep_classes": "present"}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(108, 3))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("like")
    X, y = extract_activations(network(), (IMAGES, LABELS), folder / "cache.h5", progress=False, **OPTIONS, **CLASSES)
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, y)
    skprobe.save(calibrator, folder / "fit.h5")
    return {"X": X, "pair": (X, y), "cache": folder / "cache.h5", "fit": calibrator, "file": str(folder / "fit.h5")}


@pytest.mark.parametrize("form", ["X", "pair", "cache", "fit", "file"])
def test_every_option_is_repeated(form, made):
    X, y = extract_activations(network(), (IMAGES[:3], LABELS[:3]), like=made[form], progress=False)
    assert y.tolist() == [1, 0, 1]
    for new in (X, clone(Extractor(network(), like=made[form])).transform(IMAGES[:3])):
        assert new.schema == made["X"].schema
        assert_allclose(new.to_numpy(), made["X"][:3].to_numpy(), atol=2e-3)


def test_options_that_agree_are_accepted(made):
    X, _ = extract_activations(network(), (IMAGES, LABELS), like=made["fit"], progress=False, **OPTIONS, **CLASSES)
    assert_array_equal(X.to_numpy(), made["X"].to_numpy())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": network(seed=1)}, "other weights"),
        ({"max_features": 3}, "is 3, but like= .* 12"),
        ({"max_features": None}, "is None, but like="),
        ({"seed": 1}, "Drop seed="),
        ({"blocks": ["0"]}, "contradict like=.*other blocks"),
        ({"keep_classes": [0, 1]}, "contradict like="),
        ({"classes": ["dog", "cat", "owl"]}, "contradict like=.*class names"),
        ({"like": skprobe.ProbeScalingCalibrator()}, "Fit it first"),
        ({"like": skprobe.Activations(logits=np.eye(2))}, "no record of an extraction"),
    ],
)
def test_contradictions_are_refused(options, cause, made):
    arguments = {"model": network(), "like": made["fit"], "progress": False} | options
    with pytest.raises((TypeError, ValueError), match=cause):
        extract_activations(data=IMAGES, **arguments)
    with pytest.raises((TypeError, ValueError), match=cause):
        Extractor(**arguments).transform(IMAGES)


def test_the_flag(tmp_path):
    folder = hf.saved(tmp_path / "model", hf.bert(), hf.tokenizer())
    options = {"blocks": ["bert.encoder.layer.1"], "classes": ["up", "down"]}
    X, _ = extract_activations(folder, hf.texts(5), tmp_path / "old.h5", progress=False, **options)
    (tmp_path / "new.csv").write_text(f"text,label\n{hf.texts(5)[4]},down\n")
    command = [folder, str(tmp_path / "new.csv"), "--like", str(tmp_path / "old.h5")]
    assert "bert.encoder.layer.1" in CliRunner().invoke(app, [*command, "--dry-run"]).stdout
    assert CliRunner().invoke(app, [*command, "-o", str(tmp_path / "new.h5")]).exit_code == 0
    new, y = skprobe.load_cache(tmp_path / "new.h5")
    assert (new.class_names, y.tolist()) == (["up", "down"], [1])
    assert_allclose(new.to_numpy(), X[4:].to_numpy(), atol=2e-3)
