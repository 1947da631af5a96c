"""One method of a comparison: fitted once for each fold, and asked for its predictions."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.probing import with_trained_probes
from skprobe.calibrators.temperature import TemperatureCalibrator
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


def fit_method(method: Method, splits: Splits, n_jobs: int | None, on_fit: Callable[[], None]) -> Fits:
    started = time.perf_counter()
    estimator = method.estimator
    if splits.training and splits.training.X.block_names and scales_probes(estimator):
        estimator = with_trained_probes(estimator, splits.training.X, method.labels[splits.training.columns])
    probe_seconds = time.perf_counter() - started

    if not splits.folds and type(estimator) in (ProbeScalingCalibrator, TemperatureCalibrator):
        whole = _fit_and_guess(clone(estimator), splits.holdout, method.labels)
        on_fit()
        return whole._replace(seconds=probe_seconds + whole.seconds)
    row_sets = [np.flatnonzero(~held) for held in splits.folds] or [np.arange(len(splits.holdout.X))]
    tasks = (delayed(_timed_fit)(clone(estimator), *splits.holdout.take(rows, method.labels)) for rows in row_sets)
    fits = []
    for fit in Parallel(n_jobs if splits.folds else None, return_as="generator")(tasks):
        fits.append(fit)
        on_fit()
    calibrators, seconds = zip(*fits, strict=True)
    return Fits(list(calibrators), probe_seconds + float(np.mean(seconds)))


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


@already_reviewed()
def _timed_fit(estimator: Any, X: Any, y: np.ndarray, groups: np.ndarray | None) -> tuple[Any, float]:
    started = time.perf_counter()
    if isinstance(estimator, Pipeline) and groups is not None:
        takers = [name for name, step in estimator.steps if hasattr(step, "fit") and has_fit_parameter(step, "groups")]
        with config_context(enable_metadata_routing=False):
            estimator.fit(X, y, **{f"{name}__groups": groups for name in takers})
    else:
        estimator.fit(X, y, **({"groups": groups} if has_fit_parameter(estimator, "groups") else {}))
    return estimator, time.perf_counter() - started


@already_reviewed()
def _fit_and_guess(calibrator: Any, holdout: Split, labels: np.ndarray) -> Fits:
    """For the methods that fit only a few numbers on top of what is out of fold."""
    X, y, groups = holdout.take(np.arange(len(holdout.X)), labels)
    options = {"groups": groups} if has_fit_parameter(calibrator, "groups") else {}
    started = time.perf_counter()
    proba = calibrator.fit_predict_proba(X, y, **options)
    seconds = time.perf_counter() - started
    columns = columns_of(calibrator.classes_, labels, "classes", "Fit it on these labels.")
    of_label = proba[np.arange(len(y)), calibrator.classes_.searchsorted(y)]
    return Fits([calibrator], seconds, Guesses(columns[proba.argmax(axis=1)], proba.max(axis=1), of_label))


def _by_column(calibrator: Any, X: Any, labels: np.ndarray) -> np.ndarray:
    """Log-probabilities in the network's order. A class that a classifier never met has no probability."""
    log_proba = np.asarray(calibrator.predict_log_proba(X))
    if np.array_equal(calibrator.classes_, labels):
        return log_proba
    result = np.full((len(log_proba), len(labels)), -np.inf)
    result[:, columns_of(calibrator.classes_, labels, "classes", "Fit it on these labels.")] = log_proba
    return result
