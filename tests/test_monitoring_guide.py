"""The monitoring guide's code, run as it is written."""

import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[1] / "docs" / "monitoring.md"


def test_the_guide_finds_a_changed_mix(capsys):
    names = {}
    exec(re.search("```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S)[1], names)
    assert capsys.readouterr().out.startswith("Drift: class mix")
    assert names["result"].class_prior == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert names["is_unfamiliar"].mean() == pytest.approx(0.01, abs=0.01)
