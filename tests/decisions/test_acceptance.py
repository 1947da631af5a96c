"""How many rows a policy accepts, and what it says when it accepts none."""

import re
import warnings

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from skprobe import (
    DecisionPolicy,
    IsotonicCalibrator,
    LinearProbes,
    MemoryProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    Uncalibrated,
)
from skprobe.decisions.fitting import fit_calibrator
from skprobe.messages import CalibrationWarning
from tests.decisions.draws import plain_rows, random_logits, shares_accepted
from tests.synthetic import network_activations


def test_the_share_that_is_accepted_is_steady():
    shares, _ = shares_accepted(*plain_rows(4000, 0), max_error=0.05, n_draws=30)
    assert shares.min() > 0.45
    assert shares.mean() > 0.68


@pytest.mark.parametrize(
    ("calibrator", "has_blocks", "n_rows", "share"),
    [
        (TemperatureCalibrator(), True, 400, 0.75),
        (TemperatureCalibrator(), False, 10_000, 0.9),
        (None, False, 400, 0.75),
        (None, True, 400, 0.5),
        (IsotonicCalibrator(), False, 400, 0.5),
    ],
)
def test_a_small_calibrator_leaves_more_rows_to_the_thresholds(calibrator, has_blocks, n_rows, share):
    X, y = network_activations(n_rows, widths=[4] * has_blocks)
    split = DecisionPolicy(calibrator).split(X, y)
    assert (split.share, len(split.thresholds)) == (share, share * n_rows)
    assert sorted([*split.fitting, *split.thresholds]) == list(range(n_rows))


@pytest.mark.filterwarnings("ignore:The network makes")
@pytest.mark.parametrize(("highest", "is_frozen"), [(0.88, False), (0.88, True), (0.52, False)])
def test_underconfident_scores_accept_nearly_all(highest, is_frozen):
    random = np.random.default_rng(0)
    top = 0.5 + (highest - 0.5) * random.beta(5, 1, 4000)
    logits = np.log(np.c_[top, 1 - top])
    y = (np.arange(4000) < 6).astype(int)
    logits[::2], y[::2] = logits[::2, ::-1], 1 - y[::2]
    calibrator = FrozenEstimator(Uncalibrated().fit(*plain_rows(50, 0))) if is_frozen else Uncalibrated()
    assert DecisionPolicy(calibrator, max_error=0.01).fit(logits, y).accepted_share_ > 0.99


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_tests_are_planned_on_cross_fitted_probabilities(in_pipeline):
    X, y = network_activations(300)
    calibrator = ProbeScalingCalibrator(probes=MemoryProbes(), cv=2)
    expected = calibrator.fit_predict_proba(X, y)
    if in_pipeline:
        calibrator = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
        expected = calibrator[-1].fit_predict_proba(calibrator[0].fit_transform(X, y), y)
    _, proba = fit_calibrator(calibrator, X, y, None, np.arange(300))
    np.testing.assert_allclose(proba, expected)
    assert not np.allclose(proba, calibrator.predict_proba(X))


def test_accepting_nothing_gives_the_errors_and_a_bound_that_passes():
    logits, y = random_logits(1000, 0, n_classes=2, margin=3)
    y[::25] = 1 - y[::25]
    with pytest.warns(CalibrationWarning, match="Nothing is accepted") as caught:
        policy = DecisionPolicy(TemperatureCalibrator(), max_error=0.02).fit(logits, y)
    rows = policy.split(logits, y).thresholds
    [message] = policy.shortfalls_
    assert message == str(caught[0].message)
    assert f"{(policy.predict(logits[rows]) != y[rows]).sum()} of 750 predictions were wrong" in message
    least = float(re.search(r"max_error=([\d.]+)\.", message)[1])
    assert policy.set_params(max_error=least).fit(logits, y).accepted_share_ > 0
    with warnings.catch_warnings(action="ignore"):
        assert policy.set_params(max_error=least - 0.005).fit(logits, y).accepted_share_ == 0
