from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from skprobe import TemperatureCalibrator, metrics
from skprobe.scoring.calibration_error import noise_floor
from tests.synthetic import SHARED, needs_shared

ECE_OPTIONS = {"quantile": {"strategy": "quantile"}, "classwise": {"classwise": True}, "debiased": {"debiased": True}}
FUNCTIONS = {
    "nll": metrics.negative_log_likelihood,
    "brier": metrics.brier_score,
    "ece": metrics.expected_calibration_error,
    "smooth_ece": metrics.smooth_calibration_error,
    "ks": metrics.ks_error,
    "aurc": metrics.area_under_risk_coverage,
    "accuracy": metrics.accuracy,
    "auc": metrics.auc,
    **{name: partial(metrics.expected_calibration_error, **options) for name, options in ECE_OPTIONS.items()},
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
    score = metrics.scorer("ece", **ECE_OPTIONS[name]) if name in ECE_OPTIONS else metrics.scorer(name)
    sign = 1 if name in ("accuracy", "auc") else -1
    assert sign * score(calibrator, X, y, sample_weight=weights) == pytest.approx(expected)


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


@needs_shared
@pytest.mark.parametrize(
    ("name", "published"), [("resnet50_birds", 0.0235349822), ("resnet110_cifar100", 0.1848045439)]
)
def test_ece_reproduces_published_values(name, published):
    true, predicted, confidence = np.loadtxt(SHARED / "data" / f"{name}_top_label.csv", delimiter=",", skiprows=1).T
    proba = np.tile((1 - confidence[:, None]) / 199, 200)
    proba[np.arange(len(true)), predicted.astype(int)] = confidence
    assert metrics.expected_calibration_error(true.astype(int), proba) == pytest.approx(published, abs=1e-6)


def calibrated(n_rows, n_classes=10, seed=0):
    random = np.random.default_rng(seed)
    logits = 2.5 * random.normal(size=(n_rows, n_classes))
    return (logits + random.gumbel(size=logits.shape)).argmax(axis=1), softmax(logits, axis=1)


def test_equal_mass_and_classwise_bins():
    y, p = [1, 0, 1, 1], [0.6, 0.7, 0.8, 0.9]
    assert metrics.expected_calibration_error(y, p, n_bins=2, strategy="quantile") == pytest.approx(0.15)
    assert metrics.expected_calibration_error(y, p, n_bins=2) == pytest.approx(0)
    proba = [[0.5, 0.3, 0.2]] * 4
    assert metrics.expected_calibration_error([0, 0, 2, 2], proba, classwise=True) == pytest.approx(0.2)
    assert metrics.expected_calibration_error([0, 0, 2, 2], proba) == pytest.approx(0)


@pytest.mark.parametrize("n_rows", [100, 500])
def test_the_noise_floor_is_a_calibrated_models_ece(n_rows):
    draws = [calibrated(n_rows, seed=seed) for seed in range(100)]
    plain, debiased = (
        np.mean([metrics.expected_calibration_error(*draw, debiased=flag) for draw in draws]) for flag in (False, True)
    )
    assert np.mean([noise_floor(proba.max(axis=1)) for _, proba in draws[:20]]) == pytest.approx(plain, rel=0.06)
    assert debiased < 0.65 * plain


@pytest.mark.parametrize("name", ["ece", "debiased", "smooth_ece", "ks"])
def test_a_constant_overconfidence_is_measured(name):
    random = np.random.default_rng(0)
    p = random.uniform(0.6, 1, 100_000)
    assert FUNCTIONS[name](random.random(len(p)) < p - 0.1, p) == pytest.approx(0.1, abs=0.004)


def test_smooth_ece_is_the_fixed_point_of_its_definition():
    y, proba = calibrated(300)
    scores, hits, found = proba.max(axis=1), proba.argmax(axis=1) == y, metrics.smooth_calibration_error(y, proba)
    t = (np.arange(4000)[:, None] + 0.5) / 4000
    kernel = sum(norm.pdf(t, image, found) for image in (scores, -scores, 2 - scores))
    assert np.abs(kernel @ (hits - scores)).mean() / 300 == pytest.approx(found, rel=2e-3)


def test_ks_error_ignores_the_order_of_ties():
    assert metrics.ks_error([1, 1, 1, 0], [0.75] * 4) == 0
    assert metrics.ks_error([0, 1, 1], [0.6, 0.7, 0.9]) == pytest.approx(0.2)


def test_auc_is_exact():
    y, proba = calibrated(2000, 20)
    assert metrics.auc(y, proba) == pytest.approx(roc_auc_score(y, proba, multi_class="ovr"))
    y, proba = calibrated(500, 2)
    assert metrics.auc(y, proba[:, 1].round(1)) == pytest.approx(roc_auc_score(y, proba[:, 1].round(1)))
    assert metrics.auc(y, softmax(np.log(proba) / 1e4, axis=1)) == pytest.approx(metrics.auc(y, proba))


def test_risk_against_coverage():
    y, p = [1, 0, 1, 1], [0.9, 0.8, 0.8, 0.6]
    expected = [[0.25, 0.75, 1], [0, 1 / 3, 0.25], [0.9, 0.8, 0.6]]
    np.testing.assert_allclose(metrics.risk_coverage_curve(y, p), expected)
    assert metrics.area_under_risk_coverage(y, p) == pytest.approx(0.5 / 3 + 0.25 / 4)
