"""Simulations of a policy over seeded hold-out sets. The tests run a few seeds, and the benchmarks run many."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import binom

from skprobe import Activations, DecisionPolicy, TemperatureCalibrator
from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.sets import prediction_sets, set_thresholds
from tests.synthetic import network_activations

N_CLASSES = 3
COVERAGE = 0.9
MAX_ERROR = 0.08
MIN_RECALL = 0.9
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


def check_guarantees(draws, n_shared_rows=np.inf):
    """Assert that each rate misses its guarantee by no more than chance explains, and return the mean rates.

    If all draws were measured on the same new rows, `n_shared_rows` counts those, as their noise does not average out.
    """
    coverages, errors, accepted_shares = map(np.array, zip(*draws, strict=True))
    n_draws = len(errors)
    variances = coverages.var(axis=0) / n_draws + COVERAGE * (1 - COVERAGE) / n_shared_rows
    assert (coverages.mean(axis=0) >= COVERAGE - 3 * np.sqrt(variances)).all()
    assert (errors > MAX_ERROR).sum() <= binom.ppf(0.99, n_draws, 1 - CONFIDENCE)
    return {
        "coverage": coverages.mean(axis=0).min(),
        "broken": np.mean(errors > MAX_ERROR),
        "accepted": accepted_shares.mean(),
    }


def plain_rows(n_rows, seed):
    """Return logits of two classes, of which about a ninth are predicted wrongly, and their labels."""
    return random_logits(n_rows, seed, n_classes=2, margin=1.75)


def rare_positives(n_rows, seed):
    """Return rows of which 4% are positive."""
    return random_logits(n_rows, seed, n_classes=2, prior=[0.96, 0.04], margin=1.75)


def tied_scores(n_rows, seed):
    """Return rows whose single logit takes only about ten values."""
    logits, y = plain_rows(n_rows, seed)
    return np.round((logits[:, 1:] - logits[:, :1]) / 5), y


def ambiguous_input(n_rows, seed):
    """Return independent rows, of which 15% are one input. It is predicted negative, and is positive half the time."""
    random = np.random.default_rng([seed, 1])
    logits, y = plain_rows(n_rows, seed)
    is_that_input = random.random(n_rows) < 0.15
    logits[is_that_input] = [6, 0]
    return logits, y


def ambiguous_input_with_a_hidden_layer(n_rows, seed):
    """Return `ambiguous_input` as activations, whose hidden layer is the same for the same input."""
    logits, y = ambiguous_input(n_rows, seed)
    hidden = np.random.default_rng([seed, 2]).normal(size=(n_rows, 4)).astype(np.float32)
    hidden[logits[:, 1] == 0] = 1
    return Activations({"hidden": hidden}, logits), y


# Each kind of hold-out set has a source of rows, a number of them to draw, and the number of copies of each.
HOLDOUT_KINDS = {
    "4% positives": (rare_positives, 3000, 1),
    "ties": (tied_scores, 1000, 1),
    "30 copies": (plain_rows, 300, 30),
    "10 copies, and 21 of one": (plain_rows, 300, [21] + [10] * 299),
    "30 copies of ties": (tied_scores, 300, 30),
    "one input is 15%": (ambiguous_input, 2000, 1),
    "one input is 15%, with a hidden layer": (ambiguous_input_with_a_hidden_layer, 2000, 1),
}


def check_holdout_kind(kind, n_draws, n_new_rows):
    """Assert that all three guarantees hold on new rows, but for what chance explains, and return the mean rates."""
    source, n_rows, n_copies = HOLDOUT_KINDS[kind]
    X_new, y_new, counts = _tallied(*source(n_new_rows, _FIRST_NEW_SEED))
    draws = []
    recalls = []
    flagged_shares = []
    for seed in range(n_draws):
        X, y = source(n_rows, seed)
        rows = np.repeat(np.arange(n_rows), n_copies)
        policy = DecisionPolicy(TemperatureCalibrator(), coverage=COVERAGE, max_error=MAX_ERROR, random_state=seed)
        policy.fit(X[rows], y[rows])
        is_covered = policy.predict_set(X_new)[np.arange(len(y_new)), y_new]
        n_accepted = counts * policy.accept(X_new)
        error = n_accepted[policy.predict(X_new) != y_new].sum() / max(n_accepted.sum(), 1)
        draws.append(Draw([np.average(is_covered, weights=counts)], error, n_accepted.sum() / n_new_rows))
        policy = DecisionPolicy(TemperatureCalibrator(), min_recall=MIN_RECALL, random_state=seed)
        is_flagged = policy.fit(X[rows], y[rows]).flag(X_new)
        recalls.append(np.average(is_flagged, weights=counts * y_new))
        flagged_shares.append(np.average(is_flagged, weights=counts))
    is_short = np.array(recalls) < MIN_RECALL
    assert is_short.sum() <= binom.ppf(0.99, n_draws, 1 - CONFIDENCE)
    rates = check_guarantees(draws, n_shared_rows=n_new_rows)
    return rates | {"short of the recall": is_short.mean(), "flagged": np.mean(flagged_shares)}


def _tallied(X, y):
    """Return the distinct rows of two classes once their logits are rounded to 0.01, their labels, and their counts.

    Every draw is measured on the same new rows, whose noise would shift all the rates alike. This makes millions cheap.
    """
    logits = getattr(X, "logits", X)
    has_one_logit = logits.shape[1] == 1
    differences = logits[:, 0] if has_one_logit else logits[:, 1] - logits[:, 0]
    codes, counts = np.unique(2 * np.rint(100 * differences).astype(int) + y, return_counts=True)
    hundredths, labels = np.divmod(codes, 2)
    distinct = np.c_[np.zeros(len(codes)), hundredths / 100]
    return distinct[:, 1:] if has_one_logit else distinct, labels, counts


def count_worst_case_failures(n_draws):
    """Count the hold-out sets that accept something, when every threshold has an error rate just above the bound."""
    n_failures = 0
    for seed in range(n_draws):
        random = np.random.default_rng(seed)
        proba = softmax(np.c_[random.exponential(4, 1000), np.zeros(1000)], axis=1)
        is_wrong = random.random(1000) < MAX_ERROR + 1e-6
        n_failures += np.isfinite(acceptance_thresholds(proba, is_wrong.astype(int), MAX_ERROR)[0])
    return n_failures


def count_worst_case_failures_with_a_plan(n_draws):
    """Return the same count for whole policies, whose tests are planned on the calibrator's rows."""
    n_failures = 0
    for seed in range(n_draws):
        random = np.random.default_rng(seed)
        logits = np.c_[random.exponential(4, 1000), np.zeros(1000)]
        is_wrong = random.random(1000) < MAX_ERROR + 1e-6
        policy = DecisionPolicy(TemperatureCalibrator(), max_error=MAX_ERROR).fit(logits, is_wrong.astype(int))
        n_failures += np.isfinite(policy.accept_thresholds_[0])
    return n_failures


def shares_accepted(logits, y, max_error, n_draws):
    """Fit policies on 1,000 random rows each. Return the share of other rows that each accepts, and their errors."""
    shares = []
    errors = []
    for seed in range(n_draws):
        holdout, others = np.split(np.random.default_rng(seed).permutation(len(y)), [1000])
        policy = DecisionPolicy(TemperatureCalibrator(), max_error=max_error).fit(logits[holdout], y[holdout])
        is_accepted = policy.accept(logits[others])
        is_wrong = logits[others].argmax(axis=1) != y[others]
        shares.append(is_accepted.mean())
        errors.append(is_wrong[is_accepted].sum() / max(is_accepted.sum(), 1))
    return np.array(shares), np.array(errors)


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
