"""Blocks are found behind steps that a trace cannot follow, and where a row's parts are folded into the batch."""

import warnings

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import skprobe
from extract import extract_activations
from skprobe.network.inputs import Inputs
from skprobe.network.plan import make_plan


def scripted():
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return torch.jit.script(nn.Tanh())


def without_gradients(x):
    with torch.no_grad():
        return x.detach().abs()


GAPS = {
    "stft": lambda: lambda x: torch.stft(x.flatten(1), 6, 4, window=torch.ones(6), return_complex=True).abs(),
    "fft": lambda: lambda x: torch.view_as_real(torch.fft.rfft(x)).flatten(2),
    "numpy": lambda: lambda x: torch.from_numpy(x.numpy() ** 2),
    "integers": lambda: lambda x: (4 * x).long().float(),
    "no_grad": lambda: without_gradients,
    "TorchScript": scripted,
}


class WithGap(nn.Module):
    def __init__(self, gap, position):
        super().__init__()
        self.gap = gap
        self.position = position
        self.stages = nn.ModuleList(nn.Sequential(nn.Conv1d(4, 4, 3), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for position, stage in enumerate(self.stages):
            x = stage(self.gap(x) if position == self.position else x)
        return self.head(x.mean(2)).softmax(dim=1)


@pytest.mark.filterwarnings("error::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("gap", GAPS)
def test_layers_are_found_on_both_sides_of_a_gap(gap, position):
    torch.manual_seed(0)
    X, _ = extract_activations(WithGap(GAPS[gap](), position), torch.randn(6, 4, 16), progress=False)
    assert list(X.block_names) == ["stages.0", "stages.1"]
    assert X.schema.provenance.logits_block == "head"


class Video(nn.Module):
    def __init__(self, is_by_row):
        super().__init__()
        self.is_by_row = is_by_row
        self.frame = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def forward(self, clips):
        axis = int(self.is_by_row)
        frames = clips.movedim(1, axis)
        logits = self.head(self.frame(frames.flatten(0, 1)).mean((2, 3)))
        return logits.unflatten(0, frames.shape[:2]).mean(axis)


@pytest.mark.filterwarnings("error::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("blocks", ["auto", ["frame"]])
@pytest.mark.parametrize("is_by_row", [True, False])
def test_a_folded_block_is_the_mean_of_each_rows_own_parts(is_by_row, blocks):
    torch.manual_seed(0)
    model, clips = Video(is_by_row), torch.randn(10, 3, 3, 4, 4)
    X, _ = extract_activations(model, clips, blocks=blocks, batch_size=4, dtype="float32", progress=False)
    expected = torch.stack([model.frame(clip).mean(0).flatten() for clip in clips])
    assert_allclose(X.block("frame"), expected.detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_a_folded_block_is_served_and_exported(tmp_path):
    torch.manual_seed(0)
    model, clips = Video(True), torch.randn(120, 3, 3, 4, 4)
    labels = torch.arange(120) % 2
    clips[:, :, :, 0] += labels[:, None, None, None]
    X, y = extract_activations(model, (clips, labels), dtype="float32", progress=False)
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, y)
    assert calibrator.weights_[0] > 0
    skprobe.export(model, calibrator, tmp_path / "video.pt2")
    for served in (skprobe.CalibratedModel(model, calibrator), torch.export.load(tmp_path / "video.pt2").module()):
        assert_allclose(served(clips[:5]).softmax(1).detach(), calibrator.predict_proba(X)[:5], atol=1e-4)


def test_the_plan_of_version_0_2_can_be_repeated_for_its_caches():
    for model, x in [(WithGap(GAPS["fft"](), 0), torch.randn(2, 4, 16)), (Video(True), torch.randn(2, 3, 3, 4, 4))]:
        assert make_plan(model, Inputs((x,)), "auto", 64).taps
        assert not make_plan(model, Inputs((x,)), "auto", 64, as_version_0_2=True).taps
