"""The methods of a comparison: their names, the one to judge, and what each calls the columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skprobe.calibrators.catalogue import METHODS, make_calibrator
from skprobe.calibrators.pipelines import parts_of
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.evaluation.comparison import BASELINE
from skprobe.evaluation.splits import Split, Splits
from skprobe.messages import listing


class Method(NamedTuple):
    estimator: Any
    labels: np.ndarray  # What it calls each logit column.


def default_methods(has_blocks: bool) -> list[str]:
    return [name for name in METHODS if has_blocks or name != "probe"]


def choose_methods(given: Any, splits: Splits) -> tuple[dict[str, Method], str | None]:
    """The methods by name, with temperature and probe scaling among them; and the name of the one to judge."""
    has_blocks = bool(splits.holdout.X.block_names)
    estimators = _named_estimators(default_methods(has_blocks) if given is None else given)
    if BASELINE not in estimators:
        estimators = {BASELINE: make_calibrator(BASELINE), **estimators}
    judged = None
    if has_blocks:
        own = (name for name, estimator in estimators.items() if scales_probes(estimator))
        judged = "probe" if "probe" in estimators else next(own, "probe")
        estimators.setdefault(judged, make_calibrator("probe"))
        for estimator in estimators.values():
            _check_tests_unseen(estimator, splits)
    methods = {name: Method(each, _column_labels(name, each, splits.holdout)) for name, each in estimators.items()}
    return methods, judged


def scales_probes(estimator: Any) -> bool:
    return isinstance(estimator[-1] if isinstance(estimator, Pipeline) else estimator, ProbeScalingCalibrator)


def _named_estimators(methods: Any) -> dict[str, Any]:
    methods = [methods] if isinstance(methods, str) else methods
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
    return estimators


def _check_tests_unseen(estimator: Any, splits: Splits) -> None:
    for part in parts_of(estimator):
        if isinstance(part, FrozenEstimator) and hasattr(part, "training_keys_"):
            for test in splits.tests.values():
                test.check_unseen(part.training_keys_)


def _column_labels(method: str, estimator: Any, holdout: Split) -> np.ndarray:
    """What a method calls each column: its number, unless classes= or frozen probes name it."""
    numbers = np.arange(holdout.X.schema.n_classes or 0)
    for part in parts_of(estimator):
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
