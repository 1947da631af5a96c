"""On a CUDA device, everything gives what the CPU gives."""

import copy
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader

import skprobe
from extract import extract_activations
from skprobe import CalibratedModel, LinearProbes, ProbeScalingCalibrator, save
from skprobe.calibrators.catalogue import METHODS, PROBES, make_calibrator
from skprobe.common.devices import free_memory
from skprobe.network.loading import load_model
from skprobe.probes.training import loader
from skprobe.serving.export import export_verified
from tests.commands import python, torchrun, write_job
from tests.extraction.test_transfers import Refilled
from tests.synthetic import images, network_activations, trained_cnn

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["default", "exact"])
def tolerance(request):
    """Users run with cuDNN's default, TF32, which keeps 10 bits. Without it, a small fault shows too."""
    if request.param == "default":
        yield 1e-2
        return
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield 1e-4


@pytest.fixture
def little_memory():
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def on_both(kind, X, y, **options):
    """Out-of-fold probabilities of the probes from each device."""
    results = [kind(device=device, **options).fit_transform(X, y) for device in ("cuda", "cpu")]
    return [np.exp(R.stack(slice(None))[:-1]) for R in results]


@pytest.mark.parametrize("options", [{}, {"mc_dropout": 3}, {"amp": True}])
def test_extraction(options, tolerance, tmp_path):
    model, data, shared = trained_cnn(0.2), images(1001), {"dtype": "float32", "max_features": 40}
    X, y = extract_activations(model, data, tmp_path / "gpu.h5", **shared, **options)
    expected = extract_activations(model, data, device="cpu", **shared, mc_dropout=options.get("mc_dropout"))[0]
    # Features reach 17 here, where the step between two bfloat16 numbers is 0.125.
    assert_allclose(X.to_numpy(), expected.to_numpy(), atol=0.15 if "amp" in options else tolerance)
    assert_array_equal(y, data[1])
    assert next(model.parameters()).device.type == "cpu"


def test_a_loader_that_uses_its_pinned_buffer_again(tolerance):
    model, data = trained_cnn(), images(2000)
    expected = extract_activations(model, data, device="cpu")[0]
    model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**7))  # So that the host runs ahead.
    X, y = extract_activations(model, DataLoader(Refilled(*data, pinned=True), batch_size=None))
    assert_allclose(X.logits, expected.logits, atol=tolerance)
    assert_array_equal(y, data[1])


@pytest.mark.parametrize("scale", [1.0, 1e6, 1e-6])
def test_the_cast_on_the_device_is_numpys(scale):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16, bias=False), nn.ReLU(), nn.Linear(16, 3))
    data = (images(300)[0] * np.float32(scale), None)
    stored, exact = (extract_activations(model, data, dtype=dtype)[0] for dtype in ("float16", "float32"))
    for name in exact.block_names:
        assert_array_equal(stored.stored(name), exact.stored(name).astype(np.float16 if scale == 1 else np.float32))


def test_no_batch_of_an_extraction_stalls_the_device():
    def waits(n_rows):
        model, data = trained_cnn(), images(n_rows)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                extract_activations(model, data)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    few = waits(200)
    assert few > 0  # Planning does wait.
    assert waits(4000) <= few


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cuda"), lambda: torch.device("cuda")])
def test_the_callers_settings(setting):
    def job():
        X, y = extract_activations(model, data)
        return ProbeScalingCalibrator().fit_predict_proba(X, y)

    model, data = trained_cnn(), images(400)
    with setting():
        found = job()
    assert_allclose(found, job(), atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_that_says_cuda_means_the_device_that_it_runs_on():
    model, seen = trained_cnn(), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.ones(1, device="cuda").device.index))
    extract_activations(model, images(100), device="cuda:1")
    assert seen == {1}
    assert torch.cuda.current_device() == 0


def test_memory_that_torch_has_cached_counts_as_free():
    torch.cuda.empty_cache()
    device = torch.device("cuda", 0)
    torch.empty(2**30, dtype=torch.uint8, device=device)
    assert free_memory(device) - torch.cuda.mem_get_info(device)[0] > 2**29


