import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from skprobe import TemperatureCalibrator, metrics

FUNCTIONS = {
    "nll": metrics.negative_log_likelihood,
    "brier": metrics.brier_score,
    "ece": metrics.expected_calibration_error,
}


def test_known_values():
    assert metrics.brier_score([0], [[0.8, 0.2]]) == pytest.approx(0.08)
    assert metrics.brier_score([0], [0.2]) == pytest.approx(0.08)
    assert metrics.negative_log_likelihood([1], softmax([[200.0, 0.0]], axis=1)) == pytest.approx(200)
    assert metrics.expected_calibration_error([1, 0], [[1, 0], [0.84, 0.16]], n_bins=5) == pytest.approx(0.42)
    # 0.6 opens the bin that 0.7 is in.
    assert metrics.expected_calibration_error([0, 1], [[0.6, 0.4], [0.7, 0.3]], n_bins=5) == pytest.approx(0.15)


def test_sums_are_in_float64():
    proba = np.tile(np.float16([0.75, 0.25]), (80_000, 1))
    assert metrics.expected_calibration_error(np.arange(80_000) % 2, proba) == pytest.approx(0.25)


def test_nll_is_scikit_learns(holdout):
    proba = softmax(holdout[0].logits / 3, axis=1)
    assert metrics.negative_log_likelihood(holdout[1], proba) == pytest.approx(log_loss(holdout[1], proba))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_weights_labels_and_scorer(name, holdout):
    (X, y), metric = holdout, FUNCTIONS[name]
    calibrator = TemperatureCalibrator().fit(X, y)
    proba, weights, names = calibrator.predict_proba(X), np.arange(len(y)) % 3, np.array(list("dcab"))
    rows = np.repeat(np.arange(len(y)), weights)
    expected = metric(y[rows], proba[rows])
    assert metric(names[y], proba, labels=names, sample_weight=weights) == pytest.approx(expected)
    assert abs(metrics.scorer(name)(calibrator, X, y, sample_weight=weights)) == pytest.approx(expected)


def test_the_scorer_takes_any_classifier(holdout):
    X, y = holdout[0].logits, np.array(list("dcab"))[holdout[1]]
    model = LogisticRegression().fit(X, y)
    assert metrics.scorer("nll")(model, X, y) == pytest.approx(-log_loss(y, model.predict_proba(X)))


@pytest.mark.parametrize("metric", FUNCTIONS.values())
@pytest.mark.parametrize(
    ("y", "proba", "cause"),
    [
        ([], [], "empty"),
        ([0, 1], [[0.5, 0.5]], "y_proba has 1 rows"),
        ([2], [[0.5, 0.5]], "labels="),
        ([0], [[3, -1]], "logits"),
    ],
)
def test_bad_input_names_the_cause(metric, y, proba, cause):
    with pytest.raises(ValueError, match=cause):
        metric(y, proba)
