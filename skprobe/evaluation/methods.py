"""The methods of a comparison: their names, the one to judge, and what each calls the columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skprobe.calibrators.catalogue import METHODS, Traits, make_calibrator, method_name, traits_of
from skprobe.calibrators.last_layer import LastLayerCalibrator
from skprobe.calibrators.pipelines import last_step, listed, parts_of
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.reuse import key_of
from skprobe.evaluation.outcome import BASELINE
from skprobe.evaluation.splits import Split, Splits
from skprobe.messages import listing


class Method(NamedTuple):
    estimator: Any
    labels: np.ndarray  # What it calls each logit column.


def default_methods(has_blocks: bool) -> list[str]:
    return [name for name, traits in METHODS.items() if has_blocks or not traits.needs_blocks]


def choose_methods(
    given: Any, splits: Splits, class_prior: np.ndarray | None, keep_top: bool
) -> tuple[dict[str, Method], str | None]:
    """The methods by name, with temperature and probe scaling among them; and the name of the one to judge.

    The last two are set on every method that has probes. `class_prior` is in the network's order.
    """
    has_blocks = bool(splits.holdout.X.block_names)
    estimators = _named_estimators(default_methods(has_blocks) if given is None else given)
    if BASELINE not in estimators:
        estimators = {BASELINE: make_calibrator(BASELINE), **estimators}
    judged = None
    if has_blocks or class_prior is not None:
        own = (name for name, estimator in estimators.items() if _may_be_judged(name, estimator))
        judged = "probe" if "probe" in estimators else next(own, "probe")
        estimators.setdefault(judged, make_calibrator("probe"))
    methods = {}
    for name, estimator in estimators.items():
        labels = _column_labels(name, estimator, splits.holdout)
        options: dict[str, Any] = {"keep_top": True} if keep_top else {}
        if class_prior is not None:
            options["class_prior"] = dict(zip(labels.tolist(), class_prior.tolist(), strict=True))
        if options and scales_probes(estimator):
            estimator = clone(estimator)
            last_step(estimator).set_params(**options)
        methods[name] = Method(estimator, labels)
    return methods, judged


def candidates(methods: dict[str, Method], keep_top: bool) -> list[str]:
    """The methods that may be recommended, simplest first."""

    def complexity(name: str) -> tuple[int, int]:
        estimator = methods[name].estimator
        return _traits(estimator).complexity, len(listed(getattr(estimator, "probes", None)))

    def keeps_top(name: str) -> bool:
        estimator = methods[name].estimator
        return _traits(estimator).keeps_top or scales_probes(estimator)

    return sorted((name for name in methods if not keep_top or keeps_top(name)), key=complexity)


def frozen_probes(methods: dict[str, Method]) -> list[Any]:
    """One of them for each set of rows that any were trained on."""
    parts = [part for method in methods.values() for part in parts_of(method.estimator)]
    frozen = [part for part in parts if isinstance(part, FrozenEstimator) and hasattr(part, "training_keys_")]
    return list({key_of([probes.training_keys_, probes.training_sketch_]): probes for probes in frozen}.values())


def scales_probes(estimator: Any) -> bool:
    return isinstance(estimator[-1] if isinstance(estimator, Pipeline) else estimator, ProbeScalingCalibrator)


def _traits(estimator: Any) -> Traits:
    return traits_of(method_name(last_step(estimator)))


def _may_be_judged(name: str, estimator: Any) -> bool:
    is_rival = traits_of(name).is_rival or isinstance(last_step(estimator), LastLayerCalibrator)
    return scales_probes(estimator) and not is_rival


def _named_estimators(methods: Any) -> dict[str, Any]:
    methods = [methods] if isinstance(methods, str) else methods
    estimators: dict[str, Any] = {}
    for name, method in methods.items() if isinstance(methods, Mapping) else ((None, item) for item in methods):
        estimator = make_calibrator(method) if isinstance(method, str) else method
        if not hasattr(estimator, "fit") or isinstance(estimator, type):
            raise TypeError(f"A method must be a name or an estimator, such as IsotonicCalibrator(), not {method!r}.")
        if name is None:
            name = method_name(estimator)
            name += f" {len(estimators) + 1}" if name in estimators else ""
        estimators[str(name)] = estimator
    return estimators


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
