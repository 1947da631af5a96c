"""The README's Python, as it would be pasted."""

import re

import pytest

from tests.commands import python
from tests.manual.pages import blocks, read

WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder

class WithoutExtras(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        extras = "datasets keras onnx onnxruntime onnxscript pandas timm torchvision transformers".split()
        return None if name in extras else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutExtras
"""


@pytest.mark.slow
def test_it_runs_without_extras_and_prints_what_it_says(tmp_path):
    (code,) = blocks(read("README.md"), "python")
    result = python("-c", WITHOUT_EXTRAS + code + "print(*probabilities.argmax(dim=1).tolist())", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    said = re.search(r'recommends "(\w+)", whose log loss is about (\d+)% below', code)
    found = re.search(r"Recommended: (\w+)\..* ([\d.]+)% below", result.stdout)
    assert found[1] == said[1]
    assert float(found[2]) == pytest.approx(int(said[2]), abs=8)
    assert result.stdout.endswith("0 1 2 3 4\n")
