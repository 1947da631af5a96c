"""The speed of each job beside that of its nearest alternative, in the same run and with the same threads."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from benchmarks.reference import DEVICES, activations, images, network, nll
from benchmarks.timing import side_by_side
from extract import extract_activations
from skprobe import Activations, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from tests.calibrators.test_temperature import GivenLogits
from tests.synthetic import network_activations


def sgd(parameters, loss_of, n_rows, device, momentum, after_step=lambda: None):
    """Run the paper's 50 epochs, and return the seconds that they took."""
    started, optimiser = time.perf_counter(), torch.optim.SGD(parameters, lr=0.005, momentum=momentum)
    for _ in range(50):
        for rows in torch.randperm(n_rows, device=device).split(128):
            optimiser.zero_grad()
            loss_of(rows).backward()
            optimiser.step()
            after_step()
    optimiser.param_groups[0]["params"][0].cpu()  # This waits for the device.
    return time.perf_counter() - started


def papers_recipe(name, device):
    """Return the seconds and the test NLL of a plain torch loop, on flattened features that are on the device."""
    torch.manual_seed(0)
    splits = ("train", "holdout", "test")
    labels = {split: torch.tensor(images(name, split)[1], device=device) for split in splits}
    stacks = {split: [] for split in splits[1:]}

    def flattened(block, split):
        options = {"blocks": [block], "max_features": None, "batch_size": 256, "progress": False, "device": device}
        X = extract_activations(network(name), images(name, split), **options)[0]
        return torch.from_numpy(X.stored(block)).to(device).float()

    def train_probe(block):
        x, y = flattened(block, "train"), labels["train"]
        probe = torch.nn.Linear(x.shape[1], 10, device=device)
        taken = sgd(
            probe.parameters(), lambda rows: functional.cross_entropy(probe(x[rows]), y[rows]), len(y), device, 0.9
        )
        for split, stack in stacks.items():
            stack.append(probe(flattened(block, split)).detach())
        return taken

    seconds = sum(map(train_probe, activations(name, "holdout")[0].block_names))
    R = {s: torch.stack([*stacks[s], torch.tensor(activations(name, s)[0].logits, device=device)], 2) for s in stacks}
    beta = torch.eye(R["test"].shape[2], device=device)[-1].clone().requires_grad_()

    def loss_of(rows):
        return functional.cross_entropy(R["holdout"][rows] @ beta, labels["holdout"][rows])

    seconds += sgd([beta], loss_of, len(R["holdout"]), device, 0, lambda: beta.data.clamp_(min=0))
    return seconds, functional.cross_entropy(R["test"] @ beta, labels["test"]).item()


def default_fit(train, holdout, device):
    probes = FrozenEstimator(LinearProbes(device=device).fit(*train))
    return ProbeScalingCalibrator(probes=probes).fit(*holdout)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "target"), [("vgg", 0.1750), ("resnet", 0.1875)])
def test_default_fit_beside_the_papers_recipe(name, target, device, benchmark, report):
    fit = partial(default_fit, activations(name, "train"), activations(name, "holdout"), device)
    ours = side_by_side(benchmark, {"ours": fit}, rounds=3)["ours"]
    loss = nll(fit(), *activations(name, "test"))
    theirs, their_loss = papers_recipe(name, device)
    report(f"{theirs / ours:.0f}x: {ours:.2f} s and NLL {loss:.4f}, against {theirs:.0f} s and {their_loss:.4f}")
    assert theirs / ours >= 30
    assert loss <= target


