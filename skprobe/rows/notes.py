"""Notes are the findings of diagnostics. A fit issues them as warnings, and a comparison lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from skprobe.messages import warn

_is_skipping = ContextVar("is_skipping_diagnostics", default=False)


class Note(NamedTuple):
    """A reason why results on some rows may mislead."""

    kind: str  # A short name, such as "near copies". Programs read it, so it must not change.
    text: str  # Whole sentences that end with the remedy.


def warn_of(*notes: Note | None) -> None:
    """Issue a warning for each note that is not None."""
    for note in notes:
        if note is not None:
            warn(note.text)


@contextmanager
def skipping_diagnostics(skip: bool = True) -> Iterator[None]:
    """Make the fits inside this block skip their diagnostics, and their search for near copies.

    The caller must have run both already, and must pass groups in which near copies are joined.
    """
    token = _is_skipping.set(skip or _is_skipping.get())
    try:
        yield
    finally:
        _is_skipping.reset(token)


def needs_diagnostics() -> bool:
    """Return whether the current fit should run its own diagnostics."""
    return not _is_skipping.get()
