"""The prompting guide's own commands and code, on a tiny model in place of the one that it names."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from extract.cli import app as extract_command
from skprobe.cli import app as skprobe_command
from tests.language_models import language_model, saved

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_from_a_prompt_to_a_served_file(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DOCS / "examples", "docs/examples")
    folder = saved("tiny", language_model(max_position_embeddings=256))
    guide = (DOCS / "prompting.md").read_text(encoding="utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", folder)
    for line in re.search("```sh\n(.*?)```", guide, re.S)[1].replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line.removeprefix("python -m "))
        result = CliRunner().invoke({"extract": extract_command, "skprobe": skprobe_command}[program], arguments)
        assert result.exit_code == 0, result.output
    names = {}
    for code in re.findall("```python\n(.*?)```", guide, re.S):
        exec(code, names)
    assert names["record"]["prompt"] == "Review: {text}\nSentiment (positive or negative):"
    assert list(names["served"]) == ["negative", "positive"]
    assert_allclose(list(names["served"].values()), names["probabilities"][0], atol=1e-3)
