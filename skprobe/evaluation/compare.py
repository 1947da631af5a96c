"""compare: fit several calibrators on the same rows, score them, and say which to use."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.class_prior import ClassPrior
from skprobe.decisions.policy import DecisionPolicy
from skprobe.evaluation.advice import conclude, warn_of_unusable_holdout
from skprobe.evaluation.breakdown import (
    TopPredictions,
    calibration_by_class,
    calibration_by_group,
    suspect_labels,
)
from skprobe.evaluation.comparison import Comparison
from skprobe.evaluation.field_figures import figure_of
from skprobe.evaluation.fitting import fit_methods, predict, unknown_confidence
from skprobe.evaluation.methods import (
    GivenMethods,
    Method,
    candidates,
    choose_methods,
    frozen_probes,
    is_dear_to_serve,
    is_probe_scaling,
)
from skprobe.evaluation.multilabel.comparison import compare_many_labels
from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.practice import positive_column
from skprobe.evaluation.splits import ComparisonSets, LabelledPair, LabelledSet, MultiLabelSet
from skprobe.labels.order import Label
from skprobe.messages import option
from skprobe.reporting.tables import Setup
from skprobe.rows.traits import check_class_options, check_keep_top
from skprobe.rows.validation import check_switch
from skprobe.scoring.contributions import Contributions, measure_contributions
from skprobe.terminal.progress import progress_bar


def compare(
    X: Activations | ArrayLike,
    y: ArrayLike,
    train: LabelledPair | None = None,
    test: LabelledPair | Mapping[str, LabelledPair] | None = None,
    methods: Sequence[str | BaseEstimator] | Mapping[str, str | BaseEstimator] | None = None,
    groups: ArrayLike | None = None,
    n_jobs: int | None = None,
    *,
    classes: ArrayLike | None = None,
    class_prior: ClassPrior | None = None,
    keep_top: bool = False,
    unknown: Label | None = None,
    max_error: float | None = None,
    progress: bool = True,
) -> Comparison:
    """Compare calibrators on the same rows, recommend one, and test probe scaling against temperature scaling.

    For responses, Platt scaling takes the place of temperature scaling. For words and pixels, the folds and the
    intervals are over whole texts and images. For many labels a row, y is as for `MultiLabelCalibrator`, the names of
    the methods are its own and "memory", and Platt scaling for each label takes the place of temperature scaling.

    Parameters
    ----------
    X : Activations, or logits of shape (n_rows, n_classes)
        The hold-out set, which the calibrators are fitted on.
    y : array of shape (n_rows,)
        Its labels.
    train : (X, y), optional
        The network's training set, on which the probes are trained. Without it, they are cross-fitted on the
        hold-out set. The methods "last layer both", "probe both" and "memory both" learn from both sets, as
        `fit(X, y, train=...)` does. They join the default methods if there are at most three training rows for each
        hold-out row.
    test : (X, y), or a dict of names to such pairs, optional
        The rows to score. The first set decides the verdict and the recommendation. Without a test set, the methods
        are scored by five-fold cross-validation on the hold-out set, with every step refitted in each fold.
    methods : list of names or estimators, or a dict of names to estimators, optional
        The default is "uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix", "last layer", "probe"
        and "memory", which is left out for pixels. Temperature scaling is always included, and so is probe scaling if
        X has hidden layers. The verdict is about the method named "probe", or else about the first
        ProbeScalingCalibrator. Any classifier with `predict_proba` will do. One that takes only arrays is given the
        logits.
    groups : array of shape (n_rows,), optional
        A name for each hold-out row's group, such as its patient. The default is the groups that extraction recorded.
    n_jobs : int, optional
        How many folds joblib fits in parallel.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    class_prior : "uniform", dict or array, optional
        The class frequencies where the model will be used. The methods with probes are fitted for them, and
        cross-validation weights its rows to them. A test set is scored without weights.
    keep_top : bool
        Recommend only methods that never change the network's predicted class. The methods with probes are fitted
        with `keep_top=True`.
    unknown : label, optional
        The label of rows that are of none of the classes. The default is the one that extraction recorded. No method
        is fitted on these rows, and the table of scores leaves them out. The leading figures count them as errors.
    max_error : float between 0 and 1, optional
        The share of errors that is allowed among the rows that go without review, in the leading figures. The default
        is whichever of 1%, 5% and 15% suits the error rate. It does not affect the recommendation. Words and pixels
        have no such figure.
    progress : bool
        Show a progress bar on standard error, if that is a terminal.

    Returns
    -------
    Comparison
        The recommended method, notes on what may mislead, and every score.
    """
    check_switch("progress", progress)
    sets = ComparisonSets.checked((X, y), train=train, test=test, groups=groups, classes=classes, unknown=unknown)
    run = partial(
        run_comparison, sets, methods, n_jobs=n_jobs, class_prior=class_prior, keep_top=keep_top, max_error=max_error
    )
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not (progress and is_terminal):
        return run()
    with progress_bar("Comparing", None) as bar:
        return run(on_progress=bar.show)


@dataclass
class _Measurements:
    """What is kept of the fitted methods. `outcomes` is keyed by scored set, and the other fields by method."""

    outcomes: dict[str, Outcome]
    contributions: dict[str, Contributions] = field(default_factory=dict)
    on_first_set: dict[str, TopPredictions] = field(default_factory=dict)
    on_holdout: dict[str, TopPredictions] = field(default_factory=dict)  # Out of fold. Some methods lack these.


def run_comparison(
    sets: ComparisonSets,
    given_methods: GivenMethods | None,
    *,
    class_prior: ClassPrior | None,
    keep_top: bool,
    max_error: float | None = None,
    n_jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda n_done, n_total: None,
) -> Comparison:
    """Do the work of `compare` on checked sets. `on_progress` is told how many fits are done, and of how many."""
    check_switch("keep_top", keep_top)
    check_keep_top(keep_top, sets.holdout.X.schema.task)
    if isinstance(sets.holdout, MultiLabelSet):
        check_class_options("multilabel", class_prior=class_prior, keep_top=keep_top, max_error=max_error)
        describe = partial(_describe_setup, sets, prior=None, keep_top=False)
        return compare_many_labels(sets, given_methods, n_jobs, on_progress, describe)
    traits = sets.holdout.traits
    if max_error is not None:
        if not traits.can_bound_errors:
            raise ValueError(
                f"{option('max_error')} needs independent rows, and the {traits.rows} of one {traits.input} are not. "
                f"Leave it out. A policy for {traits.rows} has {option('coverage')} and {option('min_recall')}."
            )
        DecisionPolicy(max_error=max_error).check_options()
        max_error = float(max_error)
    prior = None if class_prior is None else sets.holdout.resolve_prior(class_prior)
    methods, probe_method = choose_methods(given_methods, sets, prior, keep_top)
    overlap_notes = sets.check_overlap(frozen_probes(methods))
    warn_of_unusable_holdout(sets.holdout)

    measured = _fit_and_measure(methods, sets, prior, n_jobs, on_progress)
    outcomes = measured.outcomes
    setup = _describe_setup(sets, probe_method, prior, keep_top)
    eligible = candidates(methods, keep_top, traits)
    dear = [name for name, method in methods.items() if is_dear_to_serve(method.estimator, sets.holdout.X.schema)]
    conclusion = conclude(sets, outcomes, eligible, dear, setup, measured.contributions, overlap_notes)
    verdicts = {name: outcome.verdict(probe_method) for name, outcome in outcomes.items()}
    scores = {name: {method: outcome.scores(method) for method in methods} for name, outcome in outcomes.items()}
    return Comparison(
        recommended=conclusion.recommended,
        notes=[note._asdict() for note in conclusion.notes],
        verdict=next(iter(verdicts.values())),
        advice=conclusion.advice,
        verdicts=verdicts,
        scores=scores,
        _setup=setup,
        _contributions=None if probe_method is None else measured.contributions.get(probe_method),
        _outcomes=outcomes,
        _details=_report_details(sets, measured, conclusion.recommended),
        _max_error=max_error,
    )


def _fit_and_measure(
    methods: dict[str, Method],
    sets: ComparisonSets,
    prior: np.ndarray | None,
    n_jobs: int | None,
    on_progress: Callable[[int, int], None],
) -> _Measurements:
    """Fit and score the methods one at a time, so that only one table of probabilities is in memory."""
    weights = None
    if prior is not None and not sets.tests:
        weights = sets.holdout.weights_for_prior(prior)
    measured = _Measurements({name: Outcome(scored, sets.holdout, weights) for name, scored in sets.scored.items()})

    n_fits = len(methods) * max(len(sets.folds), 1)
    fit_numbers = itertools.count(1)
    on_progress(0, n_fits)
    for name, fits in fit_methods(methods, sets, n_jobs, on_fit=lambda: on_progress(next(fit_numbers), n_fits)):
        method = methods[name]
        for set_name, scored in sets.scored.items():
            predictions = predict(fits.calibrators, sets.folds, scored, method.labels, weights)
            outcome = measured.outcomes[set_name]
            outcome.add(name, predictions, scored, fits.seconds)
            share = _threshold_share(method, sets.holdout)
            outcome.add_trials(name, scored, unknown_confidence(fits.calibrators, scored), share)
            if scored is sets.first_scored:
                measured.on_first_set[name] = TopPredictions.from_predictions(predictions)
            del predictions  # Free this table before the next one is made.
        if sets.folds:
            measured.on_holdout[name] = measured.on_first_set[name]
        elif fits.out_of_fold is not None:
            measured.on_holdout[name] = fits.out_of_fold
        if is_probe_scaling(method.estimator) and sets.holdout.X.block_names:
            measured.contributions[name] = _contributions(fits.calibrators[0], method, sets)
    return measured


def _threshold_share(method: Method, holdout: LabelledSet) -> float:
    """Return the share of the hold-out set that a policy with this method would set aside for its thresholds."""
    if not holdout.traits.can_bound_errors:
        return np.nan  # No policy is tried.
    is_unknown = np.zeros(len(holdout.X), bool)
    policy = DecisionPolicy(method.estimator)
    return policy.share_for_thresholds(holdout.X, holdout.columns, holdout.observations.n_clusters, is_unknown)


def _contributions(calibrator: BaseEstimator, method: Method, sets: ComparisonSets) -> Contributions:
    """Measure the probes' contributions on rows that the calibrator never saw: the first test set or the first fold."""
    rows = sets.folds[0] if sets.folds else slice(None)
    unseen = sets.first_scored.take(rows)
    return measure_contributions(calibrator, unseen.X, method.labels[unseen.columns])


