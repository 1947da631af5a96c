"""Warn of rows that seem to come in groups, where no groups were read. Groups are never taken on a guess."""

import re
import shlex
from collections.abc import Collection

import numpy as np

from skprobe.common.numbers import parse_number
from skprobe.files.scores.base import MAX_ID_LENGTH, MIN_GROUPS, ScoreFile
from skprobe.files.scores.column_names import INDEX
from skprobe.labels.matching import normalised
from skprobe.messages import warn

# A column with fewer and larger groups is more likely a category. A few repeats in a column may be chance.
_MAX_MEAN_GROUP_SIZE = 20
_MIN_MEAN_GROUP_SIZE = 1.1
_IDENTIFIER_NAME = re.compile(r"(.* )?(id|(patient|subject|person|user|customer|speaker|session|case|study)(id)?)")


def warn_of_unused_groups(file: ScoreFile, ids: np.ndarray | None, class_names: Collection[object]) -> None:
    """Warn if a file has no groups, although its row ids repeat or a left-out column identifies many small groups."""
    if file.use.groups is not None:
        return
    name = file.use.ids
    if name is not None and ids is not None and not _is_index(name):
        filled = ids[ids != ""] if ids.dtype.kind == "U" else ids
        n_distinct = len(np.unique(filled))
        if n_distinct < len(filled):
            _warn(file, name, f"the row ids in {name!r} repeat: {len(filled):,} rows have {n_distinct:,} ids")
            return
    classes = set(map(str, class_names))
    for name, cells in file.sample_left_out().items():
        cells = [cell for cell in cells if cell]
        if _identifies_groups(name, cells, classes):
            counts = f"{len(set(cells)):,} values in {len(cells):,} rows"
            _warn(file, name, f"{name!r} is left out, but seems to name groups of rows: it has {counts}")
            return


def _is_index(name: str) -> bool:
    """Tell whether ids only number the rows. Such numbers start again wherever two tables were joined."""
    return INDEX.fullmatch(normalised(name)) is not None or normalised(name) in ("index", "idx", "row")


def _identifies_groups(name: str, cells: list[str], classes: set[str]) -> bool:
    """Tell whether cells are the ids of many small groups, and not texts, classes or measurements."""
    distinct = set(cells)
    if len(distinct) < MIN_GROUPS or not _MIN_MEAN_GROUP_SIZE <= len(cells) / len(distinct) <= _MAX_MEAN_GROUP_SIZE:
        return False
    if _IDENTIFIER_NAME.fullmatch(normalised(name)):
        return not distinct <= classes
    # Under another name, a number may be an age or a length, and several words may be the input.
    return all(_is_code(cell) and cell not in classes for cell in distinct)


def _is_code(cell: str) -> bool:
    """Tell whether a cell is one short word with both letters and digits, such as "P017"."""
    has_both = any(map(str.isalpha, cell)) and any(map(str.isdigit, cell))
    return has_both and len(cell) <= MAX_ID_LENGTH and " " not in cell and parse_number(cell) is None


def _warn(file: ScoreFile, name: str, evidence: str) -> None:
    warn(
        f"{file.path}: {evidence}. Each row is counted as independent, which overstates the confidence if rows with "
        f"the same value belong together, as the scans of one patient do. If so, pass --group-column "
        f"{shlex.quote(name)}."
    )
