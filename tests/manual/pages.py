"""Run a page's own commands and code, in the working folder."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from extract.cli import app as extract_app
from skprobe.cli import app as skprobe_app

ROOT = Path(__file__).parents[2]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(f"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_commands(commands):
    """Each must succeed. The result is what they wrote to standard error."""
    said = ""
    for line in commands.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line.removeprefix("python -m "))
        result = CliRunner().invoke({"extract": extract_app, "skprobe": skprobe_app}[program], arguments)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        said += result.stderr
    return said


def run_page(text, **names):
    """All of its commands, and then all of its Python. The result is the names that the Python defined."""
    run_commands("".join(blocks(text, "sh")))
    names["__name__"] = "page"
    exec("".join(blocks(text, "python")), names)
    return names
