"""A file of logits or probabilities, whatever its form."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, find_named, find_usual
from skprobe.files.tables import Table
from skprobe.files.tables.savetxt import COMMENT

CHUNK_ROWS = 2**13
MOST_CLASSES = 1_000_000

# What programs call the predicted class, folded.
PREDICTION = re.compile(
    r"(y ?|\.)?pred(ict(ed|ions?)?|s)?( (labels?|class(es)?|y|id|idx|index|name|category))?|y ?hat|argmax|top ?1( \w+)?"
    r"|(label|class) pred(icted)?"
)

_LOGITS = ("logits", "logit")
_PROBABILITIES = ("probabilities", "probability", "probs", "prob", "proba", "probas", "p", "y_proba", "pred_probs")
_EITHER = ("scores", "score", "x", "y_score", "predictions", "outputs")


@dataclass(frozen=True)
class Predictions:
    """The class that a file says was predicted for each row."""

    name: str
    chunks: Callable[[], Iterator[np.ndarray]]  # Cut as the scores are.
    is_certain: bool = True  # A second column of labels may hold predictions, or the truth again.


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
    predicted: Predictions | None = None


def chunk_rows(width: int) -> int:
    return max(1, min(CHUNK_ROWS, 2**19 // width))


def find_role(table: Table, role: str, options: ScoreOptions, taken: list[int]) -> int | None:
    """The column that the options name, or else the one with a usual name."""
    name = getattr(options, f"{role}_column", None)
    if name is not None:
        return find_named(table, name if table.find([name]) else name.removeprefix(COMMENT), f"--{role}-column")
    return find_usual(table, role, SCORE_ROLES[role], taken, None if role == "group" else f"--{role}-column")


def usual_scores(table: Table, options: ScoreOptions, among: list[int]) -> list[int]:
    """Those of some arrays, or columns of lists, that have a usual name for the scores."""
    own, other = (_LOGITS, _PROBABILITIES) if options.logits else (_PROBABILITIES, _LOGITS)
    for names in (own, _EITHER):
        if places := [place for place in table.find(names) if place in among]:
            return places
    if set(table.find(other)) & set(among):
        raise ValueError(f"{table.path} holds {other[0]}, not {own[0]}, by the names in it. Pass --{other[0]}.")
    return []


def one_hot_columns(table: Table, options: ScoreOptions) -> list[int]:
    """The columns of a --label-column that is a pattern for several."""
    pattern = options.label_column
    if pattern is None or pattern in table.header:
        return []
    places = [place for place, title in enumerate(table.header) if fnmatchcase(title, pattern)]
    return places if len(places) > 1 else []


def chosen_scores(table: Table, options: ScoreOptions) -> list[int]:
    """The columns of --score-columns, in its order. A name may hold * and ?."""
    places: list[int] = []
    for name in map(str.strip, options.score_columns.split(",") if options.score_columns else []):
        name = name if name in table.header else name.removeprefix(COMMENT)
        matches = [place for place, title in enumerate(table.header) if fnmatchcase(title, name)]
        is_pattern = matches and name not in table.header
        places += matches if is_pattern else [find_named(table, name, "--score-columns")]
    return list(dict.fromkeys(places))
