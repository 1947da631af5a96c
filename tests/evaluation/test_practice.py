"""The figures and the sentences that a comparison leads with."""

import io
import json
import re
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import precision_score, recall_score
from typer.testing import CliRunner

from skprobe import DecisionPolicy, TemperatureCalibrator, compare
from skprobe.cli import app
from skprobe.evaluation.significance import share_interval
from skprobe.scoring.calibration_error import binned_error, chance_limit
from tests.decisions.draws import random_logits
from tests.evaluation.situations import confident_network, note_kinds
from tests.synthetic import network_activations

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def said(result):
    return " ".join(str(result).split())


def practice_of(result):
    return next(iter(result.to_dict()["in_practice"].values()))


def screening(n_rows, seed):
    """Return two logits and the labels of a task with 4% positives, which are in the first column."""
    random = np.random.default_rng(seed)
    is_ill = random.random(n_rows) < 0.04
    log_odds = 3 * random.normal(3 * is_ill) - 4.5 + np.log(0.04 / 0.96)
    return np.c_[2 * log_odds, np.zeros(n_rows)], np.where(is_ill, "<ill>", "well")


@pytest.fixture(scope="module")
def biased():
    """Matrix scaling removes the bias of these logits, and temperature scaling cannot."""
    X, y = network_activations(1500, widths=())
    logits = X.logits + np.array([6, 0, 0, -6])
    tests = {"new": (logits[600:1200], y[600:1200]), "other": (logits[1200:], y[1200:])}
    return compare(logits[:600], y[:600], test=tests, methods=["matrix"])


def test_every_form_leads_with_the_three_findings_and_marks_the_method(biased, tmp_path):
    scores = biased.scores["new"]
    accuracy = (
        f"{scores['matrix']['accuracy']:.1%} of the predictions are right, against "
        f"{scores['temperature']['accuracy']:.1%} with temperature scaling, which is a clear gain."
    )
    biased.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for shown, table in ((said(biased), "Brier"), (biased._repr_html_(), "<table"), (page, "<table")):
        places = [shown.index(text) for text in ("Recommended", accuracy, "go without review", "is off by", table)]
        assert places[:3] == sorted(places[:3])
        assert max(places) == places[-1]
    assert len(re.findall(r"^matrix \*", str(biased), re.MULTILINE)) == 2
    assert page.count('<th scope="row">★&nbsp;matrix') == page.count('<th scope="row">temperature') > 2
    assert practice_of(biased)["methods"]["matrix"]["confidence"]["gap"] == pytest.approx(scores["matrix"]["ece"])


def test_the_frame_has_every_score(biased):
    frame = biased.to_frame()
    assert frame.index.tolist() == ["temperature", "matrix"] * 2
    assert frame["recommended"].tolist() == [False, True] * 2
    row = frame[frame["test"] == "other"].loc["matrix"]
    scores = biased.scores["other"]["matrix"]
    assert [row["nll"], row["nll_difference_low"], row["nll_difference_high"]] == [
        scores["nll"],
        *scores["nll_interval"],
    ]
    assert frame["accepted_at_15%"].iloc[1] == biased.to_dict()["decisions"]["methods"]["matrix"]["accepted"][2]


def test_temperature_scaling_stands_beside_no_calibration():
    X, y = random_logits(2000, 0)
    assert "the same as with no calibration" in said(compare(3 * X, y, methods=["uncalibrated"]))
    assert practice_of(compare(3 * X, y, methods=[]))["beside"] is None


def test_the_confidence_is_believed_only_where_the_rows_show_it():
    X, y = random_logits(4000, 0)
    holdout = (X[:2000], y[:2000])
    assert "can be believed:" in said(compare(*holdout, test=(X[2000:], y[2000:]), methods=[]))
    assert "is too high:" in said(compare(*holdout, test=(3 * X[2000:], y[2000:]), methods=[]))
    assert "is too low:" in said(compare(*holdout, test=(X[2000:] / 3, y[2000:]), methods=[]))
    assert "too early to believe it" in said(compare(*holdout, test=(X[-40:], y[-40:]), methods=[]))


