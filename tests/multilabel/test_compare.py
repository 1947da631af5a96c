"""compare, for rows that have many labels each."""

import json
import pickle

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, log_loss
from sklearn.multiclass import OneVsRestClassifier

import skprobe
from skprobe import Activations, MultiLabelCalibrator, compare
from skprobe.calibrators.catalogue import MULTILABEL_METHODS
from tests.multilabel.rows import tagged_rows

X, COMPLETE, _ = tagged_rows(500)
X_TEST, TEST_COMPLETE, _ = tagged_rows(1500, seed=1)
Y, Y_TEST = (np.where(np.random.default_rng(0).random(y.shape) < 0.1, -1, y) for y in (COMPLETE, TEST_COMPLETE))
NAMES = ["joy", "<script>alert(1)</script>", "love", "fear", "bell\a"]


@pytest.fixture(scope="module")
def result():
    return compare(X, Y, test=(X_TEST, Y_TEST), classes=NAMES)


def test_the_scores_are_those_of_scikit_learn_on_the_known_labels(result):
    assert list(result.scores["test"]) == list(MULTILABEL_METHODS)
    scores = result.scores["test"]["probe"]
    proba = MultiLabelCalibrator().fit(X, Y).predict_proba(X_TEST)
    known = Y_TEST >= 0
    assert scores["nll"] == pytest.approx(log_loss(Y_TEST[known], proba[known]))
    assert scores["brier"] == pytest.approx(brier_score_loss(Y_TEST[known], proba[known]))
    assert scores["nll_difference"] == pytest.approx(scores["nll"] - result.scores["test"]["platt"]["nll"])

    by_label = result.to_dict()["by_label"]
    precisions = [average_precision_score(Y_TEST[rows, i], proba[rows, i]) for i, rows in enumerate(known.T)]
    assert scores["mean_average_precision"] == pytest.approx(np.mean(precisions))
    assert [label["methods"]["probe"]["average_precision"] for label in by_label] == pytest.approx(precisions)
    assert [label["n_positive"] for label in by_label] == (Y_TEST == 1).sum(axis=0).tolist()
    assert [label["name"] for label in by_label] == NAMES

    top = np.argsort(-proba, axis=1)[:, : result.to_dict()["setup"]["n_top"]]
    top_proba, top_labels = (np.take_along_axis(values, top, axis=1) for values in (proba, Y_TEST))
    residuals = (top_labels - top_proba) * (top_labels >= 0)
    gaps = [abs(residuals[(15 * top_proba).astype(int) == bin].sum()) for bin in range(15)]
    assert scores["ece"] == pytest.approx(sum(gaps) / (top_labels >= 0).sum())


def test_probes_are_recommended_where_they_gain(result):
    assert (result.recommended, result.verdict) == ("probe", "better")
    assert "small" not in result.advice
    assert result.to_frame().query("recommended").index.tolist() == ["probe"]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["setup"]["task"] == "multilabel"
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.slow
def test_the_advice_says_when_the_gain_is_small_or_absent():
    holdout, test = (tagged_rows(n_rows, seed=seed, blur=0.5)[:2] for seed, n_rows in enumerate((2000, 8000)))
    assert "The gain from the probes is small" in compare(*holdout, test=test, methods=["pooled"]).advice

    noise = Activations({"noise": np.random.default_rng(0).normal(size=(500, 32))}, X.logits)
    on_noise = compare(noise, Y, methods=["pooled"])
    assert on_noise.recommended in ("pooled", "platt")
    assert "The probes add nothing clear" in on_noise.advice


def test_a_calibrated_network_is_left_alone():
    _, labels, proba = tagged_rows(1000)
    assert compare(np.log(proba / (1 - proba)), labels).recommended == "uncalibrated"


def test_probes_learn_from_the_training_set_which_must_not_overlap(result):
    trained = compare(X, Y, train=tagged_rows(2000, seed=2)[:2], test=(X_TEST, Y_TEST), methods=["probe"])
    assert trained.scores["test"]["probe"]["nll"] < result.scores["test"]["probe"]["nll"]
    with pytest.raises(ValueError, match="are also in the training set"):
        compare(X, Y, train=(X, Y))


def test_a_holdout_set_that_the_network_has_learnt_gets_a_note():
    learnt = compare(X.logits + 4 * (2 * COMPLETE - 1), Y, test=(X_TEST.logits, Y_TEST))
    assert "seen by network" in [note["kind"] for note in learnt.notes]


def test_any_multi_label_classifier_can_take_part():
    regression = OneVsRestClassifier(LogisticRegression())
    scores = compare(X.logits, COMPLETE, test=(X_TEST.logits, TEST_COMPLETE), methods={"all": regression}).scores
    proba = expit(regression.fit(X.logits, COMPLETE).decision_function(X_TEST.logits))
    assert scores["test"]["all"]["nll"] == pytest.approx(log_loss(TEST_COMPLETE.ravel(), proba.ravel()), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_prior": "uniform"}, "class_prior= is for rows with one class each"),
        ({"keep_top": True}, "keep_top= is for rows with one class each"),
        ({"max_error": 0.1}, "max_error= is for rows with one class each"),
        ({"methods": ["matrix"]}, "For the task 'multilabel', the method must be one of"),
        ({"methods": [skprobe.SplineCalibrator()]}, "Use MultiLabelCalibrator"),
    ],
)
def test_what_is_for_one_class_a_row_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compare(X.logits, Y, **options)


@pytest.mark.slow
def test_names_stay_text_in_every_display(result, tmp_path):
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == len(MULTILABEL_METHODS)
    for html in (page, result._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html
    assert "bell\\x07" in str(result)
