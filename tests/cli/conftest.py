import numpy as np
import pytest
from typer.testing import CliRunner

from extract import extract_activations
from skprobe.cli import app
from tests.commands import write_job
from tests.synthetic import images, network_activations


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """A folder with net.py:build and its caches: train, holdout, test, and new, which has no labels."""
    folder = tmp_path_factory.mktemp("caches")
    write_job(folder, 1)
    for seed, name in enumerate(["train", "holdout", "test", "new"]):
        X, y = images(150, seed)
        data = (X, None if name == "new" else y)
        extract_activations(f"{folder}/net.py:build", data, out=folder / f"{name}.h5", classes=["top", "=mid", "bäse"])
    return folder


@pytest.fixture
def run(tmp_path, caches, monkeypatch):
    """Run a command in an empty folder, where @ stands for the folder of the caches."""
    monkeypatch.chdir(tmp_path)

    def run(command, error=None):
        result = CliRunner().invoke(app, [word.replace("@", f"{caches}/") for word in command.split()])
        assert result.exit_code == (0 if error is None else 1), result.output
        if error is not None:
            assert result.stderr.splitlines()[-1].startswith("error: ")
            assert error in result.stderr.splitlines()[-1]
        return result

    return run


@pytest.fixture
def scores(tmp_path):
    """Logits and labels, also in scores.npz."""
    X, y = network_activations(200, n_classes=3)
    np.savez(tmp_path / "scores.npz", logits=X.logits, y=y)
    return X.logits, y
