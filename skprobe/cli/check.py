"""skprobe check: test whether new rows have drifted from the hold-out set."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.files.options import ScoreOptions

if TYPE_CHECKING:
    import numpy as np
    from sklearn.base import BaseEstimator

    from skprobe.activations import Activations
    from skprobe.decisions.drift import DriftCheck
    from skprobe.decisions.policy import DecisionPolicy

DRIFTED = 3  # The exit status if there is drift. An error gives 1, and a wrong flag gives 2.
_MIN_FREQUENCY = 1e-4  # A zero in --class-prior would mean that the class is never predicted again.
_MAX_CLASSES_SHOWN = 10


@flags.with_score_flags
def check(
    calibrator: flags.Calibrator,
    new: Annotated[Path, Argument(help="The new rows: a cache or a score file, with or without labels.")],
    reference: Annotated[
        Path | None,
        Option(
            help="Labelled rows to compare with, for a calibrator that has no policy. They must be like its "
            "hold-out set, but not the same rows."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")] = False,
    labels: Annotated[Path | None, Option(help="A file of labels, for a score file that has none.")] = None,
    *,
    options: ScoreOptions,
) -> None:
    """Test whether new rows have drifted, and say what to do. The exit status is 3 if they have.

    \b
    Examples:
      skprobe check calibrator.h5 new.h5
      skprobe check calibrator.h5 scores.csv --logits --json
      skprobe check plain.h5 new.h5 --reference test.h5
    """
    from skprobe.calibrators.pipelines import class_names, network_order
    from skprobe.cli.inputs import check_options_apply

    check_options_apply([new, reference or new], options)
    policy = _load_policy(calibrator, reference, options)
    X, y = _read_rows(new, options, labels, policy)
    result = policy.check(X, y)

    # The commands list the classes in the network's order, and by their names.
    names = class_names(policy)
    frequencies = result.class_prior[network_order(policy)].tolist()
    prior_flag = None
    if result.cause == "class mix":
        prior_flag = ",".join(f"{max(frequency, _MIN_FREQUENCY):.3g}" for frequency in frequencies)
    if as_json:
        facts = result.to_dict() | {"classes": names, "class_prior": frequencies, "class_prior_flag": prior_flag}
        print(json.dumps(facts, indent=2, default=str))
    else:
        print(result)
        print(_frequencies_text(result, names, frequencies))
        if prior_flag is not None:
            print(f"Add this to skprobe fit: --class-prior {prior_flag}")
    if result.drifted:
        raise typer.Exit(DRIFTED)


def _load_policy(path: Path, reference: Path | None, options: ScoreOptions) -> "DecisionPolicy":
    """Return the saved policy. For a saved calibrator, return a policy around it that is fitted on `reference`."""
    from sklearn.frozen import FrozenEstimator

    fitted = skprobe.load(path)
    if isinstance(fitted, skprobe.DecisionPolicy):
        if reference is not None:
            raise ValueError(f"{path} has a policy, which holds its own reference rows. Leave out --reference.")
        return fitted
    if reference is None:
        raise ValueError(
            f"{path} has no policy, so it holds no reference rows to compare with. Fit it again with one, as in "
            f"skprobe fit HOLDOUT --coverage 0.95 --force -o {shlex.quote(str(path))}. Or give --reference a file of "
            "labelled rows that are like the hold-out set's, but were not used in the fit."
        )
    X, y = _read_rows(reference, options, None, fitted)
    if y is None:
        raise ValueError(f"The reference {reference} has no labels. Give labelled rows like the hold-out set's.")
    return skprobe.DecisionPolicy(FrozenEstimator(fitted)).fit(X, y)


def _read_rows(
    path: Path, options: ScoreOptions, labels: Path | None, fitted: "BaseEstimator"
) -> "tuple[Activations, np.ndarray | None]":
    """Read a cache or a score file. Return its rows, and its labels as the calibrator names them, if it has any."""
    from skprobe.calibrators.pipelines import last_step
    from skprobe.cli.inputs import check_options_apply, is_cache, read_for_calibrator
    from skprobe.storage.cache.reader import load_cache

    check_options_apply([path], ScoreOptions(), [labels] if labels else [])
    X, columns = load_cache(path) if is_cache(path) else read_for_calibrator(path, options, fitted, labels)
    if columns is None:
        return X, None
    return X, last_step(fitted).column_labels_[columns]


def _frequencies_text(result: "DriftCheck", names: list[object], frequencies: list[float]) -> str:
    """Return a sentence that lists the most common classes among the new rows."""
    ranked = sorted(zip(names, frequencies, strict=True), key=lambda pair: -pair[1])
    shown = ", ".join(f"{name!r} ({frequency:.1%})" for name, frequency in ranked[:_MAX_CLASSES_SHOWN])
    verb = "are" if result.measured else "are estimated to be"
    return textwrap.fill(f"The most common classes in the new rows {verb} {shown}.", 110)
