import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

from extract.cli import app
from skprobe import load_cache
from tests.commands import torchrun, write_job

JOB = ["net.py:build", "data.npz"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_job(tmp_path, 301)
    monkeypatch.chdir(tmp_path)


def extract(*arguments):
    return CliRunner().invoke(app, list(arguments))


def test_a_run_ends_with_the_accuracy():
    result = extract(*JOB, "-o", "out.h5", "--blocks", "0.0, 1.*", "--max-features", "none")
    X, y = load_cache("out.h5")
    assert X.block_names == ["0.0", "1.0", "1.1"]
    assert f"accuracy is {np.mean(X.logits.argmax(axis=1) == y):.4f}" in result.stdout
    assert "301/301" in result.stderr
    assert "CHANCE" not in result.stderr


def test_accuracy_near_chance_is_loud():
    data = dict(np.load("data.npz"))
    np.savez("data.npz", X=data["X"], y=data["y"][::-1])
    assert "WARNING: THE NETWORK IS NEAR CHANCE" in extract(*JOB, "-o", "out.h5").stderr


def test_a_dry_run_writes_nothing(tmp_path):
    before = set(tmp_path.iterdir())
    lines = [" ".join(line.split()) for line in extract(*JOB, "--dry-run", "--max-features", "64").stdout.splitlines()]
    assert lines[1:] == [
        "0 4 x 8 x 8 64",
        "1 6 x 3 x 3 54",
        "(logits) 3",
        "301 rows of 256 B: the cache takes 77.1 kB.",
    ]
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (JOB, "-o CACHE.h5"),
        (["net.py:make", "data.npz", "-o", "out.h5"], "no function 'make'"),
        (["net.py:build", "none.npz", "-o", "out.h5"], "does not exist"),
        ([*JOB, "-o", "net.pt"], "--force"),
        ([*JOB, "-o", "out.h5", "--max-features", "many"], "--max-features"),
        ([*JOB, "-o", "out.h5", "--mc-dropout", "3"], "no dropout"),
    ],
)
def test_an_error_is_one_line(arguments, cause):
    result = extract(*arguments)
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert cause in result.stderr


@pytest.mark.slow
def test_two_ranks_give_the_rows_of_one(tmp_path):
    result = torchrun(2, "-m", "extract", *JOB, "-o", "run/shared.h5", "--device", "cpu", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("301 rows") == 1
    assert "already finished" in extract(*JOB, "-o", "run/shared.h5", "--device", "cpu").stderr
    extract(*JOB, "-o", "alone.h5", "--device", "cpu")
    shutil.move("run", "moved")
    (X, y), (expected, labels) = load_cache("moved/shared.h5"), load_cache("alone.h5")
    rows = np.random.default_rng(0).permutation(301)
    assert_array_equal(X[rows].to_numpy(), expected[rows].to_numpy())
    assert_array_equal(y, labels)

    first, second = sorted((tmp_path / "moved/shared.h5.shards").glob("*.h5"))
    with pytest.raises(ValueError, match="one shard"):
        load_cache(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match="shard .* is missing"):
        load_cache("moved/shared.h5")
    shutil.copy(first, second)
    with pytest.raises(ValueError, match="another extraction"):
        load_cache("moved/shared.h5")
