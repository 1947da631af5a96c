"""The package as a user gets it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from skprobe import __version__, load_cache

ROOT = Path(__file__).parents[1]
NETWORK = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))\n"


def run(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(origin, tmp_path):
    source, site, python = tmp_path / "source", tmp_path / "site", sys.executable
    for name in ("skprobe", "extract"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(python, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for step in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", *step.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement
    )

    assert (site / f"skprobe-{__version__}.dist-info" / "licenses" / "LICENSE").is_file()

    (tmp_path / "net.py").write_text(NETWORK)
    np.savez(tmp_path / "data.npz", X=np.random.default_rng(0).normal(size=(30, 4)), y=np.arange(30) % 3)
    there = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    code = (
        "from skprobe import ProbeScalingCalibrator; import extract as e, skprobe as s; print(e.__file__, s.__file__)"
    )
    assert all(Path(file).is_relative_to(site) for file in run(python, "-c", code, **there).split())
    run(python, "-m", "extract", "net.py:build", "data.npz", "-o", "cache.h5", **there)
    assert load_cache(tmp_path / "cache.h5")[0].shape == (30, 11)


@pytest.mark.slow
def test_importing_loads_neither_torch_nor_matplotlib():
    code = (
        "import sys, skprobe, skprobe.metrics, extract.cli\n"
        "X = skprobe.Activations(logits=[[1., 0.]] * 40)\n"
        "for kind in skprobe.TemperatureCalibrator, skprobe.ProbeScalingCalibrator:\n"
        "    kind().fit(X, [0, 0, 0, 1] * 10).predict(X)\n"
        "print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", code).strip() == ""
