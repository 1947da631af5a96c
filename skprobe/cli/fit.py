"""skprobe fit: fit one calibrator, and save it."""

from pathlib import Path
from typing import Annotated

from typer import Option

import skprobe
from skprobe.calibrators.catalogue import METHODS, make_calibrator, make_probes
from skprobe.cli import flags
from skprobe.cli.outputs import check_output
from skprobe.cli.terminal import progress_bar
from skprobe.common.ranks import sharing_work
from skprobe.messages import check_choice, warn


def fit(
    holdout: flags.Holdout,
    out: Annotated[Path, Option("--out", "-o", help="The calibrator to write.")],
    train: flags.Train = None,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = "probe",
    probes: flags.Probes = None,
    device: Annotated[str, Option(help="Where probes train: auto, cpu, cuda or cuda:N.")] = "auto",
    force: flags.Force = False,
    logits: flags.Logits = False,
    probabilities: flags.Probabilities = False,
    labels: Annotated[Path | None, Option(help="A file of labels, for a score file that has none.")] = None,
    classes: flags.Classes = None,
    label_column: flags.LabelColumn = None,
    id_column: flags.IdColumn = None,
    score_columns: flags.ScoreColumns = None,
    delimiter: flags.Delimiter = None,
    encoding: flags.Encoding = None,
) -> None:
    """Fit a calibrator on a hold-out set, and save it.

    \b
    Examples:
      skprobe fit holdout.h5 -o calibrator.h5
      skprobe fit holdout.h5 --train train.h5 -o calibrator.h5
      skprobe fit holdout.h5 --train train.h5 --probes linear,mlp -o calibrator.h5
      skprobe fit scores.csv --logits --method temperature -o calibrator.h5
      torchrun --nproc-per-node 4 -m skprobe fit holdout.h5 --train train.h5 -o calibrator.h5
    """
    check_choice("--method", method, METHODS)
    if method != "probe" and (flag := "--train" if train else probes and "--probes"):
        raise ValueError(f"{flag} is for the probes, and --method {method} has none. Leave out one or the other.")
    kinds = None if probes is None else make_probes(probes)
    from skprobe.calibrators.probing import with_trained_probes
    from skprobe.cli.describe import as_text, describe_calibrator
    from skprobe.cli.inputs import read_labelled, read_training
    from skprobe.files.scores import ScoreOptions, labels_beside

    check_output(out, [holdout, train, labels, labels_beside(holdout), classes], overwrite=force)
    options = ScoreOptions(logits, probabilities, classes, label_column, id_column, score_columns, delimiter, encoding)
    [(X, y)] = read_labelled([holdout], options, [labels] if labels else [])
    training = None if train is None else read_training(train, X)
    calibrator = make_calibrator(method)
    if method == "probe" and X.block_names:
        calibrator.set_params(probes=kinds, device=device)
    elif device not in ("auto", "cpu"):
        warn(f"Only probes train on --device {device}, and this fit has none, so it runs on the CPU.")
    if method == "probe" and not X.block_names:
        warn(f"{holdout} has no hidden layers, so probe scaling is temperature scaling. See --method for others.")
    with sharing_work() as ranks:
        with progress_bar("Fitting", 1 if training is None else 2, shown=ranks.rank == 0) as advance:
            if training is not None:
                calibrator = with_trained_probes(calibrator, *training)
                advance(1)
            calibrator.fit(X, y)
            advance(1)
        if ranks.rank == 0:
            skprobe.save(calibrator, out)
            print(as_text(out, describe_calibrator(calibrator, out) | {"n_rows": len(X)}))
