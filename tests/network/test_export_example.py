"""What is served is what was fitted: made-up inputs, real examples, free axes, narrow steps and large files."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import skprobe
from extract import extract_activations
from extract.example import read_example
from skprobe.calibrators import one_vs_rest
from skprobe.cli import app
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.serving import onnx_file
from skprobe.serving.made_up import made_up_batches
from skprobe.serving.metadata import export_metadata
from tests import hugging_face as hf
from tests.exported import run_exported

# The networks here are untrained, which extraction and fitting warn about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


class Categories(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.size, self.out = nn.Embedding(4, 3), nn.Embedding(2, 2), nn.Linear(5, 2)

    def forward(self, x):
        return self.out(torch.cat([self.colour(x[:, 0].long()), self.size(x[:, 1].long())], 1).tanh())


class Clips(nn.Module):
    def __init__(self, unrolled=False):
        super().__init__()
        self.filters, self.out, self.unrolled = nn.Conv1d(1, 4, 3), nn.Linear(4, 2), unrolled

    def forward(self, x):
        steps = self.filters(x[:, None]).relu()
        if self.unrolled:  # A loop in Python is traced for one length.
            return self.out(sum(steps.unbind(2)) / steps.shape[2])
        return self.out(steps.mean(2))


class Recurrent(nn.Module):
    """It reads only the last 50 steps of a long clip."""

    def __init__(self):
        super().__init__()
        self.memory, self.out = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        if x.shape[1] > 50:
            x = x[:, -50:]
        return self.out(self.memory(x[..., None])[0].mean(1))


class Doubled(nn.Module):
    """The logits are twice the inputs, with no rounding."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        self.layer.weight.data = 2 * torch.eye(2)

    def forward(self, x):
        return self.layer(x)


def seeded(network, *args):
    torch.manual_seed(0)
    return network(*args).eval()


def categories(n_rows=64):
    random = np.random.default_rng(0)
    return random.integers([4, 2], size=(n_rows, 2)), np.arange(n_rows) % 2


def clips(lengths, batch_size=4):
    generator = torch.Generator().manual_seed(0)
    items = [(torch.randn(length, generator=generator), index % 2) for index, length in enumerate(lengths)]

    def collate(batch):
        return pad_sequence([clip for clip, _ in batch], batch_first=True), torch.tensor([y for _, y in batch])

    return DataLoader(items, batch_size, collate_fn=collate)


def fitted(model, data, out=None, **options):
    X, y = extract_activations(model, data, out, dtype="float32", device="cpu", progress=False, **options)
    calibrator = skprobe.TemperatureCalibrator().fit(X, y)
    calibrator.weights_[:] = 3  # Random labels may get the weight 0, and then any file would agree.
    return calibrator


def as_in_version_02(calibrator):
    provenance = replace(calibrator.schema_.provenance, input_ranges=None, tokenizer=None)
    calibrator.schema_ = replace(calibrator.schema_, provenance=provenance)
    return calibrator


