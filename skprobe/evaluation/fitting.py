"""Fit the methods of a comparison, once for each fold, and get their predictions."""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skprobe.activations import NOT_AN_ARRAY, Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import last_step
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.probing import ready_probes, with_trained_probes
from skprobe.calibrators.temperature import TemperatureCalibrator
from skprobe.common.reuse import key_of, reusing
from skprobe.evaluation.breakdown import TopPredictions
from skprobe.evaluation.methods import Method, is_probe_scaling
from skprobe.evaluation.splits import ComparisonSets, LabelledSet, Subset
from skprobe.labels.targets import columns_of
from skprobe.rows.notes import skipping_diagnostics
from skprobe.scoring.predictions import LabelledPredictions, log_probabilities


class MethodFits(NamedTuple):
    """All the fits of one method."""

    calibrators: list[BaseEstimator]  # There is one for each fold, or without folds one for the whole hold-out set.
    seconds: float  # The mean time of one fit, with the training of its probes.
    out_of_fold: TopPredictions | None  # Without folds, some methods predict the hold-out rows as they fit.


class _SingleFit(NamedTuple):
    calibrator: BaseEstimator
    seconds: float
    out_of_fold: TopPredictions | None


def fit_methods(
    methods: dict[str, Method], sets: ComparisonSets, n_jobs: int | None, on_fit: Callable[[], None]
) -> Iterator[tuple[str, MethodFits]]:
    """Yield the name and the fits of each method, in order. `on_fit` is called after every single fit.

    The methods with probes are fitted together, so that they share equal probes, and what all probes compute from the
    rows. The time that is reported for each method is still about what it would take alone.
    """
    sharing = [name for name, method in methods.items() if sets.holdout.X.block_names and _probe_keys(method.estimator)]
    finished: dict[str, MethodFits] = {}
    for name in methods:
        if name not in finished:
            names = sharing if name in sharing else [name]
            fits = _fit_together([methods[each] for each in names], sets, n_jobs, on_fit)
            finished.update(zip(names, fits, strict=True))
        yield name, finished.pop(name)


def predict(
    calibrators: list[BaseEstimator],
    folds: list[np.ndarray],
    scored: LabelledSet,
    labels: np.ndarray,
    weights: np.ndarray | None,
) -> LabelledPredictions:
    """Return one method's predictions for a set. With folds, each row is predicted by the fit that left it out.

    `labels` holds the method's label for each logit column.
    """
    if folds:
        log_proba = np.empty((len(scored.X), len(labels)))
        for calibrator, is_held_out in zip(calibrators, folds, strict=True):
            log_proba[is_held_out] = _log_proba_in_network_order(calibrator, scored.X[is_held_out], labels)
    else:
        log_proba = _log_proba_in_network_order(calibrators[0], scored.X, labels)
    return LabelledPredictions.from_log_proba(scored.columns, log_proba, weights)


def unknown_confidence(calibrators: list[BaseEstimator], scored: LabelledSet) -> np.ndarray:
    """Return one method's confidence in each of a set's rows of no class. No fit saw them, so the fits take turns."""
    confidence = np.empty(scored.n_unknown)
    if scored.unknown is not None:
        shares = np.array_split(np.arange(scored.n_unknown), len(calibrators))
        for calibrator, rows in zip(calibrators, shares, strict=True):
            if len(rows):
                confidence[rows] = np.exp(log_probabilities(calibrator, scored.unknown.X[rows]).max(axis=1))
    return confidence


def _probe_keys(estimator: BaseEstimator) -> set[Hashable]:
    """Return a key for each kind of probe in the estimator. Probes with equal keys give equal results."""
    if isinstance(estimator, Pipeline) or not is_probe_scaling(estimator):
        return set()
    return {key_of(probes) for probes in ready_probes(clone(estimator))}


def _fit_together(
    methods: list[Method], sets: ComparisonSets, n_jobs: int | None, on_fit: Callable[[], None]
) -> list[MethodFits]:
    """Fit these methods in every fold, or on the whole hold-out set if there are no folds."""
    methods, training_seconds = _train_probes(methods, sets.training)
    if sets.folds:
        row_sets = [np.flatnonzero(~is_held_out) for is_held_out in sets.folds]
    else:
        row_sets = [np.arange(len(sets.holdout.X))]
        n_jobs = None
    tasks = (delayed(_fit_on_rows)(methods, sets.holdout.take(rows), not sets.folds) for rows in row_sets)
    fits_by_method: list[list[_SingleFit]] = [[] for _ in methods]
    for fits_of_fold in Parallel(n_jobs, return_as="generator")(tasks):
        for fits, fit in zip(fits_by_method, fits_of_fold, strict=True):
            fits.append(fit)
            on_fit()

    results = []
    for fits, probe_seconds in zip(fits_by_method, training_seconds, strict=True):
        seconds = probe_seconds + float(np.mean([fit.seconds for fit in fits]))
        results.append(MethodFits([fit.calibrator for fit in fits], seconds, fits[0].out_of_fold))
    return results


