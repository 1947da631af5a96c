import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import skprobe
from skprobe.cli import app
from tests.decisions.draws import policy_on_logits, random_logits
from tests.decisions.traffic import with_strangers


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
    # Other rows of the same kind raise a false alarm for one fit in twenty, and the reference's own rows never do.
    assert "Drift: none found" in run("check plain.h5 @test.h5 --reference @test.h5").stdout


def write_scores(path, X, y, names, **columns):
    labels = np.array([*names, "oos"])[y]
    pd.DataFrame(X, columns=names).assign(label=labels, **columns).to_csv(path, index=False)


def test_the_prior_of_many_classes_goes_through_a_file_by_name(run):
    names = [f"intent, {name}=" for name in "zyxwvutsrqpo"]
    write_scores("holdout.csv", *random_logits(1500, 0, 12, margin=3), names)
    write_scores("new.csv", *random_logits(600, 1, 12, np.r_[11, np.ones(11)] / 22, margin=3), names)
    run("fit holdout.csv --logits --coverage 0.9 -o policy.h5")
    assert "again with --save-prior" in check("policy.h5 new.csv --logits").stdout
    assert check("policy.h5 new.csv --logits --save-prior prior.json").stdout.endswith("--class-prior prior.json\n")
    run("check policy.h5 new.csv --logits --save-prior prior.json", error="--force")
    prior = json.loads(Path("prior.json").read_text())
    assert prior[names[0]] == pytest.approx(0.5, abs=0.05)

    Path("prior.json").write_text(json.dumps(prior, sort_keys=True))
    run("fit holdout.csv --logits --class-prior prior.json -o mended.h5")
    assert skprobe.load("mended.h5").class_prior == [prior[name] for name in names]
    for text, error in [('{"cat": 1}', "Not known: 'cat'"), ("[1, 2]", "must be a JSON object")]:
        Path("prior.json").write_text(text)
        run("fit holdout.csv --logits --class-prior prior.json -o other.h5", error=error)
    run("fit holdout.csv --logits --class-prior absent.json -o other.h5", error="--save-prior")


@pytest.mark.filterwarnings("ignore:The network makes no errors")
@pytest.mark.parametrize("command", ["policy.h5", "plain.h5 --reference holdout.csv --unknown oos"])
def test_rows_of_no_class_and_their_ids(command, run):
    names = [f"class {letter}" for letter in "tsrqponmlkjihgfedcba"]
    X, y = with_strangers(1500, 0.02, 0)
    write_scores("holdout.csv", X, y, names)
    policy = skprobe.DecisionPolicy(skprobe.TemperatureCalibrator(classes=names), max_error=0.05, unknown="oos")
    skprobe.save(policy.fit(X, np.array([*names, "oos"])[y]), "policy.h5")
    X, y = with_strangers(300, 0, 2)
    skprobe.save(skprobe.TemperatureCalibrator(classes=names).fit(X, np.array(names)[y]), "plain.h5")
    X, y = with_strangers(500, 0.2, 1)
    write_scores("new.csv", X, y, names, id=[f"{'lost' if label < 0 else 'row'}{row}" for row, label in enumerate(y)])
    found = json.loads(check(f"{command.replace('.h5', '.h5 new.csv')} --logits --json").stdout)
    assert (found["cause"], found["measured"]["unknown"]) == ("inputs", 0.2)
    assert found["measured"]["accuracy"] == np.mean(X.argmax(axis=1) == y)
    assert found["class_shares"] == pytest.approx(np.bincount(y[100:]) / 500)
    assert all(name.startswith("lost") for name in found["strangest_rows"])


def test_the_column_of_a_few_groups_is_named(files):
    write_scores("new.csv", *random_logits(300, 1), list("0123"), group=np.arange(300) % 3)
    result = check("policy.h5 new.csv --logits")
    assert "3 groups (from the column 'group')" in result.stdout
