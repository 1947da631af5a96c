import numpy as np
import pytest
from typer.testing import CliRunner

from extract.cli import app
from skprobe import load_cache
from tests.commands import write_job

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
    *earlier, last = result.stderr.splitlines()
    assert all(line.startswith(("What was read:", "  ")) for line in earlier)
    assert last.startswith("error: ")
    assert cause in last
