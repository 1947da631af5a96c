"""What linear and memory probes gain together, how they do on few or shifted rows, and what they cost."""

import time
from functools import cache, partial

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator

from benchmarks.corruptions import CORRUPTIONS, HARSHER
from benchmarks.reference import WORK, activations, images, network, nll, trained_probes
from benchmarks.targets import KnownMiss, assert_at_most
from benchmarks.test_quality import as_noise
from benchmarks.timing import relative_time, side_by_side
from extract import extract_activations
from skprobe import (
    CalibratedModel,
    LinearProbes,
    MemoryProbes,
    MLPProbes,
    NeighborProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
# The targets for the relative change in test negative log-likelihood (NLL) from temperature scaling. The first is for
# probes that learn from the hold-out set only, and the second for probes that learn from the training set.
TARGETS = {
    "vgg": (-0.06, -0.145),
    "resnet": (-0.06, -0.15),
    "vgg_cifar100": (-0.042, -0.13),
    "cifar10_resnet20": (-0.06, -0.145),
    "cifar10_resnet56": (-0.06, 0),
}
on_all = pytest.mark.parametrize("name", TARGETS)


def unfitted(name, protocol):
    if protocol == "training set":
        return ProbeScalingCalibrator(probes=[trained_probes(name, "linear"), trained_probes(name, "memory")])
    return ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()])


@cache
def fitted(name, protocol):
    return unfitted(name, protocol).fit(*activations(name, "holdout"))


@cache
def baseline(name):
    return TemperatureCalibrator().fit(*activations(name, "holdout"))


def change(name, calibrator, rows):
    """Return the calibrator's relative change in NLL from temperature scaling on these rows."""
    return nll(calibrator, *rows) / nll(baseline(name), *rows) - 1


@pytest.mark.parametrize("protocol", ["hold-out only", "training set"])
@on_all
def test_gain(name, protocol, report):
    found = change(name, fitted(name, protocol), activations(name, "test"))
    report(f"{found:+.2%}")
    holdout_target, training_target = TARGETS[name]
    assert found <= (training_target if protocol == "training set" else holdout_target)


def test_the_best_configuration(report):
    name = "cifar10_resnet20"
    arguments = network(name), images(name, "train"), WORK / f"{name}-train-mirror.h5"
    train = extract_activations(*arguments, augment="mirror", progress=False)
    probes = [FrozenEstimator(kind().fit(*train)) for kind in (LinearProbes, MemoryProbes, MLPProbes)]
    holdout, test = activations(name, "holdout"), activations(name, "test")
    two, three = (change(name, ProbeScalingCalibrator(probes=probes[:n]).fit(*holdout), test) for n in (2, 3))
    report(f"with mirrored rows {two:+.2%}; and MLP probes too {three:+.2%}")
    assert three <= -0.18


@pytest.mark.parametrize("n_rows", [100, 300, 1000])
@pytest.mark.parametrize("protocol", ["training set", "hold-out only", "noise blocks"])
@pytest.mark.parametrize("name", ["vgg", "cifar10_resnet20"])
def test_safe_with_few_rows(name, protocol, n_rows, report):
    (X, y), (X_test, y_test) = activations(name, "holdout"), activations(name, "test")
    losses = []
    for seed in range(4):  # Each draw is scored on its own quarter of the test rows.
        rows = np.random.default_rng(100 + seed).choice(len(y), n_rows, replace=False)
        few, unseen = X[rows], X_test[seed::4]
        if protocol == "noise blocks":
            few, unseen = as_noise(few, seed), as_noise(unseen, 100 + seed)
        calibrators = unfitted(name, protocol), TemperatureCalibrator()
        losses.append([nll(calibrator.fit(few, y[rows]), unseen, y_test[seed::4]) for calibrator in calibrators])
    ours, temperature = np.mean(losses, axis=0)
    report(f"{ours / temperature - 1:+.1%}")
    assert ours <= 1.01 * temperature


@pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")
@on_all
def test_shift(name, report):
    """Corrupt 2,500 evenly spaced test images, and score probes that learnt from the training set."""
    X, y = images(name, "test")
    X, y = X[:: len(y) // 2500], y[:: len(y) // 2500]

    def on(corrupted):
        rows = extract_activations(network(name), (corrupted, y), batch_size=128, progress=False)
        return change(name, fitted(name, "training set"), rows)

    shifts = {kind: [on(corrupt(X, level)) for level in levels] for kind, (corrupt, levels) in CORRUPTIONS.items()}
    geometry = {kind: [on(corrupt(X))] for kind, corrupt in HARSHER.items()}
    report("; ".join(f"{kind} {' '.join(f'{x:+.1%}' for x in found)}" for kind, found in (shifts | geometry).items()))
    of_shifts = np.array(list(shifts.values()))
    report(f"mean {of_shifts.mean():+.1%}, worst {of_shifts.max():+.1%}")
    assert of_shifts.max() <= 0.05
    assert of_shifts.mean() <= -0.08
    assert np.max(list(geometry.values())) <= 0.10


def test_cost_of_file_and_fit(tmp_path, benchmark, report):
    train, holdout = activations("vgg", "train"), activations("vgg", "holdout")

    def fit(*kinds):
        return ProbeScalingCalibrator(probes=[FrozenEstimator(kind().fit(*train)) for kind in kinds]).fit(*holdout)

    jobs = {"linear": partial(fit, LinearProbes), "both": partial(fit, LinearProbes, MemoryProbes)}
    seconds = side_by_side(benchmark, jobs, rounds=2, warm_up=False)
    save(fitted("vgg", "training set"), tmp_path / "calibrator.h5")
    megabytes = (tmp_path / "calibrator.h5").stat().st_size / 1e6
    report(f"{megabytes:.1f} MB; the fit takes {seconds['both'] / seconds['linear']:.2f}x {seconds['linear']:.1f} s")
    assert megabytes <= 45
    assert_at_most(seconds["both"] / seconds["linear"], 2.5, KnownMiss(2.52, limit=3.2, is_strict=False))


def test_cost_of_serving(benchmark, report):
    batch, bare = torch.tensor(images("vgg", "test")[0][:32]), network("vgg")
    neighbours = ProbeScalingCalibrator(probes=trained_probes("vgg", "neighbors")).fit(*activations("vgg", "holdout"))
    models = {"bare": bare, "memory": CalibratedModel(bare, fitted("vgg", "training set"))}
    models["neighbours"] = CalibratedModel(bare, neighbours)
    with torch.inference_mode():
        seconds = side_by_side(benchmark, {key: partial(model, batch) for key, model in models.items()}, rounds=50)
    memory, neighbours = (1e3 * (seconds[key] - seconds["bare"]) for key in ("memory", "neighbours"))
    report(f"32 rows take {memory:.1f} ms more, and {neighbours:.1f} ms more with neighbour probes")
    assert memory <= neighbours / 2


def test_cost_of_serving_resnet18(benchmark, report):
    """5,000 rows are remembered, and every probe has weight. Latency does not depend on the values."""
    model = pytest.importorskip("timm").create_model("resnet18", num_classes=10).eval()
    batch, random = torch.randn(32, 3, 224, 224), np.random.default_rng(0)
    X, _ = extract_activations(model, (batch[:2], None), progress=False)
    X.store.arrays = {key: random.standard_normal((5000, a.shape[1]), np.float32) for key, a in X.store.arrays.items()}
    X.store.n_rows = 5000
    y = X.block(X.block_names[-1])[:, :10].argmax(axis=1)
    calibrator = ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()]).fit(X, y)
    calibrator.weights_[:] = 0.1
    served = CalibratedModel(model, calibrator)
    with torch.inference_mode():
        ratio, seconds = relative_time(benchmark, partial(served, batch), partial(model, batch), rounds=10)
    report(f"{ratio:.3f}x the bare model's {seconds * 1e3:.0f} ms")
    assert ratio <= 1.10


@pytest.mark.parametrize("probes", [MemoryProbes(max_rows=5000), NeighborProbes()], ids=["memory", "neighbours"])
def test_cost_of_cross_fitting_grows_as_the_rows(probes, report):
    X, y = activations("vgg", "train")
    seconds = []
    for n_rows in (5000, 50_000):
        started = time.perf_counter()
        probes.fit_transform(X[:n_rows], y[:n_rows])
        seconds.append(time.perf_counter() - started)
    report(f"ten times the rows take {seconds[1] / seconds[0]:.1f}x {seconds[0]:.1f} s")
    assert seconds[1] <= 12 * seconds[0]
