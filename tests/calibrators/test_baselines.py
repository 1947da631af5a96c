"""Platt, isotonic, spline and matrix scaling, against other implementations and on hard input."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator

from skprobe import (
    Activations,
    IsotonicCalibrator,
    MatrixScalingCalibrator,
    PlattCalibrator,
    ProbeScalingCalibrator,
    SplineCalibrator,
    TemperatureCalibrator,
    Uncalibrated,
)
from skprobe.calibrators import beta, matrix, platt, temperature_solver
from tests.synthetic import (
    ABSENT_CLASSES,
    SHARED,
    margin_rows,
    needs_shared,
    network_activations,
    nll,
    strict_about_warnings,
)


def vector_scaling():
    return MatrixScalingCalibrator(structure="vector")


pytestmark = strict_about_warnings(ABSENT_CLASSES)
every = pytest.mark.parametrize(
    "kind", [PlattCalibrator, IsotonicCalibrator, SplineCalibrator, MatrixScalingCalibrator, vector_scaling]
)


class GivenScores(ClassifierMixin, BaseEstimator):
    """Hands X to scikit-learn's calibration as it is."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, X):
        return X[:, 1] if X.shape[1] == 2 else X

    def predict(self, X):
        return X.argmax(axis=1)


def by_scikit_learn(method, scores, y):
    oracle = CalibratedClassifierCV(FrozenEstimator(GivenScores().fit(scores, y)), method=method)
    return oracle.fit(scores[:1000], y[:1000]).predict_proba(scores[1000:])


def biased_logits(n_rows, n_classes):
    """Each class has its own scale and offset, and leaks into the next, which no temperature can mend."""
    X, y = network_activations(n_rows, n_classes)
    z = X.logits / 4
    return (z + 0.4 * np.roll(z, 1, axis=1)) * np.linspace(1, 2, n_classes) + np.linspace(1, -1, n_classes), y


