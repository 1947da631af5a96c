"""What the two commands share: one-line errors and warnings, and a progress bar."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import typer

import skprobe


def say(message: str) -> None:
    """Tell the user something, apart from the command's output."""
    print(message, file=sys.stderr, flush=True)


def show_version(wanted: bool) -> None:
    if wanted:
        print(f"skprobe {skprobe.__version__}")
        raise typer.Exit


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn warnings and errors into single lines. SKPROBE_TRACEBACK=1 keeps the traceback."""
    said = set()

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            say(f"WARNING: {_one_line(message)}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    except (typer.Exit, typer.Abort):
        raise
    except KeyboardInterrupt as error:
        say(" ".join(["Interrupted.", *getattr(error, "__notes__", [])]))
        raise typer.Exit(130) from None
    except Exception as error:
        if os.environ.get("SKPROBE_TRACEBACK"):
            raise
        if isinstance(error, ValueError | TypeError | OSError | ImportError):
            say(f"error: {_one_line(error)}")
        else:
            say(f"error: {type(error).__name__}: {_one_line(error)} (SKPROBE_TRACEBACK=1 shows where)")
        raise typer.Exit(1) from None


@dataclass(frozen=True)
class Bar:
    """Call it with a count to advance it."""

    _update: Callable[..., None]

    def __call__(self, count: int) -> None:
        self._update(advance=count)

    def show(self, done: int, total: int) -> None:
        self._update(completed=done, total=total)


@contextmanager
def progress_bar(title: str, total: int | None, done: int = 0, shown: bool = True) -> Iterator[Bar]:
    """A bar on standard error."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, disable=not shown, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield Bar(partial(bar.update, task))


def _one_line(message: object) -> str:
    return " ".join(str(message).split())
