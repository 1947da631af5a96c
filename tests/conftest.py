import gc
import os

import pytest
import torch
from threadpoolctl import threadpool_limits

from tests.synthetic import network_activations

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers, and the commands they start, share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)  # numpy is loaded by now, and has read the environment.

# The libraries hold millions of objects, which the garbage collector would otherwise walk again and again.
gc.set_threshold(50_000, 20, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def splits():
    """Training, hold-out and test rows of one made-up network whose blocks know more than its logits."""
    X, y = network_activations(3600)
    return [(X[rows], y[rows]) for rows in (slice(1000), slice(1000, 1600), slice(1600, None))]


@pytest.fixture
def train(splits):
    return splits[0]


@pytest.fixture
def holdout(splits):
    return splits[1]


@pytest.fixture
def unseen(splits):
    return splits[2]
