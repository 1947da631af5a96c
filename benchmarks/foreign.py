"""Images that a reference network's hold-out set does not hold, and caches of their activations."""

from functools import cache

import numpy as np

from benchmarks.corruptions import blur, noise
from benchmarks.reference import WORK, images, network
from extract import extract_activations

N_IMAGES = 2000


def _some(name):
    X, y = images(name, "test")
    rows = np.sort(np.random.default_rng(0).choice(len(X), N_IMAGES, replace=False))
    return X[rows], y[rows]


def _fashion_mnist_in_colour():
    return np.pad(_some("vgg")[0], ((0, 0), (0, 0), (2, 2), (2, 2))).repeat(3, axis=1)


# Each makes its images from the network's own test images.
SETS = {
    "cifar100": lambda own: _some("vgg_cifar100")[0],
    "fashion": lambda own: _fashion_mnist_in_colour(),
    "uniform": lambda own: np.random.default_rng(0).random(own.shape, np.float32),
    "noise": lambda own: noise(own, 0.08),
    "blur": lambda own: blur(own, 1.0),
}


@cache
def foreign(name, title):
    """Activations, and the labels of the test images that they were made from."""
    own, y = _some(name)
    return extract_activations(network(name), SETS[title](own), WORK / f"{name}-{title}.h5", progress=False)[0], y
