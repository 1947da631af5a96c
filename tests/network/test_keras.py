import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from extract import extract_activations
from skprobe.messages import CalibrationWarning
from skprobe.network.copies import working_copy
from skprobe.network.dropout import MCDropout
from skprobe.network.identity import fingerprint
from skprobe.network.loading import load_model
from tests.network.test_tapping import tapped

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs KERAS_BACKEND=torch")


def mlp(n_outputs=3, ending="softmax"):
    hidden = [layers.Dense(8, "relu", name="first"), layers.Dropout(0.5), layers.BatchNormalization()]
    hidden += [layers.Dense(6, "tanh", name="second")]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(n_outputs, ending, name="head")])


def cnn(first=None):
    inputs = keras.Input((6, 6, 1))
    x = layers.RandomRotation(0.3)(inputs if first is None else first(inputs))
    x = layers.Conv2D(6, 3, padding="same", activation="relu", name="stem")(x)
    inner = [layers.Conv2D(6, 1, name="conv"), layers.BatchNormalization(), layers.ReLU(name="relu")]
    x = layers.Dropout(0.5)(keras.Sequential(inner, name="inner")(x) + x, training=True)
    return keras.Model(inputs, layers.Softmax()(layers.Dense(3)(layers.Flatten()(x))))


@pytest.mark.parametrize(("n_outputs", "ending"), [(3, "softmax"), (3, None), (1, "sigmoid"), (3, "sigmoid")])
def test_a_model_object_gives_its_layers_and_true_logits(n_outputs, ending):
    model, x = mlp(n_outputs, ending), np.random.default_rng(0).normal(size=(20, 4))
    kernel, bias = model.get_layer("head").get_weights()
    model.get_layer("head").set_weights([1000 * kernel, bias])  # Its probabilities underflow.
    X, _ = extract_activations(model, (x, None), device="cpu")
    hidden = keras.Model(model.inputs[0], model.get_layer("second").output)(x).detach().numpy()
    assert list(X.block_names) == ["first", "second"]
    np.testing.assert_allclose(X.block("second"), hidden, atol=1e-3)
    np.testing.assert_allclose(X.logits[:, -n_outputs:], 1000 * hidden @ kernel, atol=1e-2)


def test_a_saved_functional_model_is_channels_last_and_in_inference_mode(tmp_path):
    model, x = cnn(), torch.randn(4, 6, 6, 1)
    model.save(tmp_path / "m.keras")
    network = tapped(load_model(f"keras:{tmp_path}/m.keras").module, x, budget=6)
    features, logits = network(x)
    assert [tap.name for tap in network.taps] == ["stem", "inner"]
    stem = model.get_layer("stem")(x)
    assert_close(features[0], stem.mean((1, 2)))
    assert_close(logits, model.layers[-2]((model.get_layer("inner")(stem) + stem).flatten(1)))


def test_token_ids_keep_their_mask():
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dropout(0.1), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(5, "relu", name="hidden"), layers.Dense(2)])
    ids = torch.tensor([[1, 2, 0], [3, 0, 0]])
    network = tapped(model, ids)
    assert [tap.name for tap in network.taps] == ["hidden"]
    assert_close(network(ids)[1], model(ids))


@pytest.mark.parametrize(("rescales", "white"), [(False, 1), (True, 255)])
def test_images_take_the_models_size_and_scale(rescales, white):
    loaded = load_model(cnn(layers.Rescaling(1 / 255) if rescales else None))
    assert_close(loaded.preprocessor.transform(Image.new("RGB", (20, 9), "white")), torch.full((6, 6, 1), float(white)))
    assert loaded.preprocessor.record["maximum"] == white


def rescaled(*scalings):
    return lambda x: keras.Sequential([layers.Rescaling(*scaling) for scaling in scalings])(x)


@pytest.mark.parametrize(
    ("first", "white"),
    [
        (keras.applications.mobilenet_v2.preprocess_input, 255),
        (keras.applications.resnet50.preprocess_input, 255),
        (keras.applications.densenet.preprocess_input, 255),
        (lambda x: layers.ZeroPadding2D(4)(x / 255), 255),
        (rescaled((2, -1)), 1),
        (rescaled((1 / 127.5, -1)), 255),
        (rescaled((255,), (1 / 127.5, -1)), 1),
        (lambda x: layers.Normalization(mean=[0.5, 0.4, 0.4], variance=[0.05] * 3)(x), 1),
        (lambda x: layers.Normalization(mean=[120, 110, 100], variance=[3000] * 3)(x), 255),
    ],
)
def test_the_range_of_pixels_is_read_from_what_the_model_does_to_them(first, white):
    inputs = keras.Input((6, 6, 3))
    model = keras.Model(inputs, layers.Dense(3)(layers.Flatten()(layers.SeparableConv2D(2, 3)(first(inputs)))))
    X, _ = extract_activations(model, [Image.new("RGB", (6, 6), "white")], device="cpu")
    np.testing.assert_allclose(X.logits, model(torch.full((1, 6, 6, 3), float(white))).detach(), rtol=1e-4, atol=1e-5)


