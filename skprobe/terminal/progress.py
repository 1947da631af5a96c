"""Tell the user how the work is going, on standard error, so that a command's own output stays clean."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from skprobe.messages import escaped


def say(message: str) -> None:
    """Print one line on standard error, with its control characters spelled out."""
    print(escaped(message), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Bar:
    """A progress bar. Call it with a count to advance it."""

    _update: Callable[..., None]

    def __call__(self, count: int) -> None:
        self._update(advance=count)

    def show(self, done: int, total: int) -> None:
        """Set both how much is done and how much there is to do."""
        self._update(completed=done, total=total)


@contextmanager
def progress_bar(title: str, total: int | None, done: int = 0, shown: bool = True) -> Iterator[Bar]:
    """Show a progress bar while the block runs. `total` is None where the amount of work is not known."""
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
