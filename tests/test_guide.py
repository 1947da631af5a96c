"""The serving guide's own commands and code, run as they are written."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.slow
def test_three_commands_from_a_pretrained_model_to_a_served_file(tmp_path):
    pytest.importorskip("onnxruntime")
    transformers = pytest.importorskip("transformers")
    guide = (DOCS / "serving.md").read_text()
    commands, code = (re.search(f"```{language}\n(.*?)```", guide, re.S)[1] for language in ("sh", "python"))
    try:
        transformers.AutoConfig.from_pretrained(re.search(r"hf:(\S+)", commands)[1])
    except OSError:
        pytest.skip("needs to download a model from Hugging Face")
    shutil.copytree(DOCS / "examples", tmp_path / "docs" / "examples")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert len(commands.splitlines()) == 3
    for command in (["sh", "-ec", commands], [sys.executable, "-c", code]):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    probabilities = ast.literal_eval(result.stdout)
    assert probabilities["POSITIVE"] > 0.5 > probabilities["NEGATIVE"]
