"""Simulations of a policy over seeded hold-out sets. The tests run a few seeds, and the benchmarks run many."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import binom

from skprobe import DecisionPolicy, TemperatureCalibrator
from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.sets import prediction_sets, set_thresholds
from tests.synthetic import network_activations

N_CLASSES = 3
COVERAGE = 0.9
MAX_ERROR = 0.08
CONFIDENCE = 0.9
SHIFTED_PRIOR = np.array([10, 1, 1, 1]) / 13

_N_NEW_ROWS = 4000
_FIRST_NEW_SEED = 500  # The hold-out sets take the seeds below this.


class Draw(NamedTuple):
    """How the thresholds from one hold-out set do on many new rows."""

    coverages: list[float]  # There is one for each class, or one for all rows.
    worst_error: float
    accepted_share: float


def random_logits(n_rows, seed, n_classes=4, prior=None, margin=1.8):
    """Return overconfident logits and their labels. A larger margin makes them more accurate."""
    random = np.random.default_rng(seed)
    y = random.choice(n_classes, n_rows, p=prior)
    return 4 * (margin * np.eye(n_classes)[y] + random.normal(size=(n_rows, n_classes))), y


def policy_on_logits(n_rows, seed, n_classes=4, margin=1.8, **options):
    """Return a policy that is fitted on other `random_logits` than those of the same seed."""
    holdout = random_logits(n_rows, 10_000 + seed, n_classes, margin=margin)
    options.setdefault("threshold_share", 0.5)
    return DecisionPolicy(TemperatureCalibrator(), **options).fit(*holdout)


def policy_draws(n_draws, calibrator, n_rows, by_class=False):
    """Yield a Draw for each of `n_draws` policies around this calibrator."""
    for seed in range(n_draws):
        policy = DecisionPolicy(calibrator, coverage=COVERAGE, max_error=MAX_ERROR, by_class=by_class)
        policy.fit(*network_activations(n_rows, N_CLASSES, seed=seed, widths=[4]))
        X, y = network_activations(_N_NEW_ROWS, N_CLASSES, seed=_FIRST_NEW_SEED + seed, widths=[4])
        proba = policy.predict_proba(X)
        decisions = policy.decisions(X, proba)
        yield _measure(proba, y, decisions["prediction_set"], decisions["accept"], by_class)


def miscalibrated_draws(n_draws, n_rows, by_class, score):
    """Yield Draws of thresholds on probabilities that are overconfident, and favour the first class."""
    for seed in range(n_draws):
        holdout = _miscalibrated_rows(n_rows, seed)
        proba, y = _miscalibrated_rows(_N_NEW_ROWS, _FIRST_NEW_SEED + seed)
        sets = prediction_sets(proba, set_thresholds(*holdout, COVERAGE, by_class=by_class, score=score), score)
        is_accepted = accepted(proba, acceptance_thresholds(*holdout, MAX_ERROR, by_class=by_class))
        yield _measure(proba, y, sets, is_accepted, by_class)


def check_guarantees(draws):
    """Assert that each rate misses its guarantee by no more than chance explains, and return the mean rates."""
    coverages, errors, accepted_shares = map(np.array, zip(*draws, strict=True))
    n_draws = len(errors)
    assert (coverages.mean(axis=0) >= COVERAGE - 3 * coverages.std(axis=0) / np.sqrt(n_draws)).all()
    assert (errors > MAX_ERROR).sum() <= binom.ppf(0.99, n_draws, 1 - CONFIDENCE)
    return {
        "coverage": coverages.mean(axis=0).min(),
        "broken": np.mean(errors > MAX_ERROR),
        "accepted": accepted_shares.mean(),
    }


def count_worst_case_failures(n_draws):
    """Count the hold-out sets that accept something, when every threshold has an error rate just above the bound."""
    n_failures = 0
    for seed in range(n_draws):
        random = np.random.default_rng(seed)
        proba = softmax(np.c_[random.exponential(4, 1000), np.zeros(1000)], axis=1)
        is_wrong = random.random(1000) < MAX_ERROR + 1e-6
        n_failures += np.isfinite(acceptance_thresholds(proba, is_wrong.astype(int), MAX_ERROR)[0])
    return n_failures


def count_false_alarms(n_draws, n_rows, n_classes, margin, with_labels):
    """Count the checks that find drift in rows like the hold-out set's. Each has a new policy and new rows."""
    n_alarms = 0
    for seed in range(n_draws):
        X, y = random_logits(1000, seed, n_classes, margin=margin)
        policy = policy_on_logits(n_rows, seed, n_classes, margin, coverage=0.9, max_error=0.2)
        n_alarms += policy.check(X, y if with_labels else None).drifted
    return n_alarms


def checks_under_label_shift(n_draws, margin):
    """Return checks of unlabelled rows whose classes have the frequencies SHIFTED_PRIOR."""
    checks = []
    for seed in range(n_draws):
        X, _ = random_logits(2000, seed, prior=SHIFTED_PRIOR, margin=margin)
        checks.append(policy_on_logits(2000, seed, margin=margin).check(X))
    return checks


def _miscalibrated_rows(n_rows, seed):
    X, y = network_activations(n_rows, N_CLASSES, seed=seed, widths=[])
    return softmax(0.6 * X.logits + [1, 0, 0], axis=1), y


def _measure(proba, y, sets, is_accepted, by_class):
    predicted = proba.argmax(axis=1)
    is_wrong = predicted != y
    is_covered = sets[np.arange(len(y)), y]
    if by_class:
        coverages = [is_covered[y == column].mean() for column in range(N_CLASSES)]
        accepted_masks = [is_accepted & (predicted == column) for column in range(N_CLASSES)]
    else:
        coverages = [is_covered.mean()]
        accepted_masks = [is_accepted]
    errors = [is_wrong[mask].sum() / max(mask.sum(), 1) for mask in accepted_masks]
    return Draw(coverages, max(errors), is_accepted.mean())
