"""The code and the table of docs/decisions.md."""

import re
from pathlib import Path

import pytest

from extract import extract_activations
from skprobe.decisions.acceptance import rows_for_error
from tests.synthetic import images, trained_cnn

GUIDE = (Path(__file__).parents[2] / "docs" / "decisions.md").read_text()


@pytest.mark.slow
def test_the_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = trained_cnn()
    extract_activations(model, images(2000), "holdout.h5")
    extract_activations(model, images(500, seed=1), "new.h5")
    names = {}
    exec("".join(re.findall("```python\n(.*?)```", GUIDE, re.S)), names)
    assert 0 < len(names["automatic"]) < len(names["lists"]) == 500
    assert names["by_class"].n_threshold_rows_ == 1500


def test_the_rows_needed():
    assert " | ".join(f"{rows_for_error(bound):,}" for bound in (0.1, 0.05, 0.02, 0.01, 0.001)) in GUIDE
