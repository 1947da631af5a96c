"""The README's Python, as it would be pasted."""

import re

import pytest

from tests.commands import python
from tests.manual.pages import blocks, read

# A name that is None in sys.modules cannot be imported.
EXTRAS = ["datasets", "keras", "onnx", "onnxruntime", "pandas", "pyarrow", "timm", "torchvision", "transformers"]
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))\n"


@pytest.mark.slow
def test_it_runs_without_extras_and_prints_what_it_says(tmp_path):
    (code,) = blocks(read("README.md"), "python")
    result = python("-c", WITHOUT_EXTRAS + code + "print(*probabilities.argmax(dim=1).tolist())", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    said = re.search(r'Recommends "(\w+)", whose NLL is about (\d+)% below', code)
    found = re.search(r"Recommended: (\w+)\..* ([\d.]+)% below", result.stdout)
    assert found[1] == said[1]
    assert float(found[2]) == pytest.approx(int(said[2]), abs=8)
    assert result.stdout.endswith("0 1 2 3 4\n")
