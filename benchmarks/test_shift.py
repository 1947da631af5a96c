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
    holdout, (X, y) = activations(name, "holdout"), images(name, "test")
    X, y = X[::2], y[::2]
    baseline = TemperatureCalibrator().fit(*holdout)
    calibrators = {
        "training set": ProbeScalingCalibrator(probes=trained_probes(name)).fit(*holdout),
        "hold-out only": ProbeScalingCalibrator().fit(*holdout),
        "training set, fade=False": ProbeScalingCalibrator(probes=trained_probes(name), fade=False).fit(*holdout),
    }

    def changes(corrupted):
        rows = extract_activations(network(name), (corrupted, y), batch_size=128, progress=False)
        return [nll(calibrator, *rows) / nll(baseline, *rows) - 1 for calibrator in calibrators.values()]

    def show(title, results):
        by_method = (" ".join(f"{change:+.1%}" for change in column) for column in np.transpose(results))
        report(
            f"{title}: " + "; ".join(f"{method} {text}" for method, text in zip(calibrators, by_method, strict=True))
        )

    show("clean", [changes(X)])
    results = []
    for title, (corrupt, strengths) in CORRUPTIONS.items():
        results += [changes(corrupt(X, strength)) for strength in strengths]
        show(title, results[-len(strengths) :])
    show("mean and worst", [np.mean(results, axis=0), np.max(results, axis=0)])
    for title, corrupt in HARSHER.items():
        show(title, [changes(corrupt(X))])
    assert np.max(results, axis=0)[:2].max() <= 0.05
    assert np.mean(results, axis=0)[:2].max() < 0