def _describe_setup(sets: ComparisonSets, probe_method: str | None, prior: np.ndarray | None, keep_top: bool) -> Setup:
    X = sets.holdout.X
    n_train = 0
    if sets.training is not None and probe_method:
        n_train = len(sets.training.X)
    column = None
    # Every figure of responses is about the right ones already, and independent labels are all alike.
    if sets.holdout.traits.predicts_class and not isinstance(sets.holdout, MultiLabelSet):
        column = positive_column(sets.holdout.columns, sets.holdout.class_names)
    return {
        "task": X.schema.task,
        "baseline": sets.holdout.traits.baseline,
        "figure": figure_of(sets.holdout),
        "group": sets.holdout.group_noun,
        "n_holdout": len(X),
        "n_unknown": sets.holdout.n_unknown,
        "positive": None if column is None else {"name": sets.holdout.class_names[column], "column": column},
        "n_train": n_train,
        "n_folds": len(sets.folds),
        "n_classes": len(sets.holdout.class_names),
        "class_names": X.class_names,
        "blocks": X.block_names,
        "model": X.schema.provenance.model,
        "judged": probe_method,
        "class_prior": None if prior is None else prior.tolist(),
        "keep_top": keep_top,
    }


def _report_details(sets: ComparisonSets, measured: _Measurements, recommended: str) -> dict[str, object]:
    """Return the further parts of the report, under their keys in `Comparison.to_dict()`."""
    outcome = next(iter(measured.outcomes.values()))
    suspects = None
    if measured.on_holdout:
        # The labels are checked by the recommended method if it has out-of-fold predictions, or by the best that has.
        method = recommended if recommended in measured.on_holdout else min(measured.on_holdout, key=outcome.nll)
        suspects = {"method": method, "rows": suspect_labels(measured.on_holdout[method], sets.holdout)}
    contributions = measured.contributions.get(recommended)
    return {
        "by_class": calibration_by_class(measured.on_first_set[recommended], sets.first_scored),
        "by_group": calibration_by_group(measured.on_first_set[recommended], sets.first_scored),
        "doubtful_labels": suspects,
        "recommended_probes": None if contributions is None else asdict(contributions),
    }
