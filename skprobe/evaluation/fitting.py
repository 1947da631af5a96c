"""The methods of a comparison: fitted once for each fold, and asked for their predictions."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.probing import ready_probes, with_trained_probes
from skprobe.calibrators.temperature import TemperatureCalibrator
from skprobe.common.reuse import key_of, reusing
from skprobe.evaluation.breakdown import Guesses
from skprobe.evaluation.methods import Method, scales_probes
from skprobe.evaluation.splits import Split, Splits
from skprobe.rows.classes import columns_of
from skprobe.rows.notes import already_reviewed
from skprobe.scoring.predictions import Predictions


class Fits(NamedTuple):
    calibrators: list[Any]  # One for each fold, or else one for the whole hold-out set.
    seconds: float  # That one takes.
    own_rows: Guesses | None = None  # Without folds: for the hold-out rows, from probes that never saw them.


class _Fit(NamedTuple):
    calibrator: Any
    seconds: float
    own_rows: Guesses | None


def fit_methods(
    methods: dict[str, Method], splits: Splits, n_jobs: int | None, on_fit: Callable[[], None]
) -> Iterator[tuple[str, Fits]]:
    """In order. Those with a kind of probe in common are fitted together, so that it is fitted once.

    Each is still said to take about the seconds that it would take alone.
    """
    sharing = _sharing_probes(methods) if splits.holdout.X.block_names else []
    waiting: dict[str, Fits] = {}
    for name in methods:
        if name not in waiting:
            names = sharing if name in sharing else [name]
            fits = _fit_together([methods[each] for each in names], splits, n_jobs, on_fit)
            waiting.update(zip(names, fits, strict=True))
        yield name, waiting.pop(name)


def predict(
    calibrators: list[Any], folds: list[np.ndarray], split: Split, labels: np.ndarray, weights: np.ndarray | None
) -> Predictions:
    """From the one fit, or for each row from the fit that held it out."""
    if not folds:
        return Predictions.from_log_proba(split.columns, _by_column(calibrators[0], split.X, labels), weights)
    log_proba = np.empty((len(split.X), len(labels)))
    for calibrator, held in zip(calibrators, folds, strict=True):
        log_proba[held] = _by_column(calibrator, split.X[held], labels)
    return Predictions.from_log_proba(split.columns, log_proba, weights)


def _sharing_probes(methods: dict[str, Method]) -> list[str]:
    kinds = {name: _probe_keys(method.estimator) for name, method in methods.items()}
    holders = Counter(key for keys in kinds.values() for key in keys)
    return [name for name in methods if any(holders[key] > 1 for key in kinds[name])]


def _probe_keys(estimator: Any) -> set[Hashable]:
    if not isinstance(estimator, ProbeScalingCalibrator):
        return set()
    return set(map(key_of, ready_probes(clone(estimator))))


def _fit_together(methods: list[Method], splits: Splits, n_jobs: int | None, on_fit: Callable[[], None]) -> list[Fits]:
    methods, probe_seconds = _trained_on(splits.training, methods)
    holdout = splits.holdout
    row_sets = [np.flatnonzero(~held) for held in splits.folds] or [np.arange(len(holdout.X))]
    tasks = (delayed(_fit_on_rows)(methods, *holdout.take(rows), not splits.folds) for rows in row_sets)
    by_fold = []
    for fits in Parallel(n_jobs if splits.folds else None, return_as="generator")(tasks):
        by_fold.append(fits)
        for _ in fits:
            on_fit()
    return [
        Fits([fit.calibrator for fit in fits], before + float(np.mean([fit.seconds for fit in fits])), fits[0].own_rows)
        for fits, before in zip(zip(*by_fold, strict=True), probe_seconds, strict=True)
    ]


def _trained_on(training: Split | None, methods: list[Method]) -> tuple[list[Method], list[float]]:
    """The methods with their probes trained and frozen, and the seconds that each took."""
    trained = []
    seconds = []
    with reusing() as reuse:
        for estimator, labels in methods:
            started = reuse.clock()
            if training and training.X.block_names and scales_probes(estimator):
                estimator = with_trained_probes(estimator, training.X, labels[training.columns])
            trained.append(Method(estimator, labels))
            seconds.append(reuse.clock() - started)
    return trained, seconds


@already_reviewed()
def _fit_on_rows(
    methods: list[Method], X: Any, columns: np.ndarray, groups: np.ndarray | None, is_whole: bool
) -> list[_Fit]:
    """The logits of a kind of probe are held only until the last method that has it is fitted."""
    if len(methods) == 1:  # It may be a search, whose many fits must not be held.
        return [_timed_fit(methods[0], X, columns, groups, is_whole, time.perf_counter)]
    kinds = [_probe_keys(method.estimator) for method in methods]
    fits = []
    with reusing() as reuse:
        for place, method in enumerate(methods):
            fits.append(_timed_fit(method, X, columns, groups, is_whole, reuse.clock))
            reuse.forget(kinds[place].difference(*kinds[place + 1 :]))
    return fits


def _timed_fit(
    method: Method, X: Any, columns: np.ndarray, groups: np.ndarray | None, is_whole: bool, clock: Callable[[], float]
) -> _Fit:
    calibrator = clone(method.estimator)
    y = method.labels[columns]
    own_rows = None
    started = clock()
    if is_whole and type(calibrator) in (ProbeScalingCalibrator, TemperatureCalibrator):
        own_rows = _fit_and_guess(calibrator, X, y, groups, method.labels)
    else:
        _fit(calibrator, X, y, groups)
    return _Fit(calibrator, clock() - started, own_rows)


def _fit(estimator: Any, X: Any, y: np.ndarray, groups: np.ndarray | None) -> None:
    if isinstance(estimator, Pipeline) and groups is not None:
        takers = [name for name, step in estimator.steps if hasattr(step, "fit") and has_fit_parameter(step, "groups")]
        with config_context(enable_metadata_routing=False):
            estimator.fit(X, y, **{f"{name}__groups": groups for name in takers})
    else:
        estimator.fit(X, y, **({"groups": groups} if has_fit_parameter(estimator, "groups") else {}))


def _fit_and_guess(calibrator: Any, X: Any, y: np.ndarray, groups: np.ndarray | None, labels: np.ndarray) -> Guesses:
    """For the methods that fit only a few numbers on top of what is out of fold."""
    options = {"groups": groups} if has_fit_parameter(calibrator, "groups") else {}
    proba = calibrator.fit_predict_proba(X, y, **options)
    columns = columns_of(calibrator.classes_, labels, "classes", "Fit it on these labels.")
    of_label = proba[np.arange(len(y)), calibrator.classes_.searchsorted(y)]
    return Guesses(columns[proba.argmax(axis=1)], proba.max(axis=1), of_label)


def _by_column(calibrator: Any, X: Any, labels: np.ndarray) -> np.ndarray:
    """Log-probabilities in the network's order. A class that a classifier never met has no probability."""
    log_proba = np.asarray(calibrator.predict_log_proba(X))
    if np.array_equal(calibrator.classes_, labels):
        return log_proba
    result = np.full((len(log_proba), len(labels)), -np.inf)
    result[:, columns_of(calibrator.classes_, labels, "classes", "Fit it on these labels.")] = log_proba
    return result
