"""Every example in the docs runs, as a user would run it."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.manual.pages import ROOT

EXAMPLES = ROOT / "docs" / "examples"


def run_example(name, folder):
    result = subprocess.run([sys.executable, EXAMPLES / name], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def figures(label, output):
    return {name: float(value) for name, value in re.findall(rf"^(\w+) +{label} ([\d.]+)", output, re.MULTILINE)}


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = run_example("digits.py", tmp_path)
    assert "out/report.html" in output
    assert re.search(r"Verdict: [a-z ]+", output)[0] in (tmp_path / "out" / "report.html").read_text("utf-8")
    recommended = re.search(r"Recommended: ([a-z ]+)", output)[1]
    last = re.fullmatch(rf".* {recommended}, accepts (\d+)% .*; (\d+) of those (\d+) .*", output.splitlines()[-1])
    share, n_wrong, n_accepted = map(int, last.groups())
    assert share > 50
    assert n_wrong <= 0.02 * n_accepted


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs keras")
def test_keras_on_iris(tmp_path):
    errors = figures("50-bin ECE", run_example("keras_iris.py", tmp_path))
    assert max(errors["temperature"], errors["probe"]) < errors["uncalibrated"]


@pytest.mark.slow
def test_the_scikit_learn_workflow(tmp_path):
    output = run_example("scikit_learn.py", tmp_path)
    losses = figures("cross-validated NLL", output)
    assert list(losses) == ["probe", "temperature", "isotonic"]
    assert losses["probe"] < 1.05 * losses["temperature"] < 1
    assert re.search(r"Best: .* test NLL of 0\.\d+", output)
