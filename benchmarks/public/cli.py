"""python -m benchmarks.public: parses, calls, prints."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks.public.caches import NETWORKS
from benchmarks.public.rivals import RIVALS
from benchmarks.public.runs import Run
from benchmarks.public.table import PROBE_SPLITS, markdown
from benchmarks.public.workspace import Workspace
from skprobe.calibrators.catalogue import NEED_BLOCKS
from skprobe.messages import check_choice
from skprobe.tasks import TASKS
from skprobe.terminal.command import plain_errors

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    sources: Annotated[Path, Option(envvar="SKPROBE_SOURCES", help="The folder of cloned repositories.")],
    work: Annotated[Path, Option(help="Where caches and each test row's results are kept; about 8 GB.")],
    task: Annotated[str, Option(help=f"One of {', '.join(TASKS)}. The flags below are for classes.")] = "classes",
    networks: Annotated[str, Option(help="By commas.")] = ",".join(NETWORKS),
    rivals: Annotated[str, Option(help="Other people's methods, by commas; '' for none.")] = ",".join(RIVALS),
    methods: Annotated[str, Option(help="skprobe's methods, by commas; '' for none.")] = "probe,memory",
    probe_splits: Annotated[
        str, Option(help=f"What the probes learn from, by commas: any of {', '.join(PROBE_SPLITS)}.")
    ] = "holdout,train",
    reuse: Annotated[bool, Option("--reuse", help="Repeat no fit whose results are kept.")] = False,
) -> None:
    """Calibrate public networks, and print their test scores as a Markdown table."""
    with plain_errors():
        workspace = Workspace(sources.expanduser(), work.expanduser())
        check_choice("--task", task, TASKS)
        if task != "classes":
            print(import_module(f"benchmarks.public.{task}").markdown(workspace))
            return
        runs = [Run(workspace, name, reuse) for name in _chosen("--networks", networks, NETWORKS)]
        rival_names = _chosen("--rivals", rivals, RIVALS)
        method_names = _chosen("--methods", methods, NEED_BLOCKS)
        splits = _chosen("--probe-splits", probe_splits, PROBE_SPLITS)
        print(markdown(result for run in runs for result in run.results(rival_names, method_names, splits)))


def _chosen(flag: str, text: str, choices: Collection[str]) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        check_choice(f"Each of {flag}", name, choices)
    return names
