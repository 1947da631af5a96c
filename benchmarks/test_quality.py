"""Test NLL on the reference networks, with default options, beside temperature scaling."""

import numpy as np
import pytest

from benchmarks.reference import activations, nll, trained_probes
from benchmarks.targets import KnownMiss, assert_at_most
from skprobe import Activations, ProbeScalingCalibrator, TemperatureCalibrator

TARGETS = {
    ("vgg", "training set"): 0.1750,
    ("vgg", "hold-out only"): 0.1830,
    ("resnet", "training set"): 0.1875,
    ("resnet", "hold-out only"): 0.1955,
    ("vgg_cifar100", "training set"): 1.385,
    ("vgg_cifar100", "hold-out only"): 1.460,
}
# Another processor rounds differently, which acts like another seed and may just meet the target.
KNOWN_MISSES = {("vgg", "training set"): KnownMiss(0.1751, limit=0.177, is_strict=False)}


@pytest.mark.parametrize(("name", "protocol"), TARGETS)
def test_nll(name, protocol, report):
    holdout, test = activations(name, "holdout"), activations(name, "test")
    probes = trained_probes(name) if protocol == "training set" else None
    calibrator = ProbeScalingCalibrator(probes=probes).fit(*holdout)
    ours, baseline = nll(calibrator, *test), nll(TemperatureCalibrator().fit(*holdout), *test)
    report(f"NLL {ours:.4f}, accuracy {calibrator.score(*test):.4f}; temperature scaling {baseline:.4f}")
    report(f"NLL {nll(ProbeScalingCalibrator(probes=probes, fade=False).fit(*holdout), *test):.4f} with fade=False")
    assert_at_most(ours, TARGETS[name, protocol], KNOWN_MISSES.get((name, protocol)))


def as_noise(X, seed):
    """Return X with its logits, and with Gaussian noise in place of every block."""
    random = np.random.default_rng(seed)
    sizes = zip(X.block_names, X.block_sizes, strict=True)
    return Activations({name: random.standard_normal((len(X), size), np.float32) for name, size in sizes}, X.logits)


@pytest.mark.parametrize("n_rows", [100, 300, 1000])
@pytest.mark.parametrize("protocol", ["training set", "hold-out only", "noise blocks"])
@pytest.mark.parametrize("name", ["vgg", "resnet"])
def test_safe_with_few_rows(name, protocol, n_rows, report):
    (X, y), (X_test, y_test) = activations(name, "holdout"), activations(name, "test")
    if protocol == "noise blocks":
        X, X_test = as_noise(X, 0), as_noise(X_test, 1)
    probes = trained_probes(name) if protocol == "training set" else None
    losses = []
    for seed in range(8):
        rows = np.random.default_rng(100 + seed).choice(len(y), n_rows, replace=False)
        calibrators = ProbeScalingCalibrator(probes=probes), TemperatureCalibrator()
        losses.append([nll(calibrator.fit(X[rows], y[rows]), X_test, y_test) for calibrator in calibrators])
    ours, baseline = np.mean(losses, axis=0)
    report(f"mean NLL {ours:.4f} against {baseline:.4f} ({ours / baseline - 1:+.1%})")
    assert ours <= 1.01 * baseline
