"""Read an option that lists labels, such as `classes`: a sequence, a text with commas, or a file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skprobe.files.tables import is_parquet, is_workbook, read_table
from skprobe.files.tables.text_file import TextFile
from skprobe.labels.matching import normalised
from skprobe.labels.order import Label, check_class_names
from skprobe.messages import listing, option

LabelList = Sequence[Label] | str | os.PathLike[str]

# The first cell of a workbook is a header, and not a class, if it is one of these.
_HEADERS = ("class", "classes", "class name", "class names", "label", "labels", "name", "names")


def listed_labels(given: LabelList) -> list[Label] | None:
    """Return the labels in a sequence, in a file with one a line, or between commas. Return None for any other text."""
    if not isinstance(given, str | os.PathLike):
        return np.asarray(given).ravel().tolist()
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        return _read_labels(Path(path))
    if isinstance(given, str) and "," in given:
        return [name.strip() for name in given.split(",")]
    return None


def read_classes(classes: LabelList, n_classes: int) -> list[Label]:
    """Return the name of every logit column, from the value of the option `classes`."""
    names = listed_labels(classes)
    if names is None:
        raise FileNotFoundError(f"{option('classes', classes)} is neither a file of names nor a list such as cat,dog.")
    check_class_names(names, n_classes)
    if "" in names:
        raise ValueError(f"{option('classes')} has an empty name among {listing(names)}. Name every class.")
    return names


def _read_labels(path: Path) -> list[str]:
    """Return the labels in a file. Each line of a text file is one label, even if it has commas."""
    if not (is_workbook(path) or is_parquet(path)):
        return [line.strip() for line in TextFile(path, None).lines() if line.strip()]
    table = read_table(path, header=False)
    if len(table.header) > 1:
        raise ValueError(f"{path} has {len(table.header)} columns. Keep only the one of names, in the classes' order.")
    names = [cells[0] for _, cells in table.rows()]
    if names and is_workbook(path) and normalised(names[0]) in _HEADERS:
        return names[1:]
    return names
