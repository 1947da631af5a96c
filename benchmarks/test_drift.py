"""Unfamiliar inputs and drift: on images, on an intent router, and on made-up traffic with repeated rows."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks import clinc
from benchmarks.foreign import foreign
from benchmarks.reference import activations, trained_probes
from benchmarks.targets import KnownMiss, assert_at_most
from skprobe import Activations, DecisionPolicy, ProbeScalingCalibrator, TemperatureCalibrator
from tests.decisions.traffic import KINDS, checks_without_drift

NAME = "cifar10_resnet20"
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@cache
def policy():
    probes = [trained_probes(NAME, "linear"), trained_probes(NAME, "memory")]
    calibrator = ProbeScalingCalibrator(probes=probes)
    return DecisionPolicy(calibrator, coverage=0.95, max_error=0.02).fit(*activations(NAME, "holdout"))


@cache
def rows_of(dataset):
    """Return the probes' logits for a data set, and its labels."""
    X, y = activations(NAME, "test") if dataset == "test" else foreign(NAME, dataset)
    in_memory = Activations({name: X.stored(name) for name in X.block_names}, X.logits)
    return policy().calibrator_.probe_logits(in_memory), y


def checks(dataset, n_draws, with_labels=False):
    R, y = rows_of(dataset)
    draws = (np.sort(np.random.default_rng(seed).choice(len(R), 500, replace=False)) for seed in range(n_draws))
    return [(policy().check(R[rows], y[rows] if with_labels else None), rows) for rows in draws]


def test_familiarity(report):
    own = policy().familiarity(rows_of("test")[0])
    areas = {}
    for dataset in ("cifar100", "fashion", "uniform", "noise", "blur"):
        other = policy().familiarity(rows_of(dataset)[0])
        areas[dataset] = roc_auc_score(np.r_[np.ones(len(own)), np.zeros(len(other))], np.r_[own, other])
        report(f"{dataset}: AUROC {areas[dataset]:.3f}, {np.mean(other <= 0.05):.1%} at p <= 0.05")
    report(f"test images: {np.mean(own <= 0.05):.1%} at p <= 0.05, {np.mean(own <= 0.5):.1%} at p <= 0.5")
    assert areas["cifar100"] >= 0.89
    assert np.mean(own <= 0.05) == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("with_labels", [False, True])
def test_false_alarms(with_labels, report):
    found = checks("test", 100, with_labels)
    R, y = rows_of("test")
    is_right = policy().predict(R) == y
    alarms = np.mean([result.drifted for result, _ in found])
    gap = np.mean([abs(result.expected_accuracy - is_right[rows].mean()) for result, rows in found])
    report(f"{alarms:.1%} of {len(found)} draws; the expected accuracy is off by {gap:.3f} on average")
    assert alarms <= 0.05


@pytest.mark.parametrize("dataset", ["noise", "blur"])
def test_changed_inputs(dataset, report):
    found = [result for result, _ in checks(dataset, 40)]
    share = np.mean([result.cause == "inputs" for result in found])
    R, y = rows_of(dataset)
    accuracy = np.mean(policy().predict(R) == y)
    expected = np.mean([result.expected_accuracy for result in found])
    report(f"{share:.0%} of {len(found)} draws; accuracy {accuracy:.3f}, expected {expected:.3f}")
    assert share >= 0.95


def test_label_shift(report):
    """The test set has 500 rows a class, so the common class's 1,052 rows are drawn with replacement."""
    R, y = rows_of("test")
    errors = []
    causes = []
    for common in range(10):
        for seed in range(2):
            random = np.random.default_rng([common, seed])
            of_others = random.choice(np.flatnonzero(y != common), 948, replace=False)
            rows = np.r_[of_others, random.choice(np.flatnonzero(y == common), 1052)]
            result = policy().check(R[rows])
            errors.append(np.abs(result.class_prior - np.bincount(y[rows]) / len(rows)).max())
            causes.append(result.cause)
    report(
        f"largest error {max(errors):.3f}, mean {np.mean(errors):.3f}; "
        f"{causes.count('class mix')} of 20 called label shift"
    )
    assert max(errors) <= 0.03
    assert causes.count("class mix") >= 19


@cache
def intents():
    """Return CLINC150's activations and labels, and the indices of the rows that are in scope and out of it."""
    X, y = clinc.activations()
    X = Activations({name: X.stored(name) for name in X.block_names}, X.logits, X.class_names)
    return X, y, np.flatnonzero(y != clinc.UNKNOWN), np.flatnonzero(y == clinc.UNKNOWN)


