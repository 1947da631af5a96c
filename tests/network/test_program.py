"""A .pt2 file runs on any device, and holds no path of the computer that wrote it."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch._subclasses import FakeTensorMode

import skprobe
from extract import extract_activations
from skprobe import DecisionPolicy, LinearProbes, ProbeScalingCalibrator
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.network.loading import load_model
from skprobe.serving.export import export_verified
from skprobe.serving.model import named_outputs
from skprobe.serving.program import save_program
from tests.synthetic import images, trained_cnn

OTHER_DEVICE = "cuda" if torch.backends.cuda.is_built() else "meta"


def assert_portable(path, device=OTHER_DEVICE, **inputs):
    """Run the file on another device with fake tensors, which refuse to mix two devices as real tensors do."""
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for module in (skprobe, torch):
        assert str(Path(module.__file__).parents[1]).encode() not in content
    program = torch.export.load(path)
    for module in program.graph_module.modules():
        assert not [node for node in module.graph.nodes if "device(" in str((node.args, node.kwargs))]
    module = program.module()
    with FakeTensorMode(allow_non_fake_inputs=True):

        def moved(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

        state = {name: moved(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        args = [moved(inputs.pop("input"))] if "input" in inputs else []
        outputs = torch.func.functional_call(module, state, tuple(args), {k: moved(v) for k, v in inputs.items()})
    assert {output.device.type for output in named_outputs(outputs).values()} == {device}


class Making(nn.Module):
    """A module that makes tensors on its input's device in each of the usual ways."""

    def forward(self, x):
        n_rows, width = x.shape
        there = {"device": x.device}
        with torch.no_grad():
            x = x + torch.arange(width, **there)
        x = x + torch.arange(2, n_rows + 2, **there)[:, None]
        x = x + torch.arange(width).to(x.device) + torch.ones(width).type_as(x) + x.new_tensor([1.0, 2.0, 3.0])
        x = x + torch.arange(0, 2 * width, 2, **there) + torch.linspace(0, 1, width, **there)
        x = x + torch.zeros(n_rows, 1, **there) + torch.ones(width, **there) + torch.full((1,), 0.5, **there)
        x = x + torch.tensor([1.0, 2.0, 3.0], **there) + torch.ones_like(x, **there) + x.to(x.device, torch.float64)
        return torch.where(x > 20, x, 0.0).to(x.device).float() @ torch.eye(width, **there)


def test_every_way_of_making_a_tensor(tmp_path):
    x = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    program = torch.export.export(Making(), (x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=False)
    save_program(program, {}, tmp_path / "model.pt2")
    assert_allclose(torch.export.load(tmp_path / "model.pt2").module()(x), Making()(x))
    assert_portable(tmp_path / "model.pt2", "meta", input=x)  # An older torch computes fake constants for real.


@pytest.mark.slow
def test_an_image_model_with_a_policy_and_mc_dropout(tmp_path):
    model = trained_cnn(0.2)
    inputs, labels = images(400)
    X, y = extract_activations(model, (inputs, labels), max_features=20, mc_dropout=2, classes=["x", "y", "z"])
    calibrator = make_calibrator("memory").set_params(alpha=0.01, keep_top=True)
    policy = DecisionPolicy(calibrator, coverage=0.9, max_error=0.3).fit(X, y)
    path = tmp_path / "model.pt2"
    export_verified(policy, load_model(model), path)
    rows = torch.from_numpy(inputs[:5])
    assert_portable(path, input=rows)

    metadata = {"class_names": ""}
    outputs = torch.export.load(path, extra_files=metadata).module()(rows)
    assert list(outputs) == ["logits", "accept", "prediction_set", "familiarity"]
    assert json.loads(metadata["class_names"]) == ["x", "y", "z"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["isotonic", "platt"])
def test_a_baseline_that_makes_tensors_or_needs_float64(method, tmp_path):
    model = trained_cnn()
    inputs, labels = images(200)
    calibrator = make_calibrator(method).fit(*extract_activations(model, (inputs, labels), max_features=20))
    export_verified(calibrator, load_model(model), tmp_path / "model.pt2")
    assert_portable(tmp_path / "model.pt2", input=torch.from_numpy(inputs[:5]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The network is untrained.
@pytest.mark.parametrize("kind", ["llama"])
def test_a_text_model(tmp_path, kind):
    from tests.language_models import classifier

    model = classifier(kind, num_hidden_layers=1)
    ids = np.random.default_rng(0).integers(10, 50, (120, 9))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    X, y = extract_activations(model, (inputs, ids[:, 0] % 2), progress=False)
    calibrator = ProbeScalingCalibrator(probes=LinearProbes(), alpha=0.0, solver="sgd").fit(X, y)
    export_verified(calibrator, load_model(model), tmp_path / "model.pt2")
    assert_portable(tmp_path / "model.pt2", **{name: torch.from_numpy(values[:4]) for name, values in inputs.items()})
