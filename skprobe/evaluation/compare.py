"""compare: fit every calibrator on the same rows, and say whether probe scaling's gain is real."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skprobe.calibrators.catalogue import METHODS, make_calibrator, with_trained_probes
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.evaluation.comparison import BASELINE, Comparison, Outcome, conclude
from skprobe.evaluation.splits import Split
from skprobe.messages import listing
from skprobe.rows.classes import columns_of
from skprobe.rows.folds import deal_folds
from skprobe.scoring.contributions import measure_contributions
from skprobe.scoring.predictions import Predictions

_OUTER_FOLDS = 5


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
) -> Comparison:
    """Compare calibrators on the same rows, and judge probe scaling against temperature scaling on paired NLL.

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
        By default "uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix" and "probe".
        Temperature and probe scaling are always included. The verdict is on the one named "probe", or else on
        the first ProbeScalingCalibrator.
    groups : array of shape (n_rows,), optional
        Hold-out rows that belong together. By default those that extraction recorded.
    n_jobs : int, optional
        Fit folds in parallel, through joblib.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    """
    return run_comparison((X, y), train, test, methods, groups, n_jobs, classes, lambda done, total: None)


def run_comparison(
    data: Any,
    train: Any,
    test: Any,
    methods: Any,
    groups: Any,
    n_jobs: int | None,
    classes: Any,
    on_progress: Callable[[int, int], None],
) -> Comparison:
    holdout = Split.checked("hold-out set", data, classes, groups)
    estimators, judged = _named_estimators(methods, has_blocks=bool(holdout.X.block_names))
    named = test if isinstance(test, Mapping) else {} if test is None else {"test": test}
    tests = {
        str(name): Split.checked(f"test set {name!r}", pair, classes, like=holdout) for name, pair in named.items()
    }
    training = None if train is None else Split.checked("training set", train, classes, like=holdout)
    for split in tests.values():
        split.check_apart(holdout)
    if training is not None:
        for split in (holdout, *tests.values()):
            split.check_apart(training)
    for part in (part for estimator in estimators.values() for part in _parts(estimator)):
        if isinstance(part, FrozenEstimator) and hasattr(part, "training_keys_") and holdout.X.block_names:
            for split in tests.values():
                split.check_unseen(part.training_keys_)
    labels_of = {method: _column_labels(method, estimator, holdout) for method, estimator in estimators.items()}

    folds = [] if tests else _outer_folds(holdout)
    fits = [np.flatnonzero(~held) for held in folds] or [np.arange(len(holdout.X))]
    scored = tests or {"cross-validation": holdout}
    outcomes = {name: Outcome(split) for name, split in scored.items()}
    seconds, contributions, done = {}, None, 0
    for method, estimator in estimators.items():  # One at a time, so that one table of probabilities is held.
        on_progress(done, len(estimators) * len(fits))
        labels, started = labels_of[method], time.perf_counter()
        if training and training.X.block_names and _scales_probes(estimator):
            estimator = with_trained_probes(estimator, training.X, labels[training.columns])
        shared, fitted, times = time.perf_counter() - started, [], []
        tasks = (delayed(_timed_fit)(clone(estimator), *_rows_of(holdout, rows, labels)) for rows in fits)
        for calibrator, taken in Parallel(n_jobs if folds else None, return_as="generator")(tasks):
            fitted.append(calibrator)
            times.append(taken)
            on_progress(done := done + 1, len(estimators) * len(fits))
        seconds[method] = shared + float(np.mean(times))
        for name, split in scored.items():
            outcomes[name].add(method, _predictions(fitted, folds, split, labels))
        if method == judged and isinstance(fitted[0], ProbeScalingCalibrator):
            first, rows = next(iter(scored.values())), folds[0] if folds else slice(None)
            contributions = measure_contributions(fitted[0], first.X[rows], labels[first.columns[rows]])
    setup = {
        "n_holdout": len(holdout.X),
        "n_train": len(training.X) if training and judged else 0,
        "n_folds": len(folds),
        "n_classes": holdout.X.schema.n_classes,
        "class_names": holdout.X.class_names,
        "blocks": holdout.X.block_names,
        "model": holdout.X.schema.origin.get("model"),
        "judged": judged,
    }
    return conclude(outcomes, seconds, judged, setup, contributions)


def _named_estimators(methods: Any, has_blocks: bool) -> tuple[dict[str, Any], str | None]:
    """The estimators by name, and the name of the one to judge."""
    if methods is None:
        methods = [name for name in METHODS if has_blocks or name != "probe"]
    elif isinstance(methods, str):
        methods = [methods]
    short_names = {kind: name for name, kind in METHODS.items()}
    estimators: dict[str, Any] = {}
    for name, method in methods.items() if isinstance(methods, Mapping) else ((None, item) for item in methods):
        estimator = make_calibrator(method) if isinstance(method, str) else method
        if not hasattr(estimator, "fit") or isinstance(estimator, type):
            raise TypeError(f"A method must be a name or an estimator, such as IsotonicCalibrator(), not {method!r}.")
        if name is None:
            name = short_names.get(type(estimator).__name__, type(estimator).__name__)
            name += f" {len(estimators) + 1}" if name in estimators else ""
        estimators[str(name)] = estimator
    if BASELINE not in estimators:
        estimators = {BASELINE: make_calibrator(BASELINE), **estimators}
    if not has_blocks:
        return estimators, None
    own = [name for name, estimator in estimators.items() if _scales_probes(estimator)]
    if own and "probe" not in estimators:
        return estimators, own[0]
    estimators.setdefault("probe", make_calibrator("probe"))
    return estimators, "probe"


def _scales_probes(estimator: Any) -> bool:
    return isinstance(estimator[-1] if isinstance(estimator, Pipeline) else estimator, ProbeScalingCalibrator)


def _parts(estimator: Any) -> Iterator[Any]:
    """An estimator, and the steps and probes inside it."""
    yield estimator
    inside = getattr(estimator, "probes", None) or [step for _, step in getattr(estimator, "steps", [])]
    for part in inside if isinstance(inside, list | tuple) else [inside]:
        yield from _parts(part)


def _column_labels(method: str, estimator: Any, holdout: Split) -> np.ndarray:
    """What a method calls each column: its number, unless classes= or frozen probes name it."""
    numbers = np.arange(holdout.X.schema.n_classes or 0)
    for part in _parts(estimator):
        own = getattr(part, "column_labels_" if isinstance(part, FrozenEstimator) else "classes", None)
        if own is None or (own := np.asarray(own)).tolist() == numbers.tolist():
            continue
        ours = numbers if holdout.labels is None else holdout.labels
        only_names = holdout.labels is None and own.dtype.kind in "UO" and own.shape == numbers.shape
        if not only_names and own.tolist() != ours.tolist():
            raise ValueError(
                f"The method {method!r} takes the columns to be {listing(own.ravel())}, and compare takes them to be "
                f"{listing(ours)}. Give both the same classes=."
            )
        return own
    return numbers


def _outer_folds(holdout: Split) -> list[np.ndarray]:
    folds = deal_folds(holdout.clusters, holdout.columns, np.arange(len(holdout.X)), _OUTER_FOLDS, seed=0)
    if folds.max() == 0:
        raise ValueError("The hold-out set is one row or one group, so it cannot be split. Give more, or a test set.")
    return [folds == fold for fold in range(folds.max() + 1)]


def _rows_of(split: Split, rows: np.ndarray, labels: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray | None]:
    return split.X[rows], labels[split.columns[rows]], None if split.groups is None else split.groups[rows]


def _timed_fit(estimator: Any, X: Any, y: np.ndarray, groups: np.ndarray | None) -> tuple[Any, float]:
    started = time.perf_counter()
    if isinstance(estimator, Pipeline) and groups is not None:
        takers = [name for name, step in estimator.steps if hasattr(step, "fit") and has_fit_parameter(step, "groups")]
        with config_context(enable_metadata_routing=False):
            estimator.fit(X, y, **{f"{name}__groups": groups for name in takers})
    else:
        estimator.fit(X, y, **({"groups": groups} if has_fit_parameter(estimator, "groups") else {}))
    return estimator, time.perf_counter() - started


def _predictions(fitted: list[Any], folds: list[np.ndarray], split: Split, labels: np.ndarray) -> Predictions:
    """From the one fit, or for each row from the fit that held it out."""
    if not folds:
        return Predictions.from_log_proba(split.columns, _by_column(fitted[0], split.X, labels))
    log_proba = np.empty((len(split.X), len(labels)))
    for calibrator, held in zip(fitted, folds, strict=True):
        log_proba[held] = _by_column(calibrator, split.X[held], labels)
    return Predictions.from_log_proba(split.columns, log_proba)


def _by_column(calibrator: Any, X: Any, labels: np.ndarray) -> np.ndarray:
    """Log-probabilities in the network's order. A class that a classifier never met has no probability."""
    log_proba = np.asarray(calibrator.predict_log_proba(X))
    if np.array_equal(calibrator.classes_, labels):
        return log_proba
    result = np.full((len(log_proba), len(labels)), -np.inf)
    result[:, columns_of(calibrator.classes_, labels, "classes", "Fit it on these labels.")] = log_proba
    return result
