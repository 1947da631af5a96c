import resource
import shutil
from collections import namedtuple

import h5py
import numpy as np
import pytest
import torch
from filelock import FileLock
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import TensorDataset

from extract import extract_activations
from extract.job import Job
from skprobe import load_cache
from tests.extraction.kills import kill_and_resume
from tests.synthetic import images, small_cnn, trained_cnn

X, Y = images(500)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.h5"


@pytest.fixture
def launched(monkeypatch):
    """The first row of every batch that goes through the network."""
    starts, launch = [], Job.launch
    monkeypatch.setattr(Job, "launch", lambda job, start, *rest: (starts.append(start), launch(job, start, *rest))[1])
    return starts


def interrupt(path, model, data, **options):
    """Run until Ctrl-C comes at row 300."""
    launch = Job.launch

    def stopping(job, start, *rest):
        if start >= 300:
            raise KeyboardInterrupt
        return launch(job, start, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "launch", stopping)
        with pytest.raises(KeyboardInterrupt):
            extract_activations(model, data, path, **options)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_cache(path)


def assert_as_unbroken(path, model, data, **options):
    found, expected = extract_activations(model, data, path, **options), extract_activations(model, data, **options)
    assert_array_equal(found[0].to_numpy(), expected[0].to_numpy())
    assert_array_equal(found[1], expected[1])
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def as_dataset(X, y):
    return TensorDataset(torch.tensor(X), torch.tensor(y))


@pytest.mark.slow
def test_kills_leave_no_wrong_cache(tmp_path):
    assert kill_and_resume(tmp_path, 2, n_rows=3001).total() == 2


@pytest.mark.parametrize("data", [(X, Y), as_dataset(X, Y)], ids=["arrays", "dataset"])
@pytest.mark.parametrize("options", [{"batch_size": 50}, {"batch_size": 50, "mc_dropout": 2}])
def test_an_interrupted_run_resumes(path, data, options, launched):
    interrupt(path, trained_cnn(0.2), data, **options)
    launched.clear()
    extract_activations(trained_cnn(0.2), data, path, **options)
    assert launched == [0, 250, 300, 350, 400, 450]  # A check of the first batch, then the rows not yet safe.
    assert_as_unbroken(path, trained_cnn(0.2), data, **options)


class Scaled(nn.Module):
    """Its behaviour changes with nothing to show in its weights or structure."""

    def __init__(self, factor):
        super().__init__()
        self.inner, self.factor = trained_cnn(), factor

    def forward(self, x):
        return self.inner(x * self.factor)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["weights", "code", "input", "label", "dataset", "option"])
def test_a_change_is_never_resumed_or_reused(path, change, finished):
    model, form, options = Scaled(1), as_dataset if change == "dataset" else lambda *pair: pair, {}
    (extract_activations(model, form(X, Y), path) if finished else interrupt(path, model, form(X, Y)))
    inputs, labels = X.copy(), Y.copy()
    if change == "weights":
        model.inner[4].bias.data[0] += 1e-4
    elif change == "code":
        model = Scaled(1.1)
    elif change == "label":
        labels[130] = (labels[130] + 1) % 3
    elif change == "option":
        options = {"dtype": "float32"}
    else:
        inputs[130] += 1
    if finished:
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="force=True"):
            extract_activations(model, form(inputs, labels), path, **options)
        assert path.read_bytes() == before
        extract_activations(model, form(inputs, labels), path, force=True, **options)
    assert_as_unbroken(path, model, form(inputs, labels), **options)


def test_a_finished_cache_is_left_alone(path, capsys):
    extract_activations(trained_cnn(), (X, Y), path)
    before = path.stat().st_mtime_ns
    extract_activations(trained_cnn(), (X, Y), path)
    assert "already finished" in capsys.readouterr().err
    assert path.stat().st_mtime_ns == before


def test_a_foreign_or_damaged_file_needs_force(path):
    extract_activations(trained_cnn(), (X, Y), path)
    with h5py.File(path, "r+") as file:
        file["blocks/0"][499, 0] += 1
    with pytest.raises(FileExistsError, match="force=True.*checksum"):
        extract_activations(trained_cnn(), (X, Y), path)
    path.write_text("my thesis")
    with pytest.raises(FileExistsError, match="force=True"):
        extract_activations(trained_cnn(), (X, Y), path)
    assert path.read_text() == "my thesis"


def test_the_old_cache_stands_until_the_new_one_is_whole(path, monkeypatch):
    old = extract_activations(trained_cnn(), (X[:100], Y[:100]), path)[0].to_numpy()
    with pytest.raises(ValueError, match="NaN"):
        extract_activations(trained_cnn(), (np.r_[X, X[:1] * np.nan], np.r_[Y, 0]), path, force=True)
    assert_array_equal(load_cache(path)[0].to_numpy(), old)


@pytest.mark.parametrize("damage", ["row", "truncation"])
def test_damage_to_an_unfinished_file_is_not_kept(path, damage):
    interrupt(path, trained_cnn(), (X, Y))
    partial = path.with_name("cache.h5.partial")
    if damage == "row":
        with h5py.File(partial, "r+") as file:
            file["blocks/1"][140] = 7
    else:
        partial.write_bytes(partial.read_bytes()[:5000])
    assert_as_unbroken(path, trained_cnn(), (X, Y))


def test_a_second_writer_is_turned_away(path):
    interrupt(path, trained_cnn(), (X, Y))
    before = path.with_name("cache.h5.partial").read_bytes()
    with FileLock(path.with_name(".cache.h5.lock")), pytest.raises(FileExistsError, match="Another process"):
        extract_activations(small_cnn(), (X, Y), path, force=True)
    assert path.with_name("cache.h5.partial").read_bytes() == before


def test_the_space_is_checked_and_reserved_first(path, launched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: namedtuple("Usage", "free")(1000))
        with pytest.raises(OSError, match="needs 320 kB.*1 kB free"):
            extract_activations(trained_cnn(), (X, Y), path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, match="no room"):
            extract_activations(trained_cnn(), (X, Y), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not launched
    assert not list(path.parent.iterdir())
    interrupt(path, trained_cnn(), (X, Y))
    assert path.with_name("cache.h5.partial").stat().st_blocks * 512 >= 320_000


@pytest.mark.filterwarnings("ignore:THE NETWORK")
@pytest.mark.parametrize("factor", [1e6, 1e-9])
def test_what_float16_cannot_hold_is_kept_in_float32(path, factor):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8, bias=False), nn.ReLU(), nn.Linear(8, 3))
    inputs = np.r_[X[:448], X[448:] * np.float32(factor)]
    found = extract_activations(model, (inputs, Y), path, device="cpu")[0]
    assert_allclose(found.block("2")[448:], model[:3](torch.tensor(inputs[448:])).detach(), rtol=1e-3)
    assert_allclose(found.block("2")[:448], model[:3](torch.tensor(inputs[:448])).detach(), atol=2e-3)


def test_a_block_past_the_width_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr("extract.job.MAX_BLOCK_WIDTH", 100)
    with pytest.raises(ValueError, match="256 features, over the limit.*max_features="):
        extract_activations(small_cnn(), (X, Y), path, max_features=None)


def test_names_are_kept_in_order_and_bfloat16_is_read(path):
    model = nn.Sequential()
    for depth in range(12):
        model.add_module(f"b/{depth}", nn.Linear(3, 3))
    found = extract_activations(model.bfloat16(), (X[:, 0, 0, :3], None), path)[0]
    assert found.block_names == [f"b/{depth}" for depth in range(11)]
    assert np.isfinite(found.to_numpy()).all()
