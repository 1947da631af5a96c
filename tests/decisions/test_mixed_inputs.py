"""Scores and labels that come in another form than they had in the fit, and the wording of a fit's warnings."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import Activations, DecisionPolicy, PlattCalibrator, TemperatureCalibrator
from skprobe.messages import CalibrationWarning
from tests.decisions.draws import random_logits
from tests.synthetic import with_counts

NAMES = np.array(["d", "a", "c", "b"])


def named_rows(n_rows, seed):
    logits, y = random_logits(n_rows, seed)
    return Activations(logits=logits, class_names=NAMES.tolist()), y


def reloaded(estimator, folder):
    skprobe.save(estimator, folder / "saved.h5")
    return skprobe.load(folder / "saved.h5")


def test_probabilities_get_a_warning_only_after_a_fit_on_logits(tmp_path, recwarn):
    logits, y = random_logits(600, 0)
    proba = softmax(logits, axis=1)
    policy = reloaded(DecisionPolicy(TemperatureCalibrator(), min_recall=0.8, positive=1).fit(logits, y), tmp_path)
    with pytest.warns(CalibrationWarning, match="look like probabilities"):
        policy.flag(proba)
    policy.flag(Activations.from_probabilities(proba))

    with pytest.warns(CalibrationWarning, match="look like probabilities"):
        calibrator = TemperatureCalibrator().fit(proba, y)
    (tmp_path / "saved.h5").unlink()
    reloaded(calibrator, tmp_path).predict(proba)
    with pytest.warns(CalibrationWarning, match="look like probabilities"):
        calibrator.fit(logits, y).predict(proba)

    logits, y = random_logits(600, 0, n_classes=2)
    TemperatureCalibrator().fit(np.diff(logits), y).predict([[0.4]])
    assert not recwarn.list


@pytest.mark.parametrize("fitted_on", [np.arange(4), NAMES])
def test_class_names_and_column_numbers_stand_for_each_other(fitted_on):
    (X, y), (rest, of_rest), (new, of_new) = named_rows(300, 0), named_rows(600, 1), named_rows(300, 2)
    frozen = FrozenEstimator(TemperatureCalibrator().fit(X, fitted_on[y]))
    by_number = DecisionPolicy(frozen, coverage=0.9, by_class=True).fit(rest, of_rest)
    by_name = DecisionPolicy(frozen, coverage=0.9, by_class=True).fit(rest, NAMES[of_rest])
    assert_array_equal(by_name.set_thresholds_, by_number.set_thresholds_)
    for labels in (of_new, NAMES[of_new]):
        result = by_name.check(new, labels)
        assert result.measured["accuracy"] == np.mean(new.logits.argmax(axis=1) == of_new)
        [line] = [line for line in str(result).splitlines() if "labelled 'd'" in line]
        assert line.endswith(f"{np.mean(of_new == 0):.1%}")
    with pytest.raises(ValueError, match="'e'"):
        by_name.check(new, np.full(300, "e"))


def test_a_method_without_class_prior_is_not_told_to_set_it():
    with pytest.warns(CalibrationWarning, match="fit on rows that have the live mix"):
        PlattCalibrator().fit(*with_counts((300, 100, 30, 10)))


def test_a_rate_below_the_bound_that_does_not_pass_is_explained():
    logits, y = random_logits(800, 0, margin=4)
    y[::10] = (y[::10] + 1) % 4
    with pytest.warns(CalibrationWarning, match=r"(could be as high as|may be luck).* each is tested at 97\.5% conf"):
        DecisionPolicy(TemperatureCalibrator(), max_error=0.12, by_class=True).fit(logits, y)
