"""The speed of each job beside that of its nearest alternative, in the same run and with the same threads."""

import subprocess
import sys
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

from benchmarks.reference import DEVICES, activations, flattened_activations, images, network
from benchmarks.targets import KnownMiss, assert_at_most
from benchmarks.timing import relative_time, side_by_side
from extract import extract_activations
from skprobe import Activations, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from tests.calibrators.test_temperature import GivenLogits
from tests.synthetic import network_activations

PAPER_EPOCHS = 50


class PapersRecipe:
    """The paper's recipe as a plain torch loop, on flattened features that are on the device: 9 GB for `vgg`."""

    def __init__(self, name, device):
        torch.manual_seed(0)
        self.name = name
        self.device = device
        X, y = flattened_activations(name, "train")
        self.features = list(self._blocks(X))
        self.labels = torch.tensor(y, device=device).long()
        self.probes = [torch.nn.Linear(width, 10, device=device) for width in X.block_sizes]
        self.optimisers = [torch.optim.SGD(probe.parameters(), lr=0.005, momentum=0.9) for probe in self.probes]
        self.beta = torch.eye(len(self.probes) + 1, device=device)[-1].clone().requires_grad_()
        self.holdout = self.stack("holdout")

    def _blocks(self, X):
        return (torch.from_numpy(X.stored(block)).to(self.device).float() for block in X.block_names)

    @torch.no_grad()
    def stack(self, split):
        """Return R(x) from the probes as they are now, and the labels."""
        X, y = flattened_activations(self.name, split)
        logits = [probe(x) for probe, x in zip(self.probes, self._blocks(X), strict=True)]
        R = torch.stack([*logits, torch.tensor(X.logits, device=self.device)], dim=2)
        return R, torch.tensor(y, device=self.device).long()

    def epoch_of_probes(self):
        for probe, optimiser, x in zip(self.probes, self.optimisers, self.features, strict=True):
            for rows in torch.randperm(len(x), device=self.device).split(128):
                optimiser.zero_grad()
                functional.cross_entropy(probe(x[rows]), self.labels[rows]).backward()
                optimiser.step()

    def epoch_of_beta(self):
        R, y = self.holdout
        optimiser = torch.optim.SGD([self.beta], lr=0.005)
        for rows in torch.randperm(len(y), device=self.device).split(128):
            optimiser.zero_grad()
            functional.cross_entropy(R[rows] @ self.beta, y[rows]).backward()
            optimiser.step()
            self.beta.data.clamp_(min=0)

    def epoch(self):
        self.epoch_of_probes()
        self.epoch_of_beta()


def default_fit(train, holdout, device):
    probes = FrozenEstimator(LinearProbes(device=device).fit(*train))
    return ProbeScalingCalibrator(probes=probes).fit(*holdout)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["vgg", "resnet"])
def test_default_fit_beside_the_papers_recipe(name, device, benchmark, report):
    """The recipe's time is 50 times that of one epoch, which takes turns with the fit. test_quality.py has the NLL."""
    fit = partial(default_fit, activations(name, "train"), activations(name, "holdout"), device)
    ratio, epoch = relative_time(benchmark, fit, PapersRecipe(name, device).epoch, rounds=5)
    report(f"{PAPER_EPOCHS / ratio:.1f}x: {ratio * epoch:.2f} s against {PAPER_EPOCHS} epochs of {epoch:.2f} s")
    known = {("resnet", "cpu"): KnownMiss(1 / 20, limit=1 / 12, is_strict=False)}
    assert_at_most(ratio / PAPER_EPOCHS, 1 / 30, known.get((name, device)))


@pytest.mark.parametrize("name", ["vgg", "resnet"])
def test_report_the_nll_of_the_whole_recipe(name, report):
    """A measurement for docs/results.md, with no target. It takes minutes."""
    recipe = PapersRecipe(name, "cpu")
    for _ in range(PAPER_EPOCHS):
        recipe.epoch_of_probes()
    recipe.holdout = recipe.stack("holdout")
    for _ in range(PAPER_EPOCHS):
        recipe.epoch_of_beta()
    R, y = recipe.stack("test")
    report(f"NLL {functional.cross_entropy(R @ recipe.beta, y).item():.4f}")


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
    known = {"vgg_cifar100": KnownMiss(3.6, limit=4.2, is_strict=False)}
    assert_at_most(seconds["folds"] / seconds["one"], 3, known.get(name))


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
