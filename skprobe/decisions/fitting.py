"""Fit a policy's calibrator on its share of the hold-out rows, and find its classes by the names that users give."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import class_names, last_step, network_order
from skprobe.calibrators.platt import PlattCalibrator
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.temperature import TemperatureCalibrator
from skprobe.calibrators.uncalibrated import Uncalibrated
from skprobe.common.arrays import as_numpy
from skprobe.common.state import defining_class
from skprobe.decisions.threshold_rows import IndexableRows, labels_and_unknown, take_rows
from skprobe.labels.entities import split_tag
from skprobe.labels.headers import header_of
from skprobe.labels.order import Label
from skprobe.labels.unknown import is_same_label
from skprobe.messages import listing, option
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.rows.both_sets import Train, TrainingRows
from skprobe.rows.validation import source_of
from skprobe.schema import Schema
from skprobe.tasks import Task

_CROSS_FITTING = (ProbeScalingCalibrator, MultiLabelCalibrator)  # These train probes on any blocks that they get.


def task_of(calibrator: BaseEstimator | None, schema: Schema | None) -> Task:
    """Return the task that the calibrator's kind or the rows' schema says, or else the one of the calibrator's fit."""
    step = last_step(calibrator)
    if isinstance(step, MultiLabelCalibrator):
        return "multilabel"
    for each in (schema, getattr(step, "schema_", None)):
        if each is not None and each.provenance.known_task is not None:
            return each.task
    return "classes"


def training_rows(
    train: Train, X: IndexableRows, groups: ArrayLike | None, units: np.ndarray, unknown: Label | None
) -> TrainingRows:
    """Return a policy's argument `train` without its rows of no class, and with its groups numbered as `units` are."""
    rows = TrainingRows.of(train)
    if unknown is not None:
        labels, is_unknown = labels_and_unknown(rows.X, rows.y, unknown)
        rows = rows._replace(y=labels, weights=rows.weights * ~is_unknown)
    source = source_of(X)
    if groups is None and isinstance(source, Activations):
        groups = source.groups
    return rows.with_group_numbers(groups, units)


def fit_calibrator(
    template: BaseEstimator,
    X: IndexableRows,
    y: np.ndarray,
    groups: ArrayLike | None,
    rows: np.ndarray,
    train: TrainingRows | None = None,
) -> tuple[BaseEstimator, np.ndarray]:
    """Return a copy of the calibrator that is fitted on `rows`, and their probabilities from cross-fitted probes.

    The probes also learn from `train`, but not from its rows in the groups that are set aside for the thresholds.
    """
    calibrator = clone(template)
    lacks_a_class = y.ndim == 1 and len(np.unique(y[rows])) < len(np.unique(y))
    row_groups = None if groups is None else as_numpy(groups)[rows]
    steps = [step for _, step in calibrator.steps] if isinstance(calibrator, Pipeline) else [calibrator]
    *earlier_steps, final_step = [step for step in steps if hasattr(step, "fit")]
    if train is not None:
        if not _takes(final_step, "train"):
            raise ValueError(
                f"train= is for unfitted probes, and the policy's {type(final_step).__name__} has none. Leave it out."
            )
        train = train.for_fit_on(row_groups)
    if lacks_a_class:
        for step in (*earlier_steps, final_step):
            _set_all_classes(step, X, y)

    X, y = take_rows(X, rows), y[rows]
    for step in earlier_steps:
        options = _fit_arguments(step, groups=row_groups, train=train)
        if hasattr(step, "fit_transform"):
            X = step.fit_transform(X, y, **options)  # Probes give logits here that are cross-fitted.
        else:
            X = step.fit(X, y, **options).transform(X)
        if train is not None and "train" not in options:
            train = train._replace(X=step.transform(train.X))
    options = _fit_arguments(final_step, groups=row_groups, train=train)
    if not isinstance(final_step, FrozenEstimator) and defining_class(final_step, "fit") in _CROSS_FITTING:
        return calibrator, final_step.fit_predict_proba(X, y, **options)
    return calibrator, final_step.fit(X, y, **options).predict_proba(X)


