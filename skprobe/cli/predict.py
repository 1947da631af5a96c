"""skprobe predict: calibrated probabilities for new rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.cli.outputs import check_output
from skprobe.files.options import ScoreOptions
from skprobe.messages import counted, escaped, warn
from skprobe.rows.traits import row_traits
from skprobe.terminal.progress import progress_bar

_DECISION_VERBS = {"accept": "Accepted", "flag": "Flagged"}


@flags.with_score_flags
def predict(
    calibrator: flags.Calibrator,
    new: Annotated[Path, Argument(help="A cache or a score file, with or without labels.")],
    out: Annotated[Path, Option("--out", "-o", help="The .csv or .npz to write.")],
    *,
    options: ScoreOptions,
) -> None:
    """Write each row's class, its calibrated probabilities, and a policy's decisions.

    A response gets its text and its probability of being right. A word or a pixel gets its input and its place.

    \b
    Examples:
      skprobe predict calibrator.h5 new.h5 -o probabilities.csv
      skprobe predict calibrator.h5 scores.csv --logits -o probabilities.npz
    """
    check_output(out, [calibrator, new, options.classes], suffixes=(".csv", ".npz"), overwrite=True)
    from skprobe.calibrators.pipelines import class_names, last_step
    from skprobe.cli.inputs import is_cache, tell_reading
    from skprobe.cli.streams import open_stream
    from skprobe.files.predictions import write_predictions
    from skprobe.storage.cache.reader import CacheStore

    if options.unknown is not None:
        warn("--unknown does nothing here, because predict reads no labels. Give it to skprobe fit.")
    fitted = skprobe.load(calibrator)
    stream = open_stream(new, options, fitted)
    if is_cache(new):  # Opening a score file has already said what was read.
        tell_reading(new, CacheStore(new).schema)
    with progress_bar("Predicting", stream.n_rows) as advance:
        counts = write_predictions(out, class_names(fitted), stream.n_rows, stream.predicted(fitted, advance))
    task = last_step(fitted).schema_.task
    traits = row_traits(task)
    rows = counted(stream.n_rows, traits.row)
    summary = f"{escaped(out)}: {rows}"
    if traits.predicts_class:
        columns = "labels" if task == "multilabel" else "classes"
        summary += f", {len(fitted.classes_):,} {columns}"
    print(summary)
    for name, verb in _DECISION_VERBS.items():
        if name in counts:
            print(f"{verb} {counts[name]:,} of {rows} ({counts[name] / stream.n_rows:.1%}).")
