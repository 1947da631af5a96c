"""A file of logits or probabilities, whatever its form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from skprobe.files.tables import Table
from skprobe.messages import listing

CHUNK_ROWS = 2**13

# For each role, tiers of names. A later tier counts only where the file has no name of an earlier one.
USUAL: dict[str, list[tuple[str, ...]]] = {
    "label": [
        ("label", "labels", "class", "target", "targets", "gold_label", "true_label", "true_labels", "y_true"),
        ("y", "category", "sentiment", "class_name", "true_class", "truth", "ground_truth", "actual", "y_test"),
    ],
    "id": [
        ("id", "ids", "row_id", "row_ids"),
        ("idx", "uid", "guid", "sample_id", "image_id"),
        ("path", "image", "file", "filename", "file_name", "filepath", "file_path", "image_path"),
        ("index", "row"),
    ],
    "group": [("group", "groups", "group_id")],
}


@dataclass(frozen=True)
class ScoreOptions:
    """The command line's options for score files, under the same names."""

    logits: bool = False
    probabilities: bool = False
    classes: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    score_columns: str | None = None
    delimiter: str | None = None
    encoding: str | None = None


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


def find_named(table: Table, name: str, flag: str) -> int:
    places = [place for place, title in enumerate(table.header) if title == name] or table.find([name])
    if len(places) != 1:
        raise ValueError(
            f"{table.path} has {len(places) or 'no'} columns called {name!r}: it has "
            f"{listing(table.header, 20)}. Correct the file, or {flag}."
        )
    return places[0]


def find_role(table: Table, role: str, options: ScoreOptions, taken: list[int]) -> int | None:
    """The column that the options name, or else the one with a usual name."""
    name = getattr(options, f"{role}_column", None)
    if name is not None:
        return find_named(table, name, f"--{role}-column")
    for tier in USUAL[role]:
        places = [place for place in table.find(tier) if place not in taken]
        if len(places) > 1:
            remedy = "Rename all but one" if role == "group" else f"Choose one with --{role}-column"
            raise ValueError(
                f"{table.path} has several columns that may hold the {role}: "
                f"{listing(table.header[place] for place in places)}. {remedy}."
            )
        if places:
            return places[0]
    return None


def chosen_scores(table: Table, options: ScoreOptions) -> list[int]:
    """The columns of --score-columns, in its order. A name may hold * and ?."""
    places: list[int] = []
    for name in map(str.strip, options.score_columns.split(",") if options.score_columns else []):
        matches = [place for place, title in enumerate(table.header) if fnmatchcase(title, name)]
        is_pattern = matches and name not in table.header
        places += matches if is_pattern else [find_named(table, name, "--score-columns")]
    return list(dict.fromkeys(places))
