"""A served or exported model gives `predict_proba` at every token or pixel, in the model's own shape."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from extract import extract_activations
from skprobe import CalibratedModel, DecisionPolicy, MemoryProbes, ProbeScalingCalibrator, TemperatureCalibrator, export
from skprobe.network import resizing
from skprobe.network.inputs import Inputs
from skprobe.serving import positions
from tests.exported import run_exported
from tests.masks import scenes, segformer
from tests.positions import (
    IGNORED,
    Labelled,
    Patches,
    Tagger,
    UNet,
    at_rows,
    built,
    extracted,
    images_and_masks,
    resized,
    texts_and_tags,
)

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def segmented(kind, *arguments, without_class=None, **options):
    model = built(kind, *arguments)
    inputs, masks = images_and_masks(model)
    if without_class is not None:
        masks[masks == without_class] = IGNORED
    return model, inputs.args[0], *extracted(model, Labelled(inputs, masks), **options)


def pixel_probabilities(logits, X):
    return at_rows(torch.as_tensor(logits).detach().softmax(1).movedim(1, -1), X)


@pytest.fixture(scope="module")
def unet():
    model, images, X, y = segmented(UNet)
    return model, images, X, y, ProbeScalingCalibrator().fit(X, y)


@pytest.fixture(scope="module")
def tagger():
    model = built(Tagger)
    inputs, tags = texts_and_tags(model)
    X, y = extracted(model, Labelled(inputs, tags))
    return model, inputs.kwargs, X, y, ProbeScalingCalibrator().fit(X, y)


def test_tokens_fade_and_pixels_do_not(unet, tagger):
    assert unet[-1].weights_[:-1].any()
    assert unet[-1].fade_ is None
    assert tagger[-1].fade_ is not None


@pytest.mark.parametrize("size", [(5, 7), (5, 20), (13, 7), (16, 24), (3, 4), (1, 1)])
def test_resizing_is_bilinear(size):
    values = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(resizing.resized(values, size), resized(values, size))


@pytest.mark.parametrize(("without_class", "class_prior"), [(None, None), (0, "uniform")])
def test_linear_probes_enlarge_no_block(without_class, class_prior, monkeypatch):
    model, images, X, y = segmented(UNet, without_class=without_class)
    calibrator = ProbeScalingCalibrator(class_prior=class_prior).fit(X, y)
    served = pickle.loads(pickle.dumps(CalibratedModel(model, calibrator)))
    monkeypatch.delattr(positions, "Points")  # Without this, no block's rows can be read.
    logits = served(images)
    assert logits.shape == (12, 3, 16, 24)
    np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=1e-4)
    images = images.clone().requires_grad_()
    with_gradients = served(images)
    torch.testing.assert_close(with_gradients.softmax(1), logits.softmax(1), atol=1e-4, rtol=0)
    assert torch.autograd.grad(with_gradients[:, 0].sum(), images)[0].any()


@pytest.mark.parametrize(
    ("calibrator", "arguments", "options"),
    [
        (ProbeScalingCalibrator(), (), {"without_class": 1}),
        (ProbeScalingCalibrator(), (), {"without_class": 1, "keep_classes": "present"}),
        (ProbeScalingCalibrator(keep_top=True), (1,), {}),
        (ProbeScalingCalibrator(probes=MemoryProbes()), (), {}),
        (TemperatureCalibrator(), (), {}),
    ],
)
def test_any_head_is_served_at_every_pixel(calibrator, arguments, options, monkeypatch):
    monkeypatch.setattr(positions, "_VALUES_PER_CHUNK", 2**19)
    model, images, X, y = segmented(UNet, *arguments, **options)
    logits = CalibratedModel(model, calibrator.fit(X, y))(images)
    np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=1e-4)


def test_smaller_logits_are_resized_by_the_user_or_by_upsample():
    model, images, X, y = segmented(Patches)
    linear = ProbeScalingCalibrator().fit(X, y)
    logits = CalibratedModel(model, linear)(images)
    assert logits.shape == (12, 3, 8, 12)
    np.testing.assert_allclose(pixel_probabilities(resized(logits, (16, 24)), X), linear.predict_proba(X), atol=1e-4)
    for calibrator in (linear, ProbeScalingCalibrator(probes=MemoryProbes()).fit(X, y)):
        logits = CalibratedModel(model, calibrator, upsample=True)(images)
        np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=1e-4)


class WithMaskedClass(Patches):
    def forward(self, x):
        return functional.pad(super().forward(x)["out"], (0, 0, 0, 0, 0, 1), value=-torch.inf)


def test_a_masked_class_stays_masked_when_the_logits_are_resized():
    inputs, masks = images_and_masks(built(Patches))
    model = built(WithMaskedClass)
    X, y = extracted(model, Labelled(inputs, masks))
    calibrator = ProbeScalingCalibrator().fit(X, y)
    logits = CalibratedModel(model, calibrator, upsample=True)(*inputs.args)
    np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=1e-4)


def test_decisions_have_the_shape_of_the_logits(unet, tagger):
    model, images, X, y, _ = unet
    policy = DecisionPolicy(ProbeScalingCalibrator(), coverage=0.7).fit(X, y)
    outputs = CalibratedModel(model, policy)(images)
    assert list(outputs) == ["logits", "prediction_set"]
    assert np.mean(at_rows(outputs["prediction_set"].movedim(1, -1), X) != policy.predict_set(X)) < 0.003

    model, inputs, X, y, _ = tagger
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.7).fit(X, y)
    outputs = CalibratedModel(model, policy)(**inputs)
    assert np.mean(at_rows(outputs["prediction_set"], X) != policy.predict_set(X)) < 0.003
    np.testing.assert_allclose(at_rows(outputs["familiarity"].detach(), X), policy.familiarity(X), atol=0.05)
    with pytest.raises(ValueError, match="upsample=True is for a calibrator of pixels"):
        CalibratedModel(model, policy, upsample=True)


class WithPlaces(Tagger):
    def forward(self, input_ids, attention_mask):
        return super().forward((input_ids + torch.arange(input_ids.shape[1])) % 20, attention_mask)


def test_padding_on_either_side_changes_no_token():
    model = built(WithPlaces)
    inputs, tags = texts_and_tags(model)
    X, y = extracted(model, Labelled(inputs, tags))
    calibrator = ProbeScalingCalibrator().fit(X, y)
    provenance = replace(calibrator.schema_.provenance, preprocessing={"kind": "text", "vocabulary": "a digest"})
    expected = calibrator.predict_proba(X)
    calibrator.schema_ = replace(calibrator.schema_, provenance=provenance)
    served = CalibratedModel(model, calibrator)
    for before, after in ((0, 0), (0, 3), (2, 1)):
        logits = served(**{name: functional.pad(values, (before, after)) for name, values in inputs.kwargs.items()})
        np.testing.assert_allclose(at_rows(logits.detach().softmax(2)[:, before:], X), expected, atol=1e-4)


@pytest.mark.slow
def test_an_exported_network_takes_any_size(unet, tmp_path):
    model, images, X, _, calibrator = unet
    report = export(model, calibrator, tmp_path / "unet.onnx")
    assert report.inputs[0].shape == ("batch", 3, "height", "width")
    logits = run_exported(tmp_path / "unet.onnx", images.numpy())
    np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=1e-4)
    assert run_exported(tmp_path / "unet.onnx", images[:1, :, :10, :14].numpy()).shape == (1, 3, 10, 14)


@pytest.mark.slow
def test_an_exported_tagger_takes_any_length(tagger, tmp_path):
    model, inputs, X, _, calibrator = tagger
    export(model, calibrator, tmp_path / "tagger.pt2", example=inputs)
    longer = {name: functional.pad(values, (0, 11)).numpy() for name, values in inputs.items()}
    logits = torch.tensor(run_exported(tmp_path / "tagger.pt2", longer))
    np.testing.assert_allclose(at_rows(logits.softmax(2), X), calibrator.predict_proba(X), atol=1e-4)


@pytest.mark.slow
def test_segformer_and_its_policy_are_exported_with_an_example(tmp_path):
    model = segformer()
    images, masks = scenes(24, size=(32, 32), cell=8)
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    X, y = extract_activations(model, (pixels, np.stack(masks)), positions=40, dtype="float32", progress=False)
    policy = DecisionPolicy(ProbeScalingCalibrator(), coverage=0.7).fit(X, y)
    report = export(model, policy, tmp_path / "segformer.pt2", example=pixels[:2], upsample=True)
    name = report.inputs[0].name
    module = torch.export.load(tmp_path / "segformer.pt2").module()
    outputs = module(pixels) if name == "input" else module(**{name: pixels})
    found = {key: values.detach().movedim(1, -1)[(X.row_ids, *X.positions.T)] for key, values in outputs.items()}
    np.testing.assert_allclose(found["logits"].softmax(1), policy.predict_proba(X), atol=1e-4)
    assert np.mean(found["prediction_set"].numpy() != policy.predict_set(X)) < 0.003


def test_an_export_that_would_not_fit_in_memory_is_refused(unet, tmp_path, monkeypatch):
    model, images, X, y, linear = unet
    monkeypatch.setattr(positions, "_MAX_EXPORTED_VALUES", 2**14)
    with pytest.raises(MemoryError, match="each of a batch's 768 positions at once. Fit linear probes"):
        export(model, ProbeScalingCalibrator(probes=MemoryProbes()).fit(X, y), tmp_path / "unet.pt2")
    assert not list(tmp_path.iterdir())
    served = CalibratedModel(model, linear)
    assert len(served.positions.points_to_check(Inputs((images,)), model(images))) == 512


@pytest.mark.gpu
def test_pixels_are_extracted_and_served_on_a_gpu(unet):
    model, images, X, _, calibrator = unet
    np.testing.assert_allclose(segmented(UNet, device="cuda")[2].logits, X.logits, atol=0.05)
    logits = CalibratedModel(model, calibrator).cuda()(images.cuda()).cpu()
    np.testing.assert_allclose(pixel_probabilities(logits, X), calibrator.predict_proba(X), atol=0.02)
