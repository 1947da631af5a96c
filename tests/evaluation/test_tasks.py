"""compare, its notes and its report on responses, words and pixels."""

import json

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, roc_auc_score

from skprobe import (
    DecisionPolicy,
    LinearProbes,
    MemoryProbes,
    PlattCalibrator,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    compare,
)
from skprobe.evaluation.methods import default_methods
from skprobe.messages import CalibrationWarning
from skprobe.rows.near_copies import with_near_copies
from skprobe.scoring.calibration_error import binned_error
from tests.evaluation.situations import note_kinds
from tests.evaluation.task_rows import TAGS, of_task, positions, responses
from tests.synthetic import nll, strict_about_warnings

pytestmark = strict_about_warnings()


def tagged(predicted, true, texts, order):
    """Words that a network without hidden layers gives the `predicted` tags, with their rows in this order."""
    logits = 3.0 * np.eye(len(TAGS))[[TAGS.index(tag) for tag in predicted]]
    places = np.array([[texts[:row].count(text)] for row, text in enumerate(texts)], np.int32)
    ids = np.array(texts)
    X = of_task("tokens", {}, logits, TAGS, row_ids=ids, groups=ids, positions=places)
    return X[order], np.array([TAGS.index(tag) for tag in true])[order]


def logits_only(data):
    X, y = data
    columns = {name: getattr(X, name) for name in ("row_ids", "groups", "positions") if getattr(X, name) is not None}
    return of_task(X.schema.task, {}, X.logits, X.class_names, **columns), y


@pytest.fixture(scope="module")
def of_responses():
    holdout, test = responses(500), responses(800, seed=1)
    return holdout, test, compare(*holdout, test=test, methods=["uncalibrated", "temperature", "probe"])


def test_responses_are_measured_against_platt_scaling(of_responses):
    holdout, test, result = of_responses
    scores = result.scores["test"]
    assert scores["platt"]["nll"] == pytest.approx(nll(PlattCalibrator().fit(*holdout), *test))
    assert scores["probe"]["nll_difference"] == pytest.approx(scores["probe"]["nll"] - scores["platt"]["nll"])
    assert (result.recommended, result.verdict, result.notes) == ("probe", "better", [])
    assert "below that of Platt scaling" in result.advice


def test_the_figures_of_responses_are_about_being_right(of_responses):
    holdout, (X, y), result = of_responses
    p_right = ProbeScalingCalibrator().fit(*holdout).predict_proba(X)[:, 1]
    scores = result.scores["test"]["probe"]
    assert scores["auroc"] == pytest.approx(roc_auc_score(y, p_right))
    assert scores["accuracy"] == pytest.approx(y.mean())
    assert scores["ece"] == pytest.approx(binned_error(p_right, y, np.ones(len(y)), 15, "uniform", debiased=False))
    low, high = scores["auroc_interval"]
    assert 0 < low < scores["auroc_difference"] < high


def test_only_responses_that_seem_right_go_without_review():
    # Nearly all of these are wrong, so a classifier of them would be sure and correct about most.
    data = logits_only(responses(2000, shift=-5))
    decisions = compare(*data, methods=["platt"]).to_dict()["decisions"]
    assert max(decisions["methods"]["platt"]["accepted"]) < 0.01


def test_a_temperature_is_never_recommended_for_responses():
    X, _ = logits_only(responses(300))
    y = (np.random.default_rng(0).random(300) < 1 / (1 + np.exp(-X.logits[:, 1] / 2))).astype(int)
    result = compare(X, y, methods=["uncalibrated", "temperature"])
    low, high = result.scores["cross-validation"]["temperature"]["nll_interval"]
    assert low < 0 < high  # For classes, the simpler method would therefore be recommended.
    assert result.recommended == "platt"


