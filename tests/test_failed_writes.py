"""A write that fails, or a signal, gives one line and leaves nothing behind but what can be resumed."""

import errno
import fcntl
import mmap
import os
import resource
import signal
import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from torch.utils.data import IterableDataset
from typer.testing import CliRunner

import skprobe
from extract import extract_activations
from extract.cli import app as extract_app
from extract.job import Job
from skprobe import ProbeScalingCalibrator, load_cache
from skprobe.cli import app
from skprobe.common import atomic
from skprobe.messages import CalibrationWarning
from skprobe.probes import logits
from skprobe.storage.cache.writer import CacheWriter
from tests.commands import write_job
from tests.synthetic import images, trained_cnn

COMMANDS = {
    "out.h5": ["fit", "cache.h5", "-o"],
    "out.csv": ["predict", "calibrator.h5", "cache.h5", "-o"],
    "out.npz": ["predict", "calibrator.h5", "cache.h5", "-o"],
    "out.cache": ["net.py:build", "data.npz", "-o"],
    "out.html": ["compare", "cache.h5", "--methods", "temperature", "--report"],
    "out.pt2": ["export", "calibrator.h5", "net.py:build", "-o"],
    "out.onnx": ["export", "calibrator.h5", "net.py:build", "-o"],
}
QUICK = ["out.h5", "out.csv", "out.npz", "out.cache"]
# These are slow to make, and are published by the same code as the others. So only their own writing is made to fail.
SLOW = ["out.html", "out.pt2", "out.onnx"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_job(folder, 200)
    X, y = extract_activations(f"{folder}/net.py:build", folder / "data.npz", folder / "cache.h5", progress=False)
    skprobe.save(ProbeScalingCalibrator().fit(X, y), folder / "calibrator.h5")
    return folder


@pytest.fixture
def write(inputs, tmp_path, monkeypatch):
    """Return a function that runs the command that writes a file of a given name, into an empty folder."""
    monkeypatch.chdir(inputs)
    return lambda name: CliRunner().invoke(
        extract_app if name == "out.cache" else app, [*COMMANDS[name], str(tmp_path / name)]
    )


@contextmanager
def file_size_limit(n_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def refusing(code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


def assert_one_line(result, path, code):
    assert result.exit_code == 1
    [line] = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    assert line.startswith("error: ")
    assert str(path) in line
    assert os.strerror(code) in line
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "limit"),
    [*product(QUICK, [0, 3000]), *(pytest.param(name, 3000, marks=pytest.mark.slow) for name in SLOW)],
)
def test_a_limit_on_the_size_of_files(name, limit, write, tmp_path):
    with file_size_limit(limit):
        result = write(name)
    assert_one_line(result, tmp_path / name, errno.EFBIG)


@pytest.mark.parametrize("name", ["out.h5", "out.cache", "out.npz"])
def test_a_limit_just_under_the_size_of_the_file(name, write, tmp_path):
    assert write(name).exit_code == 0
    size = (tmp_path / name).stat().st_size
    (tmp_path / name).unlink()
    with file_size_limit(size - 100):
        result = write(name)
    assert_one_line(result, tmp_path / name, errno.EFBIG)


@pytest.mark.parametrize(("step", "code"), [("fsync", errno.ENOSPC), ("replace", errno.EACCES)])
@pytest.mark.parametrize("name", QUICK)
def test_a_full_disk_or_no_permission(name, step, code, write, tmp_path, monkeypatch):
    real = getattr(os, step)
    is_ours = lambda args: step == "fsync" or Path(args[1]).parent == tmp_path  # noqa: E731
    monkeypatch.setattr(os, step, lambda *args: refusing(code)() if is_ours(args) else real(*args))
    assert_one_line(write(name), tmp_path / name, code)


def test_a_disk_that_fills_during_extraction_leaves_what_resumes(write, tmp_path, monkeypatch):
    real = CacheWriter._write

    def filling(self, key, row, values):
        (refusing(errno.ENOSPC) if row >= 128 else real)(self, key, row, values)

    with monkeypatch.context() as patch:
        patch.setattr(CacheWriter, "_write", filling)
        result = write("out.cache")
    assert result.exit_code == 1
    assert f"error: Cannot write {tmp_path / 'out.cache'}: No space left" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.cache.partial"]
    assert "Resuming after 128 rows" in write("out.cache").stderr
    assert_array_equal(load_cache(tmp_path / "out.cache")[0].to_numpy(), load_cache("cache.h5")[0].to_numpy())


def test_an_input_that_cannot_be_read_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), atomic.written_whole(tmp_path / "out"):
        (tmp_path / "absent").read_text()