@pytest.mark.parametrize("n_classes", [2, 5])
def test_platt_matches_scikit_learn(n_classes):
    z, y = biased_logits(2000, n_classes)
    expected = by_scikit_learn("sigmoid", logit(softmax(z, axis=1)), y)
    assert_allclose(PlattCalibrator().fit(z[:1000], y[:1000]).predict_proba(z[1000:]), expected, atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_isotonic_matches_scikit_learn_but_for_its_floor(n_classes):
    z, y = biased_logits(2000, n_classes)
    expected = by_scikit_learn("isotonic", softmax(z, axis=1), y)
    assert_allclose(IsotonicCalibrator().fit(z[:1000], y[:1000]).predict_proba(z[1000:]), expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [2, 10])
@pytest.mark.parametrize(("structure", "peer"), [("matrix", "SMSCalibrator"), ("vector", "SVSCalibrator")])
def test_matrix_scaling_matches_probmetrics(structure, peer, n_classes):
    oracle = getattr(pytest.importorskip("probmetrics.calibrators"), peer)()
    z, y = biased_logits(4000, n_classes)
    p = softmax(z, axis=1)
    expected = oracle.fit(p[:2000], y[:2000]).predict_proba(p[2000:])
    ours = MatrixScalingCalibrator(structure=structure).fit(z[:2000], y[:2000])
    assert np.abs(ours.predict_proba(z[2000:]) - expected).mean() < 1e-3  # Not zero: it mixes where we floor.
    assert nll(ours, z[2000:], y[2000:]) == pytest.approx(-np.log(expected[np.arange(2000), y[2000:]]).mean(), rel=1e-3)


def test_a_spline_follows_the_papers_recipe():
    z, y = biased_logits(5000, 3)
    calibrator = SplineCalibrator().fit(z, y)
    scores = softmax(z * calibrator.inverse_temperature_, axis=1)[:, 0]
    hits, scores, ranks = (y == 0)[scores.argsort()], np.sort(scores), np.linspace(0, 1, len(y))
    basis = CubicSpline(np.linspace(0, 1, 6), np.eye(6), bc_type="natural")
    heights = np.linalg.lstsq(basis(ranks), np.cumsum(hits - scores) / len(y), rcond=None)[0]
    assert_allclose(np.interp(scores, *calibrator.curves_[0]), scores + basis(ranks, nu=1) @ heights, atol=3e-3)
    assert max(curve.shape[1] for curve in calibrator.curves_) <= 257


@every
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("margin", [1e-6, 1e-2, 4, 50, 1e3, 1e6])
def test_three_right_in_four_at_every_scale(kind, margin, dtype):
    X, y = margin_rows(margin, dtype)
    assert_allclose(kind().fit(X, y).predict_proba(X)[:, 0], 0.75, atol=1e-6)


@every
def test_the_order_of_tied_rows_does_not_matter(kind):
    z, y = biased_logits(600, 3)
    z, rows = (z / 2).round(), np.argsort(y)
    assert_allclose(kind().fit(z[rows], y[rows]).predict_proba(z), kind().fit(z, y).predict_proba(z), atol=1e-6)


@every
def test_mends_what_a_temperature_cannot(kind):
    z, y = biased_logits(6000, 4)
    ours, baseline = (nll(k().fit(z[:3000], y[:3000]), z[3000:], y[3000:]) for k in (kind, TemperatureCalibrator))
    assert ours < baseline


@every
def test_a_missing_class_stays_usable(kind, holdout, unseen):
    X, y = holdout
    lacking = unseen[1] == 2
    assert kind().fit(X[y != 2], y[y != 2]).score(unseen[0][lacking], unseen[1][lacking]) > 0.6


@needs_shared
@every
@pytest.mark.parametrize("name", ["imdb", "20news", "cifar10"])
def test_improves_public_probabilities(kind, name):
    X = Activations.from_probabilities(np.load(SHARED / "data" / f"{name}_probabilities.npy"))
    y = np.load(SHARED / "data" / f"{name}_labels.npy")
    holdout, test = ((X[start::2], y[start::2]) for start in (0, 1))
    expected = pytest.warns(UserWarning, match="probability of exactly 0") if name == "20news" else nullcontext()
    with expected:
        assert nll(kind().fit(*holdout), *test) < nll(Uncalibrated().fit(*holdout), *test)


def test_log_odds_survive_a_saturated_softmax():
    assert_allclose(platt.log_odds(np.array([[0, -1e3, -2e3]])), [[1e3, -1e3, -2e3]])
    assert_allclose(expit(platt.log_odds(np.array([[0.0, 0, -1]]))), softmax([[0, 0, -1]]))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_binary_platt_ignores_the_unit_of_the_logits(scale):
    z, y = biased_logits(300, 2)
    expected = PlattCalibrator().fit(z, y).predict_proba(z)
    assert_allclose(PlattCalibrator().fit(z * scale, y).predict_proba(z * scale), expected, atol=1e-6)


@pytest.mark.parametrize(("n_classes", "shape"), [(10, (10, 10)), (300, (300,))])
def test_auto_takes_a_vector_for_many_classes(n_classes, shape):
    assert_array_equal(MatrixScalingCalibrator().fit(*biased_logits(600, n_classes)).coef_.shape, shape)


def test_an_unknown_structure_lists_the_choices(holdout):
    with pytest.raises(ValueError, match="'auto', 'matrix', 'vector'; got 'full'"):
        MatrixScalingCalibrator(structure="full").fit(*holdout)


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (matrix, MatrixScalingCalibrator),
        (platt, PlattCalibrator),
        (temperature_solver, TemperatureCalibrator),
        (beta, ProbeScalingCalibrator),
    ],
)
def test_a_solver_that_stops_early_warns_once_at_the_users_line(module, kind, holdout, monkeypatch):
    monkeypatch.setattr(module, "_MAX_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="did not converge") as caught:
        kind().fit(*holdout)
    assert [warning.filename for warning in caught] == [__file__]
