"""Specs, factories and checkpoints."""

import argparse
import json
import pickle
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.testing import assert_close

from skprobe.labels.model_names import own_names
from skprobe.network.loading import load_model

RED = Image.new("RGB", (6, 4), (255, 0, 0))
NET = "nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(48, 3))"


@pytest.fixture
def factory(tmp_path):
    def write(*lines, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        body = "".join(f"    {line}\n" for line in lines)
        (folder / "net.py").write_text(f"import numpy, torch\nfrom torch import nn\ndef build():\n{body}")
        return f"{folder}/net.py:build"

    return write


@pytest.mark.parametrize("spec", ["resnet18", "tim:resnet18", "timm:", "", "model.pt"])
def test_an_unknown_spec_lists_the_forms(spec):
    with pytest.raises(ValueError, match="timm:NAME.*torchvision:NAME.*hf:NAME.*FILE.py:FACTORY.*keras:"):
        load_model(spec)


@pytest.mark.parametrize(
    ("library", "spec", "line"),
    [
        ("timm", "timm:resnet18", "timm torchvision"),
        ("torchvision", "torchvision:resnet18", "timm torchvision"),
        ("transformers", "hf:some/model", "transformers"),
    ],
)
def test_a_missing_extra_gives_its_install_line(monkeypatch, library, spec, line):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"pip install {line}$"):
        load_model(spec)


def test_a_folder_that_holds_no_model(tmp_path):
    with pytest.raises(ValueError, match="config.json"):
        load_model(tmp_path)


@pytest.mark.parametrize(("channels", "pixel"), [(3, [1.0, 0, 0]), (1, [76 / 255])])
def test_without_a_transform_images_are_unit_floats(factory, channels, pixel):
    loaded = load_model(factory(f"return nn.Conv2d({channels}, 2, 1)"))
    assert_close(loaded.preprocessor.transform(RED), torch.tensor(pixel)[:, None, None].expand(-1, 4, 6))
    assert loaded.preprocessor.record["grey"] == (channels == 1)


def test_a_factorys_class_names_and_lambda_reach_a_worker(factory):
    spec = factory(f"net = {NET}", "net.class_names = 'b', 'a', 'c'", "return net, lambda im: numpy.array(im) / 5")
    loaded = load_model(spec)
    assert (loaded.class_names, loaded.spec) == (["b", "a", "c"], spec)
    assert pickle.loads(pickle.dumps(loaded.preprocessor)).transform(RED)[0, 0].tolist() == [51, 0, 0]


def test_a_transforms_record_follows_what_it_does_and_not_where_it_is(factory, tmp_path):
    def record(folder, scale):
        lines = ["class Scale:", f"    def __call__(self, im): return numpy.array(im) / {scale}"]
        spec = factory(*lines, f"return {NET}, Scale()", folder=tmp_path / folder)
        return json.dumps(load_model(spec).preprocessor.record)

    assert record("a", 255) == record("b", 255) != record("c", 128)


def test_a_tokenizer_function(factory):
    loaded = load_model(factory("return nn.EmbeddingBag(9, 2), lambda texts: [[len(text)] for text in texts]"))
    in_a_worker = pickle.loads(pickle.dumps(loaded.preprocessor))
    assert_close(in_a_worker.prepare(["ab", "c"]).kwargs, {"input": torch.tensor([[2], [1]])})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("3", "returned int"),
        (f"{NET}, ['a', 'b']", "returned Sequential, list"),
        (f"{NET}, lambda image: image", "returned Image"),
        (f"{NET}, lambda image: torch.rand(3)", "is random"),
    ],
)
def test_what_a_factory_must_not_return(factory, result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_model(factory(f"return {result}"))


def test_an_object_of_another_library_is_refused_by_its_library():
    with pytest.raises(TypeError, match=r"MLPClassifier only.*a LogisticRegression.*predict_proba.*docs/recipes\.md"):
        load_model(make_pipeline(LogisticRegression()))


def test_a_preprocessor_describes_itself():
    description = load_model(nn.Conv2d(1, 2, 1)).preprocessor.description
    assert description == "images are left at their own size, made grey, divided by 255, not normalised"


def test_class_names_must_have_an_order():
    model = nn.Linear(2, 2)
    model.class_names = {"dog": 1, "cat": 0}
    with pytest.raises(TypeError, match="in the logits' order"):
        load_model(model)


def test_repeated_and_placeholder_names():
    assert own_names(["a", "b", "a"]) == (["a (0)", "b", "a (2)"], [["a"], ["b"], ["a"]])
    assert own_names(["LABEL_0", "LABEL_1"]) == (None, None)


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


SAVES = {
    "plain": torch.save,
    "safetensors": safetensors.torch.save_file,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "script": lambda state, path: torch.save({"model": state, "args": argparse.Namespace(lr=1), "epoch": 3}, path),
    "tutorial": lambda state, path: torch.save({"model_state_dict": state, "loss": torch.tensor(1.0)}, path),
    "lightning": lambda state, path: torch.save({"state_dict": prefixed("model.")(state)}, path),
    "wrapped": lambda state, path: torch.save(prefixed("module._orig_mod.")(state), path),
}


@pytest.mark.parametrize("form", SAVES)
def test_checkpoints_as_people_save_them(factory, tmp_path, form):
    spec = factory(f"return {NET}")
    state = load_model(spec).module.state_dict()
    SAVES[form](state, tmp_path / "weights")
    assert_close(load_model(spec, tmp_path / "weights").module.state_dict(), state)


def test_a_prefix_that_the_model_has_stays_and_tied_weights_are_stored_once(factory, tmp_path):
    spec = factory("tied = nn.Linear(2, 2, bias=False)", "return nn.ModuleDict({'model': nn.Sequential(tied, tied)})")
    torch.save({"model.model.0.weight": torch.eye(2)}, tmp_path / "w.pt")
    assert_close(load_model(spec, tmp_path / "w.pt").module.model[1].weight, torch.eye(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: {k: v for k, v in net.state_dict().items() if k != "3.bias"}, "lacks '3.bias'"),
        (lambda net: {**net.state_dict(), "4.weight": torch.ones(1)}, "no place for '4.weight'"),
        (lambda net: {**net.state_dict(), "3.bias": torch.ones(5)}, r"3.bias is \(5,\), not \(3,\)"),
        (lambda net: {"epoch": 3}, "the keys 'epoch'"),
        (lambda net: net, r"pickled model.*model.state_dict\(\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(factory, tmp_path, change, message):
    spec = factory(f"return {NET}")
    torch.save(change(load_model(spec).module), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        load_model(spec, tmp_path / "w.pt")


@pytest.mark.parametrize("form", ["plain", "safetensors"])
@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_checkpoint(factory, tmp_path, form, length):
    path = tmp_path / "weights"
    SAVES[form]({"weight": torch.ones(99)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged"):
        load_model(factory(f"return {NET}"), path)


def test_weights_are_never_ignored(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.pt"):
        load_model("timm:resnet18", tmp_path / "absent.pt")
    with pytest.raises(ValueError, match="given by name"):
        load_model(nn.Linear(2, 2), tmp_path / "w.pt")
