"""The reference networks, their data, and caches of their activations that are kept between runs."""

import importlib.util
import os
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest
from sklearn.frozen import FrozenEstimator

from extract import extract_activations
from skprobe.calibrators.catalogue import make_probes
from skprobe.metrics import scorer

REFERENCE = Path(os.environ.get("SKPROBE_REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))
WORK = Path(os.environ.get("SKPROBE_WORK", Path(tempfile.gettempdir()) / "skprobe-benchmarks"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def backbones():
    if not (REFERENCE / "backbones.py").exists():
        pytest.skip(f"needs the reference networks in {REFERENCE}; SKPROBE_REFERENCE names another folder")
    spec = importlib.util.spec_from_file_location("backbones", REFERENCE / "backbones.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def network(name):
    return getattr(backbones(), name)()


@cache
def images(name, split):
    if name == "vgg_cifar100":
        if "SKPROBE_CIFAR100" not in os.environ:
            pytest.skip("needs SKPROBE_CIFAR100, a folder with train/CLASS/*.png and test/CLASS/*.png")
        return backbones().cifar(Path(os.environ["SKPROBE_CIFAR100"]), split)
    try:
        return backbones().fashion_mnist(split)
    except FileNotFoundError as error:
        pytest.skip(str(error))


@cache
def activations(name, split):
    """With the default options. A cache that an older version of the code left is replaced."""
    arguments = network(name), images(name, split), WORK / f"{name}-{split}.h5"
    try:
        return extract_activations(*arguments, progress=False)
    except FileExistsError:
        return extract_activations(*arguments, progress=False, force=True)


@cache
def timed_probes(name, kind):
    """Frozen probes from the training set, and the seconds that they took."""
    train, started = activations(name, "train"), time.perf_counter()
    return FrozenEstimator(make_probes(kind)[0].fit(*train)), time.perf_counter() - started


def trained_probes(name, kind="linear"):
    return timed_probes(name, kind)[0]


def nll(calibrator, X, y):
    return -scorer("nll")(calibrator, X, y)
