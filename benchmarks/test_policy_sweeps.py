"""A policy's guarantees and its drift check hold at their stated rates, over many seeds of synthetic data."""

import numpy as np
import pytest
from scipy.stats import binom

from skprobe import ProbeScalingCalibrator
from tests.decisions import draws

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
N_DRAWS = 500
N_CHECKS = 60


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(("n_rows", "score"), [(200, "probability"), (200, "adaptive"), (2000, "probability")])
def test_guarantees_on_probabilities_that_are_not_calibrated(n_rows, score, by_class):
    rates = draws.check_guarantees(draws.miscalibrated_draws(N_DRAWS, n_rows, by_class, score))
    print(rates)
    # Full sets, and accepting nothing, would keep the guarantees too.
    assert rates["coverage"] < draws.COVERAGE + 0.03
    if n_rows == 2000:
        assert rates["accepted"] > 0.5


@pytest.mark.parametrize("kind", draws.HOLDOUT_KINDS)
def test_guarantees_with_rare_positives_ties_and_repeats(kind):
    rates = draws.check_holdout_kind(kind, N_DRAWS, n_new_rows=4_000_000)
    print(kind, {name: round(float(rate), 4) for name, rate in rates.items()})
    assert rates["accepted"] > 0.2
    assert rates["flagged"] < 0.8


def test_where_every_planned_threshold_errs_just_too_often():
    n_failures = draws.count_worst_case_failures_with_a_plan(N_DRAWS)
    print(n_failures)
    assert 0 < n_failures <= binom.ppf(0.99, N_DRAWS, 0.1)


def test_where_every_threshold_errs_just_too_often():
    n_failures = draws.count_worst_case_failures(2 * N_DRAWS)
    print(n_failures)
    assert 0 < n_failures <= binom.ppf(0.99, 2 * N_DRAWS, 0.1)


@pytest.mark.parametrize(("n_rows", "by_class"), [(200, False), (1000, True)])
def test_guarantees_with_cross_fitted_probes(n_rows, by_class):
    rates = draws.check_guarantees(draws.policy_draws(N_DRAWS, ProbeScalingCalibrator(cv=2), n_rows, by_class))
    print(rates)
    if not by_class:
        assert rates["accepted"] > 0.1


@pytest.mark.parametrize(("n_rows", "n_classes", "margin"), [(200, 4, 1.8), (1000, 4, 0.7), (1000, 100, 3)])
@pytest.mark.parametrize("with_labels", [False, True])
def test_false_alarms_over_references_and_new_rows(n_rows, n_classes, margin, with_labels):
    assert draws.count_false_alarms(N_CHECKS, n_rows, n_classes, margin, with_labels) <= 0.05 * N_CHECKS


@pytest.mark.parametrize("margin", [1.0, 2.5])
def test_label_shift_is_not_called_changed_inputs(margin):
    checks = draws.checks_under_label_shift(N_CHECKS, margin)
    assert np.mean([check.cause == "class mix" for check in checks]) >= 0.95
    np.testing.assert_allclose(np.mean([check.class_prior for check in checks], axis=0), draws.SHIFTED_PRIOR, atol=0.02)