def test_extraction_by_two_ranks(tmp_path):
    write_job(tmp_path, 301)
    result = torchrun(2, "-m", "extract", "net.py:build", "data.npz", "-o", "out.h5", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = extract_activations(trained_cnn(), images(301), device="cpu")[0]
    assert_allclose(skprobe.load_cache(tmp_path / "out.h5")[0].to_numpy(), expected.to_numpy(), atol=0.02)
    result = torchrun(2, "-m", "skprobe", "fit", "out.h5", "-o", "calibrator.h5", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    alone = ProbeScalingCalibrator(device="cpu").fit(*skprobe.load_cache(tmp_path / "out.h5"))
    assert_allclose(skprobe.load(tmp_path / "calibrator.h5").weights_, alone.weights_, atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "sgd"])
def test_linear_probes(solver, train):
    assert_allclose(*on_both(LinearProbes, *train, solver=solver), atol=1e-4)


def test_a_converged_probe_on_many_rows():
    assert_allclose(*on_both(LinearProbes, *network_activations(6000, widths=(20,)), solver="lbfgs"), atol=1e-4)


@pytest.mark.parametrize("kind", PROBES.values())
@pytest.mark.parametrize("kept", [True, False])
def test_every_kind_of_probe_kept_or_streamed(kind, kept, monkeypatch):
    monkeypatch.setattr(loader, "_KEPT_VALUES", 0)
    if not kept:
        monkeypatch.setattr(loader, "free_memory", lambda device: 0)
    X, y = network_activations(3000, widths=(300,))
    on_gpu, on_cpu = on_both(getattr(skprobe, kind), X[y != 2], y[y != 2])
    assert np.abs(on_gpu - on_cpu).mean() < 1e-3


def test_no_step_waits_for_the_device():
    def waits(n_rows):
        X, y = network_activations(n_rows, widths=(30,))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                LinearProbes(max_iter=8).fit(X, y)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(60_000) <= waits(8_000)


def test_real_shortage_of_memory(little_memory, tolerance):
    X, y = network_activations(30_000, widths=(3000,))  # 360 MB
    on_gpu, on_cpu = (LinearProbes(device=device).fit(X, y).transform(X[:500]) for device in ("cuda", "cpu"))
    assert_allclose(np.exp(on_gpu), np.exp(on_cpu), atol=0.01)
    model = nn.Sequential(
        nn.Upsample(256), nn.Conv2d(1, 32, 1), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 3)
    )
    found, expected = (extract_activations(model, (images(128)[0], None), device=d)[0] for d in ("cuda", "cpu"))
    assert_allclose(found.logits, expected.logits, atol=tolerance)  # A batch of 64 would take 537 MB.


@pytest.mark.parametrize("method", METHODS)
def test_serving(method, tolerance):
    model, (inputs, labels) = trained_cnn(), images(400)
    X, y = extract_activations(model, (inputs, labels), dtype="float32")
    calibrator = make_calibrator(method).fit(X[:300], y[:300])
    batch, expected = torch.tensor(inputs[300:]).cuda(), calibrator.predict_proba(X[300:])
    for served in (CalibratedModel(model, calibrator).cuda(), CalibratedModel(copy.deepcopy(model).cuda(), calibrator)):
        assert_allclose(served(batch).softmax(1).cpu(), expected, atol=tolerance)
    with torch.autocast("cuda"):
        assert np.abs(served(batch).softmax(1).cpu().numpy() - expected).mean() < 5e-3


@pytest.mark.parametrize("method", ["probe", "memory", "isotonic"])
def test_a_pt2_file_moves_to_the_gpu(method, tolerance, tmp_path):
    model, (inputs, labels) = trained_cnn(), images(400)
    X, y = extract_activations(model, (inputs, labels), dtype="float32", max_features=20, device="cpu")
    calibrator = make_calibrator(method).fit(X[:300], y[:300])
    export_verified(calibrator, load_model(model), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module().to("cuda")
    found = module(torch.tensor(inputs[300:]).cuda()).softmax(1)
    assert_allclose(found.detach().cpu(), calibrator.predict_proba(X[300:]), atol=tolerance)


def test_fitted_on_a_gpu_it_loads_without_one(tmp_path):
    X, y = extract_activations(trained_cnn(), images(400), tmp_path / "cache.h5")
    calibrator = ProbeScalingCalibrator(device="cuda").fit(X, y)
    save(calibrator, tmp_path / "calibrator.h5")
    result = python(
        "-m", "skprobe", "predict", "calibrator.h5", "cache.h5", "-o", "p.npz", cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stderr
    assert_allclose(np.load(tmp_path / "p.npz")["probabilities"], calibrator.predict_proba(X), atol=1e-5)
