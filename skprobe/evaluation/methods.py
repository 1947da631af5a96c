"""Decide which methods a comparison fits, what they are called, and which of them may be recommended."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skprobe.calibrators.catalogue import (
    Traits,
    both_sets_methods,
    make_calibrator,
    method_name,
    methods_for,
    traits_of,
)
from skprobe.calibrators.last_layer import LastLayerCalibrator
from skprobe.calibrators.pipelines import last_step, listed, parts_of
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.reuse import key_of
from skprobe.evaluation.splits import ComparisonSets, LabelledSet, MultiLabelSet
from skprobe.messages import listing, option
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.rows.both_sets import TrainingRows
from skprobe.rows.traits import RowTraits, row_traits
from skprobe.schema import Schema
from skprobe.tasks import Task

# The argument `methods` of `compare`.
GivenMethods = str | Iterable[str | BaseEstimator] | Mapping[str, str | BaseEstimator]

# By default, probes learn from both sets only if the training set has at most this many rows for each hold-out row.
# Beyond that, the hold-out rows add little to what the probes know, and every fold would train on all rows again.
_MAX_TRAINING_ROWS_PER_ROW = 3


class Method(NamedTuple):
    """An unfitted estimator, and the label that it uses for each logit column."""

    estimator: BaseEstimator
    labels: np.ndarray
    train: TrainingRows | None = None  # If the probes learn from both sets, this is the argument `train` of each fit.


def default_methods(schema: Schema, n_holdout: int = 0, n_train: int = 0) -> list[str]:
    """Return the names of the built-in methods that can be fitted on such rows, and are not too dear to serve.

    The sizes of the two sets decide whether probes that learn from both are worth trying.
    """
    names = [name for name, traits in methods_for(schema.task).items() if schema.block_sizes or not traits.needs_blocks]
    if schema.block_sizes and 0 < n_train <= _MAX_TRAINING_ROWS_PER_ROW * n_holdout:
        names += both_sets_methods(schema.task)
    return [name for name in names if not is_dear_to_serve(make_calibrator(name, schema.task), schema)]


def is_dear_to_serve(estimator: BaseEstimator, schema: Schema) -> bool:
    """Tell whether serving the estimator needs whole blocks at every pixel.

    A linear probe runs at its block's own size, and only its logits are enlarged. Any other probe needs its block
    enlarged first, and then runs at every pixel.
    """
    if not (schema.block_sizes and row_traits(schema.task).has_coarse_blocks):
        return False
    return any(getattr(part, "kind", "linear") != "linear" for part in parts_of(estimator))


def choose_methods(
    given: GivenMethods | None, sets: ComparisonSets, class_prior: np.ndarray | None, keep_top: bool
) -> tuple[dict[str, Method], str | None]:
    """Return the methods by name, and the name of the probe scaling method that the verdict is about, if any.

    The baseline is added if it is missing. So is probe scaling, if there are hidden layers or a class prior
    for it to use. `class_prior`, which is in the network's order, and `keep_top` are set on every method with probes.
    """
    holdout = sets.holdout
    has_blocks = bool(holdout.X.block_names)
    task = holdout.X.schema.task
    if given is None:
        n_train = 0 if sets.training is None else len(sets.training.X) + sets.training.n_unknown
        given = default_methods(holdout.X.schema, len(holdout.X) + holdout.n_unknown, n_train)
    named = _named_methods(given)
    estimators = {name: _as_estimator(method, task) for name, method in named.items()}
    baseline = holdout.traits.baseline
    if baseline not in estimators:
        estimators = {baseline: make_calibrator(baseline, task), **estimators}
    probe_method = None
    if has_blocks or class_prior is not None:
        probe_method = _method_for_verdict(estimators)
        estimators.setdefault(probe_method, make_calibrator("probe", task))

    methods = {}
    for name, estimator in estimators.items():
        labels = _column_labels(name, estimator, holdout)
        options: dict[str, object] = {}
        if keep_top:
            options["keep_top"] = True
        if class_prior is not None:
            options["class_prior"] = dict(zip(labels.tolist(), class_prior.tolist(), strict=True))
        if options and is_probe_scaling(estimator):
            estimator = clone(estimator)
            last_step(estimator).set_params(**options)
        built_in_name = named[name] if isinstance(named.get(name), str) else name
        train = None
        if traits_of(built_in_name, task).uses_both_sets:
            train = _training_rows(name, estimator, labels, sets)
        methods[name] = Method(estimator, labels, train)
    return methods, probe_method


def _training_rows(name: str, estimator: BaseEstimator, labels: np.ndarray, sets: ComparisonSets) -> TrainingRows:
    """Return the training set of a method that learns from both sets, with the hold-out set's numbers for groups."""
    if sets.training is None:
        raise ValueError(f"The method {name!r} also learns from the training set. Give that with {option('train')}.")
    if isinstance(estimator, Pipeline) or not is_probe_scaling(estimator):
        raise ValueError(
            f"The name {name!r} is for probes that learn from both sets, so its estimator must be a calibrator with "
            f"the option probes=, not a {type(estimator).__name__}."
        )
    rows = TrainingRows.of((sets.training.X, labels[sets.training.columns]))
    return rows.with_group_numbers(sets.holdout.group_names, sets.holdout.groups)


