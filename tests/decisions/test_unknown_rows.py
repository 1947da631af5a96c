"""Rows of no class in a policy's hold-out set."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import Activations, DecisionPolicy, TemperatureCalibrator
from skprobe.messages import CalibrationWarning
from tests.decisions.draws import random_logits

NAMES = np.array(["a", "b", "c", "d"])


def traffic(n_rows, seed):
    """Return rows of which a tenth are of no class. Their predictions are confident, but their hidden layer is odd."""
    random = np.random.default_rng(seed)
    logits, y = random_logits(n_rows, seed + 100, margin=3)
    is_unknown = random.random(n_rows) < 0.1
    hidden = random.normal(size=(n_rows, 32)) * np.where(is_unknown, 3, 1)[:, None]
    return Activations({"hidden": hidden.astype(np.float32)}, logits), np.where(is_unknown, "oos", NAMES[y])


def test_they_do_not_train_the_calibrator_or_count_for_coverage_or_recall():
    X, y = traffic(2000, 0)
    options = {"coverage": 0.95, "min_recall": 0.9, "positive": "b"}
    policy = DecisionPolicy(TemperatureCalibrator(), unknown="oos", **options).fit(X, y)
    assert policy.classes_.tolist() == NAMES.tolist()
    split = policy.split(X, y)
    assert "oos" not in y[split.fitting]
    known = split.thresholds[y[split.thresholds] != "oos"]
    without = DecisionPolicy(FrozenEstimator(policy.calibrator_), **options).fit(X[known], y[known])
    assert_array_equal(policy.set_thresholds_, without.set_thresholds_)
    assert policy.flag_threshold_ == without.flag_threshold_


def test_they_are_errors_when_accepted():
    X, y = traffic(2000, 0)
    with pytest.warns(CalibrationWarning, match=r"Nothing is accepted.* max_error=0\.1\d?\."):
        DecisionPolicy(TemperatureCalibrator(), max_error=0.03, unknown="oos").fit(X.logits, y)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_unfamiliar_rows_are_turned_away_in_numpy_in_torch_and_after_saving(is_frozen, tmp_path):
    calibrator = TemperatureCalibrator()
    if is_frozen:
        X, y = traffic(300, 2)
        calibrator = FrozenEstimator(calibrator.fit(X[y != "oos"], y[y != "oos"]))
    policy = DecisionPolicy(calibrator, max_error=0.03, unknown="oos").fit(*traffic(2000, 0))
    X, y = traffic(3000, 1)
    is_accepted = policy.accept(X)
    assert is_accepted.mean() > 0.75
    assert "unfamiliar rows are never accepted" in policy.guarantees_[0]
    assert (policy.predict(X) != y)[is_accepted].mean() <= 0.03

    calibrated, logits = torch.tensor(policy.predict_log_proba(X)).float(), torch.tensor(X.logits).float()
    outputs = policy.served()({"hidden": torch.tensor(X.block("hidden"))}, calibrated, logits)
    assert_array_equal(outputs["accept"], is_accepted)
    skprobe.save(policy, tmp_path / "p.h5")
    assert_array_equal(skprobe.load(tmp_path / "p.h5").accept(X), is_accepted)
    with pytest.raises(ValueError, match="only logits"):
        policy.accept(X.logits)


def test_a_label_that_no_row_has_is_warned_of():
    with pytest.warns(CalibrationWarning, match="No row has the label 'oos'"):
        DecisionPolicy(TemperatureCalibrator(), unknown="oos").fit(*random_logits(200, 0))


@pytest.mark.parametrize("convert", [list, lambda labels: labels])
def test_a_word_for_no_class_may_stand_among_numbers(convert):
    logits, y = random_logits(1000, 0, n_classes=12, margin=3)
    mixed = y.astype(object)
    mixed[::50], y[::50] = "oos", -1
    expected = DecisionPolicy(TemperatureCalibrator(), max_error=0.1, unknown=-1).fit(logits, y)
    policy = DecisionPolicy(TemperatureCalibrator(), max_error=0.1, unknown="oos").fit(logits, convert(mixed))
    assert_array_equal(policy.predict(logits), expected.predict(logits))
    assert policy.accepted_share_ == expected.accepted_share_ > 0
