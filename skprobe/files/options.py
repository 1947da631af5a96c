"""The options for reading score files. This module imports nothing heavy, because --help needs it."""

from dataclasses import dataclass

from skprobe.tasks import Task


@dataclass(frozen=True)
class ScoreOptions:
    """The command line's options for score files, under the same names."""

    logits: bool = False
    probabilities: bool = False
    classes: str | None = None
    unknown: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    score_columns: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    task: Task | None = None  # None is "auto": the task of the rows that these must agree with, or else "classes".
