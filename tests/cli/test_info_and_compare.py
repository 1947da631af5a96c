import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import skprobe
from tests.commands import python
from tests.synthetic import SHARED, needs_shared, with_provenance


def test_help_loads_no_heavy_library(tmp_path):
    result = python("-X", "importtime", "-m", "skprobe", "--help", cwd=Path(skprobe.__file__).parents[1])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "skprobe fit holdout.h5" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "sklearn", "h5py", "matplotlib", "numpy"}


def test_version_and_examples(run):
    assert run("--version").stdout == f"skprobe {skprobe.__version__}\n"
    for command in ("info", "compare", "fit", "predict", "export"):
        assert f"    skprobe {command} " in run(f"{command} --help").stdout


def test_info_describes_a_cache(run, caches):
    X, y = skprobe.load_cache(caches / "holdout.h5")
    facts = json.loads(run("info @holdout.h5 --json").stdout)
    assert (facts["n_rows"], facts["class_names"]) == (150, X.class_names)
    assert facts["blocks"] == dict(zip(X.block_names, X.block_sizes, strict=True))
    assert facts["accuracy"] == np.mean(X.logits.argmax(axis=1) == y)
    assert f"{facts['accuracy']:.4f}" in run("info @holdout.h5").stdout
    assert "no labels" in run("info @new.h5").stdout


def test_info_says_the_preprocessing_in_words(run, caches):
    X, y = skprobe.load_cache(caches / "holdout.h5")
    record = {"kind": "tokenizer", "max_length": 512}
    calibrator = skprobe.TemperatureCalibrator().fit(X, y)
    calibrator.schema_ = with_provenance(calibrator.schema_, preprocessing=record)
    skprobe.save(calibrator, "texts.h5")
    assert "preprocessing  texts are tokenised, to at most 512 tokens\n" in run("info texts.h5").stdout
    assert json.loads(run("info texts.h5 --json").stdout)["preprocessing"] == record


def test_info_finds_one_changed_value(run, caches):
    shutil.copy(caches / "holdout.h5", "bad.h5")
    with h5py.File("bad.h5", "r+") as file:
        next(iter(file["blocks"].values()))[-1, -1] += 1
    run("info bad.h5", error="fails its checksum")


@pytest.mark.slow
def test_compare_prints_only_json_and_writes_the_report(run):
    command = "compare @holdout.h5 --train @train.h5 --test fog=@test.h5 --methods platt,probe --json --report r.html"
    result = json.loads(run(command).stdout)
    assert result["setup"]["n_train"] == 150
    assert list(result["tests"]["fog"]["methods"]) == ["temperature", "platt", "probe"]
    assert result["verdict"] in Path("r.html").read_text().lower()


def test_compare_on_scores_equals_the_library(run, scores):
    expected = skprobe.compare(*scores, methods=["isotonic"])
    found = json.loads(run("compare scores.npz --logits --methods isotonic --json").stdout)
    nll = found["tests"]["cross-validation"]["methods"]["isotonic"]["nll"]
    assert nll == pytest.approx(expected.scores["cross-validation"]["isotonic"]["nll"])
    assert "isotonic" in run("compare scores.npz --logits --methods isotonic").stdout


@needs_shared
@pytest.mark.parametrize("name", ["imdb", "20news"])
def test_public_probabilities_work_as_they_are(run, name):
    p, y = (np.load(SHARED / "data" / f"{name}_{part}.npy") for part in ("probabilities", "labels"))
    result = run(f"compare {SHARED}/data/{name}_probabilities.npy --probabilities --methods uncalibrated --json")
    found = json.loads(result.stdout)["tests"]["cross-validation"]["methods"]["uncalibrated"]
    assert found["accuracy"] == pytest.approx(np.mean(p.argmax(axis=1) == y))


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("info missing.h5", "does not exist"),
        ("info scores.npz", "not a skprobe cache"),
        ("compare scores.npz", "--logits or --probabilities"),
        ("compare scores.npz --logits --probabilities", "--logits or --probabilities"),
        ("compare @holdout.h5 --logits", "is for score files"),
        ("compare @new.h5", "no labels"),
        ("compare @holdout.h5 --methods beta", "'isotonic'"),
        ("compare @holdout.h5 --test @holdout.h5", "overlap"),
        ("compare @holdout.h5 --test @test.h5 --test @test.h5", "NAME="),
        ("compare scores.npz --logits --train @train.h5", "caches with blocks"),
        ("compare scores.npz --logits --labels a.npy --labels b.npy", "one for each"),
        ("compare scores.npz --logits --report scores.npz", "also an input"),
        ("compare missing.h5 --report nowhere/r.html", "nowhere"),
    ],
)
def test_errors_name_their_cause(run, scores, command, error):
    assert run(command, error).stdout == ""
