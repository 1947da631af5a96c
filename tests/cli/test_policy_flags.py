"""A policy through fit, info, predict and export."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe.cli import fit as fit_command
from skprobe.cli.policy_flags import resolve_class_flags
from skprobe.provenance import Provenance
from skprobe.schema import Schema
from tests.synthetic import network_activations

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


@pytest.mark.parametrize("method", ["temperature", "matrix"])  # Alone, these would get different shares of the rows.
def test_the_choice_of_method_never_sees_a_threshold_row(run, scores, monkeypatch, method):
    seen = []

    def compare(methods, data, *others, **options):
        seen.append(data[0])
        return SimpleNamespace(recommended=method)

    monkeypatch.setattr(fit_command, "_compare", compare)
    run("fit scores.npz --logits --method auto --coverage 0.9 -o c.h5")
    policy = skprobe.load("c.h5")
    logits, y = scores
    others = np.setdiff1d(np.arange(len(y)), seen[0].row_ids)
    alone = skprobe.DecisionPolicy(FrozenEstimator(policy.calibrator_), coverage=0.9).fit(logits[others], y[others])
    assert policy.n_threshold_rows_ == len(others) == 150
    assert_array_equal(policy.set_thresholds_, alone.set_thresholds_)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--coverage 95", "above 0 and below 1"),
        ("--by-class", "without --coverage or --max-error or --min-recall"),
        ("--coverage 0.9 --confidence 0.99", "without --max-error or --min-recall"),
        ("--max-error 0.1 --positive top", "--positive does nothing without --min-recall"),
        ("--min-recall 0.9 --accept-classes top", "--accept-classes does nothing without --max-error"),
        ("--min-recall 0.9", "needs the class to find. Name one or more of 'top'"),
        ("--min-recall 0.9 --positive top,low", "--positive has 'low', but the classes are 'top'"),
        ("--coverage 0.9 --threshold-share half", "takes auto, or a share"),
    ],
)
def test_bad_flags(run, flags, error):
    run(f"fit @holdout.h5 {flags} -o c.h5", error=error)


@pytest.mark.parametrize("method", ["temperature", "auto"])
def test_screening_through_fit_info_and_predict(run, method):
    X, y = network_activations(600, n_classes=3, widths=[])
    table = pd.DataFrame(X.logits, columns=["Owl", "Cat", "Red fox"]).assign(label=y)
    pd.concat([table, table[:7]]).to_csv("s.csv", index=False)
    flags = "--min-recall 0.8 --positive red_fox --max-error 0.3 --accept-classes 0,CAT --threshold-share auto"
    printed = run(f"fit s.csv --logits --method {method} {flags} -o c.h5").stdout
    policy = skprobe.load("c.h5")
    for text in (" ".join(printed.split()), " ".join(run("info c.h5").stdout.split())):
        assert f"flagged {policy.flagged_share_:.1%}" in text
        assert "at least 80% of the rows of 'Red fox' are flagged" in text
        assert "Only predictions of 'Owl', 'Cat' are accepted" in text
        assert "7 of the 607 rows repeat another" in text
    facts = json.loads(run("info c.h5 --json").stdout)["policy"]
    assert (facts["min_recall"], facts["positive"], facts["accept_classes"]) == (0.8, ["Red fox"], ["Owl", "Cat"])
    assert facts["flagged_share"] == policy.flagged_share_

    table.to_csv("new.csv", index=False)
    result = run("predict c.h5 new.csv --logits -o p.csv")
    run("predict c.h5 new.csv --logits -o p.npz")
    predictions = pd.read_csv("p.csv")
    is_flagged = predictions["p_Red fox"] >= policy.flag_threshold_
    assert_array_equal(predictions["flag"], is_flagged)
    assert_array_equal(np.load("p.npz")["flag"], is_flagged)
    assert f"Flagged {is_flagged.sum()} of 600 rows" in result.stdout
    assert set(predictions["predicted"][predictions["accept"] == 1]) == {"Owl", "Cat"}


@pytest.mark.parametrize(
    ("names", "kept", "text", "expected"),
    [
        (None, None, "2,0", [0, 2]),
        (["tench, Tinca tinca", "tench", "eel"], None, "Tench, Tinca tinca", ["tench, Tinca tinca"]),
        (["crane", "crane", "eel"], None, "1", [1]),
        ([1, 2, 3], None, "1.0", [1]),
        ([1, 4, 7], [1, 4, 7], "1,7", [1, 7]),
        (["owl", "cat", "fox"], [1, 4, 7], "1,Fox", ["owl", "fox"]),
        (["owl", "cat", "fox"], [1, 4, 7], "2", "the classes are 'owl', 'cat', 'fox'"),
        (["crane", "crane", "eel"], None, "crane", "ambiguous"),
        ([1, 2, 3], None, "0", "the classes are 1, 2, 3"),
    ],
)
def test_a_class_is_named_as_a_label_is(names, kept, text, expected):
    record = kept and {"columns": kept, "of": 10, "labels": kept}
    schema = Schema({}, 3, class_names=names, provenance=Provenance(kept_classes=record))
    policy = skprobe.DecisionPolicy(positive=text)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            resolve_class_flags(policy, schema)
    else:
        resolve_class_flags(policy, schema)
        assert policy.positive == expected


def test_auto_takes_rows_of_no_class(run, scores):
    logits, y = scores
    labels = np.where(np.arange(len(y)) % 10, np.array(["owl", "cat", "fox"])[y], "oos")
    pd.DataFrame(logits, columns=["owl", "cat", "fox"]).assign(label=labels).to_csv("s.csv", index=False)
    printed = run("fit s.csv --logits --method auto --unknown oos --max-error 0.45 -o c.h5").stdout
    assert "An accepted row of no class counts as wrong" in " ".join(printed.split())
    assert json.loads(run("info c.h5 --json").stdout)["policy"]["unknown"] == "oos"


def test_a_network_that_is_almost_always_right_but_never_sure_is_accepted(run):
    random = np.random.default_rng(0)
    y = random.integers(3, size=4000)
    logits = 2.4 * np.eye(3)[y] + random.normal(scale=0.1, size=(4000, 3))
    y[:6] = (y[:6] + 1) % 3
    assert softmax(logits, axis=1).max() < 0.9
    np.savez("s.npz", logits=logits, y=y)
    run("fit s.npz --logits --method auto --max-error 0.01 -o c.h5")
    assert skprobe.load("c.h5").accept(logits).mean() > 0.95


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("FALSE", "TRUE"), (0.0, 1.0)])
def test_one_or_true_is_positive_by_default(run, labels):
    X, y = network_activations(200, n_classes=2, widths=[])
    pd.DataFrame({"logit": X.logits[:, 1] - X.logits[:, 0], "label": np.array(labels)[y]}).to_csv("s.csv", index=False)
    run("fit s.csv --logits --method temperature --min-recall 0.8 -o c.h5")
    assert skprobe.load("c.h5").flag(20 * np.eye(2)).tolist() == [False, True]


@pytest.mark.parametrize("command", ["compare --methods temperature", "fit --method auto -o policy.h5"])
def test_a_comparison_speaks_of_the_bound_that_was_asked_for(run, scores, command):
    printed = " ".join(run(f"{command} scores.npz --logits --max-error 0.25").stdout.split())
    assert "at most 25%" in printed.partition("Without review:")[2].partition("Confidence:")[0]
