"""The warning that skprobe raises, and the wording that its messages share."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

# What a terminal obeys, what reorders or breaks a line, and the stray bytes of a file's name.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class CalibrationWarning(UserWarning):
    """The result is usable, but something about the input deserves a look."""


class ErrorWithDraft(ValueError):
    """Its notes are lines of code that mend it, which the commands print below its one line."""


def warn(message: str) -> None:
    warnings.warn(escaped(message), CalibrationWarning, stacklevel=3)


def escaped(text: object, keep: str = "") -> str:
    """With each control character but those in `keep` spelled out, so that a terminal shows it and does not obey."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text))


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Show the first few values, and count the rest."""
    items = [value.item() if hasattr(value, "item") else value for value in values]
    shown = ", ".join(repr(item) for item in items[:most]) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str = "row") -> str:
    """As in "1 row" and "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices, most=20)}; got {value!r}.")


def size_text(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} TB"
