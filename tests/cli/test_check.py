import json

import numpy as np
import pytest
from typer.testing import CliRunner

import skprobe
from skprobe.cli import app
from tests.decisions.draws import policy_on_logits, random_logits


def check(command):
    return CliRunner().invoke(app, ["check", *command.split()])


@pytest.fixture
def files(run):
    skprobe.save(policy_on_logits(2000, 0, coverage=0.9), "policy.h5")
    X, y = random_logits(2000, 1)
    np.savez("same.npz", logits=X, y=y)
    np.save("flat.npy", X / 2)
    np.save("mix.npy", random_logits(2000, 2, prior=[0.1, 0.7, 0.1, 0.1])[0])


def test_the_status_and_the_json_tell_the_cases_apart(files):
    results = [check(f"policy.h5 {name} --logits --json") for name in ("same.npz", "flat.npy", "mix.npy")]
    assert [result.exit_code for result in results] == [0, 3, 3]
    same, flat, mix = (json.loads(result.stdout) for result in results)
    assert [found["cause"] for found in (same, flat, mix)] == [None, "inputs", "class mix"]
    assert same["measured"]["coverage"] == pytest.approx(0.9, abs=0.03)
    assert mix["class_prior"] == pytest.approx([0.1, 0.7, 0.1, 0.1], abs=0.03)
    assert flat["class_prior_flag"] is None


def test_the_printed_flag_corrects_label_shift(files, run):
    flag = check("policy.h5 mix.npy --logits").stdout.split("Add this to skprobe fit: ")[1]
    run(f"fit same.npz --logits {flag} -o mended.h5")
    X, y = random_logits(2000, 3)
    np.savez("other.npz", logits=X, y=y)
    found = json.loads(check("mended.h5 mix.npy --logits --reference other.npz --json").stdout)
    assert found["p_values"]["class mix"] > 0.1


def test_a_plain_calibrator_needs_a_reference(run):
    run("fit @holdout.h5 -o plain.h5")
    run("check plain.h5 @new.h5", error="--coverage 0.95")
    run("check plain.h5 @new.h5 --reference @new.h5", error="has no labels")
    run("check plain.h5 @new.h5 --reference @holdout.h5", error="were trained on")
    assert "Drift: none found, in 150 rows" in run("check plain.h5 @new.h5 --reference @test.h5").stdout
