"""skprobe compare: compare calibrators on labelled rows, and recommend one."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from skprobe.calibrators.catalogue import METHOD_NAMES, make_probes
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
        list[str] | None,
        Option(help="A test set, as PATH or NAME=PATH. Repeat it for several; the first decides the verdict."),
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option(
            help=f"The methods to compare, separated by commas. The default is all that suit the task, of "
            f"{', '.join(METHOD_NAMES)}."
        ),
    ] = None,
    probes: flags.Probes = None,
    class_prior: flags.ClassPrior = None,
    keep_top: flags.KeepTop = False,
    max_error: Annotated[
        float | None,
        Option(help="Show how many rows can go without review if at most this share may be wrong, such as 0.05."),
    ] = None,
    report: Annotated[Path | None, Option(help="Also write the advice, tables and plots to this HTML file.")] = None,
    as_json: flags.Json = False,
    jobs: Annotated[int, Option(help="How many folds to fit in parallel. Give -1 to use every core.")] = 1,
    labels: Annotated[list[Path] | None, Option(help="A file of labels. Repeat it for each score file.")] = None,
    *,
    options: ScoreOptions,
) -> None:
    """Compare calibrators, and recommend one.

    \b
    Score by five-fold cross-validation on the hold-out set, or on test sets:
      skprobe compare holdout.h5 --report report.html
      skprobe compare holdout.h5 --train train.h5 --test test.h5 --test fog=fog.h5 --json

    \b
    Compare the methods that need no hidden layers, on a file of scores:
      skprobe compare scores.csv --logits
      skprobe compare p.npy --probabilities --labels y.npy --methods platt,isotonic
      skprobe compare logprobs.csv --task responses
    """
    method_names = _method_names(methods or [])
    if jobs == 0:
        raise ValueError("--jobs cannot be 0. Give a number of processes, or -1 for every core.")
    probe_kinds = None if probes is None else make_probes(probes)
    test_paths = _named_paths(test or [])
    label_paths = labels or []
    if report is not None:
        inputs = [holdout, train, options.classes, *test_paths.values(), *label_paths]
        check_output(report, inputs, suffixes=(".html", ".htm"), overwrite=True)

    # These imports are slow, so each waits until the checks above it have passed.
    from skprobe.cli.inputs import read_labelled, read_training

    holdout_data, *test_data = read_labelled([holdout, *test_paths.values()], options, label_paths)
    X, _ = holdout_data
    training_data = None if train is None else read_training(train, X)

    from skprobe.evaluation.compare import run_comparison
    from skprobe.evaluation.splits import ComparisonSets

    n_train = 0 if training_data is None else len(training_data[0])
    estimators = compared_methods(method_names, probe_kinds, X.schema, holdout, (len(X), n_train))
    prior = parse_class_prior(class_prior, X.class_names)
    tests = dict(zip(test_paths, test_data, strict=True))
    with progress_bar("Fitting", None) as bar:
        sets = ComparisonSets.checked(holdout_data, train=training_data, test=tests)
        result = run_comparison(
            sets,
            estimators,
            class_prior=prior,
            keep_top=keep_top,
            max_error=max_error,
            n_jobs=jobs,
            on_progress=bar.show,
        )
    print(json.dumps(result.to_dict(), indent=2) if as_json else result, flush=True)
    if report is not None:
        result.save_report(report, f"Calibration report: {holdout.name}")
        say(f"The report is in {report}.")


def _method_names(values: list[str]) -> list[str]:
    """Return the methods that the values of --methods name, and refuse unknown ones."""
    names = [method_key(name) for value in values for name in value.split(",")]
    for name in names:
        check_choice("Each of --methods", name, METHOD_NAMES)
    return names


def _named_paths(values: list[str]) -> dict[str, Path]:
    """Return the path of each --test by its name. A test set that is given no name is named after its file."""
    paths: dict[str, Path] = {}
    for value in values:
        name, _, path = value.partition("=")
        if os.path.exists(value) or not (name and path):  # A file's own name may contain "=".
            name = Path(value).stem
            path = value
        if name in paths:
            raise ValueError(f"Two test sets are called {name!r}. Give one another name, as in --test NAME={path}.")
        paths[name] = Path(path).expanduser()
    return paths