def assert_served(path, model, calibrator, inputs):
    X, _ = extract_activations(model, (inputs, None), like=calibrator, dtype="float32", progress=False)
    assert_allclose(softmax(run_exported(path, inputs), axis=1), calibrator.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize(("dtype", "batch_size", "out"), [("int64", 64, None), ("float32", 3, "cache.h5")])
def test_made_up_inputs_stay_within_each_column(dtype, batch_size, out, tmp_path):
    model, (x, y) = seeded(Categories), categories()
    x = np.column_stack([x, 1000 + 7 * np.arange(64)]).astype(dtype)
    calibrator = fitted(model, (x, y), out and tmp_path / out, batch_size=batch_size)
    batches = made_up_batches(model, calibrator.schema_.provenance, with_other_lengths=True)
    made_up = torch.cat([batch.args[0] for batch in batches]).numpy()
    assert (made_up >= x.min(axis=0)).all()
    assert (made_up <= x.max(axis=0)).all()
    assert (made_up % 1 == 0).all()
    assert made_up[:, 0].max() == 3


@pytest.mark.parametrize(("n_distinct", "n_copies"), [(1, 1), (10, 1), (2, 40)])
def test_tiny_data_records_no_bounds(n_distinct, n_copies):
    x = np.tile(np.random.default_rng(0).normal(size=(n_distinct, 2)), (n_copies, 1))
    X, _ = extract_activations(Doubled(), (x, None), progress=False)
    assert X.schema.provenance.input_ranges == [{"shapes": [[2]]}]


def test_the_bounds_give_away_no_value():
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    x[7] = 1000
    (ranges,) = extract_activations(Doubled(), (x, None), progress=False)[0].schema.provenance.input_ranges
    assert max(ranges["high"]) < 3
    assert not np.isin(np.float32(ranges["low"] + ranges["high"]), x).any()


def test_an_older_calibrator_asks_for_an_example(tmp_path):
    model, (x, y), path = seeded(Categories), categories(), tmp_path / "net.pt2"
    calibrator = fitted(model, (x, y))
    assert "made-up rows" in str(skprobe.export(model, calibrator, path))
    skprobe.save(as_in_version_02(calibrator), tmp_path / "old.h5")
    with pytest.raises(ValueError, match="IndexError.*example="):
        skprobe.export(model, tmp_path / "old.h5", path)
    report = skprobe.export(model, tmp_path / "old.h5", path, example=x[:1])
    assert "input: int64 of shape (batch, 2); free axes: batch;" in str(report)
    assert_served(path, model, calibrator, x)


def test_the_command_takes_an_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from tests.network.test_export_example import Categories, seeded\ndef build(): return seeded(Categories)"
    )
    x, y = categories()
    np.savez("rows.npz", X=x, y=y)
    skprobe.save(as_in_version_02(fitted("net.py:build", "rows.npz")), "old.h5")
    command = ["export", "old.h5", "net.py:build", "-o", "net.pt2"]
    assert "--example" in CliRunner().invoke(app, command).output
    printed = CliRunner().invoke(app, [*command, "--example", "rows.npz"]).stdout
    assert "on the example\nInput input: int64 of shape (batch, 2); free axes: batch;" in printed


def test_an_example_has_any_form(tmp_path):
    model, (x, y) = seeded(Categories), categories(300)
    calibrator = fitted(model, (x, y))
    np.savez(tmp_path / "rows.npz", X=x, y=y)
    dataset = TensorDataset(torch.tensor(x), torch.tensor(y))
    unlabelled = TensorDataset(torch.tensor(x))
    for example in [x, (x, y), {"x": x}, ({"x": x}, None), dataset, DataLoader(unlabelled, 32), tmp_path / "rows.npz"]:
        batches = read_example(load_model(model), example, calibrator, allow_other_weights=False)
        rows = torch.cat([next(batch.tensors()) for batch in batches])
        assert rows.tolist() == [*x[:256].tolist(), *x[:4].tolist()]


def test_an_example_of_texts_gives_each_its_own_length_and_the_file_names_the_tokenizer(tmp_path):
    tokenizer = hf.tokenizer()
    tokenizer.name_or_path = "someone/tiny"
    model, texts = hf.bert(), ["good", "bad film", "a good good film", "a bad film"]
    calibrator = fitted(model, (texts, [0, 1, 0, 1]), tokenizer=tokenizer)
    (tmp_path / "texts.csv").write_text("text,note\n" + "".join(f"{text},1\n" for text in texts))
    loaded = load_model(model, tokenizer=tokenizer)
    batches = read_example(loaded, tmp_path / "texts.csv", calibrator, allow_other_weights=False)
    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    assert [batch.kwargs["input_ids"].shape[1] for batch in batches] == [max(lengths), *lengths]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    batches = read_example(load_model(model), tokens, calibrator, allow_other_weights=False)
    assert torch.equal(batches[0].kwargs["input_ids"], tokens["input_ids"])

    metadata = export_metadata([0, 1], calibrator.schema_.provenance, load_model(model))
    assert json.loads(metadata["tokenizer"]) == "someone/tiny"
    metadata = export_metadata([0, 1], as_in_version_02(calibrator).schema_.provenance, loaded)
    assert json.loads(metadata["tokenizer"]) == "someone/tiny"


def test_a_pt2_file_holds_no_row_of_the_example(tmp_path):
    model, x = Doubled(), np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    skprobe.export(model, fitted(model, (x, np.arange(20) % 2)), tmp_path / "net.pt2", example=x)
    with zipfile.ZipFile(tmp_path / "net.pt2") as archive:
        assert not any(x[0].tobytes() in archive.read(name) for name in archive.namelist())


