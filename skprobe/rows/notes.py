"""Notes: reasons to doubt what a set of rows says. A fit warns of them, and a comparison lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from skprobe.messages import warn

_reviewed = ContextVar("reviewed", default=False)


class Note(NamedTuple):
    kind: str
    text: str  # It ends with the remedy.


def warn_of(*notes: Note | None) -> None:
    for note in notes:
        if note is not None:
            warn(note.text)


@contextmanager
def already_reviewed(reviewed: bool = True) -> Iterator[None]:
    """Fits inside this look for nothing to note: the caller has, and its groups hold the near copies."""
    token = _reviewed.set(reviewed or _reviewed.get())
    try:
        yield
    finally:
        _reviewed.reset(token)


def needs_review() -> bool:
    return not _reviewed.get()
