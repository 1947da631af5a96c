"""CalibratedModel gives the calibrator's probabilities, and behaves as a torch module should."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from extract import extract_activations
from skprobe import Blockwise, CalibratedModel, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.catalogue import METHODS, make_calibrator
from tests.synthetic import images, rebuilt, small_cnn, trained_cnn

MODEL, (IMAGES, LABELS) = trained_cnn(), images(400)
INPUTS = torch.tensor(images(50, seed=1)[0])
WITH_A_CLASS_MISSING = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def activations(inputs, labels=None, model=MODEL, **options):
    return extract_activations(model, (inputs, labels), **{"dtype": "float32", "device": "cpu", **options})


def probabilities(served, inputs=INPUTS):
    return served(inputs).softmax(dim=1).numpy()


@pytest.fixture(scope="module")
def calibrator():
    fitted = ProbeScalingCalibrator().fit(*activations(IMAGES, LABELS))
    assert fitted.weights_[0] > 0
    return fitted


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lacking", [None, pytest.param(1, marks=WITH_A_CLASS_MISSING)])
def test_it_agrees_with_predict_proba_in_the_networks_order(method, lacking):
    names, rows = np.array(["dog", "cat", "owl"]), lacking != LABELS
    X, y = activations(IMAGES[rows], LABELS[rows], classes=names)
    fitted = make_calibrator(method).fit(X, names[y])
    served = CalibratedModel(MODEL, fitted)
    assert served.class_names == ["dog", "cat", "owl"]
    assert_allclose(probabilities(served)[:, [1, 0, 2]], fitted.predict_proba(activations(INPUTS)[0]), atol=1e-5)


@pytest.mark.parametrize(("options", "tolerance"), [({"dtype": "float16"}, 2e-3), ({"mc_dropout": 4, "seed": 7}, 1e-5)])
def test_half_precision_caches_mc_dropout_and_pipelines(options, tolerance):
    model = trained_cnn(0.3)
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator()).fit(
        *activations(IMAGES, LABELS, model, **options)
    )
    expected = pipeline.predict_proba(activations(INPUTS, model=model, **options)[0])
    assert_allclose(probabilities(CalibratedModel(model, pipeline)), expected, atol=tolerance)


def test_rows_that_fade_a_little_or_wholly_agree(calibrator):
    inputs = torch.cat([INPUTS * scale for scale in (1, 2, -4)])
    X = activations(inputs)[0]
    expected, plain = calibrator.predict_proba(X), copy.deepcopy(calibrator)
    plain.fade_ = None
    tempered = TemperatureCalibrator().fit(*activations(IMAGES, LABELS)).predict_proba(X)
    not_at_all, wholly = (np.abs(expected - end).max(axis=1) < 1e-8 for end in (plain.predict_proba(X), tempered))
    assert all(rows.any() for rows in (not_at_all & ~wholly, wholly & ~not_at_all, ~wholly & ~not_at_all))
    assert_allclose(probabilities(CalibratedModel(MODEL, calibrator), inputs), expected, atol=1e-5)


def test_one_pass_and_no_tap_on_a_block_of_weight_zero(calibrator):
    model, passes, fitted = copy.deepcopy(MODEL), [], copy.deepcopy(calibrator)
    model.register_forward_hook(lambda *args: passes.append(1))
    fitted.weights_[1] = 0
    served = CalibratedModel(model, fitted)
    assert_allclose(probabilities(served), fitted.predict_proba(activations(INPUTS)[0]), atol=1e-5)
    assert passes == [1]
    assert [bool(served.network.model[block]._forward_hooks) for block in (0, 1)] == [True, False]


def test_the_users_model_and_the_served_one_are_apart(calibrator):
    model = copy.deepcopy(MODEL).train()
    served = CalibratedModel(model, calibrator)
    expected = probabilities(served)
    served.train()(INPUTS)
    copy.deepcopy(served).half()
    served.double().float()
    assert model.training
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert all(torch.equal(a, b) for a, b in zip(model.state_dict().values(), MODEL.state_dict().values(), strict=True))
    model[4].weight.data.zero_()
    assert_allclose(probabilities(served), expected)


def test_copies_casts_and_autocast(calibrator):
    served = CalibratedModel(MODEL, calibrator)
    expected = probabilities(served)
    for twin in (copy.deepcopy(served), pickle.loads(pickle.dumps(served)), torch.compile(served, backend="eager")):
        assert_allclose(probabilities(twin), expected, atol=1e-6)
    with torch.autocast("cpu", torch.bfloat16):
        assert_allclose(probabilities(served), expected, atol=0.05)
    assert_allclose(probabilities(copy.deepcopy(served).to(torch.float64), INPUTS.double()), expected, atol=1e-5)
    assert_allclose(probabilities(copy.deepcopy(served).half(), INPUTS.half()), expected, atol=0.01)
    with torch.inference_mode():
        served(INPUTS)
    inputs = INPUTS.clone().requires_grad_()
    served(input=inputs)[:, 0].sum().backward()
    assert inputs.grad.abs().sum() > 0


def test_threads_never_mix_rows(calibrator):
    served, batches = CalibratedModel(MODEL, calibrator), list(INPUTS.split(5)) * 30
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(served, batches))
    assert_allclose(torch.cat(found), served(INPUTS).repeat(30, 1), atol=1e-4)


def test_other_weights_are_refused_unless_allowed(calibrator):
    with pytest.raises(ValueError, match="other weights.*allow_other_weights=True"):
        CalibratedModel(small_cnn(), calibrator)
    assert CalibratedModel(small_cnn(), calibrator, allow_other_weights=True)(INPUTS).shape == (50, 3)
    assert_allclose(
        CalibratedModel(torch.nn.DataParallel(copy.deepcopy(MODEL)), calibrator).cpu()(INPUTS),
        CalibratedModel(MODEL, calibrator)(INPUTS),
    )


def test_what_a_network_cannot_give_is_refused():
    X, y = activations(IMAGES, LABELS)
    scaled = Blockwise(StandardScaler())
    for fitted, cause in [
        (ProbeScalingCalibrator().fit(rebuilt(X), y), "by hand"),
        (ProbeScalingCalibrator().fit(scaled.fit_transform(X), y), "Blockwise"),
        (make_pipeline(scaled, ProbeScalingCalibrator()).fit(X, y), "Blockwise cannot be served"),
        (make_pipeline(LinearProbes(), ProbeScalingCalibrator()).fit(X, y)[-1], "whole Pipeline"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            CalibratedModel(MODEL, fitted)
    bare = TemperatureCalibrator().fit(X.logits, y)
    assert_allclose(probabilities(CalibratedModel(MODEL, bare)), bare.predict_proba(MODEL(INPUTS)), atol=1e-6)


def test_the_calibrators_own_classes_name_the_served_columns():
    X, y = activations(IMAGES, LABELS, classes=["LABEL_0", "LABEL_1", "LABEL_2"])
    names = ["top", "middle", "bottom"]
    assert CalibratedModel(MODEL, TemperatureCalibrator(classes=names).fit(X, np.array(names)[y])).class_names == names
    assert CalibratedModel(MODEL, TemperatureCalibrator().fit(X, y)).class_names == X.class_names