@pytest.mark.slow
@pytest.mark.parametrize("varied_in", ["extraction", "example", "extraction but not the example"])
def test_a_length_that_varied_is_free(varied_in, tmp_path):
    model, path, varying = seeded(Clips), tmp_path / "net.pt2", clips([20] * 20 + [31, 12, 9, 14])
    calibrator = fitted(model, varying, tmp_path / "cache.h5")
    example = None if varied_in == "extraction" else clips([20, 20])
    if varied_in == "example":
        calibrator, example = as_in_version_02(calibrator), varying
    report = skprobe.export(model, calibrator, path, example=example)
    assert report.inputs[0].shape == ("batch", "length")
    assert_served(path, model, calibrator, np.ones((1, 77), np.float32))


@pytest.mark.slow
def test_a_length_that_the_model_fixes_is_said_plainly(tmp_path):
    model = seeded(Clips, True)
    calibrator = fitted(model, clips([5] * 4 + [6] * 4))
    with pytest.warns(CalibrationWarning, match=r"the file fixes the length: it takes only input \(batch, 5\)"):
        report = skprobe.export(model, calibrator, tmp_path / "net.pt2")
    assert report.inputs[0].shape == ("batch", 5)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt2"])
def test_an_lstm_has_a_free_length_and_a_branch_gives_a_limit(tmp_path, suffix):
    model, path = seeded(Recurrent), tmp_path / f"net{suffix}"
    calibrator = fitted(model, clips([5] * 4 + [6] * 4))
    report = skprobe.export(model, calibrator, path)
    assert report.limits == {"length": 50}, "If the length is fixed, mend skprobe.serving.tracing.recurrence_as_loops."
    assert "a length of at most 50" in str(report)
    assert_served(path, model, calibrator, np.ones((1, 33), np.float32))


def test_an_example_of_another_size_is_warned_of(tmp_path):
    model = seeded(Clips)
    with pytest.warns(CalibrationWarning, match=r"other shapes than the calibrated rows, which had the shape \(9,\)"):
        skprobe.export(model, fitted(model, clips([9] * 8)), tmp_path / "net.pt2", example=clips([12]))


def stepped_logits():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (2000, 2)).round(1).astype(np.float32)
    return logits, (random.random(2000) < softmax(logits, axis=1)[:, 1]).astype(int)


@pytest.mark.parametrize("method", ["IsotonicCalibrator", "SplineCalibrator", "PlattCalibrator"])
def test_rounding_a_logit_does_not_move_a_probability(method):
    logits, y = stepped_logits()
    calibrator = getattr(skprobe, method)().fit(logits, y)
    rounded_otherwise = np.nextafter(logits, np.float32([[np.inf, -np.inf]]))
    served = calibrator.head()({}, torch.tensor(rounded_otherwise)).softmax(dim=1)
    assert_allclose(served, calibrator.predict_proba(logits), atol=1e-4)


@pytest.mark.slow
def test_narrow_steps_of_an_older_fit_are_served_and_a_miss_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(one_vs_rest, "_with_ties_merged", lambda scores: scores)
    model, (logits, y), path = Doubled(), stepped_logits(), tmp_path / "net.onnx"
    calibrator = skprobe.IsotonicCalibrator().fit(*extract_activations(model, (logits / 2, y), progress=False))
    assert np.diff(calibrator.curves_[0][0]).min() < 1e-8
    skprobe.export(model, calibrator, path, example=logits / 2)
    assert_served(path, model, calibrator, logits / 2)

    monkeypatch.setattr("skprobe.network.head.shifted_exactly", skprobe.network.head.shifted)
    with pytest.raises(ValueError, match="steps between logits that differ only by rounding"):
        skprobe.export(model, calibrator, tmp_path / "net.pt2", example=logits / 2)


@pytest.mark.slow
def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_WEIGHT_BYTES", 1000)
    model, path = seeded(nn.Linear, 300, 2), tmp_path / "net.onnx"
    model, x = nn.Sequential(model), np.random.default_rng(0).normal(size=(20, 300)).astype(np.float32)
    calibrator = fitted(model, (x, np.arange(20) % 2))
    report = skprobe.export(model, calibrator, path)
    assert sorted(tmp_path.iterdir()) == list(report.files) == [path, tmp_path / "net.onnx.data"]
    assert report.files[tmp_path / "net.onnx.data"] >= 2400
    assert "net.onnx.data" in str(report)
    assert_served(path, model, calibrator, x)

    def refuse(*arguments):
        raise ValueError("It differs.")

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr("skprobe.serving.export.check_exported", refuse)
    with pytest.raises(ValueError, match="It differs"):
        skprobe.export(seeded(nn.Sequential, nn.Linear(300, 2)), calibrator, path, allow_other_weights=True, example=x)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
