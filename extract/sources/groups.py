"""Check the groups that the option `groups` or a Dataset's items give. The rows of a group stay in one fold."""

import os
from pathlib import Path

import numpy as np

from extract.sources.arrays import as_column
from skprobe.files.tables.text_file import TextFile
from skprobe.files.tables.typed import as_text
from skprobe.messages import advice, option
from skprobe.reading import Parts

# A cache is rewritten whenever a batch has longer texts than all before it. Widths in these steps make that rare.
_WIDTH_STEP = 32


def read_groups(given: object) -> tuple[np.ndarray, Parts]:
    """Return the groups that the option gives, as values or as the path of a file, and what to call their source."""
    if not isinstance(given, str | os.PathLike):
        return checked_groups(given, option("groups")), Parts("option", ["groups"])
    path = Path(given).expanduser()
    if not path.is_file():
        values = advice(shell="", python="a group for each input, or ")
        raise FileNotFoundError(
            f"{option('groups', str(given))} is not a file. Give {values}a file with one group on each line. To name "
            f"a column or a key of the data, use {option('group_column')}."
        )
    if path.suffix.lower() == ".npy":
        return checked_groups(np.load(path, allow_pickle=False), str(path)), Parts("file", [path.name])
    lines = [line.strip() for line in TextFile(path, None).lines()]
    while lines and not lines[-1]:
        lines.pop()
    return checked_groups(lines, str(path)), Parts("file", [path.name])


def checked_groups(values: object, owner: str) -> np.ndarray:
    """Return groups as numbers or as texts, and refuse a missing one. `owner` is what messages call their holder."""
    column = as_column(values, "groups")
    assert column is not None
    if column.dtype.kind in "biu":
        return column
    # The values are taken as given, since numpy turns a NaN among texts into the text "nan".
    originals = values if isinstance(values, list | tuple) and np.ndim(values) == 1 else column.tolist()
    texts = np.array([_group_text(value) for value in originals], str)
    missing = np.flatnonzero(texts == "")
    if len(missing):
        raise ValueError(
            f"{owner} has no group for {len(missing):,} of {len(texts):,} inputs. Give every input a group. An input "
            "that is related to no other gets a group of its own."
        )
    return column if column.dtype.kind == "f" else texts


def as_stored(groups: np.ndarray) -> np.ndarray:
    """Return groups as numbers if they are numbers, and otherwise as UTF-8 bytes."""
    if groups.dtype.kind != "U":
        return groups
    return np.char.encode(groups, "utf-8", "surrogateescape")


def stored_item_groups(values: object) -> np.ndarray:
    """Return the groups of one batch of items, in a type that is the same for nearly all batches."""
    encoded = as_stored(checked_groups(values, "A batch of the Dataset"))
    if encoded.dtype.kind != "S":
        return encoded
    width = (encoded.dtype.itemsize // _WIDTH_STEP + 1) * _WIDTH_STEP
    return encoded.astype(f"S{width}")


def _group_text(value: object) -> str:
    try:
        return as_text(value)
    except TypeError:  # The missing value of pandas cannot be compared.
        return ""