def candidates(methods: dict[str, Method], keep_top: bool, traits: RowTraits) -> list[str]:
    """Return the names of the methods that may be recommended, from the simplest to the most complex."""

    def complexity(name: str) -> tuple[int, int, bool]:
        estimator = methods[name].estimator
        n_probe_kinds = len(listed(getattr(estimator, "probes", None)))
        return _traits(estimator).complexity, n_probe_kinds, methods[name].train is not None

    def can_keep_top(name: str) -> bool:
        estimator = methods[name].estimator
        return _traits(estimator).keeps_top or is_probe_scaling(estimator)

    names = list(methods)
    if keep_top:
        names = [name for name in names if can_keep_top(name)]
    if not traits.predicts_class:  # The methods that are simpler than the baseline cannot move the base rate.
        names = [name for name in names if complexity(name) >= complexity(traits.baseline)]
    return sorted(names, key=complexity)


def frozen_probes(methods: dict[str, Method]) -> list[FrozenEstimator]:
    """Return the frozen probes inside the methods. Of probes that were trained on the same rows, only one is listed."""
    by_training_set = {}
    for method in methods.values():
        for part in parts_of(method.estimator):
            if isinstance(part, FrozenEstimator) and hasattr(part, "training_keys_"):
                by_training_set[key_of([part.training_keys_, part.training_sketch_])] = part
    return list(by_training_set.values())


def is_probe_scaling(estimator: BaseEstimator) -> bool:
    """Tell whether the estimator weighs probes and is not frozen, or is a Pipeline that ends in one that does."""
    final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    if isinstance(final_step, MultiLabelCalibrator):
        return final_step.method == "probe"
    return isinstance(final_step, ProbeScalingCalibrator)


def _traits(estimator: BaseEstimator) -> Traits:
    step = last_step(estimator)
    return traits_of(method_name(step), "multilabel" if isinstance(step, MultiLabelCalibrator) else "classes")


def _method_for_verdict(estimators: dict[str, BaseEstimator]) -> str:
    """Return "probe", unless no method has that name and the user gave a probe scaling method of their own."""
    if "probe" in estimators:
        return "probe"
    for name, estimator in estimators.items():
        is_rival = traits_of(name).is_rival or isinstance(last_step(estimator), LastLayerCalibrator)
        if is_probe_scaling(estimator) and not is_rival:
            return name
    return "probe"


def _named_methods(given: GivenMethods) -> dict[str, str | BaseEstimator]:
    """Return the user's methods by name. In a list, a repeated name gets its position added."""
    if isinstance(given, Mapping):
        return {str(name): method for name, method in given.items()}
    if isinstance(given, str):
        given = [given]
    methods: dict[str, str | BaseEstimator] = {}
    for method in given:
        name = method if isinstance(method, str) else method_name(method)
        if name in methods:
            name = f"{name} {len(methods) + 1}"
        methods[name] = method
    return methods


def _as_estimator(method: str | BaseEstimator, task: Task) -> BaseEstimator:
    if isinstance(method, str):
        return make_calibrator(method, task)
    if not hasattr(method, "fit") or isinstance(method, type):
        raise TypeError(f"A method must be a name or an estimator, such as IsotonicCalibrator(), not {method!r}.")
    return method


def _column_labels(name: str, estimator: BaseEstimator, holdout: LabelledSet) -> np.ndarray:
    """Return the label that a method uses for each logit column.

    That is the column's index, unless the method's option `classes`, or its frozen probes, give other labels. Those
    must agree with the labels of the comparison.
    """
    if isinstance(holdout, MultiLabelSet):
        return np.array([0, 1, -1])  # Indexed with the matrix of labels, this gives the same matrix.
    indices = np.arange(holdout.X.schema.n_classes or 0)
    for part in parts_of(estimator):
        attribute = "column_labels_" if isinstance(part, FrozenEstimator) else "classes"
        if getattr(part, attribute, None) is None:
            continue
        method_labels = np.asarray(getattr(part, attribute))
        if method_labels.tolist() == indices.tolist():
            continue
        are_names = method_labels.dtype.kind in "UO" and method_labels.shape == indices.shape
        if are_names and holdout.labels is None:  # The comparison only numbers the columns, so nothing conflicts.
            return method_labels
        comparison_labels = indices if holdout.labels is None else holdout.labels
        if method_labels.tolist() != comparison_labels.tolist():
            raise ValueError(
                f"The method {name!r} labels the logit columns {listing(method_labels.ravel())}, but compare labels "
                f"them {listing(comparison_labels)}. Give both the same classes=."
            )
        return method_labels
    return indices
