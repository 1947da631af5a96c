"""Coverage and the error bound hold at their stated rates. benchmarks/test_decisions.py has slower cases."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom

from skprobe import ProbeScalingCalibrator
from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.sets import prediction_sets, set_thresholds
from tests.decisions.draws import COVERAGE, MAX_ERROR, N_CLASSES, N_DRAWS, check_guarantees, outcome, policy_draws
from tests.synthetic import network_activations


def rows(n_rows, seed):
    """Probabilities that are too sure, and favour the first class."""
    X, y = network_activations(n_rows, N_CLASSES, seed=seed, widths=[])
    return softmax(0.6 * X.logits + [1, 0, 0], axis=1), y


def array_draws(n_rows, by_class, score):
    for seed in range(N_DRAWS):
        holdout = rows(n_rows, seed)
        proba, y = rows(4000, N_DRAWS + seed)
        sets = prediction_sets(proba, set_thresholds(*holdout, COVERAGE, by_class=by_class, score=score), score)
        is_accepted = accepted(proba, acceptance_thresholds(*holdout, MAX_ERROR, by_class=by_class))
        yield outcome(proba, y, sets, is_accepted, by_class)


@pytest.mark.slow
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(("n_rows", "score"), [(200, "probability"), (200, "adaptive"), (2000, "probability")])
def test_on_probabilities_that_are_not_calibrated(n_rows, score, by_class):
    rates = check_guarantees(array_draws(n_rows, by_class, score))
    print(rates)
    assert rates["coverage"] < COVERAGE + 0.03  # Full sets and accepting nothing would keep the promises too.
    assert n_rows == 200 or rates["accepted"] > 0.5


def test_where_every_threshold_errs_just_too_often():
    """The worst case: whatever is accepted breaks the bound."""
    n_broken = 0
    for seed in range(2 * N_DRAWS):
        random = np.random.default_rng(seed)
        proba = softmax(np.c_[random.exponential(4, 1000), np.zeros(1000)], axis=1)
        is_wrong = random.random(1000) < MAX_ERROR + 1e-6
        n_broken += np.isfinite(acceptance_thresholds(proba, is_wrong.astype(int), MAX_ERROR)[0])
    print(n_broken)
    assert 0 < n_broken <= binom.ppf(0.99, 2 * N_DRAWS, 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_with_cross_fitted_probes():
    rates = check_guarantees(policy_draws(ProbeScalingCalibrator(cv=2), 200))
    print(rates)
    assert rates["accepted"] > 0.1