@pytest.mark.parametrize(
    ("calibrator", "n_policies", "n_batches"),
    [(TemperatureCalibrator(), 50, 1), (None, 10, 4)],
    ids=["temperature", "probes"],
)
def test_out_of_scope_rows(calibrator, n_policies, n_batches, report):
    """Each policy has its own 3,000 hold-out rows, and checks batches of 1,000 other rows that do not overlap."""
    X, y, in_scope, out_of_scope = intents()
    found = {0: [], 20: [], 50: []}
    for seed in range(n_policies):
        random = np.random.default_rng(seed)
        holdout, *batches = np.split(random.permutation(in_scope), [3000, 4000, 5000, 6000, 7000])
        router = DecisionPolicy(calibrator, max_error=0.02).fit(X[holdout], y[holdout])
        for batch in batches[:n_batches]:
            for count, results in found.items():
                results.append(router.check(X[np.r_[batch[count:], random.choice(out_of_scope, count, replace=False)]]))
    alarms = {count: np.mean([result.drifted for result in results]) for count, results in found.items()}
    for count, results in found.items():
        size = np.mean([result.sizes["unfamiliar"] for result in results])
        report(
            f"{count / 1000:.0%} out of scope, estimated at {size:.1%}: alarms in {alarms[count]:.1%} of {len(results)}"
        )
    assert alarms[0] <= 0.05
    assert alarms[50] >= 0.9


def test_recurring_texts(report):
    """Half of the traffic is 300 easy texts, by Zipf's law. The rest is drawn from all texts, with replacement."""
    X, y, in_scope, _ = intents()
    easy = in_scope[np.argsort(-X.logits[in_scope].max(axis=1))[:2000]]
    weights = 1 / np.arange(1, 301)
    alarms = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        common = random.choice(random.choice(easy, 300, replace=False), 23_000, p=weights / weights.sum())
        rows = np.where(random.random(23_000) < 0.5, common, random.choice(in_scope, 23_000))
        router = DecisionPolicy(TemperatureCalibrator(), max_error=0.02).fit(X[rows[:3000]], y[rows[:3000]])
        alarms.append(router.check(X[rows[3000:]]).drifted)
    report(f"false alarms in {sum(alarms)} of {len(alarms)} checks of 20,000 rows")
    assert np.mean(alarms) <= 0.05


def test_refitting_with_the_estimated_prior(report):
    """Ten of the 150 intents are five times as common in 1,000 new rows. The NLL is measured at those frequencies."""
    X, y, in_scope, _ = intents()
    logits = Activations(logits=X.logits, class_names=X.class_names)
    losses = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        holdout, pool = np.split(random.permutation(in_scope), [3000])
        weights = np.where(np.isin(y[pool], random.choice(np.unique(y[pool]), 10, replace=False)), 5.0, 1.0)
        new = random.choice(pool, 1000, p=weights / weights.sum())
        result = DecisionPolicy(TemperatureCalibrator()).fit(logits[holdout], y[holdout]).check(logits[new])
        for prior in (None, result.suggested_prior):
            calibrator = ProbeScalingCalibrator(class_prior=prior).fit(logits[holdout], y[holdout])
            losses.append(log_loss(y[pool], calibrator.predict_proba(logits[pool]), sample_weight=weights))
    before, after = np.reshape(losses, (-1, 2)).T
    report(f"NLL {before.mean():.3f} becomes {after.mean():.3f}, and falls in {np.sum(after < before)} of 20 draws")
    assert after.mean() < before.mean()


@pytest.mark.parametrize("n_new", [1000, 20_000])
@pytest.mark.parametrize("kind", KINDS)
def test_false_alarms_with_repeated_rows(kind, n_new, report):
    checks = checks_without_drift(kind, n_draws=100, n_holdout=3000, n_new=n_new)
    without_labels, with_labels = np.mean([[result.drifted for result in pair] for pair in checks], axis=0)
    report(f"{without_labels:.0%} of 100 draws, and {with_labels:.0%} with labels")
    known = {("one ambiguous input", 20_000): KnownMiss(0.07, limit=0.08, is_strict=True)}
    assert_at_most(max(without_labels, with_labels), 0.05, known.get((kind, n_new)))
