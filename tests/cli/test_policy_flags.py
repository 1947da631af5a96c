"""A policy through fit, info, predict and export."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe.cli import fit as fit_command

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@pytest.mark.parametrize("train", ["", "--train @train.h5"])
def test_fit_and_info_state_the_guarantees(run, train):
    printed = run(f"fit @holdout.h5 {train} --coverage 0.9 --max-error 0.3 --confidence 0.8 -o c.h5").stdout
    policy = skprobe.load("c.h5")
    for text in (" ".join(printed.split()), " ".join(run("info c.h5").stdout.split())):
        assert f"accepted {policy.accepted_share_:.1%}" in text
        assert f"mean set size {policy.mean_set_size_:.2f}" in text
        assert "true class for at least 90% of rows" in text
        assert "With 80% confidence, at most 30% of accepted rows are wrong" in text
        assert "while new rows are like the hold-out set's" in text
    assert json.loads(run("info c.h5 --json").stdout)["policy"]["n_threshold_rows"] == 75


def test_predict_adds_columns(run, caches):
    run("fit @holdout.h5 --coverage 0.9 --max-error 0.3 -o c.h5")
    result = run("predict c.h5 @new.h5 -o p.csv")
    run("predict c.h5 @new.h5 -o p.npz")
    policy = skprobe.load("c.h5")
    X = skprobe.load_cache(caches / "new.h5")[0]
    arrays = np.load("p.npz")
    assert f"Accepted {policy.accept(X).sum()} of 150 rows ({policy.accept(X).mean():.1%})." in result.stdout
    assert "Flagged" not in result.stdout
    assert "classes 3: 'top', '=mid', 'bäse'" in " ".join(result.stderr.split())
    assert_array_equal(arrays["accept"], policy.accept(X))
    assert_array_equal(arrays["prediction_set"], policy.predict_set(X))
    with open("p.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["accept"] == "1" for row in rows] == arrays["accept"].tolist()
    assert any(row["prediction_set"].startswith("'=mid") for row in rows)
    for row, is_member in zip(rows, arrays["prediction_set"], strict=True):
        members = row["prediction_set"].removeprefix("'").split("|") if int(row["set_size"]) else []
        assert sorted(members) == sorted(arrays["classes"][is_member])
        assert members[:1] in ([], [row["predicted"].removeprefix("'")])


def test_the_choice_of_method_never_sees_a_threshold_row(run, scores, monkeypatch):
    seen = []

    def compare(methods, data, *others, **options):
        seen.append(data[0])
        return SimpleNamespace(recommended="temperature")

    monkeypatch.setattr(fit_command, "_compare", compare)
    run("fit scores.npz --logits --method auto --coverage 0.9 -o c.h5")
    policy = skprobe.load("c.h5")
    logits, y = scores
    others = np.setdiff1d(np.arange(len(y)), seen[0].row_ids)
    alone = skprobe.DecisionPolicy(FrozenEstimator(policy.calibrator_), coverage=0.9).fit(logits[others], y[others])
    assert policy.n_threshold_rows_ == len(others) == 100
    assert_array_equal(policy.set_thresholds_, alone.set_thresholds_)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--coverage 95", "above 0 and below 1"),
        ("--by-class", "without --coverage or --max-error"),
        ("--coverage 0.9 --confidence 0.99", "without --max-error"),
    ],
)
def test_bad_flags(run, flags, error):
    run(f"fit @holdout.h5 {flags} -o c.h5", error=error)
