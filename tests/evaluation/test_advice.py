"""What compare recommends and notes, and that a fit warns of the same."""

import json
import warnings

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

from skprobe import LastLayerCalibrator, ProbeScalingCalibrator, TemperatureCalibrator, compare
from tests.evaluation.situations import MISLEADING_SETS, advice_on_a_sound_set, confident_network, note_kinds, scaled
from tests.synthetic import network_activations, rebuilt, with_counts


def test_the_best_method_is_named_everywhere(holdout, unseen, tmp_path):
    result = compare(*holdout, test=unseen)
    best = min(result.scores["test"], key=lambda method: result.scores["test"][method]["nll"])
    assert (result.recommended, result.notes, result.verdict) == (best, [], "better")
    assert {"last layer", "memory"} <= result.scores["test"].keys()
    assert f"Recommended: {best}. Use probe scaling" in str(result)
    assert json.loads(json.dumps(result.to_dict())).items() >= {"recommended": best, "notes": []}.items()


@pytest.mark.parametrize(("factor", "expected"), [(1.0, "temperature"), (1.8 / 4, "uncalibrated")])
@pytest.mark.slow
def test_the_simpler_method_wins_a_tie(factor, expected):
    assert compare(*scaled(network_activations(1500, signal=0), factor)).recommended == expected


def test_a_baseline_is_recommended_when_it_is_best():
    X, y = network_activations(2000, signal=0)
    result = compare(rebuilt(X, X.logits + np.array([6, 0, 0, -6])), y, methods=["matrix", "isotonic"])
    assert result.recommended == "matrix"
    assert result.advice.startswith("Use matrix scaling")


@pytest.mark.parametrize(("n_rows", "expected"), [(100, ["few rows"]), (3000, [])])
def test_a_choice_that_needs_more_rows_is_noted(n_rows, expected):
    """The classes' biases give matrix scaling a real gain, which only many rows show."""
    X, y = network_activations(n_rows, widths=(), seed=1)
    result = compare(X.logits + np.array([1.5, 0, 0, -1.5]), y, methods=["matrix"])
    assert (result.recommended, note_kinds(result)) == ("temperature" if expected else "matrix", expected)
    assert all("Label more rows" in note["text"] for note in result.notes)


def test_a_last_layer_on_few_rows_warns():
    with pytest.warns(UserWarning, match="refitted on 40 independent rows.*at least 100"):
        LastLayerCalibrator().fit(*network_activations(40))
    with warnings.catch_warnings(action="error"):
        trained = LastLayerCalibrator().fit(*network_activations(400, seed=1))
        LastLayerCalibrator(probes=FrozenEstimator(trained.probes_)).fit(*network_activations(40))


def test_keep_top_recommends_only_what_keeps_it():
    X, y = network_activations(1000, signal=0)
    result = compare(rebuilt(X, X.logits + np.array([6, 0, 0, -6])), y, methods=["matrix"], keep_top=True)
    assert result.recommended != "matrix"
    assert result.scores["cross-validation"]["probe"]["changed"] == 0


