"""min_recall, flag and accept_classes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy.stats import binom

import skprobe
from skprobe import Activations, DecisionPolicy, TemperatureCalibrator, Uncalibrated
from skprobe.decisions.recall import flag_threshold, rows_for_recall
from skprobe.messages import CalibrationWarning
from tests.decisions.draws import random_logits

NAMES = np.array(["well", "ill", "dying"])  # Not in sorted order.
RARE = {"n_classes": 2, "prior": [0.96, 0.04], "margin": 3}


def served_outputs(policy, logits):
    calibrated = torch.tensor(policy.predict_log_proba(logits)[:, policy.classes_.searchsorted(NAMES)]).float()
    return policy.served()({}, calibrated, torch.tensor(logits).float())


@pytest.mark.parametrize("n_positives", [44, 45, 76, 77, 500])
def test_the_threshold_is_the_highest_that_keeps_the_confidence(n_positives):
    scores = np.arange(1, n_positives + 1) / 512
    threshold = flag_threshold(np.c_[1 - scores, scores], np.ones(n_positives, int), np.array([1]), 0.95, 0.9)
    assert (threshold > 0) == (n_positives >= rows_for_recall(0.95))
    if threshold > 0:
        n_missed = (scores < threshold).sum()
        assert binom.cdf(n_missed, n_positives, 0.05) <= 0.1 < binom.cdf(n_missed + 1, n_positives, 0.05)


def test_too_few_positives_flag_everything_and_say_how_many_it_takes():
    with pytest.warns(CalibrationWarning, match="Every row is flagged.* needs 45 rows of 1 .* about 60 or more"):
        policy = DecisionPolicy(TemperatureCalibrator(), min_recall=0.95).fit(*random_logits(500, 0, **RARE))
    assert policy.flag(np.array([[900.0, 0]])).all()


@pytest.mark.parametrize("positive", ["ill", ["ill", "dying"]])
def test_tied_scores_are_flagged_alike_in_numpy_in_torch_and_after_saving(positive, tmp_path):
    logits, y = random_logits(3000, 0, n_classes=3, margin=2.5)
    logits = np.round(logits / 4)
    options = {"min_recall": 0.9, "positive": positive, "max_error": 0.1}
    policy = DecisionPolicy(TemperatureCalibrator(classes=NAMES), **options).fit(logits, NAMES[y])
    is_flagged = policy.flag(logits)
    is_positive = np.isin(NAMES[y], positive)
    assert is_flagged[is_positive].mean() >= 0.9
    assert is_flagged[~is_positive].mean() < 0.3
    assert_array_equal(served_outputs(policy, logits)["flag"], is_flagged)
    assert_array_equal(served_outputs(policy, logits)["accept"], policy.accept(logits))
    assert_array_equal(policy.decisions(logits, policy.predict_proba(logits))["flag"], is_flagged)
    skprobe.save(policy, tmp_path / "p.h5")
    assert_array_equal(skprobe.load(tmp_path / "p.h5").flag(logits), is_flagged)
    assert "at least 90% of the rows of" in policy.guarantees_[1]


def test_positive_may_be_a_class_name_when_the_labels_are_numbers():
    logits, y = random_logits(600, 0, n_classes=3)
    X = Activations(logits=logits, class_names=NAMES.tolist())
    for positive in ("dying", 2, "2"):
        assert DecisionPolicy(min_recall=0.9, positive=positive).fit(X, y).positive_columns_.tolist() == [2]
    with pytest.raises(ValueError, match="'dead', which is not one of the classes 'well', 'ill', 'dying'"):
        DecisionPolicy(min_recall=0.9, positive="dead").fit(X, y)
    with pytest.raises(ValueError, match="which class to find"):
        DecisionPolicy(min_recall=0.9).fit(X, y)


def test_by_class_finds_a_hard_positive_class_too():
    logits, y = random_logits(6000, 0, n_classes=3, prior=[0.5, 0.45, 0.05], margin=3)
    logits[y == 2, 2] -= 8
    recalls = []
    for by_class in (False, True):
        policy = DecisionPolicy(Uncalibrated(), min_recall=0.9, positive=[1, 2], by_class=by_class).fit(logits, y)
        recalls.append(policy.flag(logits)[y == 2].mean())
    assert recalls[0] < 0.9 <= recalls[1]


def test_a_flagged_row_is_never_accepted_as_negative():
    policy = DecisionPolicy(TemperatureCalibrator(), min_recall=0.95, max_error=0.05)
    policy.fit(*random_logits(5000, 0, **RARE))
    X, y = random_logits(20_000, 1, **RARE)
    is_cleared = policy.accept(X) & (policy.predict(X) == 0)
    assert not (is_cleared & policy.flag(X)).any()
    assert is_cleared.mean() > 0.9 * (~policy.flag(X)).mean() > 0.7
    assert is_cleared[y == 1].mean() <= 0.05


def test_a_bound_above_the_prevalence_is_warned_of():
    with pytest.warns(CalibrationWarning, match=r"above the prevalence of 1, which is \d\.\d%.* min_recall=0.95"):
        DecisionPolicy(TemperatureCalibrator(), max_error=0.05).fit(*random_logits(3000, 0, **RARE))


def test_only_the_given_classes_are_accepted_and_the_bound_is_for_them():
    def rows(seed):
        logits, y = random_logits(6000, seed, n_classes=3, margin=2.5)
        return logits + np.array([0, 6, 0]), y  # The second class is predicted too often.

    policy = DecisionPolicy(Uncalibrated(), max_error=0.05, accept_classes=[1]).fit(*rows(0))
    X, y = rows(1)
    is_accepted = policy.accept(X)
    assert set(policy.predict(X)[is_accepted]) == {1}
    assert (y[is_accepted] != 1).mean() <= 0.05
    assert "Only predictions of 1 are accepted" in policy.guarantees_[0]


@pytest.mark.parametrize("idle", [{"confidence": 0.99}, {"positive": 1}, {"accept_classes": [1]}])
def test_an_option_without_effect_is_warned_of(idle):
    with pytest.warns(CalibrationWarning, match=f"{next(iter(idle))}= has no effect"):
        DecisionPolicy(TemperatureCalibrator(), coverage=0.9, **idle).fit(*random_logits(200, 0))
