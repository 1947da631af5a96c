"""Streaming, threads, precision and running out of memory change how rows reach a probe, but not its result."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.overrides import TorchFunctionMode

from extract import extract_activations
from skprobe import LinearProbes
from skprobe.network.tap import TappedNetwork
from skprobe.probes.training import geometry, loader
from skprobe.probes.training.objective import CrossEntropy
from tests.synthetic import images, network_activations, trained_cnn


def logits(probes, X, y):
    return np.asarray(probes.fit_transform(X, y))


def test_a_streamed_cache_is_read_in_small_parts_and_gives_what_memory_gives(tmp_path, monkeypatch):
    for name, values in {"_KEPT_VALUES": 0, "_BUFFER_VALUES": 2**16, "_RUN_VALUES": 2**11}.items():
        monkeypatch.setattr(loader, name, values)
    monkeypatch.setattr(geometry, "_SAMPLE_ROWS", 300)
    sizes = []
    read = loader.FeatureLoader.read

    def recording_read(self, positions):
        sizes.append(len(positions))
        return read(self, positions)

    monkeypatch.setattr(loader.FeatureLoader, "read", recording_read)
    model, data = trained_cnn(), images(2000)
    cached = extract_activations(model, data, tmp_path / "c.h5", ["0"])
    in_memory = extract_activations(model, data, None, ["0"])
    assert_array_equal(logits(LinearProbes(device="cpu"), *cached), logits(LinearProbes(device="cpu"), *in_memory))
    assert 0 < max(sizes) <= 512  # One batch is the least that is read at once.


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_a_very_wide_block_builds_no_square_matrix(solver):
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    X, y = network_activations(40, widths=(5000,))
    with Largest() as largest:
        probes = LinearProbes(solver=solver).fit(X, y)
    assert 5000 <= largest.size <= 41 * 5000
    assert_array_equal(probes.transform(X).stack(slice(None))[0].argmax(axis=1), y)


def test_threads_change_nothing_and_are_given_back(monkeypatch):
    monkeypatch.setattr("skprobe.probes.training.scheduling._MIN_THREADED_VALUES", 0)
    X, y = network_activations(1500, widths=(40, 40))
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        threaded = logits(LinearProbes(), X, y)
        assert torch.get_num_threads() == 2
        torch.set_num_threads(1)
        assert_allclose(threaded, logits(LinearProbes(), X, y), atol=1e-3)
    finally:
        torch.set_num_threads(before)


def test_bfloat16_products_cost_no_quality(monkeypatch):
    X, y = network_activations(3000, widths=(100,))
    exact = logits(LinearProbes(), X, y)
    monkeypatch.setattr("skprobe.probes.linear.fast_dtype", lambda loader: torch.bfloat16)
    assert 0 < np.abs(np.exp(logits(LinearProbes(), X, y)) - np.exp(exact)).max() < 5e-3


@pytest.mark.parametrize("solver", ["auto", "sgd"])
def test_out_of_memory_shrinks_a_probes_batch(solver, train, monkeypatch):
    expected, slopes = logits(LinearProbes(solver=solver, max_iter=2), *train), CrossEntropy.slopes

    def cramped(self, log_p, positions):
        if len(positions) > 100:
            raise torch.OutOfMemoryError
        return slopes(self, log_p, positions)

    monkeypatch.setattr(CrossEntropy, "slopes", cramped)
    assert_allclose(logits(LinearProbes(solver=solver, max_iter=2), *train), expected, atol=1e-3)


def test_out_of_memory_shrinks_the_extractions_batch(monkeypatch):
    expected, forward, sizes = extract_activations(trained_cnn(), images(200))[0], TappedNetwork.forward, []

    def cramped(self, x):
        sizes.append(len(x))
        if len(x) > 20:
            raise torch.OutOfMemoryError
        return forward(self, x)

    monkeypatch.setattr(TappedNetwork, "forward", cramped)
    assert_allclose(extract_activations(trained_cnn(), images(200))[0].to_numpy(), expected.to_numpy(), atol=1e-2)
    assert [size for size in sizes if size > 20] == [64, 32]  # The smaller size is kept for later batches.
