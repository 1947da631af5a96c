"""skprobe check: whether new rows have drifted from the hold-out set's."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.files.options import ScoreOptions

DRIFTED = 3  # The exit status. An error gives 1, and a wrong flag 2.
_LEAST_FREQUENCY = 1e-4  # A zero in --class-prior would rule a class out for good.


@flags.with_score_flags
def check(
    calibrator: flags.Calibrator,
    new: Annotated[Path, Argument(help="A cache or a score file, with or without labels.")],
    reference: Annotated[
        Path | None,
        Option(help="For a calibrator without a policy: labelled rows like its hold-out set's, but not those."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")] = False,
    labels: Annotated[Path | None, Option(help="A file of labels, for a score file that has none.")] = None,
    *,
    options: ScoreOptions,
) -> None:
    """Say whether new rows have drifted, and what to do. The exit status is 3 if they have.

    \b
    Examples:
      skprobe check calibrator.h5 new.h5
      skprobe check calibrator.h5 scores.csv --logits --json
      skprobe check plain.h5 new.h5 --reference test.h5
    """
    from skprobe.calibrators.pipelines import class_names, network_order
    from skprobe.cli.inputs import check_options_apply

    check_options_apply([new, reference or new], options)
    policy = _policy(calibrator, reference, options)
    result = policy.check(*_read(new, options, labels, policy))
    frequencies = result.class_prior[network_order(policy)]
    found = result.to_dict() | {"classes": class_names(policy), "class_prior": frequencies.tolist()}
    flag = ",".join(f"{max(frequency, _LEAST_FREQUENCY):.3g}" for frequency in frequencies)
    found["class_prior_flag"] = flag if result.cause == "class mix" else None
    print(json.dumps(found, indent=2, default=str) if as_json else _as_text(result, found))
    if result.drifted:
        raise typer.Exit(DRIFTED)


def _policy(path: Path, reference: Path | None, options: ScoreOptions) -> Any:
    from sklearn.frozen import FrozenEstimator

    fitted = skprobe.load(path)
    if isinstance(fitted, skprobe.DecisionPolicy):
        if reference is not None:
            raise ValueError(f"{path} has a policy, which holds its own reference rows. Leave out --reference.")
        return fitted
    if reference is None:
        raise ValueError(
            f"{path} keeps nothing of its hold-out rows to compare with. Fit one that does, with skprobe fit HOLDOUT "
            f"--coverage 0.95 --force -o {shlex.quote(str(path))}; or give --reference, a file of labelled rows like "
            "the hold-out set's that it was not fitted on."
        )
    X, y = _read(reference, options, None, fitted)
    if y is None:
        raise ValueError(f"The reference {reference} has no labels. Give labelled rows like the hold-out set's.")
    return skprobe.DecisionPolicy(FrozenEstimator(fitted)).fit(X, y)


def _read(path: Path, options: ScoreOptions, labels: Path | None, fitted: Any) -> tuple[Any, Any]:
    """The rows, and their labels as the calibrator names them, or None."""
    from skprobe.calibrators.pipelines import last_step
    from skprobe.cli.inputs import check_options_apply, is_cache
    from skprobe.storage.cache.reader import load_cache

    check_options_apply([path], ScoreOptions(), [labels] if labels else [])
    X, columns = load_cache(path) if is_cache(path) else _read_scores(path, options, labels, fitted)
    names = last_step(fitted).column_labels_
    return X, None if columns is None else names[columns]


def _read_scores(path: Path, options: ScoreOptions, labels: Path | None, fitted: Any) -> tuple[Any, Any]:
    import numpy as np

    from skprobe.activations import Activations, ArrayStore
    from skprobe.cli.streams import open_for
    from skprobe.files.scores import labels_beside, logit_chunks
    from skprobe.files.scores.columns import match_labels
    from skprobe.files.scores.labels import read_labels
    from skprobe.schema import Schema

    file, columns = open_for(path, options, fitted, labels)
    scores = np.concatenate(list(logit_chunks(file, columns, options)))
    groups = file.column("group")
    recorded = {} if groups is None else {"groups": groups.ravel()}
    X = Activations.from_store(ArrayStore(Schema({}, scores.shape[1]), len(scores), {None: scores}, recorded))
    if not (labels or labels_beside(path)) and file.column("label") is None:
        return X, None
    return X, match_labels(file, columns, read_labels(file, labels, options), scores.argmax(axis=1))


def _as_text(result: Any, found: dict[str, Any]) -> str:
    ranked = sorted(zip(found["class_prior"], found["classes"], strict=True), key=lambda pair: -pair[0])
    commonest = ", ".join(f"{name!r} {frequency:.3f}" for frequency, name in ranked[:10])
    lines = [repr(result), textwrap.fill(f"Commonest classes now: {commonest}", 110)]
    if found["class_prior_flag"]:
        lines.append(f"For skprobe fit: --class-prior {found['class_prior_flag']}")
    return "\n".join(lines)
