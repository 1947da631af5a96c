"""Run a command so that errors and warnings are single lines, output stays text, and a signal stops it cleanly."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import FrameType
from typing import Any, TextIO

import typer
from typer.core import TyperCommand

import skprobe
from skprobe.common.atomic import write_error
from skprobe.messages import ErrorWithDraft, escaped, in_shell
from skprobe.terminal.progress import say

_STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


class PlainCommand(TyperCommand):
    """A command whose usage errors spell out control characters, since they quote arguments such as file names."""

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
        printable = escaped(text, keep="\n\t").encode(encoding, "backslashreplace").decode(encoding)
        try:
            self._stream.write(printable)
            self._stream.flush()
        except OSError as error:
            with suppress(OSError):  # If the stream stayed open, Python would try the write again as it exits.
                self._stream.close()
            raise write_error("the standard output", error) from error
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def show_version(wanted: bool) -> None:
    """Print the version and exit, if --version was given."""
    if wanted:
        print(f"skprobe {skprobe.__version__}")
        raise typer.Exit


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn warnings and errors into single lines, worded for a shell. SKPROBE_TRACEBACK=1 keeps the traceback."""
    signals: list[int] = []
    output = sys.stdout and _PlainOutput(sys.stdout)
    try:
        with in_shell(), _interruptible(signals), _plain_warnings(), redirect_stdout(output):
            yield
    except (typer.Exit, typer.Abort):
        raise
    except (KeyboardInterrupt, Exception) as error:
        if signals or isinstance(error, KeyboardInterrupt):  # A library may have turned the interrupt into an error.
            with suppress(OSError):  # After SIGHUP the terminal may be gone.
                say(" ".join(["Interrupted.", *getattr(error, "__notes__", [])]))
            received = signals[0] if signals else signal.SIGINT
            raise typer.Exit(128 + received) from None
        if os.environ.get("SKPROBE_TRACEBACK"):
            raise
        _show_error(error)
        raise typer.Exit(1) from None


def _show_error(error: BaseException) -> None:
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        say(f"error: {_one_line(error)}")
    else:
        say(f"error: {type(error).__name__}: {_one_line(error)} (SKPROBE_TRACEBACK=1 shows where)")
    if isinstance(error, ErrorWithDraft):
        for line in error.__notes__:
            say(line)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print each different warning once, whichever library or thread issues it."""
    shown = set()

    def show(message: Warning | str, *args: object, **kwargs: object) -> None:
        line = _one_line(message)
        if line not in shown:
            shown.add(line)
            say(f"WARNING: {line}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def _interruptible(received: list[int]) -> Iterator[None]:
    """Turn a signal to stop into KeyboardInterrupt, so that a command cleans up as it does after Ctrl-C.

    Each signal's number is added to `received`. A signal that is ignored, as under nohup, stays ignored.
    """

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # A closing terminal sends two signals, and the second must not interrupt the cleaning up.
        if len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for stop in _STOP_SIGNALS:
            if signal.getsignal(stop) in (signal.SIG_DFL, signal.default_int_handler):
                replaced[stop] = signal.signal(stop, interrupt)
    try:
        yield
    finally:
        for stop, handler in replaced.items():
            signal.signal(stop, handler)


def _one_line(message: object) -> str:
    return " ".join(str(message).split())
