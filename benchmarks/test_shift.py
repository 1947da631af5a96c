"""NLL against temperature scaling on corrupted test images. Everything is fitted on clean ones."""

import numpy as np
import pytest

from benchmarks.corruptions import CORRUPTIONS, HARSHER
from benchmarks.reference import activations, images, network, nll, trained_probes
from extract import extract_activations
from skprobe import ProbeScalingCalibrator, TemperatureCalibrator


@pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")
@pytest.mark.parametrize("name", ["vgg", "resnet", "vgg_cifar100"])
def test_shift(name, report):
    holdout = activations(name, "holdout")
    X, y = images(name, "test")
    X, y = X[::2], y[::2]
    baseline = TemperatureCalibrator().fit(*holdout)
    calibrators = {
        "training set": ProbeScalingCalibrator(probes=trained_probes(name)).fit(*holdout),
        "hold-out only": ProbeScalingCalibrator().fit(*holdout),
        "training set, fade=False": ProbeScalingCalibrator(probes=trained_probes(name), fade=False).fit(*holdout),
    }

    def changes(corrupted):
        """Return each calibrator's relative change of the NLL from temperature scaling's."""
        rows = extract_activations(network(name), (corrupted, y), batch_size=128, progress=False)
        return [nll(calibrator, *rows) / nll(baseline, *rows) - 1 for calibrator in calibrators.values()]

    def show(title, results):
        parts = []
        for method, column in zip(calibrators, np.transpose(results), strict=True):
            figures = " ".join(f"{change:+.1%}" for change in column)
            parts.append(f"{method} {figures}")
        report(f"{title}: {'; '.join(parts)}")

    show("clean", [changes(X)])
    results = []
    for title, (corrupt, strengths) in CORRUPTIONS.items():
        results += [changes(corrupt(X, strength)) for strength in strengths]
        show(title, results[-len(strengths) :])
    show("mean and worst", [np.mean(results, axis=0), np.max(results, axis=0)])
    for title, corrupt in HARSHER.items():
        show(title, [changes(corrupt(X))])
    # The limits apply to the first two calibrators, which fade.
    assert np.max(results, axis=0)[:2].max() <= 0.05
    assert np.mean(results, axis=0)[:2].max() < 0
