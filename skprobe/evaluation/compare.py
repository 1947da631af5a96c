"""compare: fit every calibrator on the same rows, and say which to ship."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from skprobe.calibrators.review import new_classifier
from skprobe.evaluation.advice import advise, recommend
from skprobe.evaluation.breakdown import (
    COVERAGE,
    MAX_ERRORS,
    Guesses,
    calibration_by_class,
    calibration_by_group,
    doubtful_labels,
)
from skprobe.evaluation.comparison import Comparison
from skprobe.evaluation.fitting import fit_methods, predict
from skprobe.evaluation.methods import Method, candidates, choose_methods, frozen_probes, scales_probes
from skprobe.evaluation.notes import few_rows, notes_on_rows, warn_of_unfit_rows
from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.splits import Splits
from skprobe.rows.notes import Note
from skprobe.rows.validation import check_switch
from skprobe.scoring.contributions import Contributions, measure_contributions


def compare(
    X: Any,
    y: Any,
    train: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | Mapping[str, tuple[Any, Any]] | None = None,
    methods: Sequence[Any] | Mapping[str, Any] | None = None,
    groups: Any = None,
    n_jobs: int | None = None,
    *,
    classes: Any = None,
    class_prior: Any = None,
    keep_top: bool = False,
) -> Comparison:
    """Compare calibrators on the same rows, recommend one, and judge probe scaling against temperature scaling.

    Parameters
    ----------
    X, y : Activations (or logits) and labels
        The hold-out set, which the calibrators are fitted on.
    train : (X, y), optional
        The network's training set, for the probes. Without it they are cross-fitted.
    test : (X, y), or a dict of names to such pairs, optional
        The rows to score; the first set decides the verdict. Without it, every step is refitted inside five
        folds of the hold-out set.
    methods : list of names or estimators, or a dict of names to estimators, optional
        By default "uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix", "last layer", "probe" and
        "memory". Temperature and probe scaling are always included. The verdict is on the one named "probe", or
        else on the first ProbeScalingCalibrator.
    groups : array of shape (n_rows,), optional
        Hold-out rows that belong together. By default those that extraction recorded.
    n_jobs : int, optional
        Fit folds in parallel, through joblib.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    class_prior : "uniform", dict or array, optional
        The class frequencies where the model will run, for the methods with probes. Cross-validation then weights
        its rows to them. A test set is scored as it is.
    keep_top : bool
        Recommend only what never changes the network's predicted class, and make the methods with probes so.

    Returns
    -------
    Comparison
        The method to ship, the reasons to doubt it, and every score.
    """
    splits = Splits.checked((X, y), train=train, test=test, groups=groups, classes=classes)
    return run_comparison(splits, methods, n_jobs=n_jobs, class_prior=class_prior, keep_top=keep_top)


def run_comparison(
    splits: Splits,
    given: Any,
    *,
    class_prior: Any,
    keep_top: bool,
    n_jobs: int | None = None,
    on_progress: Callable[..., None] = lambda done, total: None,
) -> Comparison:
    """`given` is `compare`'s `methods`. `on_progress` is told how many fits are done, and how many there are."""
    check_switch("keep_top", keep_top)
    wanted = None if class_prior is None else splits.holdout.frequencies_of(class_prior)
    methods, judged = choose_methods(given, splits, wanted, keep_top)
    notes = splits.check_apart(frozen_probes(methods))
    warn_of_unfit_rows(splits.holdout)
    weights = None if wanted is None or splits.tests else splits.holdout.weighted_to(wanted)
    outcomes = {title: Outcome(split, weights) for title, split in splits.scored.items()}
    on_fit = _fit_counter(on_progress, total=len(methods) * (len(splits.folds) or 1))
    contributions = {}
    out_of_fold = {}
    # One at a time, so that one table of probabilities is held.
    for name, (calibrators, seconds, own_rows) in fit_methods(methods, splits, n_jobs, on_fit):
        method = methods[name]
        if own_rows is not None:
            out_of_fold[name] = own_rows
        for title, split in splits.scored.items():
            outcomes[title].add(name, predict(calibrators, splits.folds, split, method.labels, weights), seconds)
        if scales_probes(method.estimator) and splits.holdout.X.block_names:
            contributions[name] = _contributions(calibrators[0], method, splits)
    first = next(iter(outcomes.values()))
    notes += notes_on_rows(splits, first, has_class_prior=wanted is not None)
    setup = _setup(splits, judged) | {"class_prior": None if wanted is None else wanted.tolist(), "keep_top": keep_top}
    result = _conclude(outcomes, candidates(methods, keep_top), notes, setup, contributions)
    of_holdout = first.guesses if splits.folds else out_of_fold
    of_recommended = contributions.get(result.recommended)
    probes = {"recommended_probes": None if of_recommended is None else asdict(of_recommended)}
    return replace(result, _details=_details(splits, first, result.recommended, of_holdout) | probes)


