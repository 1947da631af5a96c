"""The options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from skprobe.calibrators.catalogue import PROBES
from skprobe.files.options import ScoreOptions

Holdout = Annotated[Path, Argument(help="Labelled rows that the network never trained on: a cache, or a score file.")]
Calibrator = Annotated[Path, Argument(help="A calibrator from skprobe fit or skprobe.save.")]
Train = Annotated[Path | None, Option(help="A cache of the network's training set, for the probes.")]
Probes = Annotated[
    str | None, Option(help=f"Kinds of probe, separated by commas: any of {', '.join(PROBES)}. The default is linear.")
]
Force = Annotated[bool, Option("--force", help="Overwrite what is at the output path.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]

ClassPrior = Annotated[
    str | None,
    Option(
        help="Class frequencies where the model will run: uniform, cat=0.9,dog=0.1, a number for each column, or a "
        ".json file from skprobe check --save-prior."
    ),
]
KeepTop = Annotated[bool, Option("--keep-top", help="Never change the network's predicted class.")]

_SCORE_FLAGS = {
    "task": Option(
        help="What a row of a score file is: classes (the default); responses, where one column holds each response's "
        "log-probability; or multilabel, with an independent score for each label. A cache records its own."
    ),
    "logits": Option("--logits", help="Score files (tables, .npz, .npy, .pt) hold logits."),
    "probabilities": Option("--probabilities", help="Score files hold probabilities."),
    "classes": Option(help="The class of each score column: a,b,c, or a file with one name on each line."),
    "unknown": Option(help="The label of rows that are of none of the classes. A cache records its own."),
    "label_column": Option(help="The column or array of labels in a score file. 'y_*' matches one-hot columns."),
    "id_column": Option(help="The column of row ids in a score file."),
    "group_column": Option(help="The column or array that says which rows belong together, such as the patient."),
    "score_columns": Option(help="The columns of scores, separated by commas. * matches any text."),
    "delimiter": Option(help="The delimiter of a score file, such as ';' or 'tab'."),
    "encoding": Option(help="The encoding of a score file, such as cp1251."),
    "sheet": Option(help="The sheet to read, if a workbook has several."),
    "header": Option("--header/--no-header", help="Whether a first row of numbers holds the names of the columns."),
}


def with_score_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of ScoreOptions, and pass them to it together as `options`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = ScoreOptions(**{field.name: arguments.pop(field.name) for field in fields(ScoreOptions)})
        command(**arguments, options=options)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    for field in fields(ScoreOptions):
        flag = Annotated[field.type, _SCORE_FLAGS[field.name]]  # type: ignore[name-defined]
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=flag)
        )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