def test_bytes_are_scaled_for_a_model_that_asks_for_0_to_1():
    stack = [layers.Rescaling(2, -1), layers.Flatten(), layers.Dense(4, "relu"), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6, 6, 1)), *stack])
    X, _ = extract_activations(model, np.full((2, 6, 6, 1), 255, np.uint8), device="cpu")
    assert_close(torch.tensor(X.logits).softmax(1), model(torch.ones(2, 6, 6, 1)))


@pytest.mark.parametrize(("mean", "std", "white"), [(0, 1, 1), (0.5, 0.5, 1), (0, 0.003921569, 255)])
def test_a_range_that_the_model_does_not_tell_is_asked_for(mean, std, white):
    inner = keras.Sequential([layers.Conv2D(2, 3), layers.Rescaling(1 / 255)], name="mobilenetv2")
    model = keras.Sequential([keras.Input((6, 6, 3)), inner, layers.Flatten(), layers.Dense(3)])
    images = [Image.new("RGB", (6, 6), "red")]
    with pytest.warns(CalibrationWarning, match=f"0 to 1 is assumed.*gives them from -1 to 1.* {mean} and {std} for"):
        extract_activations(model, images, device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", CalibrationWarning)
        X, _ = extract_activations(model, images, device="cpu", mean=mean, std=std)
        extract_activations(model, images, device="cpu", like=X)
    red = torch.tensor([white, -2 * mean, -2 * mean]).float().expand(1, 6, 6, 3)
    np.testing.assert_allclose(X.logits, model(red).detach(), rtol=1e-4, atol=1e-6)


def test_scaling_twice_is_warned_of():
    with pytest.warns(CalibrationWarning, match="scaled twice"):
        extract_activations(cnn(layers.Rescaling(1 / 255)), [Image.new("L", (6, 6))], device="cpu", mean=0.5, std=0.5)


def test_one_of_several_outputs_is_named_by_its_layer():
    inputs, x = keras.Input((4,)), torch.randn(5, 4)
    hidden = layers.Dense(8, "relu")(inputs)
    model = keras.Model(inputs, [layers.Dense(3, "softmax", name=name)(hidden) for name in ("colour", "size")])
    X, _ = extract_activations(model, x, output="size", device="cpu")
    assert_close(torch.tensor(X.logits).softmax(1), model(x)[1])


def test_a_working_copy_moves_alone():
    model, x = mlp(), torch.randn(2, 4)
    expected, network = model(x), load_model(model).module
    assert working_copy(network).to("meta")(x.to("meta")).device.type == "meta"
    assert_close([model(x), network(x), pickle.loads(pickle.dumps(network))(x)], [expected] * 3)


@pytest.mark.parametrize(("build", "shape"), [(mlp, (4,)), (cnn, (6, 6, 1))])
@pytest.mark.slow
def test_it_exports(build, shape):
    x = torch.randn(5, *shape)
    network = tapped(build(), x)
    program = torch.export.export(network, (x[:3],), dynamic_shapes=(({0: torch.export.Dim.AUTO},),), strict=False)
    assert_close(program.module()(x), network(x))


def test_mc_dropout_finds_its_dropout():
    x = torch.randn(5, 4)
    network = tapped(mlp(), x)
    assert not torch.allclose(MCDropout(network, 2, 0, 0)(x)[0][1], network(x)[0][1])


def test_weights(tmp_path):
    tuned, spec = mlp(), f"keras:{tmp_path}/m.keras"
    mlp().save(tmp_path / "m.keras")
    tuned.save_weights(tmp_path / "tuned.weights.h5")
    mlp(5).save_weights(tmp_path / "other.weights.h5")
    assert fingerprint(load_model(spec, tmp_path / "tuned.weights.h5").module) == fingerprint(working_copy(tuned))
    with pytest.raises(ValueError, match="does not fit"):
        load_model(spec, tmp_path / "other.weights.h5")


def test_code_in_a_file_is_not_run(tmp_path):
    keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x + 1)]).save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="safe mode.*FILE.py:FACTORY"):
        load_model(f"keras:{tmp_path}/m.keras")


def test_a_model_without_a_graph_is_refused():
    with pytest.raises(ValueError, match="keras.Input"):
        working_copy(keras.Sequential([layers.Dense(3)]))


def test_another_backend_is_refused(monkeypatch):
    model = mlp()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="KERAS_BACKEND=torch"):
        load_model(model)