def test_no_room_for_the_probes_logits(holdout, monkeypatch):
    monkeypatch.setattr(logits, "_MEMORY_BYTES", 0)
    with pytest.raises(OSError, match=r"Cannot write the probes' logits .*TMPDIR"), file_size_limit(100):
        ProbeScalingCalibrator().fit(*holdout)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output(inputs, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert app(["info", str(inputs / "cache.h5")], standalone_mode=False) == 1
    assert "error: Cannot write the standard output: No space left" in capsys.readouterr().err


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def stop(request):
    before = signal.signal(request.param, signal.SIG_DFL)
    yield request.param
    signal.signal(request.param, before)


@pytest.mark.parametrize("name", ["out.h5", "out.csv", "out.npz"])
def test_a_signal_leaves_no_partial_file(name, stop, write, tmp_path, monkeypatch):
    def signalled(temporary, path):
        assert temporary.exists()
        assert callable(signal.getsignal(stop))
        signal.raise_signal(stop)

    monkeypatch.setattr(atomic, "publish", signalled)
    result = write(name)
    assert result.exit_code == 128 + stop
    assert result.stderr.splitlines()[-1] == "Interrupted."
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(stop) == signal.SIG_DFL


def test_a_signal_during_extraction_leaves_what_resumes(stop, write, tmp_path, monkeypatch):
    launch = Job.launch

    def signalled(job, start, *rest):
        if start == 128 and callable(signal.getsignal(stop)):
            signal.raise_signal(stop)
        return launch(job, start, *rest)

    monkeypatch.setattr(Job, "launch", signalled)
    result = write("out.cache")
    assert result.exit_code == 128 + stop
    assert "Interrupted. 128 rows are kept" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.cache.partial"]


def test_an_ignored_signal_stays_ignored(stop, write, monkeypatch):
    signal.signal(stop, signal.SIG_IGN)
    publish = atomic.publish
    monkeypatch.setattr(atomic, "publish", lambda *paths: (signal.raise_signal(stop), publish(*paths)))
    assert write("out.csv").exit_code == 0


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    with pytest.warns(CalibrationWarning, match="cache.h5 has no locks"):
        X, _ = extract_activations(trained_cnn(), images(100), tmp_path / "cache.h5", progress=False)
    assert len(X) == 100
    assert [path.name for path in tmp_path.iterdir()] == ["cache.h5"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_replaced_or_removed_while_it_is_open_or_mapped(tmp_path, monkeypatch):
    """Windows refuses that. A stream that outgrows its file, and then ends short of the next, is rewritten twice."""

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(*images(1100), strict=True)

    def held():
        links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        return {*links, *Path("/proc/self/maps").read_text().split()}

    replaced, replace = [], os.replace

    def strictly(source, target):
        assert not {str(source), str(target), f"{tmp_path}/cache.h5.partial"} & held()
        replaced.append(Path(target).name)
        replace(source, target)

    with (tmp_path / "mapped").open("wb+") as file:
        file.truncate(10)
        window = mmap.mmap(file.fileno(), 10)
    with window:
        assert str(tmp_path / "mapped") in held()
    monkeypatch.setattr(os, "replace", strictly)
    _, y = extract_activations(trained_cnn(), Rows(), tmp_path / "cache.h5", progress=False)
    assert replaced == ["cache.h5.partial", "cache.h5.partial", "cache.h5"]
    assert_array_equal(y, images(1100)[1])


@pytest.mark.filterwarnings(
    "ignore::skprobe.messages.CalibrationWarning"
)  # It predicts the rows that it was fitted on.
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_files_open_while_h5py_has_them(mode, inputs):
    with h5py.File(inputs / "cache.h5", mode) as cache, h5py.File(inputs / "calibrator.h5", mode):
        os.utime(inputs / "cache.h5")  # So that nothing is known of it yet.
        X, y = load_cache(inputs / "cache.h5")
        assert_array_equal(y, cache["labels"])
        assert np.isfinite(skprobe.load(inputs / "calibrator.h5").predict_proba(X)).all()
        assert "a calibrator" in CliRunner().invoke(app, ["info", str(inputs / "calibrator.h5")]).stdout