@pytest.mark.parametrize("name", ["vgg", "resnet"])
def test_default_fit_beside_one_read_of_its_cache(name, benchmark, report):
    train, holdout = (activations(name, split) for split in ("train", "holdout"))

    def read():
        for X, _ in (train, holdout):
            for block in X.block_names:
                torch.from_numpy(X.stored(block)).float()  # This is quicker than numpy's cast in `X.block`.

    seconds = side_by_side(benchmark, {"fit": partial(default_fit, train, holdout, "cpu"), "read": read}, rounds=5)
    report(f"{seconds['fit'] / seconds['read']:.1f}x: {seconds['fit']:.2f} s against {seconds['read']:.2f} s")
    assert seconds["fit"] <= 8 * seconds["read"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_converged_probe_beside_logistic_regression(device, benchmark, report):
    options = {"blocks": ["block4"], "max_features": 800, "progress": False}
    X, y = extract_activations(network("vgg"), images("vgg", "train"), **options)
    X, alpha = Activations({"block": X.block("block4")}), 1e-4
    probes = LinearProbes(solver="lbfgs", alpha=alpha, device=device)
    probe = probes.fit(X, y).probes_["block"]
    features = (X.block("block") - probe["mean"]) / probe["scale"]

    def objective(weight, bias):
        log_p = log_softmax(features.astype(np.float64) @ weight.T + bias, axis=1)
        return -log_p[np.arange(len(y)), y].mean() + alpha / 2 * np.square(weight, dtype=np.float64).sum()

    # At its default tolerance, scikit-learn stops short of our objective, so it is also run with our tolerance.
    peers = {f"tol={tol:g}": LogisticRegression(C=1 / (alpha * len(y)), tol=tol, max_iter=5000) for tol in (1e-4, 1e-5)}
    jobs = {"ours": lambda: probes.fit(X, y)} | {name: partial(peer.fit, features, y) for name, peer in peers.items()}
    seconds, ours = side_by_side(benchmark, jobs, 1, warm_up=False), objective(probe["weight"], probe["bias"])
    for name, peer in peers.items():
        ratio, theirs = seconds[name] / seconds["ours"], objective(peer.coef_, peer.intercept_)
        report(
            f"{ratio:.1f}x: {seconds['ours']:.2f} s to {ours:.6f}; {name} takes {seconds[name]:.1f} s to {theirs:.6f}"
        )
    assert features.shape == (54_000, 800)
    assert ours <= theirs + 1e-6
    assert ratio >= 3


@pytest.mark.parametrize("name", ["vgg", "resnet", "vgg_cifar100"])
def test_cross_fitting_beside_one_fit(name, benchmark, report):
    X, y = activations(name, "holdout")
    jobs = {
        "folds": lambda: ProbeScalingCalibrator(device="cpu").fit(X, y),
        "one": lambda: LinearProbes(device="cpu").fit(X, y),
    }
    seconds = side_by_side(benchmark, jobs, rounds=3)
    report(f"{seconds['folds'] / seconds['one']:.2f}x: {seconds['folds']:.2f} s against {seconds['one']:.2f} s")
    assert seconds["folds"] <= 3 * seconds["one"]


@pytest.mark.parametrize("n_classes", [10, 1000])
def test_temperature_scaling_beside_its_peers(n_classes, benchmark, report):
    calibrators, distributions = (
        pytest.importorskip(f"probmetrics.{name}") for name in ("calibrators", "distributions")
    )
    X, y = network_activations(10_000, n_classes, widths=())
    logits = X.logits.astype(np.float32)
    given, frozen = distributions.CategoricalLogits(torch.tensor(logits)), FrozenEstimator(GivenLogits().fit(logits, y))
    jobs = {
        "ours": lambda: TemperatureCalibrator().fit(logits, y),
        "probmetrics": lambda: calibrators.TemperatureScalingCalibrator().fit_torch(given, torch.tensor(y)),
        "scikit-learn": lambda: CalibratedClassifierCV(frozen, method="temperature").fit(logits, y),
    }
    seconds = side_by_side(benchmark, jobs, rounds=5)
    ratio = min(seconds["probmetrics"], seconds["scikit-learn"]) / seconds["ours"]
    report(f"{ratio:.1f}x: " + ", ".join(f"{name} {taken * 1e3:.1f} ms" for name, taken in seconds.items()))
    assert ratio > 1


def test_extraction_beside_a_bare_forward_pass(tmp_path, benchmark, report):
    model = pytest.importorskip("timm").create_model("resnet18").eval()
    n_rows, size = 512, 16
    X = np.random.default_rng(0).random((n_rows, 3, 224, 224), np.float32)

    def bare():
        with torch.inference_mode():
            return [model(batch) for batch in torch.from_numpy(X).split(size)]

    def extract():
        extract_activations(
            model, (X, None), tmp_path / "cache.h5", batch_size=size, device="cpu", force=True, progress=False
        )

    seconds = side_by_side(benchmark, {"bare": bare, "extract": extract}, rounds=5)
    ratio = seconds["extract"] / seconds["bare"]
    report(f"{ratio:.3f}x: {n_rows / seconds['extract']:,.0f} images a second against {n_rows / seconds['bare']:,.0f}")
    assert ratio <= 1.10


def test_start_up_beside_scikit_learn(benchmark, report):
    commands = {
        "import sklearn.linear_model": [sys.executable, "-c", "import sklearn.linear_model"],
        "import skprobe": [sys.executable, "-c", "import skprobe"],
        "skprobe --help": [Path(sys.executable).with_name("skprobe"), "--help"],
        "with an estimator": [sys.executable, "-c", "from skprobe import ProbeScalingCalibrator"],
    }
    jobs = {
        name: lambda c=command: subprocess.run(c, check=True, capture_output=True) for name, command in commands.items()
    }
    peer, *ours = side_by_side(benchmark, jobs, rounds=5).items()
    report(f"beside {peer[1]:.2f} s: " + ", ".join(f"{name} {taken / peer[1]:.2f}x" for name, taken in ours))
    assert max(taken for _, taken in ours) <= 1.3 * peer[1]