@pytest.mark.parametrize("n_copies", [1, 10])
def test_a_calibrated_model_seldom_exceeds_the_chance_limit(n_copies):
    random = np.random.default_rng(0)
    clusters = np.arange(400).repeat(n_copies)
    weights = np.ones(len(clusters))
    ratios = []
    for _ in range(200):
        scores = random.beta(5, 1, 400)
        hits = 1.0 * (random.random(400) < scores)[clusters]
        gap = binned_error(scores[clusters], hits, weights, 15, "uniform", debiased=False)
        ratios.append(gap / chance_limit(scores[clusters], hits, weights, clusters, 15))
    assert 0.8 < np.quantile(ratios, 0.95) < 1.03


def test_the_interval_of_a_share_is_wilsons_and_copies_do_not_narrow_it():
    hits = 1.0 * (np.arange(50) < 45)
    expected = [0.9, *stats.binomtest(45, 50).proportion_ci(method="wilson")]
    rows = np.arange(50).repeat(7)
    assert share_interval(hits, np.arange(50), np.ones(50)) == pytest.approx(expected)
    assert share_interval(hits[rows], rows, np.ones(350)) == pytest.approx(expected)


def test_the_rare_class_is_named_with_its_recall_precision_and_reliability(tmp_path):
    holdout, (X, y) = screening(2000, 0), screening(3000, 1)
    classes = ["<ill>", "well"]
    result = compare(*holdout, test=(X, y), classes=classes, methods=[])
    calibrator = TemperatureCalibrator(classes=classes).fit(*holdout)
    predicted = calibrator.predict(X)
    figures = practice_of(result)["methods"]["temperature"]["positive"]
    assert figures["recall"]["value"] == pytest.approx(recall_score(y, predicted, pos_label="<ill>"))
    assert figures["precision"]["value"] == pytest.approx(precision_score(y, predicted, pos_label="<ill>"))
    assert figures["reliability"]["probability"] == pytest.approx(calibrator.predict_proba(X)[:, 0].mean())
    assert figures["reliability"]["frequency"] == pytest.approx(np.mean(y == "<ill>"))
    result.save_report(tmp_path / "report.html")
    assert "The positive class: &lt;ill&gt;" in (tmp_path / "report.html").read_text("utf-8")
    assert "<ill>" not in result._repr_html_()
    without_positives = compare(*holdout, test=(X[y == "well"], y[y == "well"]), classes=classes, methods=[])
    assert "its recall cannot be measured" in said(without_positives)


@pytest.mark.parametrize("n_copies", [1, 5])
def test_the_share_without_review_is_what_policies_accept(n_copies):
    X, y = (part.repeat(n_copies, axis=0) for part in random_logits(8000, 0))
    n = 1000 * n_copies
    practice = practice_of(compare(X[:n], y[:n], test=(X[n:], y[n:]), methods=[]))
    policy = DecisionPolicy(TemperatureCalibrator(), max_error=practice["max_error"])
    shares = [policy.fit(X[rows], y[rows]).accept(X).mean() for rows in np.split(np.arange(8 * n), 8)]
    assert np.mean(shares) > 0.3
    assert practice["methods"]["temperature"]["without_review"]["value"] == pytest.approx(np.mean(shares), abs=0.04)


@pytest.mark.parametrize("with_test", [False, True])
def test_rows_of_no_class_are_errors_in_the_lead_and_change_no_score(with_test):
    X, y = random_logits(3000, 0)
    labels = np.where(np.arange(3000) % 5 == 0, 99, y)

    def compared(rows, **options):
        if not with_test:
            return compare(X[rows], labels[rows], methods=[], **options)
        first, second = np.split(rows, 2)
        return compare(X[first], labels[first], test=(X[second], labels[second]), methods=[], **options)

    result = compared(np.arange(3000), unknown=99)
    without = compared(np.flatnonzero(labels != 99))
    assert result.to_frame()["nll"].tolist() == without.to_frame()["nll"].tolist()
    assert f"Rows of no class: {300 if with_test else 600} in the hold-out set" in said(result)
    figures = practice_of(result)["methods"][result.recommended]
    accuracy = 0.8 * without.to_frame()["accuracy"].item()
    assert figures["all_rows"]["accuracy"]["value"] == pytest.approx(accuracy)
    assert f"{accuracy:.1%} of all {1500 if with_test else 3000:,} predictions are right" in said(result)
    assert "Over all rows, the probability given to the predicted class is too high" in said(result)
    assert "The method 'temperature' makes" in said(result)
    # A fifth of the rows are wrong at any confidence, so no threshold can keep the errors under 15%.
    assert result.to_frame()["accepted_at_15%"].item() < 0.05 < 0.5 < without.to_frame()["accepted_at_15%"].item()


