"""Run the project's commands in another process, as a user would."""

import os
import subprocess
import sys

from benchmarks.public.workspace import Workspace


def run_command(workspace: Workspace, module: str, *arguments: object) -> float:
    """Run `python -m module` with these arguments, and return the CPU seconds that it took."""
    environment = os.environ | {"SKPROBE_SOURCES": str(workspace.sources)}  # A model's factory finds its clone there.
    before = os.times()
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True, stdout=sys.stderr, env=environment)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system
