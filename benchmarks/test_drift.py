"""Unfamiliar inputs and drift, for a policy with linear and memory probes from the training set."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.foreign import foreign
from benchmarks.reference import activations, trained_probes
from skprobe import Activations, DecisionPolicy, ProbeScalingCalibrator

NAME = "cifar10_resnet20"
pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")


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
