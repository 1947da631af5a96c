import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator

from skprobe import LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from tests.synthetic import nll, rebuilt


@pytest.fixture
def frozen(train):
    return FrozenEstimator(LinearProbes().fit(*train))


def formula(calibrator, X):
    """softmax(R(x) beta)"""
    return softmax(np.tensordot(calibrator.weights_, calibrator.probes_.transform(X).stack(slice(None)), 1), axis=1)


def test_ordinary_rows_keep_the_formula(frozen, holdout, unseen):
    calibrator, X = ProbeScalingCalibrator(probes=frozen).fit(*holdout), unseen[0]
    exact = np.abs(calibrator.predict_proba(X) - formula(calibrator, X)).max(axis=1) < 1e-12
    assert 0.95 < exact.mean() < 0.99


@pytest.mark.parametrize(
    "options", [{"fade": False}, {"solver": "sgd", "alpha": 0}, {"probes": LinearProbes(solver="sgd")}]
)
def test_the_papers_recipe_and_the_option_never_fade(options, holdout, unseen):
    calibrator = ProbeScalingCalibrator(**options).fit(*holdout)
    X = rebuilt(unseen[0], blocks={name: -3 * unseen[0].block(name) for name in unseen[0].block_names})
    assert_allclose(calibrator.predict_proba(X), formula(calibrator, X), atol=1e-12)


@pytest.mark.parametrize("protocol", ["trained", "cross-fitted"])
def test_a_shift_that_fools_only_the_probes_costs_little(protocol, frozen, holdout, unseen):
    (X, y), probes = unseen, frozen if protocol == "trained" else None
    shifted = rebuilt(X, blocks={name: 3 * X.block(name)[:, ::-1] for name in X.block_names})
    baseline = nll(TemperatureCalibrator().fit(*holdout), shifted, y)
    assert nll(ProbeScalingCalibrator(probes=probes, fade=False).fit(*holdout), shifted, y) > 1.5 * baseline
    assert nll(ProbeScalingCalibrator(probes=probes).fit(*holdout), shifted, y) < 1.05 * baseline


def test_a_row_does_not_depend_on_the_others(frozen, holdout, unseen):
    calibrator, X = ProbeScalingCalibrator(probes=frozen).fit(*holdout), unseen[0][:200]
    one_by_one = np.vstack([calibrator.predict_proba(X[[row]]) for row in range(200)])
    assert_allclose(one_by_one, calibrator.predict_proba(X), atol=1e-5)
