"""The commands under torchrun give what they give in one process.

A launch takes seconds just to import torch, so there are only two: one for extraction and one for fits. Each runs
several commands, and one test checks them all, so that pytest-xdist cannot repeat a launch on another worker.
"""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from extract import extract_activations
from extract.cli import app as extract_app
from skprobe import load, load_cache
from skprobe.cli import app as skprobe_app
from tests import hugging_face as hf
from tests.commands import FACTORY, free_port, torchrun, write_job
from tests.masks import Brightest, scenes, write_scenes
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.slow

# This runs `python -m MODULE` for each command. The first meets the other rank through torchrun, as a user's does.
# torchrun's store serves only one process group, so the ranks of each later command meet on a port of their own.
RUN_EACH = """
import os, runpy, sys
for number, (port, command) in enumerate({commands}):
    if number > 0:
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    sys.argv = [{module!r}, *command.split()]
    try:
        runpy.run_module({module!r}, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
"""

EXTRACTIONS = {
    "arrays": "net.py:build data.npz",
    "mirrored": "net.py:build data.npz --augment mirror --batch-size 7",  # An odd size must not split a pair.
    "present": "net.py:build rows.py:build --keep-classes present",
    "texts": "model texts.csv --batch-size 4 --dtype float32",  # Texts are regrouped by their length.
    "pixels": "segmenter.py:build scenes --positions 30 --batch-size 2",
}
FITS = {"trained": "--train train.h5", "cross_fitted": "--probes linear,memory,mlp,neighbors"}


def run_on_two_ranks(module, commands, folder):
    with_ports = [(free_port(), command) for command in commands]
    (folder / "run_each.py").write_text(RUN_EACH.format(module=module, commands=with_ports))
    result = torchrun(2, "run_each.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def run_alone(app, command):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, result.output
    return result


def write_data(folder):
    write_job(folder, 301)
    X, y = images(301)
    rows = np.concatenate([np.flatnonzero(y == 0), np.flatnonzero(y == 2)])  # The second rank sees one class only.
    torch.save(TensorDataset(torch.tensor(X[rows]), torch.tensor(y[rows])), folder / "rows.pt")
    (folder / "rows.py").write_text(FACTORY.replace("net.pt", "rows.pt"))
    hf.saved(folder / "model", hf.bert(), hf.tokenizer())
    (folder / "texts.csv").write_text("\n".join(["text", *hf.texts(150)]))
    torch.save(torch.nn.Sequential(*Brightest().children()), folder / "segmenter.pt")
    (folder / "segmenter.py").write_text(FACTORY.replace("net.pt", "segmenter.pt"))
    write_scenes(folder / "scenes", *scenes(7))


def test_two_ranks_extract_the_rows_of_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    commands = {name: f"{arguments} --device cpu -o run/{name}.h5" for name, arguments in EXTRACTIONS.items()}
    result = run_on_two_ranks("extract", commands.values(), tmp_path)
    assert result.stdout.count("arrays.h5: 301 rows") == 1
    assert "already finished" in run_alone(extract_app, commands["arrays"]).stderr

    shutil.move("run", "moved")
    for name, command in commands.items():
        assert len(list(tmp_path.glob(f"moved/{name}.h5.shards/*.h5"))) == 2
        run_alone(extract_app, command)
        X, y = load_cache(f"moved/{name}.h5")
        expected, labels = load_cache(f"run/{name}.h5")
        rows = np.random.default_rng(0).permutation(len(expected))
        assert_allclose(X[rows].to_numpy(), expected[rows].to_numpy(), rtol=0, atol=1e-4 if name == "texts" else 0)
        assert_array_equal(y, labels)
        assert_array_equal(X.row_ids, expected.row_ids)
        assert_array_equal(X.groups, expected.groups)
        assert_array_equal(X.positions, expected.positions)
        assert X.class_names == expected.class_names
    assert load_cache("moved/present.h5")[0].class_names == [0, 2]
    assert_array_equal(load_cache("moved/mirrored.h5")[0].groups, np.arange(301).repeat(2))
    check_damage_to_shards_is_refused(tmp_path / "moved/arrays.h5")


def check_damage_to_shards_is_refused(cache):
    first, second = sorted(cache.with_name(f"{cache.name}.shards").glob("*.h5"))
    with pytest.raises(ValueError, match="one shard"):
        load_cache(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match="shard .* is missing"):
        load_cache(cache)
    shutil.copy(first, second)
    with pytest.raises(ValueError, match="another extraction"):
        load_cache(cache)


def test_two_ranks_fit_the_calibrator_of_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extract_activations(trained_cnn(), images(1501, seed=1), "train.h5")
    extract_activations(trained_cnn(), images(401, seed=2), "holdout.h5")
    new_rows, _ = extract_activations(trained_cnn(), images(200, seed=3))
    commands = {name: f"fit holdout.h5 {options} --device cpu" for name, options in FITS.items()}
    run_on_two_ranks("skprobe", [f"{command} -o {name}.h5" for name, command in commands.items()], tmp_path)
    for name, command in commands.items():
        run_alone(skprobe_app, f"{command} -o {name}_alone.h5")
        shared = load(f"{name}.h5")
        assert shared.weights_[:-1].any()
        assert_allclose(shared.predict_proba(new_rows), load(f"{name}_alone.h5").predict_proba(new_rows), atol=1e-4)
