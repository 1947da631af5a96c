"""The user's model is never changed, whatever wraps or quantizes it."""

import collections
import logging
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from extract import Extractor, extract_activations
from skprobe import CalibratedModel, ProbeScalingCalibrator, TemperatureCalibrator, calibrated_pipeline
from skprobe.network import duplicating
from skprobe.network.copies import Snapshot, working_copy
from skprobe.network.identity import fingerprint, structure
from skprobe.network.loading import LoadedModel
from skprobe.network.placement import choose_device
from skprobe.serving.export import export_verified

pytestmark = [
    pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning"),  # The networks are untrained.
    pytest.mark.filterwarnings("error:Running a copy"),
    pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)"),
]

INPUTS = torch.randn(60, 8, generator=torch.Generator().manual_seed(1))
LABELS = np.arange(60) % 3


def mlp(layer=nn.Linear):
    torch.manual_seed(0)
    return nn.Sequential(layer(8, 8), nn.ReLU(), layer(8, 8), nn.ReLU(), nn.Linear(8, 3))


def extracted(model, **options):
    return extract_activations(model, (INPUTS, LABELS), dtype="float32", progress=False, **options)


class PackedWeight(nn.Parameter):
    """Whole numbers with a state that says how to read them, like a weight of bitsandbytes."""


class Repacking(nn.Linear):
    """A quantized layer that changes the layout of its weight in its first call, as bitsandbytes does on a CPU."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.weight = PackedWeight((self.weight.detach() * 100).to(torch.int8), requires_grad=False)
        self.weight.quant_state = types.SimpleNamespace(scale=torch.tensor(0.01), is_transposed=False, module=self)

    def forward(self, x):
        state = self.weight.quant_state
        if not state.is_transposed:
            self.weight.data = self.weight.data.T.contiguous()
            state.scale = state.scale.bfloat16().float()
            state.is_transposed = True
        return (x[:, :, None] * self.weight.data).sum(1) * state.scale + self.bias

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        state = self.weight.quant_state
        if state.is_transposed:
            self.weight.data = self.weight.data.T.contiguous()
            state.is_transposed = False
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.scale"] = state.scale


class Merging(nn.Linear):
    """A layer that adds its adapter to its weight on entering eval mode, as those of loralib do."""

    is_merged = False

    def train(self, mode=True):
        if not mode and not self.is_merged:
            self.weight.data += 0.1
            self.is_merged = True
        return super().train(mode)


class Rescaling(nn.Linear):
    """A layer that rescales its weight in its first call, as those of RWKV do."""

    is_rescaled = False

    def forward(self, x):
        if not self.is_rescaled:
            self.weight.data.div_(2)
            self.is_rescaled = True
        return super().forward(x)


class Tally:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Remembering(nn.Linear):
    """A layer that keeps something of each call, in every kind of attribute."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.tensor, self.array, self.tally = torch.zeros(1), np.zeros(1), Tally()
        self.recent, self.by_size = collections.deque(maxlen=2), collections.defaultdict(list)
        self.generator, self.top = torch.Generator().manual_seed(0), torch.ones(2).max(0)
        self.logger, self.lock = logging.getLogger(__name__), threading.Lock()

    def forward(self, x):
        with self.lock:
            self.tensor += 1
            self.array += 1
            self.tally.count += 1
            self.recent.append(x)
            self.by_size[len(x)].append(torch.rand(1, generator=self.generator))
        return super().forward(x)


def with_closure():
    model = mlp()
    forward = model.forward
    model.forward = lambda x: forward(x / 2)
    return model


def lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(3))
    model.load_state_dict(mlp().state_dict())
    return model


def reparametrized():
    model = mlp()
    nn.utils.weight_norm(model[0])
    parametrizations.spectral_norm(model[2])
    prune.l1_unstructured(model[4], "weight", 0.3)
    return model


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