@pytest.mark.slow
def test_the_text_and_the_report_speak_of_responses(of_responses, tmp_path):
    *_, result = of_responses
    result.save_report(tmp_path / "report.html")
    for text in (str(result), result._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "vs platt" in text
        assert "AUROC" in text
        assert "that a response is right" in text
        for phrase in ("vs temperature", "fixed/broken", "new classifier", "ositive class", "prediction set"):
            assert phrase not in text
    assert json.loads(json.dumps(result.to_dict()))["setup"]["baseline"] == "platt"


@pytest.mark.parametrize("shift", [-2.0, 2.5])
def test_probe_scaling_moves_the_base_rate_even_with_blocks_of_noise(shift):
    holdout, test = responses(150, shift=shift, signal=0), responses(3000, seed=1, shift=shift, signal=0)
    calibrator = ProbeScalingCalibrator().fit(*holdout)
    assert calibrator.predict_proba(test[0])[:, 1].mean() == pytest.approx(holdout[1].mean(), abs=0.03)
    assert nll(calibrator, *test) < 1.02 * nll(PlattCalibrator().fit(*holdout), *test)


def test_a_policy_on_log_probabilities_alone_accepts_responses():
    holdout, (X, y) = logits_only(responses(2000, shift=3)), logits_only(responses(2000, seed=1, shift=3))
    is_accepted = DecisionPolicy(max_error=0.1).fit(*holdout).accept(X)
    assert is_accepted.mean() > 0.3
    assert y[is_accepted].mean() > 0.89


def test_what_makes_no_sense_for_responses_is_refused_or_warned_of():
    X, y = logits_only(responses(300, shift=2))
    with pytest.raises(ValueError, match="keep_top=True keeps the network's predicted class"):
        compare(X, y, keep_top=True)
    with pytest.raises(ValueError, match="keep_top=True keeps the network's predicted class"):
        ProbeScalingCalibrator(keep_top=True).fit(X, y)
    with pytest.warns(CalibrationWarning, match="cannot move the base rate"):
        TemperatureCalibrator().fit(X, y)
    with pytest.warns(CalibrationWarning, match="Check that the label 1 means right"):
        PlattCalibrator().fit(X, 1 - y)
    assert "reversed labels" in note_kinds(compare(X, 1 - y, methods=["platt"]))
    assert "few of a kind" in note_kinds(compare(X, (np.arange(300) < 4).astype(int), methods=["platt"]))


def test_one_answer_to_several_prompts_is_no_near_copy():
    X, _ = responses(100)
    rows = np.repeat(np.arange(100), 3)
    blocks = {"layer": np.random.default_rng(0).normal(X.block("layer0")[rows], 0.03)}
    for task, has_note in (("classes", True), ("responses", False)):
        _, note = with_near_copies(of_task(task, blocks, X.logits[rows], None), np.ones(300), None)
        assert (note is not None) == has_note


def test_entity_f1_takes_exact_spans_within_each_text():
    texts = ["a", "a", "a", "a", "b", "b", "b", "b"]
    true = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "O", "B-PER", "I-PER"]  # These are four entities, not three.
    predicted = ["B-PER", "O", "O", "B-LOC", "B-LOC", "B-LOC", "I-PER", "I-PER"]  # Of these five, three are right.
    test = tagged(predicted, true, texts, order=[5, 2, 7, 0, 4, 1, 3, 6])
    result = compare(*logits_only(positions("tokens", 30)), test=test, methods=["uncalibrated"])
    assert result.scores["test"]["uncalibrated"]["entity_f1"] == pytest.approx(2 * 3 / (4 + 5))
    assert "8 words in only 2 texts" in " ".join(note["text"] for note in result.notes)


def test_tags_that_mark_no_entities_have_no_f1():
    result = compare(*logits_only(positions("tokens", 30, class_names=["NOUN", "VERB", "ADJ"])), methods=["platt"])
    assert "entity_f1" not in result.scores["cross-validation"]["platt"]
    assert "F1" not in str(result)


def test_mean_iou_and_the_intervals_are_over_images():
    holdout, (X, y) = (logits_only(positions("pixels", 40, seed, 60, "abc")) for seed in (0, 1))
    result = compare(*holdout, test=(X, y), methods=["uncalibrated"])
    summary = result.to_dict()
    predicted = X.logits.argmax(axis=1)
    figure = summary["in_practice"]["test"]["methods"]["uncalibrated"]["figure"]
    assert figure["value"] == pytest.approx(jaccard_score(y, predicted, average="macro"))
    assert summary["tests"]["test"]["n_independent"] == 40
    assert "2,400 pixels of 40 images" in str(result)
    assert "Without review" not in str(result)
    with pytest.raises(ValueError, match="the pixels of one image are not"):
        compare(*holdout, max_error=0.05)
    assert all(part["margin"] is None for part in summary["by_group"]["worst"])

    # The jackknife over images gives an independent estimate of the standard error.
    without_one = [
        jaccard_score(y[X.row_ids != image], predicted[X.row_ids != image], average="macro")
        for image in np.unique(X.row_ids)
    ]
    low, high = figure["interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(39) * np.std(without_one), rel=0.2)


def test_a_word_that_recurs_is_no_copy_and_no_leak():
    holdout, test = positions("tokens", 40), positions("tokens", 40, seed=1)
    result = compare(*holdout, test=test, methods=["probe"])
    assert result.to_dict()["tests"]["test"]["n_independent"] == 40
    assert "near copies" not in note_kinds(result)
    assert result.verdict == "better"


def test_whole_texts_that_recur_are_copies_and_a_leak():
    X, y = positions("tokens", 30)
    ids = np.r_[X.row_ids, np.char.add(X.row_ids, " again")]
    rows = np.tile(np.arange(len(X)), 2)
    blocks = {"block": X.block("block")[rows]}
    twice = of_task("tokens", blocks, X.logits[rows], TAGS, row_ids=ids, groups=ids, positions=X.positions[rows])
    assert compare(twice, y[rows], methods=["probe"]).to_dict()["tests"]["cross-validation"]["n_independent"] == 30
    with pytest.raises(ValueError, match="are also in the hold-out set"):
        compare(X, y, test=(twice[len(X) :], y))


def test_probes_that_are_dear_at_every_pixel_are_tried_only_on_request():
    holdout, test = (positions("pixels", 30, seed, class_names="abc") for seed in (0, 1))
    assert "memory" in default_methods(positions("tokens", 2)[0].schema)
    result = compare(*holdout, test=test)
    assert "memory" not in result.scores["test"]
    assert "Memory probes were not tried, because in serving they need 32 features at every pixel" in result.advice
    asked = compare(
        *holdout, test=test, methods={"probe": ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()])}
    )
    assert asked.recommended == "probe"
    assert "It is dear to serve" in asked.advice
