import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from skprobe import Activations, IsotonicCalibrator, ProbeScalingCalibrator, TemperatureCalibrator, Uncalibrated
from tests.synthetic import ABSENT_CLASSES, margin_rows, network_activations, nll

MARGINS = [(10.0**power, dtype) for power in range(-6, 7, 2) for dtype in (np.float32, np.float64)]


class GivenLogits(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return X.argmax(axis=1)

    def decision_function(self, X):
        return X if X.shape[1] > 2 else X[:, 1] - X[:, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("margin", "dtype"), [*MARGINS, (4, np.float16)])
def test_any_scale_of_logits(margin, dtype):
    X, y = margin_rows(margin, dtype)
    assert TemperatureCalibrator().fit(X, y).temperature_ == pytest.approx(margin / np.log(3), rel=1e-6)
    kinds = (
        TemperatureCalibrator(),
        IsotonicCalibrator(),
        ProbeScalingCalibrator(),
        ProbeScalingCalibrator(loss="brier"),
    )
    for calibrator in kinds:
        assert_allclose(calibrator.fit(X, y).predict_proba(X)[:, 0], 0.75, rtol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 10])
def test_no_blocks_is_temperature_scaling_is_scikit_learns(n_classes):
    X, y = network_activations(500, n_classes, widths=())
    theirs = CalibratedClassifierCV(FrozenEstimator(GivenLogits().fit(X.logits, y)), method="temperature")
    ours = TemperatureCalibrator().fit(X, y).predict_proba(X)
    assert_allclose(ours, theirs.fit(X.logits, y).predict_proba(X.logits), atol=1e-6)
    assert_allclose(ProbeScalingCalibrator().fit(X, y).predict_proba(X), ours, atol=1e-14)


@pytest.mark.filterwarnings(f"ignore:{ABSENT_CLASSES}")
@pytest.mark.parametrize("seed", range(20))
def test_finds_the_optimum_for_wild_logits(seed):
    random = np.random.default_rng(seed)
    X, y = network_activations(60, int(random.integers(2, 40)), seed=seed, widths=())
    logits = X.logits * np.exp(random.normal(0, 1, size=(60, 1))) * 10.0 ** random.integers(-4, 5)
    logits[np.arange(5), (y[:5] + 1) % logits.shape[1]] = -1e9  # As a mask leaves them.

    def loss(log_weight):
        return -log_softmax(logits * np.exp(log_weight), axis=1)[np.arange(60), y].mean()

    best = min(minimize_scalar(loss, bounds=(low, low + 5)).fun for low in range(-25, 15, 5))
    assert nll(TemperatureCalibrator().fit(logits, y), logits, y) <= best + 1e-9


@pytest.mark.filterwarnings("ignore:.*hold-out")
def test_the_scorer_does_not_clip():
    X = Activations(logits=[[200.0, 0.0]])
    assert nll(Uncalibrated().fit(X, [1]), X, [1]) == pytest.approx(200)
