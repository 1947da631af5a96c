"""Coverage, recall and the error bound hold at their stated rates. benchmarks/test_policy_sweeps.py runs more seeds."""

import pytest
from scipy.stats import binom

from skprobe import ProbeScalingCalibrator
from tests.decisions.draws import (
    COVERAGE,
    HOLDOUT_KINDS,
    check_guarantees,
    check_holdout_kind,
    count_worst_case_failures,
    miscalibrated_draws,
    policy_draws,
)


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(("n_rows", "score"), [(200, "probability"), (200, "adaptive"), (2000, "probability")])
def test_on_probabilities_that_are_not_calibrated(n_rows, score, by_class):
    rates = check_guarantees(miscalibrated_draws(40, n_rows, by_class, score))
    # Full sets, and accepting nothing, would keep the guarantees too.
    assert rates["coverage"] < COVERAGE + 0.03
    if n_rows == 2000:
        assert rates["accepted"] > 0.4  # The benchmark, whose mean is less noisy, asks for 0.5.


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("kind", HOLDOUT_KINDS)
def test_with_rare_positives_ties_and_repeats(kind):
    rates = check_holdout_kind(kind, n_draws=8, n_new_rows=50_000)
    assert rates["accepted"] > 0.2
    assert rates["flagged"] < 0.8


def test_where_every_threshold_errs_just_too_often():
    assert 0 < count_worst_case_failures(300) <= binom.ppf(0.99, 300, 0.1)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_with_cross_fitted_probes():
    rates = check_guarantees(policy_draws(20, ProbeScalingCalibrator(cv=2), 200))
    assert rates["accepted"] > 0.1
