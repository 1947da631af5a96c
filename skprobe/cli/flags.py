"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skprobe.calibrators.catalogue import PROBES

Holdout = Annotated[Path, Argument(help="Labelled rows that the network never trained on: a cache, or a score file.")]
Calibrator = Annotated[Path, Argument(help="A calibrator from skprobe fit or skprobe.save.")]
Train = Annotated[Path | None, Option(help="A cache of the network's training set, for the probes.")]
Probes = Annotated[str | None, Option(help=f"Kinds of probe, by commas, from {', '.join(PROBES)}; linear by default.")]
Force = Annotated[bool, Option("--force", help="Overwrite what is at the output path.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]

Logits = Annotated[bool, Option("--logits", help="Score files (.npz, .npy, CSV, TSV) hold logits.")]
Probabilities = Annotated[bool, Option("--probabilities", help="Score files hold probabilities.")]
Classes = Annotated[str | None, Option(help="Each score column's class: a,b,c or a file with one name a line.")]
LabelColumn = Annotated[str | None, Option(help="A score file's column, or array, of labels.")]
IdColumn = Annotated[str | None, Option(help="Its column of row ids.")]
ScoreColumns = Annotated[str | None, Option(help="Its columns of scores, by commas; * matches any text.")]
Delimiter = Annotated[str | None, Option(help="Its delimiter, such as ';' or 'tab'.")]
Encoding = Annotated[str | None, Option(help="Its encoding, such as cp1251.")]
ClassPrior = Annotated[
    str | None,
    Option(help="Class frequencies where the model will run: uniform, cat=0.9,dog=0.1, or a number for each column."),
]
KeepTop = Annotated[bool, Option("--keep-top", help="Never change the network's predicted class.")]
