"""Quantized, sparse and reparametrised weights, and packed sequences."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import skprobe
from extract import Extractor, extract_activations
from skprobe.messages import CalibrationWarning
from skprobe.network.identity import fingerprint, has_fingerprint
from tests.synthetic import with_provenance

# The models are untrained, and torch calls several of these ways to store weights deprecated or experimental.
pytestmark = pytest.mark.filterwarnings(
    "ignore::skprobe.messages.CalibrationWarning", "ignore:(?s).*(deprecated|beta state|reduce_range)"
)

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 3


def mlp(seed):
    """Only the first layer's weights depend on the seed."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3))
    model[0].weight.data = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    return model


def extracted(model, inputs=ROWS, **options):
    return extract_activations(model, (inputs, LABELS), progress=False, device="cpu", dtype="float32", **options)[0]


def static(model):
    model = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(model)
    observed(ROWS)
    return quantization.convert(observed)


def sparse(model):
    model[0].weight = nn.Parameter(model[0].weight.detach().to_sparse_csr())
    return model


def on_first_layer(change):
    return lambda model: nn.Sequential(change(model[0]), *model[1:])


LAYOUTS = {
    "int8": quantization.quantize_dynamic,
    "float16": lambda model: quantization.quantize_dynamic(model, dtype=torch.float16),
    "static": static,
    "sparse": sparse,
    "pruned": on_first_layer(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "weight_norm": on_first_layer(nn.utils.weight_norm),
    "parametrised": on_first_layer(parametrizations.weight_norm),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_has_its_blocks_and_is_told_from_another_model(layout):
    model, other = layout(mlp(1)), layout(mlp(2))
    X = extracted(model)
    assert list(X.schema.block_sizes.values()) == [8, 6]
    with torch.no_grad():
        assert_allclose(X.logits, model(ROWS), atol=1e-5)
        last = model[: int(X.block_names[1]) + 1](ROWS).dequantize()
    assert_allclose(X.block(X.block_names[1]), last, atol=1e-5)
    assert_allclose(Extractor(model).transform(ROWS).logits, X.logits, atol=1e-5)
    calibrator = skprobe.TemperatureCalibrator().fit(X, LABELS)
    served = skprobe.CalibratedModel(layout(mlp(1)), calibrator)
    assert_allclose(served(ROWS).softmax(1).detach(), calibrator.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match="other weights"):
        skprobe.CalibratedModel(other, calibrator)


class WithState(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state


@pytest.mark.parametrize(
    "build",
    [
        lambda: quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 3))),
        lambda: WithState({"table": [torch.randn(2)]}),
        lambda: WithState({"scale": torch.rand(1).item()}),
        lambda: WithState(torch.randn(2).numpy()),
    ],
)
def test_weights_outside_plain_tensors_are_in_the_fingerprint(build):
    model = build()
    assert fingerprint(model) == fingerprint(copy.deepcopy(model)) != fingerprint(build())


def test_fingerprints_of_the_first_release_hold():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    nn.init.eye_(model[0].weight)
    nn.init.ones_(model[0].bias)
    assert fingerprint(model) == "2f5cb024b27c0cbce642179dd38827c6"
    assert has_fingerprint(quantization.quantize_dynamic(model), "94bc0eee73af7b91d16f58de66e39f42")


def with_extra_state(seed):
    model = mlp(1)
    model[1].add_module("extra", WithState({"scale": seed}))
    return model


@pytest.mark.parametrize("build", [lambda seed: quantization.quantize_dynamic(mlp(seed)), with_extra_state])
def test_a_fit_of_the_first_release_takes_new_rows_of_its_model_and_new_fits_tell_models_apart(build, tmp_path):
    X = extracted(build(1))
    new = skprobe.TemperatureCalibrator().fit(X, LABELS)
    old = copy.deepcopy(new)
    old.schema_ = with_provenance(X.schema, fingerprint=X.schema.provenance.plain_fingerprint, plain_fingerprint=None)
    assert old.schema_.provenance.fingerprint != X.schema.provenance.fingerprint
    skprobe.save(old, tmp_path / "old.h5")
    assert_allclose(old.predict_proba(extracted(build(1), like=tmp_path / "old.h5")), new.predict_proba(X))
    assert_allclose(Extractor(build(1), like=old).transform(ROWS).logits, X.logits, atol=1e-5)
    X.schema.check(old.schema_)
    with pytest.raises(ValueError, match="other network weights"):
        new.predict_proba(extracted(build(2)))
    with pytest.raises(ValueError, match="other weights"):
        extracted(build(2), like=new)
    with pytest.raises(ValueError, match="other weights"):
        extracted(mlp(2), like=old)


class Recurrent(nn.Module):
    def __init__(self, kind, sorts=False):
        super().__init__()
        torch.manual_seed(0)
        self.sorts = sorts
        self.embedding = nn.Embedding(9, 4)
        self.rnn = kind(4, 5, bidirectional=True)
        self.hidden = nn.Linear(10, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, ids):
        if self.sorts:
            order = (ids != 0).sum(1).argsort(descending=True)
            ids = ids[order]
        packed = pack_padded_sequence(self.embedding(ids), (ids != 0).sum(1), True, enforce_sorted=self.sorts)
        states = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0][:, 0]
        return self.head(self.hidden(states[order.argsort()] if self.sorts else states).relu())


LENGTHS = torch.tensor([2, 5, 1, 3, 5, 4] * 2)
IDS = torch.randint(1, 9, (12, 6), generator=torch.Generator().manual_seed(0)) * (torch.arange(6) < LENGTHS[:, None])


@pytest.mark.parametrize("blocks", ["auto", ["rnn"]])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_packed_block_is_each_rows_own_mean(kind, blocks):
    model = Recurrent(kind).requires_grad_(False)
    alone = [model.rnn(model.embedding(row[row != 0]))[0].mean(0) for row in IDS]
    assert_allclose(extracted(model, IDS, blocks=blocks, batch_size=5).block("rnn"), torch.stack(alone), atol=1e-6)


def test_rows_that_the_model_sorts_itself_are_never_mixed_up():
    model = Recurrent(nn.GRU, sorts=True)
    with pytest.raises(ValueError, match="sorts a batch's rows.*enforce_sorted=False"):
        extracted(model, IDS, blocks=["rnn"])
    with pytest.warns(CalibrationWarning, match="'rnn' would go to other rows"):
        X = extracted(model, IDS)
    assert list(X.block_names) == ["hidden"]
    assert_allclose(X.block("hidden"), extracted(Recurrent(nn.GRU), IDS).block("hidden"), atol=1e-6)
