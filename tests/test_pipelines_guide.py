"""The code of docs/pipelines.md, as it is written but for a tiny model."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import hugging_face as hf

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_three_ways_to_score_a_text_agree(tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    code = "".join(re.findall("```python\n(.*?)```", (DOCS / "pipelines.md").read_text(), re.S))
    shutil.copytree(DOCS / "examples", tmp_path / "docs" / "examples")
    monkeypatch.chdir(tmp_path)
    hf.saved("tiny", hf.bert(), hf.tokenizer())
    names = {}
    exec(re.sub(r'hf:[^"]+', "hf:tiny", code), names)
    assert np.isfinite(names["losses"]).all()
    assert_allclose(names["again"], names["probabilities"], atol=1e-6)
    by_class = dict(zip(names["pipeline"].classes_, names["probabilities"][0], strict=True))
    assert names["best"]["score"] == pytest.approx(by_class[names["best"]["label"]], abs=1e-3)