def _conclude(
    outcomes: dict[str, Outcome],
    names: list[str],
    notes: list[Note | None],
    setup: dict[str, Any],
    contributions: dict[str, Contributions],
) -> Comparison:
    """`names` are those that may be recommended, simplest first."""
    first = next(iter(outcomes.values()))
    was_seen = any(note is not None and note.kind == "seen by network" for note in notes)
    if was_seen and setup["n_folds"] and "uncalibrated" in names:
        recommended = "uncalibrated"
        advice = "Leave the network uncalibrated for now: these rows cannot show how it does on new ones."
    else:
        recommended = recommend(first, names)
        advice = advise(outcomes, recommended, setup)
        if not was_seen:  # More of such rows would not help.
            notes.append(few_rows(first, recommended, names))
    if recommended in contributions:
        changed = first.scores(recommended)["changed"] / first.n_rows
        notes.append(new_classifier(contributions[recommended].contributions[-1], changed))
        advice += "" if notes[-1] is None else " The result is mostly a new classifier."
    verdicts = {name: outcome.verdict(setup["judged"]) for name, outcome in outcomes.items()}
    return Comparison(
        recommended=recommended,
        notes=[note._asdict() for note in dict.fromkeys(notes) if note is not None],
        verdict=next(iter(verdicts.values())),
        advice=advice,
        verdicts=verdicts,
        scores={name: {m: outcome.scores(m) for m in outcome.answers} for name, outcome in outcomes.items()},
        _setup=setup,
        _contributions=contributions.get(setup["judged"]),
        _outcomes=outcomes,
    )


def _details(splits: Splits, first: Outcome, recommended: str, of_holdout: dict[str, Guesses]) -> dict[str, Any]:
    """`of_holdout` has out-of-fold guesses for the hold-out rows, by each method that gave some."""
    scored = next(iter(splits.scored.values()))
    guesses = first.guesses[recommended]
    judge = recommended if recommended in of_holdout else min(of_holdout, key=first.nll, default=None)
    doubted = None if judge is None else {"method": judge, "rows": doubtful_labels(of_holdout[judge], splits.holdout)}
    return {
        "decisions": {"coverage": COVERAGE, "max_errors": list(MAX_ERRORS), "methods": first.decisions},
        "by_class": calibration_by_class(guesses, scored),
        "by_group": calibration_by_group(guesses, scored),
        "doubtful_labels": doubted,
    }


def _fit_counter(on_progress: Callable[..., None], total: int) -> Callable[[], None]:
    """Report that no fit is done, and then one more at each call."""
    on_progress(0, total)
    done = itertools.count(1)
    return lambda: on_progress(next(done), total)


def _contributions(calibrator: Any, method: Method, splits: Splits) -> Contributions:
    """Measured on the first test set, or on the first fold, which this calibrator did not see."""
    first = next(iter(splits.scored.values()))
    X, columns, _ = first.take(splits.folds[0] if splits.folds else slice(None))
    return measure_contributions(calibrator, X, method.labels[columns])


def _setup(splits: Splits, judged: str | None) -> dict[str, Any]:
    X = splits.holdout.X
    return {
        "n_holdout": len(X),
        "n_train": len(splits.training.X) if splits.training and judged else 0,
        "n_folds": len(splits.folds),
        "n_classes": X.schema.n_classes,
        "class_names": X.class_names,
        "blocks": X.block_names,
        "model": X.schema.provenance.model,
        "judged": judged,
    }
