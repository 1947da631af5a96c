"""The caller's torch settings neither change a result, nor are changed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import IterableDataset

import skprobe
from extract import Extractor, extract_activations
from skprobe import CalibratedModel, DecisionPolicy, LinearProbes, ProbeScalingCalibrator, compare
from skprobe.calibrators.catalogue import METHODS, PROBES, make_calibrator
from skprobe.common import devices
from skprobe.network.loading import load_model
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.serving.export import export_verified
from tests.synthetic import images, network_activations, trained_cnn

MODEL = trained_cnn(0.2)
DATA = images(200)
FACTORY = """
import torch
def build():
    torch.manual_seed(5)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
"""


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": float64_by_default,
    "device": lambda: torch.device("meta"),  # Whatever lands there has no values, so it cannot go unnoticed.
}


@contextmanager
def all_settings():
    with ExitStack() as stack:
        for setting in SETTINGS.values():
            stack.enter_context(setting())
        yield


@pytest.fixture(params=SETTINGS)
def setting(request):
    return SETTINGS[request.param]


def settings_now():
    return {
        "threads": torch.get_num_threads(),
        "random": torch.get_rng_state().tolist(),
        "matmul": torch.get_float32_matmul_precision(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "dtype": torch.get_default_dtype(),
        "device": torch.empty(0).device,
    }


def under(setting, job):
    with setting():
        before = settings_now()
        result = job()
        assert settings_now() == before
    return result


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in PROBES.values()),
        ("LinearProbes", {"solver": "lbfgs"}),
        ("LinearProbes", {"solver": "sgd"}),
    ],
)
def test_probes(kind, options, setting):
    X, y = network_activations(150, widths=(8,))

    def job():
        probes = getattr(skprobe, kind)(cv=2, **options)
        return np.array([probes.fit_transform(X, y), probes.transform(X)])

    assert_array_equal(under(setting, job), job())


def test_compare(setting, holdout):
    def job():
        return compare(holdout[0][:100], holdout[1][:100], test=(holdout[0][300:], holdout[1][300:])).scores["test"]

    found, expected = under(setting, job), job()
    assert [scores["nll"] for scores in found.values()] == [scores["nll"] for scores in expected.values()]


class Rows(IterableDataset):
    def __iter__(self):
        return zip(*map(torch.from_numpy, DATA), strict=True)


@pytest.mark.parametrize(
    "options", [{"max_features": 20}, {"mc_dropout": 2}, {"amp": True}, {"keep_classes": "present"}]
)
@pytest.mark.parametrize("data", [DATA, Rows()], ids=["arrays", "stream"])
def test_extraction(data, options, setting):
    def job():
        return extract_activations(MODEL, data, progress=False, **options)[0].to_numpy()

    assert_array_equal(under(setting, job), job())


def test_a_named_model_and_an_extractor(setting, tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)

    def job():
        return Extractor(f"{tmp_path}/net.py:build", progress=False).fit(*DATA).transform(DATA[0])

    found, expected = under(setting, job), job()
    assert_array_equal(found.to_numpy(), expected.to_numpy())
    assert found.schema == expected.schema


@pytest.fixture(scope="module")
def fitted():
    X, y = extract_activations(MODEL, images(500), dtype="float32", max_features=20, progress=False)
    return DecisionPolicy(make_calibrator("memory").set_params(alpha=0.01), coverage=0.9).fit(X, y)


def test_a_served_model(fitted, setting):
    batch = torch.from_numpy(DATA[0])
    expected = CalibratedModel(MODEL, fitted)(batch)
    served = under(setting, lambda: CalibratedModel(MODEL, fitted))
    tolerance = 0.05 if setting is SETTINGS["autocast"] else 0  # There the network itself runs in bfloat16.
    found = under(setting, lambda: served(batch))
    assert found["logits"].dtype == torch.float32
    assert_allclose(found["logits"].softmax(1), expected["logits"].softmax(1), atol=tolerance)
    assert_array_equal(served(batch.requires_grad_())["logits"].detach().argmax(1), expected["logits"].argmax(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_export(name, fitted, tmp_path):
    """An export takes seconds, so one is made under all the settings at once."""
    assert under(all_settings, lambda: export_verified(fitted, load_model(MODEL), tmp_path / name)).difference < 1e-4


def test_a_thread_that_starts_during_a_fit_keeps_all_of_torchs_threads():
    both = threading.Barrier(2, timeout=30)

    def second_fit():
        for_each_probe(lambda *_: None, ["a", "b"], torch.device("cpu"), 2**20)
        return torch.get_num_threads()

    def job(name, retries):
        both.wait()
        with ThreadPoolExecutor(1) as other:
            return torch.get_num_threads(), other.submit(second_fit).result()

    with threads(4):
        assert for_each_probe(job, ["a", "b"], torch.device("cpu"), 2**20) == [(2, 4), (2, 4)]
        assert torch.get_num_threads() == 4
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 4


@pytest.mark.slow
def test_two_fits_in_two_threads():
    X, y = network_activations(1100, widths=(500, 500))

    def fit(_=None):
        return LinearProbes(max_iter=2).fit(X, y).fit_id_, torch.get_num_threads()

    with threads(2), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit, range(2))) == [fit()] * 2
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize("kind", PROBES.values())
def test_probes_need_float64_so_they_stay_off_mps(kind, holdout):
    def weights(device):
        return ProbeScalingCalibrator(probes=getattr(skprobe, kind)(), cv=2, device=device).fit(*holdout).weights_

    assert_array_equal(weights("mps"), weights("cpu"))


@pytest.mark.parametrize("method", METHODS)
def test_a_served_model_sends_no_float64_to_mps(method):
    X, y = extract_activations(MODEL, DATA, progress=False)
    served = CalibratedModel(MODEL, DecisionPolicy(make_calibrator(method), coverage=0.8).fit(X, y))
    sent = set()

    class OnMPS(torch.Tensor):
        device = torch.device("mps")

    def move(tensor):
        sent.add(tensor.dtype)
        return tensor.as_subclass(OnMPS)

    for part in (served.head, served.decisions):
        part._apply(move)
    assert torch.float32 in sent
    assert torch.float64 not in sent


def test_free_device_memory_includes_what_torch_has_cached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 800)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 300)
    assert devices.free_memory(torch.device("cuda")) == 600