def test_a_useless_network_is_called_a_new_classifier():
    X, y = network_activations(800, signal=2)
    X = rebuilt(X, np.random.default_rng(0).normal(size=(800, 4)) + 0.1 * np.eye(4)[y])
    result = compare(X, y, methods=["last layer"])
    assert note_kinds(result) == ["new classifier"]
    assert "mostly a new classifier" in result.advice
    with pytest.warns(UserWarning, match="mostly a new classifier"):
        ProbeScalingCalibrator().fit(X, y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The hold-out set lacks")
def test_a_class_subset_names_keep_classes_at_the_top_of_the_report(tmp_path):
    X, y = network_activations(500)
    X = rebuilt(X, np.hstack([X.logits, np.random.default_rng(0).normal(0, 4, (500, 60))]))
    result = compare(X, y, methods=["platt"])
    assert "class subset" in note_kinds(result)
    assert "keep_classes=" in str(result)
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert 0 < page.index("keep_classes=") < page.index("<table")
    with pytest.warns(UserWarning, match="only 4 of the network's 64 classes.*keep_classes="):
        TemperatureCalibrator().fit(X, y)


@pytest.mark.parametrize(
    ("n_rows", "expected"), [(90, ["is 0.333, no better"]), (9, ["Only 9 ", "is 0.333, no better"])]
)
def test_a_comparison_warns_once_and_of_the_whole_set(n_rows, expected):
    y = np.arange(n_rows) % 3
    guesses = np.where(np.arange(n_rows) < n_rows // 3, y, (y + 1) % 3)
    logits = 5 * np.eye(3)[guesses] + np.random.default_rng(0).random((n_rows, 3))
    with pytest.warns(UserWarning, match="hold-out") as caught:
        compare(logits, y, methods=["temperature"])
    said = [str(each.message) for each in caught if "chance" in str(each.message) or "Only" in str(each.message)]
    assert all(part in text for part, text in zip(expected, said, strict=True))


def test_classes_that_are_absent_by_chance_are_no_subset():
    assert compare(*network_activations(150, n_classes=100, widths=()), methods=[]).notes == []


def test_a_search_on_rows_that_lack_a_class_is_told_of_the_scorer():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        GridSearchCV(TemperatureCalibrator(), {}, scoring="neg_log_loss").fit(*with_counts((50, 50, 50, 0)))
    assert any('scorer("nll")' in str(warning.message) for warning in caught)


def test_a_note_of_unbalanced_classes_says_how_much_of_the_gain_it_is(unseen):
    data = with_counts((500, 500, 2, 2))
    (note,) = compare(*data, methods=[]).notes
    assert note["kind"] == "class mix"
    assert "% of the best method's gain" in note["text"]
    given = compare(*data, test=unseen, methods=["matrix"], class_prior="uniform")
    assert (given.recommended, given.notes) == ("probe", [])


def test_cross_validation_weights_its_rows_to_the_prior():
    X, y = with_counts((900, 300, 100, 60))
    result = compare(X, y, methods=["uncalibrated", "matrix"], class_prior="uniform")
    losses = -TemperatureCalibrator().fit(X, y).predict_log_proba(X)[np.arange(len(y)), y]
    scores = result.scores["cross-validation"]
    assert scores["temperature"]["nll"] == pytest.approx(np.mean([losses[y == k].mean() for k in range(4)]), rel=0.01)
    assert scores["probe"]["nll"] < scores["temperature"]["nll"] < scores["matrix"]["nll"]
    assert "weighted to the class prior" in str(result)


def test_a_network_that_expects_the_skew_gets_no_note():
    counts = np.array([1500, 500, 100, 30])
    X, y = with_counts(counts)
    assert compare(rebuilt(X, X.logits + 4 / 1.8 * np.log(counts)), y, methods=[]).notes == []


@pytest.mark.parametrize("with_test", [False, True])
def test_rows_that_the_network_learnt_recommend_no_calibration(with_test):
    data = confident_network(3000, seed=0, was_trained_on=True)
    test = confident_network(3000, seed=1) if with_test else None
    result = compare(*data, test=test, methods=["uncalibrated", "matrix"])
    assert (result.recommended, note_kinds(result)) == ("uncalibrated", ["seen by network"])
    with pytest.warns(UserWarning, match="trained on"):
        TemperatureCalibrator().fit(*data)


def test_a_merely_underconfident_network_is_calibrated(holdout):
    result = compare(*scaled(holdout, 0.1), methods=["uncalibrated"])
    assert (result.recommended, result.notes) == ("probe", [])


def test_a_masked_label_is_left_out_of_the_table(holdout):
    logits = holdout[0].logits.copy()
    logits[3, holdout[1][3]] = -np.inf
    with pytest.warns(UserWarning, match="first in row 3"):
        result = compare(logits, holdout[1])
    assert result.to_dict()["tests"]["cross-validation"]["n_rows"] == len(logits) - 1
    assert result.recommended == "temperature"


@pytest.mark.parametrize("label", [-1, -100])
def test_unlabelled_rows_are_to_be_dropped(label):
    with pytest.raises(ValueError, match="drop those rows") as refusal:
        compare(np.zeros((3, 3)), [label, 0, 1])
    assert "classes=[" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("signal", [1.0, 0.4], ids=["strong blocks", "weak blocks"])
def test_a_sound_set_gets_no_note_and_a_method_near_the_best(signal):
    """benchmarks/test_comparison_sweeps.py runs this test and the next over many seeds."""
    notes, nll_over_best = advice_on_a_sound_set(signal, seed=0)
    assert notes == []
    assert nll_over_best <= 1.03


@pytest.mark.parametrize("kind", MISLEADING_SETS)
def test_a_misleading_set_gets_its_note(kind):
    assert kind in note_kinds(compare(*MISLEADING_SETS[kind](0), methods=[]))


def test_a_test_set_of_one_group_is_said_to_have_no_interval(holdout, unseen):
    X, y = unseen
    copies = np.zeros(500, int)
    result = compare(*holdout, test=(X[copies], y[copies]), methods=[])
    (text,) = (note["text"] for note in result.notes if note["kind"] == "few rows")
    assert "500 rows in only 1 group of copies, so there is no confidence interval" in text
    assert "[no interval]" in str(result)


def test_no_errors_is_said_once_of_the_whole_set_and_never_of_a_fold(holdout):
    X, y = holdout[0][:150], holdout[0].logits[:150].argmax(axis=1)
    with warnings.catch_warnings(action="error"):
        assert note_kinds(compare(X.logits, y, methods=[])) == ["seen by network"]
        y[0] = (y[0] + 1) % 4
        assert "seen by network" not in note_kinds(compare(X.logits, y, methods=[]))


def test_copies_in_groups_are_not_called_unbalanced():
    X, y = network_activations(60, widths=())
    rows = np.repeat(np.arange(60), 20)
    assert "class mix" not in note_kinds(compare(X[rows], y[rows], methods=[], groups=rows))