def dispatched(folder=None):
    """Return a model with accelerate's hooks. If a folder is given, its first and last layers are kept there."""
    device_map = dict.fromkeys("01234", "cpu")
    if folder is not None:
        device_map |= {"0": "disk", "4": "disk"}
    accelerate = pytest.importorskip("accelerate")
    return accelerate.dispatch_model(mlp(), device_map, "cpu", offload_dir=folder, force_hooks=True)


MODELS = {
    "repacking": lambda: mlp(Repacking),
    "merging": lambda: mlp(Merging),
    "rescaling": lambda: mlp(Rescaling),
    "closure": with_closure,
    "lazy": lazy,
    "reparametrized": reparametrized,
    "tied": tied,
    "hooks": dispatched,
    "torch.ao": lambda: torch.ao.quantization.quantize_dynamic(mlp(), dtype=torch.float16),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_extracted_and_served_and_stays_as_it_was(kind):
    model = MODELS[kind]()
    snapshot = Snapshot(model)
    X, y = extracted(model)
    calibrator = ProbeScalingCalibrator().fit(X, y)
    served = CalibratedModel(model, calibrator)(INPUTS).softmax(1)
    transformed = Extractor(model).fit(INPUTS, LABELS).transform(INPUTS)
    snapshot.warn_if_changed()

    expected = MODELS[kind]().eval()(INPUTS).detach()
    assert X.block_names == ["1", "3"]
    assert_allclose(X.logits, expected, atol=1e-6)
    assert_allclose(transformed.logits, expected, atol=1e-6)
    assert_allclose(served, calibrator.predict_proba(X), atol=1e-5)
    assert_close(model.eval()(INPUTS), expected)


@pytest.mark.parametrize("weights", ["copied", "shared"])
def test_what_a_call_remembers_stays_in_the_copy(weights):
    layer = Remembering(8, 3)
    random_state = layer.generator.get_state()
    duplicate = working_copy(layer, weights)
    for _ in range(3):
        duplicate(INPUTS)
    assert (duplicate.tensor, duplicate.array, duplicate.tally.count, len(duplicate.recent)) == (3, 3, 3, 2)
    assert (layer.tensor, layer.array, layer.tally.count, len(layer.recent), layer.by_size) == (0, 0, 0, 0, {})
    assert torch.equal(layer.generator.get_state(), random_state)
    assert duplicate.logger is layer.logger


def test_a_quantizers_state_belongs_to_the_copy_even_where_weights_are_shared():
    layer = Repacking(8, 8)
    duplicate = working_copy(layer, "shared")
    assert duplicate.weight.data_ptr() == layer.weight.data_ptr()
    assert duplicate.weight.quant_state.module is duplicate
    assert_close(duplicate(INPUTS), layer(INPUTS))


def test_a_quantized_model_is_the_same_model_after_it_has_run():
    model = mlp(Repacking)
    X, _ = extracted(model)
    model(INPUTS)
    snapshot = Snapshot(model)
    assert_allclose(Extractor(model, like=X).fit(INPUTS, LABELS).transform(INPUTS).logits, X.logits, atol=1e-6)
    snapshot.warn_if_changed()


def test_tensors_that_shared_their_memory_still_do():
    model = tied()
    model.first_row = model[0].weight.detach()[0]
    duplicate = working_copy(model)
    duplicate.first_row.zero_()
    assert not duplicate[2].weight[0].any()
    assert model[2].weight[0].all()


def test_a_function_that_reads_the_model_from_a_global_gets_the_copy():
    model = mlp()
    model.forward = eval("lambda x: model[4](model[0](x))", {"model": model})
    assert_allclose(extracted(model)[0].logits, model(INPUTS).detach(), atol=1e-6)


def test_moving_the_copy_of_a_dispatched_model_leaves_the_original():
    model = dispatched()
    duplicate = working_copy(model)
    duplicate.to(torch.float64)
    assert (model[0].weight.dtype, duplicate[0].weight.dtype) == (torch.float32, torch.float64)


def test_a_model_with_layers_on_disk_is_the_same_model(tmp_path):
    model = dispatched(tmp_path)
    X, y = extracted(model)
    expected, _ = extracted(mlp(), like=X)
    assert_allclose(X.logits, expected.logits, atol=1e-6)
    assert fingerprint(model) == fingerprint(mlp())
    calibrator = ProbeScalingCalibrator().fit(X, y)
    assert_allclose(CalibratedModel(model, calibrator)(INPUTS).softmax(1), calibrator.predict_proba(X), atol=1e-5)
    kept, _ = extract_activations(model, (INPUTS, None), keep_classes=[0, 2], progress=False)
    assert_allclose(kept.logits, X.logits[:, [0, 2]], atol=1e-6)
    with pytest.raises(ValueError, match="offloaded the model's weights '0.weight'.* cannot be exported"):
        export_verified(calibrator, LoadedModel(model), tmp_path / "model.pt2")
    assert model[0].weight.is_meta


@pytest.mark.slow
def test_a_pipeline_serves_a_model_with_layers_on_disk(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    hf = pytest.importorskip("tests.hugging_face")
    texts = hf.texts(30)
    model = accelerate.disk_offload(hf.bert(), tmp_path, "cpu")
    X, y = extract_activations(model, (texts, np.arange(30) % 2), tokenizer=hf.tokenizer(), progress=False)
    calibrator = ProbeScalingCalibrator().fit(X, y)
    results = calibrated_pipeline(model, calibrator, tokenizer=hf.tokenizer())(texts[:3])
    assert_allclose([result["score"] for result in results], calibrator.predict_proba(X)[:3].max(1), atol=1e-3)


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr("skprobe.network.placement.resolve_device", lambda device: torch.device("cuda", 0))


@pytest.mark.parametrize("kind", ["repacking", "hooks", "torch.ao"])
def test_auto_follows_a_model_that_places_itself(kind, one_gpu):
    assert choose_device(mlp(), "auto").type == "cuda"
    assert extracted(MODELS[kind](), device="auto")[0].logits.shape == (60, 3)


@pytest.mark.parametrize(("kind", "cause"), [("hooks", "accelerate"), ("torch.ao", "torch.ao")])
def test_a_model_that_cannot_move_is_refused_by_name(kind, cause, one_gpu):
    with pytest.raises(ValueError, match=f"{cause}.* cannot be moved to cuda:0. Drop device="):
        choose_device(MODELS[kind](), "cuda")


@pytest.mark.slow
def test_a_program_of_torch_export_gives_its_logits():
    program = torch.export.export(mlp(), (INPUTS,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    X, y = extracted(program.module())
    assert_allclose(X.logits, mlp()(INPUTS).detach(), atol=1e-6)
    calibrator = TemperatureCalibrator().fit(X, y)
    served = CalibratedModel(program.module(), calibrator)
    assert_allclose(served(INPUTS).softmax(1), calibrator.predict_proba(X), atol=1e-5)


def test_a_traced_model_has_the_structure_that_earlier_versions_saw():
    traced = torch.fx.symbolic_trace(mlp())
    assert structure(working_copy(traced)) == [" GraphModule ", *structure(mlp())[1:]]


def test_weights_without_values_are_refused():
    with pytest.raises(ValueError, match="lazy layers with no weights yet: 'weight'"):
        working_copy(nn.LazyLinear(3))
    with pytest.raises(ValueError, match="'0.weight'.* on the meta device"):
        working_copy(mlp().to("meta"))


def test_a_write_to_the_weights_of_a_large_model_is_reported(monkeypatch):
    monkeypatch.setattr(duplicating, "_LARGE_MODEL_BYTES", 0)
    extracted(mlp())
    with pytest.warns(UserWarning, match="changed the model itself, in '0.weight', '2.weight'"):
        extracted(mlp(Rescaling))


def test_a_change_through_a_hook_is_reported():
    class Counter:
        def __init__(self, model):
            self.model = model

        def __call__(self, *arguments):
            self.model.n_calls += 1

    model = mlp()
    model.n_calls = 0
    model[0].register_forward_hook(Counter(model))
    with warnings.catch_warnings(record=True, action="always") as caught:
        extracted(model)
    assert any("changed the model itself, in 'n_calls'" in str(warning.message) for warning in caught)
