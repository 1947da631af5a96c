"""The reference networks, their data, and caches of their activations that are kept between runs."""

import importlib.util
import os
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator

from extract import extract_activations
from skprobe.calibrators.catalogue import make_probes
from skprobe.metrics import scorer
from tests.synthetic import SHARED

REFERENCE = Path(os.environ.get("SKPROBE_REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))
WORK = Path(os.environ.get("SKPROBE_WORK", Path(tempfile.gettempdir()) / "skprobe-benchmarks"))
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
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
    if "cifar" in name:
        return _cifar_images("100" if name.endswith("100") else "10", split)
    try:
        return backbones().fashion_mnist(split)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def _cifar_images(n_classes, split):
    """Decoded once, and kept."""
    variable, kept = f"SKPROBE_CIFAR{n_classes}", WORK / f"cifar{n_classes}-{split}.npz"
    if not kept.exists():
        if variable not in os.environ:
            pytest.skip(f"needs {variable}, a folder with train/CLASS/*.png and test/CLASS/*.png")
        read = backbones().cifar if n_classes == "100" else backbones().cifar10
        X, y = read(Path(os.environ[variable]), split)
        WORK.mkdir(parents=True, exist_ok=True)
        np.savez(kept, X=np.rint(X * 255).astype(np.uint8), y=y)
    with np.load(kept) as arrays:
        return arrays["X"].astype(np.float32) / 255, arrays["y"]


@cache
def activations(name, split):
    """With the default options. A cache that an older version of the code left is replaced."""
    if name == "distilbert":
        if not SHARED.is_dir():
            pytest.skip("needs the SST-2 sentences in ../shared")
        arguments = DISTILBERT, SHARED / "data" / f"sst2_{'dev' if split == 'test' else 'test'}.tsv"
        return extract_activations(*arguments, WORK / f"{name}-{split}.h5", batch_size=16, progress=False)
    return _kept(name, split, f"{name}-{split}.h5")


def flattened_activations(name, split):
    """Without pooling, as the paper takes them."""
    return _kept(name, split, f"{name}-{split}-flat.h5", max_features=None, batch_size=256)


def _kept(name, split, file_name, **options):
    arguments = network(name), images(name, split), WORK / file_name
    try:
        return extract_activations(*arguments, progress=False, **options)
    except FileExistsError:
        return extract_activations(*arguments, progress=False, force=True, **options)


@cache
def timed_probes(name, kind):
    """Frozen probes from the training set, and the seconds that they took."""
    train, started = activations(name, "train"), time.perf_counter()
    return FrozenEstimator(make_probes(kind)[0].fit(*train)), time.perf_counter() - started


def trained_probes(name, kind="linear"):
    return timed_probes(name, kind)[0]


def nll(calibrator, X, y):
    return -scorer("nll")(calibrator, X, y)