def _train_probes(methods: list[Method], training: LabelledSet | None) -> tuple[list[Method], list[float]]:
    """Return the methods with their probes trained on the training set and frozen, and the seconds that each took."""
    trained = []
    seconds = []
    with reusing() as reuse:
        for estimator, labels, train in methods:
            started = reuse.clock()
            if train is None and training is not None and training.X.block_names and is_probe_scaling(estimator):
                estimator = with_trained_probes(estimator, training.X, labels[training.columns])
            trained.append(Method(estimator, labels, train))
            seconds.append(reuse.clock() - started)
    return trained, seconds


@skipping_diagnostics()
def _fit_on_rows(methods: list[Method], data: Subset, wants_out_of_fold: bool) -> list[_SingleFit]:
    """Fit each method on the same rows. The logits of shared probes are kept only until their last user is fitted."""
    if len(methods) == 1:
        # Nothing is kept for reuse, since the method may be a grid search, whose many fits would fill the memory.
        return [_timed_fit(methods[0], data, wants_out_of_fold, time.perf_counter)]
    keys = [_probe_keys(method.estimator) for method in methods]
    fits = []
    with reusing() as reuse:
        for index, method in enumerate(methods):
            fits.append(_timed_fit(method, data, wants_out_of_fold, reuse.clock))
            still_needed = set().union(*keys[index + 1 :])
            reuse.forget(keys[index] - still_needed)
    return fits


def _timed_fit(method: Method, data: Subset, wants_out_of_fold: bool, clock: Callable[[], float]) -> _SingleFit:
    """Fit a copy of the method's estimator, and measure how long that takes."""
    calibrator = clone(method.estimator)
    y = method.labels[data.columns]
    arguments: dict[str, object] = {**_groups_argument(calibrator, data.groups)}
    if method.train is not None:
        arguments["train"] = method.train.for_fit_on(data.groups)
    out_of_fold = None
    started = clock()
    # These two fit only a few numbers on top of out-of-fold logits, so they hardly overfit the rows of the fit.
    if wants_out_of_fold and type(calibrator) in (ProbeScalingCalibrator, TemperatureCalibrator):
        proba = calibrator.fit_predict_proba(data.X, y, **arguments)
        predicted = _network_columns(calibrator, method.labels)[proba.argmax(axis=1)]
        label_proba = proba[np.arange(len(y)), calibrator.classes_.searchsorted(y)]
        out_of_fold = TopPredictions(predicted, proba.max(axis=1), label_proba)
    elif method.train is not None:
        calibrator.fit(data.X, y, **arguments)
    else:
        calibrator = _fit_any_estimator(calibrator, data, y)
    return _SingleFit(calibrator, clock() - started, out_of_fold)


def _fit_any_estimator(estimator: BaseEstimator, data: Subset, y: np.ndarray) -> BaseEstimator:
    """Return the estimator fitted on the rows. One that takes only arrays is given the logits."""
    try:
        _fit_with_groups(estimator, data.X, y, data.groups)
    except (TypeError, ValueError) as error:  # A search quotes the errors of its fits in a ValueError.
        if NOT_AN_ARRAY not in str(error) or isinstance(last_step(estimator), BaseCalibrator):
            raise
    else:
        return estimator
    on_logits = clone(estimator)
    _fit_with_groups(on_logits, _logits_of(data.X), y, data.groups)
    return make_pipeline(FunctionTransformer(_logits_of), on_logits)


def _logits_of(X: Activations) -> np.ndarray:
    return np.asarray(X.logits)


def _fit_with_groups(
    estimator: BaseEstimator, X: Activations | np.ndarray, y: np.ndarray, groups: np.ndarray | None
) -> None:
    """Fit the estimator, and pass the groups to it, or to each step of a Pipeline, if it takes them."""
    if not isinstance(estimator, Pipeline) or groups is None:
        estimator.fit(X, y, **_groups_argument(estimator, groups))
        return
    arguments = {
        f"{name}__groups": groups
        for name, step in estimator.steps
        if hasattr(step, "fit") and has_fit_parameter(step, "groups")
    }
    with config_context(enable_metadata_routing=False):  # With routing on, a Pipeline refuses the prefixes.
        estimator.fit(X, y, **arguments)


def _groups_argument(estimator: BaseEstimator, groups: np.ndarray | None) -> dict[str, np.ndarray | None]:
    return {"groups": groups} if has_fit_parameter(estimator, "groups") else {}


def _log_proba_in_network_order(calibrator: BaseEstimator, X: Activations, labels: np.ndarray) -> np.ndarray:
    """Return log-probabilities with a column for each of `labels`. A class that the fit never saw gets -inf."""
    log_proba = log_probabilities(calibrator, X)
    if np.array_equal(calibrator.classes_, labels):
        return log_proba
    reordered = np.full((len(log_proba), len(labels)), -np.inf)
    reordered[:, _network_columns(calibrator, labels)] = log_proba
    return reordered


def _network_columns(calibrator: BaseEstimator, labels: np.ndarray) -> np.ndarray:
    """Return the logit column of each of the calibrator's `classes_`."""
    return columns_of(calibrator.classes_, labels, "classes", "Fit the method on these labels.")
