import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import skprobe
from skprobe.calibrators.catalogue import traits_of
from tests.exported import run_exported
from tests.synthetic import images


@pytest.mark.parametrize("source", ["@holdout.h5", "@holdout.h5 --train @train.h5", "scores.npz --logits"])
@pytest.mark.slow
def test_auto_fits_what_compare_recommends(source, run, scores):
    recommended = json.loads(run(f"compare {source} --json").stdout)["recommended"]
    assert f"Recommended: {recommended}." in run(f"fit {source} --method auto -o c.h5").stdout
    source = source if traits_of(recommended).needs_blocks else source.split(" --train")[0]
    run(f"fit {source} --method {recommended.replace(' ', '-')} -o named.h5")
    facts, named = (json.loads(run(f"info {name} --json").stdout) for name in ("c.h5", "named.h5"))
    assert facts["method"] == recommended.removesuffix(" both")
    assert (facts.get("weights"), facts.get("temperature")) == (named.get("weights"), named.get("temperature"))


@pytest.mark.parametrize("prior", ["8,1,1", "bäse=0.1,top=0.8,1=0.1"])
def test_a_class_prior_by_name_or_in_order(prior, run, caches):
    assert "0.8, 0.1, 0.1" in run(f"fit @holdout.h5 --class-prior {prior} -o c.h5").stdout
    expected = skprobe.ProbeScalingCalibrator(class_prior=[8, 1, 1]).fit(*skprobe.load_cache(caches / "holdout.h5"))
    X = skprobe.load_cache(caches / "new.h5")[0]
    assert_allclose(skprobe.load("c.h5").predict_proba(X), expected.predict_proba(X))


def test_a_class_prior_needs_no_hidden_layers(run, scores):
    run("fit scores.npz --logits --class-prior 8,1,1 -o c.h5")
    run("predict c.h5 scores.npz --logits -o p.npz")
    assert np.load("p.npz")["probabilities"][:, 0].mean() > 0.4
    result = json.loads(run("compare scores.npz --logits --class-prior 8,1,1 --json").stdout)
    assert result["recommended"] == "probe"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--class-prior top=1,low=2", "The classes are 'top'"),
        ("--class-prior top=1,top=2", "each class once"),
        ("--class-prior 1,2", "3 frequencies"),
        ("--class-prior uniform --method temperature", "--class-prior is for the probes"),
        ("--keep-top --method matrix", "--keep-top is for the probes"),
    ],
)
def test_flags_that_cannot_apply_are_refused(flags, error, run):
    run(f"fit @holdout.h5 {flags} -o c.h5", error=error)


@pytest.mark.slow
def test_the_prior_and_the_top_class_reach_the_exported_file(run, caches, tmp_path):
    run("fit @holdout.h5 --class-prior 20,1,1 --keep-top -o c.h5")
    run("export c.h5 @net.py:build -o net.onnx")
    calibrator, X = skprobe.load("c.h5"), skprobe.load_cache(caches / "new.h5")[0]
    exported = softmax(run_exported(tmp_path / "net.onnx", images(150, seed=3)[0]), axis=1)
    assert_allclose(exported, calibrator.predict_proba(X), atol=2e-3)
    assert_array_equal(exported.argmax(axis=1), X.logits.argmax(axis=1))
    assert (calibrator.set_params(keep_top=False).predict(X) != X.logits.argmax(axis=1)).any()


def test_auto_says_when_the_prior_goes_unused(run, scores):
    result = run("fit scores.npz --logits --method auto --class-prior uniform -o c.h5")
    assert "Recommended: temperature." in result.stdout
    assert "no use of --class-prior" in result.stderr


def test_predict_says_that_it_has_no_use_for_unknown(run, scores):
    run("fit scores.npz --logits --method temperature -o c.h5")
    assert "--unknown does nothing here" in run("predict c.h5 scores.npz --logits --unknown oos -o p.csv").stderr
