"""A served model compiles to one graph, and runs eagerly in few operations."""

import copy
import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close

from extract import extract_activations
from skprobe import CalibratedModel, DecisionPolicy, LinearProbes, MemoryProbes, MLPProbes, ProbeScalingCalibrator
from skprobe.calibrators.catalogue import METHODS, make_calibrator
from skprobe.network.pooling import average
from tests import hugging_face
from tests.serving_cost import count_operations, with_every_probe
from tests.synthetic import images, network_activations, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
CALIBRATORS = {method: make_calibrator(method) for method in METHODS} | {
    "options": ProbeScalingCalibrator(class_prior="uniform", keep_top=True),
    "kinds": ProbeScalingCalibrator(probes=[LinearProbes(), MLPProbes(), MemoryProbes()]),
    "policy": DecisionPolicy(ProbeScalingCalibrator(), coverage=0.9, max_error=0.3),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def model():
    return trained_cnn()


@pytest.fixture(scope="module")
def rows(model):
    return extract_activations(model, images(400), device="cpu")


def assert_compiles(served, *args, **kwargs):
    with torch.no_grad():
        found = torch.compile(served, fullgraph=True, backend="eager")(*args, **kwargs)
        assert_close(found, served(*args, **kwargs), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALIBRATORS)
def test_every_calibrator_compiles_whole(name, model, rows):
    calibrator = CALIBRATORS[name].fit(*rows)
    assert_compiles(CalibratedModel(model, calibrator), torch.tensor(images(9, seed=1)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"keep_classes": [0, 2]}, {"mc_dropout": 2}, {"max_features": None}])
def test_extractions_options_compile_whole(options):
    model = trained_cnn(0.3)
    inputs, labels = images(400)
    X, y = extract_activations(model, (inputs[labels != 1], labels[labels != 1]), device="cpu", **options)
    assert_compiles(CalibratedModel(model, ProbeScalingCalibrator().fit(X, y)), torch.tensor(inputs[:9]))


@pytest.mark.slow
def test_transformers_compile_whole():
    tokens = dict(hugging_face.tokenizer()(hugging_face.texts(6), padding=True, return_tensors="pt"))
    assert_compiles(with_every_probe(hugging_face.bert(), tokens, 2), **tokens)
    model = hugging_face.vit()[0]
    pixels = {"pixel_values": torch.randn(3, 3, model.config.image_size, model.config.image_size)}
    assert_compiles(with_every_probe(model, pixels, model.config.num_labels), **pixels)


@pytest.mark.slow
def test_compiled_models_keep_their_own_blocks_at_any_batch_size(model, rows):
    calibrator = ProbeScalingCalibrator().fit(*rows)
    inputs = torch.tensor(images(9, seed=1)[0])
    for weights in ([0.5, 0, 1], [0, 0.5, 1]):
        calibrator = copy.deepcopy(calibrator)
        calibrator.weights_[:] = weights
        for n_rows in (4, 9, 1):
            assert_compiles(CalibratedModel(model, calibrator), inputs[:n_rows])


@pytest.mark.slow
def test_serving_adds_at_most_half_to_the_operations_of_a_resnet():
    model = pytest.importorskip("timm").create_model("resnet18", num_classes=10).eval()
    x = torch.randn(2, 3, 224, 224)
    served = with_every_probe(model, {"x": x}, 10)
    assert count_operations(served, x) <= 1.5 * count_operations(model, x)


def test_traced_pooling_is_adaptive_pooling(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    for height, cells in itertools.product(range(1, 40), range(1, 9)):
        x = torch.randn(2, 3, height, 24)
        grid = (min(cells, height), cells)
        assert_close(average(x, False, grid, None), nn.functional.adaptive_avg_pool2d(x, grid).flatten(1))


@pytest.mark.parametrize("widths", [(12, 10, 11), (3, 200, 190, 4)])
def test_probes_of_any_widths_are_served(widths):
    X, y = network_activations(400, widths=widths)
    calibrator = ProbeScalingCalibrator().fit(X, y)
    calibrator.weights_[:] = np.linspace(0.1, 0.4, len(widths) + 1)
    X = network_activations(50, widths=widths, seed=1)[0]
    head = calibrator.head()
    found = head({name: torch.tensor(X.block(name)) for name in X.block_names}, torch.tensor(X.logits).float())
    assert_allclose(found.softmax(dim=1), calibrator.predict_proba(X), atol=1e-5)