def has_few_parameters(calibrator: BaseEstimator | None, X: IndexableRows, n_classes: int) -> bool:
    """Tell whether the calibrator learns only a few numbers from X, so that a few hundred rows are enough for it."""
    if calibrator is None or type(calibrator) in _CROSS_FITTING:
        source = source_of(X)
        return isinstance(source, Activations) and not source.block_names  # It then has no probes.
    if isinstance(calibrator, PlattCalibrator):
        return n_classes <= 2
    return isinstance(calibrator, Uncalibrated | TemperatureCalibrator)


def positive_columns(calibrator: BaseEstimator, positive: Label | Sequence[Label] | None) -> np.ndarray:
    """Return the indices in `classes_` of the positive classes. Only 0 and 1, or False and True, have a default."""
    if positive is not None:
        return columns_named(calibrator, "positive", positive)
    names = class_names(calibrator)
    if set(names) in ({0, 1}, {"0", "1"}, {"False", "True"}):  # In a set, False and True equal 0 and 1.
        return columns_named(calibrator, "positive", max(names))
    raise ValueError(
        f"{option('min_recall')} needs to know which class to find. Name one or more of {listing(names)} with "
        f"{option('positive')}."
    )


def entity_tags(names: Sequence[Label], positive: Label | Sequence[Label] | None) -> list[Label]:
    """Return the tags that `positive` stands for among a tagger's classes. What is no type of entity is left as it is.

    >>> entity_tags(["O", "B-PER", "I-PER", "B-LOC"], "PER"), entity_tags(["O", "B-PER", "B-LOC"], None)
    (['B-PER', 'I-PER'], ['B-PER', 'B-LOC'])
    """
    inside = [name for name in names if split_tag(str(name)).mark != "O"]
    if positive is None:
        return inside
    tags = []
    for each in [positive] if np.isscalar(positive) else positive:
        tags += [name for name in inside if split_tag(str(name)).type == each] or [each]
    return tags


def columns_named(calibrator: BaseEstimator, name: str, value: Label | Sequence[Label]) -> np.ndarray:
    """Return the indices in `classes_` of the classes that the option `name` gives, by their names or their labels."""
    names = class_names(calibrator)
    labels = last_step(calibrator).column_labels_.tolist()
    wanted = [value] if np.isscalar(value) else list(value)
    if not wanted:
        raise ValueError(f"{option(name)} is empty. Name one or more of {listing(names)}.")
    columns = []
    for each in wanted:
        exact = [column for column, known in enumerate(names) if known == each]
        respelled = [column for column, known in enumerate(names) if is_same_label(known, each)]
        numbered = [column for column, known in enumerate(labels) if is_same_label(known, each)]
        matches = exact or respelled or numbered
        if len(matches) != 1:
            raise ValueError(f"{option(name)} has {listing([each])}, which is not one of the classes {listing(names)}.")
        columns += matches
    return np.unique(network_order(calibrator)[columns])


def _fit_arguments(step: BaseEstimator, **arguments: object) -> dict[str, object]:
    """Return those of the arguments that are not None, and that the step's `fit` takes."""
    return {name: value for name, value in arguments.items() if value is not None and _takes(step, name)}


def _takes(step: BaseEstimator, name: str) -> bool:
    """Tell whether the step's `fit` makes use of the argument `name`."""
    return not isinstance(step, FrozenEstimator) and has_fit_parameter(step, name)


def _set_all_classes(step: BaseEstimator, X: IndexableRows, y: np.ndarray) -> None:
    """Set the step's option `classes` from all the labels, because the rows that it will be fitted on lack some.

    A step that is frozen or has no such option, or whose option the user has set, is left alone.
    """
    options = step.get_params()
    if isinstance(step, FrozenEstimator) or "classes" not in options or options["classes"] is not None:
        return
    source = source_of(X)
    if header_of(X) is not None and isinstance(step, BaseCalibrator) and not isinstance(step, ProbeScalingCalibrator):
        source = Activations(logits=X)
    if isinstance(source, Activations):
        classes, _ = source.schema.resolve_classes(y)
        step.set_params(classes=classes)
        return
    has_label_for_each_column = len(np.unique(y)) == max(X.shape[1], 2)  # One logit stands for two classes.
    if isinstance(step, ProbeScalingCalibrator) or has_label_for_each_column:
        step.set_params(classes=np.unique(y))
