"""skprobe check: test whether new rows have drifted from the hold-out set."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.files.options import ScoreOptions
from skprobe.messages import escaped, warn

if TYPE_CHECKING:
    import numpy as np
    from sklearn.base import BaseEstimator

    from skprobe.activations import Activations
    from skprobe.decisions.drift import DriftCheck
    from skprobe.decisions.policy import DecisionPolicy

DRIFTED = 3  # The exit status if there is drift. An error gives 1, and a wrong flag gives 2.
_MAX_CLASSES_IN_FLAG = 10  # The frequencies of more classes are too long to print.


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
    save_prior: Annotated[
        Path | None, Option(help="Write the new class frequencies to this .json file, for skprobe fit --class-prior.")
    ] = None,
    force: flags.Force = False,
    *,
    options: ScoreOptions,
) -> None:
    """Test whether new rows have drifted, and say what to do. The exit status is 3 if they have.

    \b
    Examples:
      skprobe check calibrator.h5 new.h5
      skprobe check calibrator.h5 scores.csv --logits --json
      skprobe check calibrator.h5 new.h5 --save-prior prior.json
      skprobe check plain.h5 new.h5 --reference test.h5
    """
    from skprobe.cli.choices import write_class_prior
    from skprobe.cli.inputs import check_options_apply
    from skprobe.cli.outputs import check_output

    check_options_apply([new, reference or new], options)
    if save_prior is not None:
        check_output(save_prior, [calibrator, new, reference, labels], suffixes=(".json",), overwrite=force)
    policy = _load_policy(calibrator, reference, options)
    rules = policy.rules
    if save_prior is not None and rules.task == "multilabel":
        raise ValueError("--save-prior is for --class-prior, which many labels a row do not have. Leave it out.")
    X, columns = _read_rows(new, options, labels, policy)
    targets = None if columns is None else rules.targets_of_file(columns)
    result = _in_network_order(rules.check(X, targets), policy)

    assert result.suggested_prior is not None
    frequencies = result.suggested_prior.tolist()
    if save_prior is not None:
        write_class_prior(save_prior, result.classes, frequencies)
        if result.cause == "inputs":
            warn(f"The inputs have changed, so the frequencies in {save_prior} cannot be trusted. Label new rows.")
    prior_flag = None
    if result.cause == "class mix" and rules.task == "classes":
        prior_flag = ",".join(f"{frequency:.3g}" for frequency in frequencies)
    if as_json:
        print(json.dumps(result.to_dict() | {"class_prior_flag": prior_flag}, indent=2, default=str))
    else:
        print(result)
        if prior_flag is not None:
            print(_prior_advice(prior_flag, len(frequencies), save_prior))
    if result.drifted:
        raise typer.Exit(DRIFTED)


def _load_policy(path: Path, reference: Path | None, options: ScoreOptions) -> "DecisionPolicy":
    """Return the saved policy. For a saved calibrator, return a policy around it that is fitted on `reference`."""
    import numpy as np
    from sklearn.frozen import FrozenEstimator

    from skprobe.calibrators.pipelines import last_step

    fitted = skprobe.load(path)
    if isinstance(fitted, skprobe.DecisionPolicy):
        if reference is not None:
            raise ValueError(f"{path} has a policy, which holds its own reference rows. Leave out --reference.")
        return fitted
    if reference is None:
        flag = "--min-recall" if last_step(fitted).schema_.task == "multilabel" else "--coverage"
        raise ValueError(
            f"{path} has no policy, so it holds no reference rows to compare with. Fit it again with one, as in "
            f"skprobe fit HOLDOUT {flag} 0.95 --force -o {shlex.quote(str(path))}. Or give --reference a file of "
            "labelled rows that are like the hold-out set's, but were not used in the fit."
        )
    X, columns = _read_rows(reference, options, None, fitted)
    if columns is None:
        raise ValueError(f"The reference {reference} has no labels. Give labelled rows like the hold-out set's.")
    if columns.ndim == 2:  # Many labels a row are in the form that a fit takes.
        return skprobe.DecisionPolicy(FrozenEstimator(fitted)).fit(X, columns)
    labels = last_step(fitted).column_labels_
    unknown = None
    if (columns < 0).any():
        unknown = str(X.schema.provenance.unknown) if labels.dtype.kind in "UO" else int(min(labels.min(), 0)) - 1
        labels = np.append(labels, unknown)  # The column -1 picks this last label.
    return skprobe.DecisionPolicy(FrozenEstimator(fitted), unknown=unknown).fit(X, labels[columns])


def _read_rows(
    path: Path, options: ScoreOptions, labels: Path | None, fitted: "BaseEstimator"
) -> "tuple[Activations, np.ndarray | None]":
    """Read a cache or a score file. Return its rows, and the network's column of each label if it has any."""
    from skprobe.cli.inputs import check_options_apply, is_cache, read_for_calibrator
    from skprobe.storage.cache.reader import load_cache

    check_options_apply([path], ScoreOptions(), [labels] if labels else [])
    return load_cache(path) if is_cache(path) else read_for_calibrator(path, options, fitted, labels)


def _in_network_order(result: "DriftCheck", policy: "DecisionPolicy") -> "DriftCheck":
    """Return the result with the classes as the commands list them: in the network's order, and by their names."""
    from skprobe.calibrators.pipelines import class_names, network_order

    order = network_order(policy)
    by_class = ("class_prior", "suggested_prior", "class_shares", "reference_class_shares")
    return replace(result, classes=class_names(policy), **{name: getattr(result, name)[order] for name in by_class})


def _prior_advice(prior_flag: str, n_classes: int, saved: Path | None) -> str:
    """Say how to pass the new class frequencies to skprobe fit."""
    if saved is not None:
        return f"Add this to skprobe fit: --class-prior {escaped(shlex.quote(str(saved)))}"
    if n_classes <= _MAX_CLASSES_IN_FLAG:
        return f"Add this to skprobe fit: --class-prior {prior_flag}"
    return "Run this check again with --save-prior prior.json, and add --class-prior prior.json to skprobe fit."
