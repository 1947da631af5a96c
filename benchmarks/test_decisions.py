"""What the guarantees cost on the reference networks."""

from functools import cache

import numpy as np
import pytest

from benchmarks.reference import activations, trained_probes
from skprobe import DecisionPolicy, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.probing import transformed

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
N_SPLITS = 6


@cache
def probe_logits(name, split):
    """Return the logits of linear and memory probes that were trained on the training set, and the labels."""
    X, y = activations(name, split)
    return transformed([trained_probes(name, kind).estimator for kind in ("linear", "memory")], X), y


def mean_outcome(name, calibrator, max_error):
    """Return the share of test rows accepted, their error rate, and the size and coverage of a 95% set."""
    test, labels = probe_logits(name, "test")
    outcomes = []
    for seed in range(N_SPLITS):
        policy = DecisionPolicy(calibrator, coverage=0.95, max_error=max_error, random_state=seed)
        proba = policy.fit(*probe_logits(name, "holdout")).predict_proba(test)
        decisions = policy.decisions(test, proba)
        is_accepted = decisions["accept"]
        sets = decisions["prediction_set"]
        errors = np.mean(proba.argmax(axis=1)[is_accepted] != labels[is_accepted])
        outcomes.append([is_accepted.mean(), errors, sets.sum(axis=1).mean(), sets[range(len(sets)), labels].mean()])
    means = dict(zip(["accepted", "errors", "size", "coverage"], np.mean(outcomes, axis=0).tolist(), strict=True))
    print(name, type(calibrator).__name__, {key: round(value, 4) for key, value in means.items()})
    return means


def test_cifar10_accepts_more_at_the_same_errors():
    plain = mean_outcome("cifar10_resnet20", TemperatureCalibrator(), 0.02)
    probed = mean_outcome("cifar10_resnet20", ProbeScalingCalibrator(), 0.02)
    assert probed["errors"] <= 0.02
    assert probed["accepted"] >= max(0.78, plain["accepted"] + 0.03)


def test_cifar100_sets_are_smaller():
    plain = mean_outcome("vgg_cifar100", TemperatureCalibrator(), 0.15)
    probed = mean_outcome("vgg_cifar100", ProbeScalingCalibrator(), 0.15)
    assert probed["size"] <= 0.8 * plain["size"]
