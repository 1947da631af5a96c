"""skprobe compare: which calibrator to ship, on these rows."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from skprobe.calibrators.catalogue import METHODS, make_probes
from skprobe.cli import flags
from skprobe.cli.choices import compared_methods, method_key, parse_class_prior
from skprobe.cli.outputs import check_output
from skprobe.files.options import ScoreOptions
from skprobe.messages import check_choice
from skprobe.terminal.progress import progress_bar, say


@flags.with_score_flags
def compare(
    holdout: flags.Holdout,
    train: flags.Train = None,
    test: Annotated[
        list[str] | None, Option(help="Rows to score, as PATH or NAME=PATH. Repeat it; the first decides the verdict.")
    ] = None,
    methods: Annotated[list[str] | None, Option(help=f"By commas, from {', '.join(METHODS)}; all by default.")] = None,
    probes: flags.Probes = None,
    class_prior: flags.ClassPrior = None,
    keep_top: flags.KeepTop = False,
    report: Annotated[Path | None, Option(help="Write the verdict, tables and plots as one HTML page.")] = None,
    as_json: flags.Json = False,
    jobs: Annotated[int, Option(help="Folds to fit at once; -1 uses every core.")] = 1,
    labels: Annotated[list[Path] | None, Option(help="A file of labels. Repeat it for each score file.")] = None,
    *,
    options: ScoreOptions,
) -> None:
    """Compare calibrators, and recommend one.

    \b
    Examples, in five folds of the hold-out set and on test sets:
      skprobe compare holdout.h5 --report report.html
      skprobe compare holdout.h5 --train train.h5 --test test.h5 --test fog=fog.h5 --json

    \b
    With no hidden layers, the baselines alone:
      skprobe compare scores.csv --logits
      skprobe compare p.npy --probabilities --labels y.npy --methods platt,isotonic
    """
    names = [method_key(name) for part in methods or () for name in part.split(",")]
    for name in names:
        check_choice("Each of --methods", name, METHODS)
    if jobs == 0:
        raise ValueError("--jobs cannot be 0. Give a number of processes, or -1 for every core.")
    kinds = None if probes is None else make_probes(probes)
    tests = _named_paths(test or [])
    if report is not None:
        inputs = [holdout, train, options.classes, *tests.values(), *(labels or ())]
        check_output(report, inputs, suffixes=(".html", ".htm"), overwrite=True)
    from skprobe.cli.inputs import read_labelled, read_training

    data, *others = read_labelled([holdout, *tests.values()], options, labels or [])
    training = None if train is None else read_training(train, data[0])
    from skprobe.evaluation.compare import run_comparison
    from skprobe.evaluation.splits import Splits

    chosen = compared_methods(names, kinds, bool(data[0].block_names), holdout)
    prior = parse_class_prior(class_prior, data[0].class_names)
    with progress_bar("Fitting", None) as bar:
        splits = Splits.checked(data, train=training, test=dict(zip(tests, others, strict=True)))
        result = run_comparison(splits, chosen, class_prior=prior, keep_top=keep_top, n_jobs=jobs, on_progress=bar.show)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result, flush=True)
    if report is not None:
        result.save_report(report, f"Calibration report: {holdout.name}")
        say(f"The report is in {report}.")


def _named_paths(tests: list[str]) -> dict[str, Path]:
    """A test set without a name takes its file's."""
    paths: dict[str, Path] = {}
    for test in tests:
        name, _, path = test.partition("=")
        if os.path.exists(test) or not (name and path):
            name = Path(test).stem
            path = test
        if name in paths:
            raise ValueError(f"Two test sets are called {name!r}. Name them apart, as in --test NAME={path}.")
        paths[name] = Path(path).expanduser()
    return paths