def test_the_user_may_choose_the_bound_on_errors():
    X, y = random_logits(1000, 0)
    strict, loose = (compare(X, y, methods=[], max_error=bound) for bound in (0.025, 0.3))
    assert "at most 2.5%" in said(strict)
    assert "at most 30%" in said(loose)
    shares = [practice_of(each)["methods"]["temperature"]["without_review"]["value"] for each in (strict, loose)]
    assert shares[0] < shares[1]
    with pytest.raises(ValueError, match="max_error"):
        compare(X, y, methods=[], max_error=5)


def test_an_unknown_label_that_is_absent_or_a_class_is_pointed_out():
    X, y = random_logits(100, 0)
    with pytest.warns(UserWarning, match="No row has the label 'oos'"):
        compare(X, y, methods=[], unknown="oos")
    with pytest.raises(ValueError, match="is one of the classes"):
        compare(X, y, methods=[], unknown=1)


@pytest.mark.parametrize("names", [["control", "treated"], ["ann", "bo", "cy"]])
def test_a_few_groups_are_named_and_give_no_interval(names, tmp_path, monkeypatch):
    X, y = random_logits(300, 0, n_classes=2)
    lines = [f"{a},{b},{label},{names[row % len(names)]}" for row, ((a, b), label) in enumerate(zip(X, y, strict=True))]
    (tmp_path / "scores.csv").write_text("\n".join(["logit_0,logit_1,label,group", *lines]))
    monkeypatch.chdir(tmp_path)
    command = "compare scores.csv --logits --methods uncalibrated --json --report report.html"
    text = CliRunner().invoke(app, command.split()).stdout
    found = json.loads(text)
    (note,) = (note["text"] for note in found["notes"] if note["kind"] == "few rows")
    assert f"300 rows in only {len(names)} groups (from the column 'group')" in note
    ends = re.findall(r'(?:interval|margin|gap_by_chance)": (\[.*?\]|\w+)', json.dumps(found))
    assert set(ends) == {"[null, null]", "null"}
    assert not re.search(
        r"\b(inf|nan)\b|±|<line", re.sub('src=".*?"', "", (tmp_path / "report.html").read_text("utf-8"))
    )


def test_figures_on_rows_that_the_network_learnt_come_with_a_warning():
    result = compare(*confident_network(3000, seed=0, was_trained_on=True), methods=["uncalibrated"])
    assert note_kinds(result) == ["seen by network"]
    assert said(result).index("may not hold on new rows") < said(result).index("Accuracy:")
    assert "If you know that it never saw them, use temperature scaling." in result.advice


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_progress_bar_is_shown_only_on_a_terminal(is_terminal, progress, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    compare(*random_logits(100, 0), methods=[], progress=progress)
    assert "5/5" in stream.getvalue() if is_terminal and progress else not stream.getvalue()


def test_rows_of_no_class_may_share_groups_and_have_hidden_layers():
    X, y = network_activations(240)
    names = np.array(["a", "b", "c", "d"])
    labels = np.where(np.arange(240) % 8 == 0, "oos", names[y])
    groups = np.arange(240) // 4
    result = compare(X, labels, methods=[], groups=groups, classes=names, unknown="oos")
    found = result.to_dict()
    assert (found["setup"]["n_holdout"], found["setup"]["n_unknown"]) == (210, 30)
    assert practice_of(result)["n_policy_rows"] == 60
