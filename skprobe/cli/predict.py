"""skprobe predict: calibrated probabilities for new rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.cli.outputs import check_output
from skprobe.files.options import ScoreOptions
from skprobe.messages import counted, escaped
from skprobe.terminal.progress import progress_bar


@flags.with_score_flags
def predict(
    calibrator: flags.Calibrator,
    new: Annotated[Path, Argument(help="A cache or a score file, with or without labels.")],
    out: Annotated[Path, Option("--out", "-o", help="The .csv or .npz to write.")],
    *,
    options: ScoreOptions,
) -> None:
    """Write each row's class and calibrated probabilities.

    \b
    Examples:
      skprobe predict calibrator.h5 new.h5 -o probabilities.csv
      skprobe predict calibrator.h5 scores.csv --logits -o probabilities.npz
    """
    check_output(out, [calibrator, new, options.classes], suffixes=(".csv", ".npz"), overwrite=True)
    from skprobe.calibrators.pipelines import class_names
    from skprobe.cli.streams import open_stream
    from skprobe.files.predictions import write_predictions

    fitted = skprobe.load(calibrator)
    stream = open_stream(new, options, fitted)
    with progress_bar("Predicting", stream.n_rows) as advance:
        write_predictions(out, class_names(fitted), stream.n_rows, stream.predicted(fitted, advance))
    print(f"{escaped(out)}: {counted(stream.n_rows)}, {len(fitted.classes_):,} classes")
