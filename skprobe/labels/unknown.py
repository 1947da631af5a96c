"""Rows of no class: inputs, such as out-of-scope requests, that belong to none of the network's classes.

The option `unknown` names their label. Extraction stores them with the label -1, and records the option.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from skprobe.labels.matching import label_key, label_text
from skprobe.labels.order import Label
from skprobe.messages import listing, option, warn

NO_CLASS = -1  # The label of a row of no class, in a cache and in the y of an extraction.


class _Record(Protocol):
    @property
    def unknown(self) -> Label | None: ...


class _Schema(Protocol):
    """What this module reads of a `skprobe.schema.Schema`, which is in a higher layer."""

    @property
    def n_classes(self) -> int | None: ...

    @property
    def class_names(self) -> list[Label] | None: ...

    @property
    def provenance(self) -> _Record: ...


def unknown_rows(y: np.ndarray, schema: _Schema | None, unknown: Label | None = None) -> NDArray[np.bool_]:
    """Return which rows are of no class, as booleans of shape (n_rows,).

    They have the label `unknown`, or the one that the extraction of `schema` recorded. If there is such a record and y
    holds column numbers, they have the label -1.

    >>> unknown_rows(np.array(["cat", "oos", "dog"]), None, "oos").tolist()
    [False, True, False]
    """
    if schema is None:
        return has_label(y, unknown)
    refuse_unknown_class(unknown, schema.class_names or ())
    recorded = schema.provenance.unknown
    if recorded is None:
        return has_label(y, unknown)
    if _is_as_stored(y, schema):
        return y == NO_CLASS
    return has_label(y, recorded) | has_label(y, unknown)


def _is_as_stored(y: np.ndarray, schema: _Schema) -> bool:
    """Tell whether y holds column numbers and -1. It does not if its numbers all name classes, as -1 and 1 may."""
    if y.dtype.kind not in "if":
        return False
    labels = set(np.unique(y).tolist())
    if NO_CLASS in labels and labels <= set(schema.class_names or ()):
        return False
    return labels <= set(range(NO_CLASS, schema.n_classes or 0))


def has_label(y: np.ndarray, label: Label | None) -> NDArray[np.bool_]:
    """Return which labels in y are `label`, in any spelling. If `label` is None, none is."""
    if label is None:
        return np.zeros(len(y), bool)
    labels = y.tolist()
    spellings = {each for each in set(labels) if is_same_label(each, label)}
    return np.array([each in spellings for each in labels], bool)


def is_same_label(first: object, second: object) -> bool:
    """Tell whether two labels are spellings of one, as "OOS" and "oos" are, or -1 and "-1"."""
    return label_key(label_text(first)) == label_key(label_text(second))


def checked_unknown(unknown: object) -> str | int | None:
    """Return the option `unknown` as a plain text or whole number, which files can store."""
    if unknown is None:
        return None
    if isinstance(unknown, str) and unknown.strip():
        return str(unknown)
    if isinstance(unknown, Real) and not isinstance(unknown, bool) and float(unknown).is_integer():
        return int(float(unknown))
    raise ValueError(f"{option('unknown')} must be one label, which is a text or a whole number; got {unknown!r}.")


def refuse_unknown_class(unknown: Label | None, classes: Iterable[object]) -> None:
    """Refuse a value of the option `unknown` that is one of the classes."""
    if unknown is not None and any(is_same_label(unknown, name) for name in classes):
        raise unknown_is_class_error(unknown)


def unknown_is_class_error(unknown: Label) -> ValueError:
    """Return the error for a value of the option `unknown` that is one of the classes."""
    return ValueError(
        f"{option('unknown')} is the label of rows that are of none of the classes, but {listing([unknown])} is one "
        f"of the classes. Give such rows a label of their own, or drop {option('unknown')}."
    )


def warn_of_no_unknown_rows(unknown: Label) -> None:
    """Warn that no row has the label that the option `unknown` gives."""
    warn(
        f"No row has the label {listing([unknown])}, which {option('unknown')} gives for rows of no class. Check its "
        f"spelling, or drop {option('unknown')} if the data has no such rows."
    )
