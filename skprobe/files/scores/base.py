"""The interface of a score file, and the options that name columns. Both serve for tables and for arrays."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, find_named, find_usual
from skprobe.files.tables.savetxt import COMMENT
from skprobe.files.tables.table import NamedColumns

MAX_PROBABILITY = 1.001  # Rounding can lift a probability of 1 a little.
NAME_THE_SCORES = "Name the score columns with --score-columns"

# These bound the search for groups among the columns that are left out.
MIN_GROUPS = 50
MAX_ID_LENGTH = 64
N_SAMPLED_ROWS = 50_000

# The usual names of an array, or of a column of lists, that holds all the scores.
_LOGITS = ("logits", "logit")
_PROBABILITIES = ("probabilities", "probability", "probs", "prob", "proba", "probas", "p", "y_proba", "pred_probs")
_EITHER = ("scores", "score", "x", "y_score", "predictions", "outputs")


@dataclass(frozen=True)
class ColumnUse:
    """What each column of a table, or each array of a file, is used for. All are given by their names in the file.

    A table without a header has the names "1", "2", and so on. The only array of a file has an empty name.
    """

    scores: list[str]
    labels: list[str] = field(default_factory=list)  # There are several if the labels are one-hot.
    ids: str | None = None
    groups: str | None = None
    class_names: str | None = None
    predictions: str | None = None  # This column is only compared with the scores.
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ScoreRows:
    """Some rows of a score file. A field is None if the file does not have it, or if it was not asked for."""

    scores: NDArray[np.float64]  # The shape is (rows, score columns), in the file's order.
    ids: np.ndarray | None = None
    predictions: np.ndarray | None = None
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def joined(cls, chunks: list[Self]) -> Self:
        """Return the rows of several chunks as one."""
        names = [each.name for each in fields(cls) if getattr(chunks[0], each.name) is not None]
        return cls(**{name: np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in names})


@dataclass(frozen=True)
class ScoreFile:
    """A file of logits or probabilities whose columns have been chosen. The rows are still on the disk."""

    path: Path
    n_rows: int
    width: int  # The number of score columns.
    column_names: list[str] | None  # The names of the score columns, if each has its own.
    use: ColumnUse
    # This reads the file again. It is given the names of the fields of `ScoreRows` that are wanted beside the scores.
    chunks: Callable[[Collection[str]], Iterator[ScoreRows]]
    locate: Callable[[int], str]  # This says where the user finds a row, as in "line 7".
    names_are_classes: bool = False  # Otherwise the names may have affixes, as "p_cat" and "logit 0" do.
    # A second column of labels is compared like predictions, but it may also hold the true labels again.
    has_certain_predictions: bool = False
    # This reads the first cells of those left-out columns that may hold ids, and returns them by the column's name.
    sample_left_out: Callable[[], dict[str, list[str]]] = dict
    label_names: list[str] | None = None  # What the file calls the numbers in its column of labels.
    is_multilabel: bool = False  # Whether each score is that of an independent label.
    has_responses: bool = False  # Whether each row is a response. The chunks then hold its log-odds.


def find_role(table: NamedColumns, role: str, options: ScoreOptions, taken: Collection[int] = ()) -> int | None:
    """Return the column of the "label", "id" or "group": the one that the options name, or one with a usual name."""
    name = {"label": options.label_column, "id": options.id_column, "group": options.group_column}[role]
    flag = f"--{role}-column"
    if name is None:
        return find_usual(table, role, SCORE_ROLES[role], taken, flag)
    if not table.find([name]):
        name = name.removeprefix(COMMENT)  # The user may have copied the first name of a header that is a comment.
    return find_named(table, name, flag)


def without_label_files_column(table: NamedColumns, options: ScoreOptions, has_label_file: bool) -> ScoreOptions:
    """Return the options for a score file. Where --labels gives a file, --label-column need only be in that one."""
    name = options.label_column
    if name is None or not has_label_file:
        return options
    if table.find([name, name.removeprefix(COMMENT)]) or _matching(table, name):
        return options
    return replace(options, label_column=None)


def usual_scores(table: NamedColumns, options: ScoreOptions, among: Collection[int]) -> list[int]:
    """Return those of some arrays, or columns of lists, that have a usual name for the scores."""
    own_names = _LOGITS if options.logits else _PROBABILITIES
    other_names = _PROBABILITIES if options.logits else _LOGITS
    for names in (own_names, _EITHER):
        columns = [column for column in table.find(names) if column in among]
        if columns:
            return columns
    if any(column in among for column in table.find(other_names)):
        kind = other_names[0]
        raise ValueError(f"{table.path} holds {kind}, not {own_names[0]}, by the names in it. Pass --{kind}.")
    return []


def named_one_hot_columns(table: NamedColumns, options: ScoreOptions) -> list[int]:
    """Return the columns of --label-column if it is a pattern that matches several, and otherwise none."""
    pattern = options.label_column
    if pattern is None or pattern in table.header:
        return []
    columns = _matching(table, pattern)
    return columns if len(columns) > 1 else []


def named_score_columns(table: NamedColumns, options: ScoreOptions) -> list[int]:
    """Return the columns of --score-columns, in the option's order. A name may be a pattern with * and ?."""
    if not options.score_columns:
        return []
    exact_names = set(table.header)
    columns = []
    for name in map(str.strip, options.score_columns.split(",")):
        if name not in exact_names:
            name = name.removeprefix(COMMENT)
        matches = [] if name in exact_names else _matching(table, name)
        columns += matches or [find_named(table, name, "--score-columns")]
    return list(dict.fromkeys(columns))


def _matching(table: NamedColumns, pattern: str) -> list[int]:
    return [column for column, name in enumerate(table.header) if fnmatchcase(name, pattern)]
