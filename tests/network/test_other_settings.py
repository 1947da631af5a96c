"""The same weights in a model of token ids, with a setting that no weight shows."""

import pytest
import torch
from torch import nn

from extract import Extractor, extract_activations
from skprobe import CalibratedModel, TemperatureCalibrator, export
from skprobe.network.identity import cache_key
from skprobe.serving.onnx_file import save_onnx
from tests.network.test_other_architecture import complaints

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
LABELS = torch.arange(30) % 3


class Settings:
    def __init__(self):
        self.scale = 1.0


class Switched(nn.Module):
    """A network with two heads, of which a list names the active one. It takes its mask through `**kwargs`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 8)
        self.body = nn.Linear(8, 8)
        self.heads = nn.ModuleDict({"a": nn.Linear(8, 3), "b": nn.Linear(8, 3)})
        self.active = ["a"]
        self.scaling = {"a": 1.0, "b": 1.0}
        self.config = Settings()

    def forward(self, input_ids, **kwargs):
        mask = kwargs["attention_mask"][:, : input_ids.shape[1], None]
        pooled = (self.body(self.embedding(input_ids)) * mask).sum(1) / mask.sum(1)
        name = self.active[0]
        return self.heads[name](pooled) * self.scaling[name] * self.config.scale


CHANGES = {
    "list": lambda model: model.active.insert(0, "b"),
    "dict": lambda model: model.scaling.update(a=2.0),
    "object": lambda model: setattr(model.config, "scale", 2.0),
}


def tokens(length):
    ids = torch.randint(20, (30, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def rows_of(model, length, **options):
    return extract_activations(model, (tokens(length), None), blocks=["body"], **options)[0]


@pytest.fixture(scope="module")
def calibrator():
    return TemperatureCalibrator().fit(rows_of(Switched(), 5), LABELS)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_announced_at_any_length(change, calibrator):
    model = Switched()
    key = cache_key({"model": model})
    assert not complaints(lambda: CalibratedModel(model, calibrator))
    assert not complaints(lambda: rows_of(model, 11, like=calibrator))
    assert cache_key({"model": model}) == key

    CHANGES[change](model)
    assert complaints(lambda: CalibratedModel(model, calibrator))
    assert complaints(lambda: rows_of(model, 11, like=calibrator))
    assert cache_key({"model": model}) != key


def test_a_fitted_extractor_follows_the_change():
    model = Switched()
    extractor = Extractor(model, blocks=["body"]).fit(tokens(5))
    extractor.transform(tokens(5))
    CHANGES["list"](model)
    torch.testing.assert_close(torch.tensor(extractor.transform(tokens(5)).logits), model(**tokens(5)))


def test_an_input_that_kwargs_takes_is_exported(calibrator, tmp_path):
    report = export(Switched(), calibrator, tmp_path / "model.pt2")
    assert [described.shape for described in report.inputs] == [("batch", "length")] * 2


def test_a_failed_conversion_names_its_cause_and_a_fix(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        raise torch.onnx.OnnxExporterError("Create an issue.") from NotImplementedError("No such operator")

    monkeypatch.setattr(torch.onnx, "export", fail)
    program = torch.export.export(nn.Identity(), (torch.ones(2),))
    with pytest.raises(ValueError, match=r"to ONNX \(No such operator\).* in \.pt2"):
        save_onnx(program, [], {}, tmp_path / "model.onnx")
