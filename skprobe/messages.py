"""The warning that skprobe raises, and the wording that its messages share."""

import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# These characters control a terminal, reorder or break a line, or stand for the stray bytes of a file's name.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A warning points at the first line on the call stack that is outside these packages.
_LIBRARIES = {"skprobe", "extract", "sklearn", "joblib", "torch", "transformers", *sys.stdlib_module_names}

_is_in_shell = False


class CalibrationWarning(UserWarning):
    """The result is usable, but something about the input deserves a look."""


class ErrorWithDraft(ValueError):
    """An error whose notes are lines of code that fix it. The commands print them below the message."""


def warn(message: str, category: type[Warning] = CalibrationWarning) -> None:
    """Issue a warning that points at the user's own line, unless this call of theirs has issued it already.

    One call, such as `compare` or `cross_val_score`, may fit many estimators that all notice the same thing.
    """
    frame = sys._getframe()
    stacklevel = 2
    while frame.f_back is not None and _is_library(frame.f_back):
        frame = frame.f_back
        stacklevel += 1
    # This is now the frame of the function that the user called, so a set kept in it lasts as long as that call.
    issued = frame.f_locals.setdefault("_skprobe_warnings", set())
    if message not in issued:
        warnings.warn(escaped(message), category, stacklevel=stacklevel)
        issued.add(message)


def _is_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES


@contextmanager
def in_shell() -> Iterator[None]:
    """Word all advice for a shell while a command runs."""
    global _is_in_shell
    before = _is_in_shell
    _is_in_shell = True
    try:
        yield
    finally:
        _is_in_shell = before


def advice(*, shell: str, python: str) -> str:
    """Return the wording that suits the user: `shell` while a command runs, and `python` otherwise."""
    return shell if _is_in_shell else python


def option(name: str, value: object = ...) -> str:
    """Spell an option, with its value if one is given, as the user would type it.

    >>> option("keep_classes"), option("keep_classes", ["cat", "dog"]), option("force", True)
    ('keep_classes=', "keep_classes=['cat', 'dog']", 'force=True')
    >>> with in_shell():
    ...     option("keep_classes"), option("keep_classes", ["cat", "dog"]), option("force", True)
    ('--keep-classes', '--keep-classes cat,dog', '--force')
    """
    if not _is_in_shell:
        return f"{name}=" if value is ... else f"{name}={value!r}"
    flag = "--" + name.replace("_", "-")
    if value is ... or value is True:
        return flag
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"{flag} {shlex.quote(str(value))}"


def escaped(text: object, keep: str = "") -> str:
    """Spell out each control character but those in `keep`, so that a terminal shows it and does not obey it."""

    def spelled_out(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else ascii(character)[1:-1]

    return _CONTROLS.sub(spelled_out, str(text))


def listing(values: Iterable[object], most: int = 8) -> str:
    """Show the first few values, and count the rest."""
    items = [value.item() if hasattr(value, "item") else value for value in values]
    shown = ", ".join(repr(item) for item in items[:most]) or "none"
    if len(items) <= most:
        return shown
    return f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str = "row") -> str:
    """Write a count with its noun, as in "1 row" and "2,000 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value of the option `name` that is not one of `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices, most=20)}; got {value!r}.")


def size_text(n_bytes: float) -> str:
    """Write a number of bytes in the largest unit that it fills, as in "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} TB"
