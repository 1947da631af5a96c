"""A file of logits or probabilities, whatever its form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, find_named, find_usual
from skprobe.files.tables import Table

CHUNK_ROWS = 2**13


@dataclass(frozen=True)
class ScoreFile:
    """The rows stay on the disk. Each function reads them again."""

    path: Path
    n_rows: int
    width: int
    titles: list[str] | None  # Of the score columns, as the file writes them.
    scores: Callable[[], Iterator[np.ndarray]]
    ids: Callable[[], Iterator[np.ndarray]] | None  # Cut into the same chunks as the scores.
    column: Callable[[str], np.ndarray | None]  # All of "label" or "group", if the file has it.
    locate: Callable[[int], str]  # A row, as the user would find it.
    titles_are_classes: bool = False  # Otherwise they may be "p_cat" or "logit 0".


def chunk_rows(width: int) -> int:
    return max(1, min(CHUNK_ROWS, 2**19 // width))


def find_role(table: Table, role: str, options: ScoreOptions, taken: list[int]) -> int | None:
    """The column that the options name, or else the one with a usual name."""
    name = getattr(options, f"{role}_column", None)
    if name is not None:
        return find_named(table, name, f"--{role}-column")
    return find_usual(table, role, SCORE_ROLES[role], taken, None if role == "group" else f"--{role}-column")


def chosen_scores(table: Table, options: ScoreOptions) -> list[int]:
    """The columns of --score-columns, in its order. A name may hold * and ?."""
    places: list[int] = []
    for name in map(str.strip, options.score_columns.split(",") if options.score_columns else []):
        matches = [place for place, title in enumerate(table.header) if fnmatchcase(title, name)]
        is_pattern = matches and name not in table.header
        places += matches if is_pattern else [find_named(table, name, "--score-columns")]
    return list(dict.fromkeys(places))
