"""Probes from both sets, on caches: the commands, a cache's path as `train=`, and the served model."""

from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import skprobe
from extract import extract_activations
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.cli.describe import as_text, describe_calibrator
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The networks are weak.


def test_fit_gives_what_the_path_of_the_cache_gives_in_python(run, caches):
    run("fit @holdout.h5 --train @train.h5 --method memory-both -o c.h5")
    X, y = skprobe.load_cache(caches / "holdout.h5")
    expected = make_calibrator("memory").fit(X, y, train=caches / "train.h5")
    X_new, _ = skprobe.load_cache(caches / "new.h5")
    assert_allclose(skprobe.load("c.h5").predict_proba(X_new), expected.predict_proba(X_new))
    assert expected.probes_[1].remembered_rows() == 300


def test_a_policy_takes_both_sets_with_any_kind_of_probe(run):
    run("fit @holdout.h5 --train @train.h5 --method probe-both --probes memory --coverage 0.9 -o c.h5")
    assert skprobe.load("c.h5").calibrator_.probes_.remembered_rows() == 150 + 75


@pytest.mark.parametrize("flags", ["--method probe-both", "--method probe-both --coverage 0.9", "--method probe"])
def test_info_says_whether_the_probes_learned_from_both_sets(run, flags):
    run(f"fit @holdout.h5 --train @train.h5 {flags} -o c.h5")
    facts = describe_calibrator(skprobe.load("c.h5"), Path("c.h5"))
    assert facts["both_sets"] == ("both" in flags)
    assert ("learned from both" in as_text(Path("c.h5"), facts)) == ("both" in flags)


def test_a_method_of_both_sets_needs_the_training_set(run):
    run("fit @holdout.h5 --method probe-both -o c.h5", error="Give that with --train")
    run("compare @holdout.h5 --methods last-layer-both", error="Give that with --train")


def test_the_served_model_gives_the_same_probabilities_and_unknown_rows_are_left_out(tmp_path):
    model = trained_cnn().eval()
    X_train, y_train = images(150, seed=0)
    y_train[:20] = 7
    extract_activations(model, (X_train, y_train), tmp_path / "train.h5", unknown=7, progress=False)
    holdout = extract_activations(model, images(150, seed=1), progress=False)
    calibrator = make_calibrator("memory").set_params(alpha=0.01).fit(*holdout, train=tmp_path / "train.h5")
    assert calibrator.probes_[1].remembered_rows() == 150 + 130
    assert calibrator.weights_[:-1].any()
    inputs, _ = images(20, seed=2)
    served = skprobe.CalibratedModel(model, calibrator)(torch.as_tensor(inputs)).softmax(dim=1)
    X_new, _ = extract_activations(model, (inputs, None), progress=False)
    assert_allclose(served.detach().numpy(), calibrator.predict_proba(X_new), atol=2e-3)
