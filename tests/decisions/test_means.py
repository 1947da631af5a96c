"""Coverage and recall as means over inputs, for tokens and pixels."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy.special import rel_entr, softmax
from scipy.stats import binom
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import DecisionPolicy, TemperatureCalibrator, Uncalibrated
from skprobe.decisions.recall import rows_for_recall
from skprobe.decisions.risk import Items, confident_threshold, conformal_threshold
from skprobe.decisions.sets import set_thresholds
from skprobe.messages import CalibrationWarning
from tests.decisions.dependent import TAGS, mean_share, positions, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:The hold-out set's commonest class")


def one_item_each(scores):
    numbers = np.arange(len(scores))
    return Items(scores, np.zeros_like(numbers), numbers, numbers)


def frozen(task="tokens"):
    return FrozenEstimator(Uncalibrated().fit(*positions(30, 99, task)))


@pytest.mark.parametrize("n_rows", [8, 9, 99, 100])
def test_with_one_position_an_input_risk_control_is_split_conformal_prediction(n_rows):
    p = np.random.default_rng(0).random(n_rows)
    expected = set_thresholds(np.c_[p, 1 - p], np.zeros(n_rows, int), 0.9)[0]
    assert -conformal_threshold(one_item_each(p - 1), 1 - 0.9) == pytest.approx(expected)


@pytest.mark.parametrize("n_rows", [21, 22, 60, 1000])
def test_for_losses_of_zero_or_one_the_bet_is_hoeffdings_bound(n_rows):
    threshold = confident_threshold(one_item_each(np.arange(n_rows) * 1.0), 0.1, 0.1)  # This is the number missed.
    assert np.isfinite(threshold) == (n_rows >= rows_for_recall(0.9))
    rates = np.arange(n_rows // 10) / n_rows
    passes = np.exp(-n_rows * (rel_entr(rates, 0.1) + rel_entr(1 - rates, 0.9))) <= 0.1
    assert threshold == (passes.sum() - 1 if passes.any() else -np.inf)


@pytest.mark.slow
def test_the_thresholds_agree_with_mapies_for_segmentation():
    control = pytest.importorskip("mapie.risk_control")
    random = np.random.default_rng(0)
    masks = (random.random((150, 1, 6, 6)) < random.uniform(0.2, 0.6, (150, 1, 1, 1))).astype(int)
    masks[..., 0, 0] = 1
    z = masks * random.normal(2.5, 0.7, (150, 1, 1, 1)) - 1 + random.normal(size=masks.shape)
    proba = softmax(np.stack([0 * z, z], axis=-1), axis=-1)[..., 1]
    grid = np.arange(0, 1, 0.005)

    def of_mapie(**options):
        controller = control.SemanticSegmentationController(lambda X: X, predict_params=grid, **options)
        return controller.calibrate(proba, masks).best_predict_param[0]

    images = np.repeat(np.arange(150), 36)
    is_positive = masks.ravel() == 1
    items = Items(proba.ravel(), masks.ravel(), images, images).take(is_positive)
    assert conformal_threshold(items, 0.1) == pytest.approx(of_mapie(method="crc") + 0.0025, abs=0.0025)

    X = rows_of("pixels", np.c_[0 * z.ravel(), z.ravel()], row_ids=images)
    calibrator = FrozenEstimator(Uncalibrated().fit(X.logits + random.normal(size=X.logits.shape), masks.ravel()))
    policy = DecisionPolicy(calibrator, min_recall=0.9).fit(X, masks.ravel())
    bounds = {name: of_mapie(method="rcps", confidence_level=0.9, rcps_bound=name) for name in ("hoeffding", "wsr")}
    assert policy.flag_threshold_ > bounds["hoeffding"]
    assert policy.flag_threshold_ == pytest.approx(bounds["wsr"], abs=0.03)


def test_both_guarantees_hold_over_draws_and_a_threshold_over_rows_does_not():
    calibrator = frozen()
    X_new, y_new = positions(3000, 1000)
    proba = calibrator.predict_proba(X_new)
    results = []
    for seed in range(30):
        X, y = positions(100, seed)
        policy = DecisionPolicy(calibrator, coverage=0.9, min_recall=0.9).fit(X, y)
        decisions = policy.decisions(X_new, proba)
        over_rows = set_thresholds(calibrator.predict_proba(X), y, 0.9)[0]
        results.append(
            [
                mean_share(decisions["prediction_set"][np.arange(len(y_new)), y_new], X_new.row_ids),
                mean_share(decisions["flag"][y_new > 0], X_new.row_ids[y_new > 0]),
                mean_share(1 - proba[np.arange(len(y_new)), y_new] <= over_rows, X_new.row_ids),
            ]
        )
    coverages, recalls, naive = np.transpose(results)
    assert naive.mean() < 0.87
    assert 0.895 < coverages.mean() < 0.92
    assert (recalls < 0.9).sum() <= binom.ppf(0.9, 30, 0.1)
    assert recalls.mean() < 0.96


def test_a_group_counts_once_with_the_mean_of_its_inputs_and_is_never_split():
    X, y = positions(400, 0, with_block=True)
    groups = np.sqrt(X.row_ids * 25).astype(int)
    policy = DecisionPolicy(coverage=0.8).fit(X, y, groups)
    is_fitting = np.isin(np.arange(len(y)), policy.split(X, y, groups).fitting)
    assert not set(groups[is_fitting]) & set(groups[~is_fitting])
    assert policy.n_threshold_rows_ == len(set(groups[~is_fitting]))
    assert "Each group counts once, with the mean of its texts." in policy.guarantees_[-1]

    X, y, groups = X[~is_fitting], y[~is_fitting], groups[~is_fitting]
    scores = 1 - policy.predict_proba(X)[np.arange(len(y)), y]

    def risk(is_missed):
        losses = [mean_share(is_missed[groups == group], X.row_ids[groups == group]) for group in set(groups)]
        return (sum(losses) + 1) / (len(losses) + 1)

    assert risk(scores > policy.set_thresholds_[0]) <= 0.2 < risk(scores >= policy.set_thresholds_[0])


def test_groups_cannot_split_an_input_and_copied_inputs_add_no_evidence():
    X, y = positions(60, 0)
    policy = DecisionPolicy(frozen(), min_recall=0.9).fit(X, y)
    assert DecisionPolicy(frozen(), min_recall=0.9).fit(X, y, np.arange(len(y))).n_threshold_rows_ == 60
    thrice = rows_of("tokens", np.tile(X.logits, (3, 1)), TAGS, row_ids=np.add.outer([0, 60, 120], X.row_ids).ravel())
    copied = DecisionPolicy(frozen(), min_recall=0.9).fit(thrice, np.tile(y, 3))
    assert copied.flag_threshold_ == policy.flag_threshold_
    assert "120 of the 180 texts repeat another" in copied.guarantees_[-1]
    with pytest.raises(ValueError, match="do not say which text each is from"):
        DecisionPolicy(coverage=0.9).fit(rows_of("tokens", X.logits), y)


def test_inputs_that_a_frozen_calibrator_has_seen_are_refused():
    with pytest.raises(ValueError, match="the rows that the calibrator was fitted on"):
        DecisionPolicy(frozen(), coverage=0.9).fit(*positions(30, 99))


def test_by_class_lowers_the_thresholds_for_a_hard_class():
    X, y = positions(500, 0)
    X = rows_of("tokens", X.logits - 2 * np.eye(4)[3] * (y == 3)[:, None], TAGS, row_ids=X.row_ids)
    shares = []
    for by_class in (False, True):
        policy = DecisionPolicy(frozen(), coverage=0.9, min_recall=0.9, by_class=by_class).fit(X, y)
        found = (policy.predict_set(X)[:, 3], policy.flag(X))
        shares.append([mean_share(is_found[y == 3], X.row_ids[y == 3]) for is_found in found])
        assert not policy.check(X, y).drifted
    assert max(shares[0]) < 0.9 < min(shares[1])


@pytest.mark.parametrize(("positive", "columns"), [(None, [1, 2, 3]), ("PER", [1, 2]), (["LOC", "B-PER"], [1, 3])])
def test_a_tagger_flags_any_entity_or_the_tags_of_a_type(positive, columns):
    policy = DecisionPolicy(frozen(), min_recall=0.8, positive=positive).fit(*positions(60, 0))
    assert policy.positive_columns_.tolist() == columns


def test_too_few_inputs_say_how_many_it_takes_however_many_positions_they_have():
    X, y = positions(20, 0, "pixels", mean_length=200)
    with pytest.warns(CalibrationWarning) as caught:
        policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.95, min_recall=0.9, positive=1).fit(X, y)
    assert [str(warning.message) for warning in caught][-2:] == policy.shortfalls_
    assert "needs 19 images to set the threshold, and it was set on 15" in policy.shortfalls_[0]
    assert "Every pixel is flagged. A recall of 90% needs 22 images with a positive" in policy.shortfalls_[1]
    assert policy.flag(X).all()
    assert policy.predict_set(X).all()


@pytest.mark.parametrize("option", [{"max_error": 0.1}, {"accept_classes": [1]}])
def test_accepting_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= is not available where each row is a word"):
        DecisionPolicy(**option).fit(*positions(10, 0))


def test_positions_of_no_class_take_no_part():
    X, y = positions(100, 0)
    is_unknown = np.arange(len(y)) % 7 == 0
    options = {"coverage": 0.9, "min_recall": 0.8}
    policy = DecisionPolicy(frozen(), unknown=9, **options).fit(X, np.where(is_unknown, 9, y))
    expected = DecisionPolicy(frozen(), **options).fit(X[~is_unknown], y[~is_unknown])
    assert policy.flag_threshold_ == expected.flag_threshold_
    assert_array_equal(policy.set_thresholds_, expected.set_thresholds_)


@pytest.mark.parametrize("score", ["probability", "adaptive"])
def test_served_and_saved_policies_for_pixels_decide_alike_and_read_no_blocks(score, tmp_path):
    policy = DecisionPolicy(coverage=0.9, min_recall=0.8, positive=[1, 2], set_score=score)
    policy.fit(*positions(100, 0, "pixels", with_block=True))
    X, _ = positions(20, 1, "pixels", with_block=True)
    expected = policy.decisions(X, policy.predict_proba(X))
    served = policy.served()
    outputs = served({}, torch.tensor(policy.predict_log_proba(X)).float(), torch.tensor(X.logits).float())
    assert not served.blocks
    assert outputs.keys() - {"logits"} == expected.keys() == {"flag", "prediction_set"}
    skprobe.save(policy, tmp_path / "p.h5")
    loaded = skprobe.load(tmp_path / "p.h5")
    for name, values in loaded.decisions(X, loaded.predict_proba(X)).items():
        assert_array_equal(values, expected[name])
        assert_array_equal(outputs[name], expected[name])


def test_check_measures_means_over_inputs_and_finds_a_broken_promise():
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9, min_recall=0.9).fit(*positions(400, 0))
    for seed in range(1, 6):
        X, y = positions(200, seed)
        result = policy.check(X, y)
        assert not result.drifted
    assert result.measured["recall"] == pytest.approx(mean_share(policy.flag(X)[y > 0], X.row_ids[y > 0]))
    is_covered = policy.predict_set(X)[np.arange(len(y)), y]
    assert result.measured["coverage"] == pytest.approx(mean_share(is_covered, X.row_ids))
    assert (result.n_rows, result.n_independent, result.flagged_share) == (len(y), 200, policy.flag(X).mean())
    assert "of words, as a mean over texts" in " ".join(str(result).split())

    X, y = positions(200, 1, skill=1.5)
    assert {"coverage", "inputs"} <= set(policy.check(X, y).failed_tests)
    assert policy.check(X).cause == "inputs"
