"""What the two commands share: one-line errors and warnings, output that stays text, and a progress bar."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import typer
from typer.core import TyperCommand

import skprobe
from skprobe.cli.signals import interruptible
from skprobe.common.atomic import write_error
from skprobe.messages import ErrorWithDraft, escaped


class PlainCommand(TyperCommand):
    """Its usage errors quote arguments, which may be any file's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if hasattr(error, "message"):
                error.message = escaped(error.message, keep="\n")
            raise


class _PlainOutput:
    """Standard output, on which whatever is printed stays text, and a failed write shows at once."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(escaped(text, keep="\n\t").encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            with suppress(OSError):  # Else Python tries again as it exits.
                self._stream.close()
            raise write_error("the standard output", error) from error
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(message: str) -> None:
    """Tell the user something, apart from the command's output."""
    print(escaped(message), file=sys.stderr, flush=True)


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

    signals: list[int] = []
    output = sys.stdout and _PlainOutput(sys.stdout)
    try:
        with (
            interruptible(signals),
            warnings.catch_warnings(),
            redirect_stdout(output),
        ):
            warnings.showwarning = show
            yield
    except (typer.Exit, typer.Abort):
        raise
    except (KeyboardInterrupt, Exception) as error:
        if signals or isinstance(error, KeyboardInterrupt):  # A library may have made another error of it.
            with suppress(OSError):  # After SIGHUP the terminal may be gone.
                say(" ".join(["Interrupted.", *getattr(error, "__notes__", [])]))
            raise typer.Exit(128 + (signals[0] if signals else signal.SIGINT)) from None
        if os.environ.get("SKPROBE_TRACEBACK"):
            raise
        if isinstance(error, ValueError | TypeError | OSError | ImportError):
            say(f"error: {_one_line(error)}")
        else:
            say(f"error: {type(error).__name__}: {_one_line(error)} (SKPROBE_TRACEBACK=1 shows where)")
        for note in error.__notes__ if isinstance(error, ErrorWithDraft) else []:
            say(note)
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
