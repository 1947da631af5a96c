"""Look inside what wraps a calibrator, or lies in one: Pipelines, policies, frozen estimators and lists of probes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skprobe.activations import Activations
from skprobe.common.arrays import as_numpy
from skprobe.labels.order import Label
from skprobe.rows.validation import check_labels, check_weights, leave_out_unknown, source_of

Probes: TypeAlias = BaseEstimator | Sequence[BaseEstimator] | None  # The forms that the option `probes` takes.


def unfrozen(estimator: BaseEstimator) -> BaseEstimator:
    """Return the estimator inside a FrozenEstimator, and any other estimator as it is."""
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def steps_of(estimator: BaseEstimator) -> list[BaseEstimator]:
    """Return the unfrozen steps of a Pipeline, with a fitted policy replaced by the steps of its calibrator.

    Any other estimator is its own single step.
    """
    *before, final = _outer_steps(estimator)
    if hasattr(final, "calibrator_"):
        return [*before, *steps_of(final.calibrator_)]
    return [*before, final]


def last_step(estimator: BaseEstimator) -> BaseEstimator:
    """Return the calibrator itself, without any Pipeline or policy around it."""
    return steps_of(estimator)[-1]


def policy_of(estimator: BaseEstimator) -> BaseEstimator | None:
    """Return the fitted DecisionPolicy that the estimator is or ends in, or None if there is none."""
    final = _outer_steps(estimator)[-1]
    return final if hasattr(final, "calibrator_") else None


def _outer_steps(estimator: BaseEstimator) -> list[BaseEstimator]:
    estimator = unfrozen(estimator)
    if isinstance(estimator, Pipeline):
        return [unfrozen(step) for _, step in estimator.steps]
    return [estimator]


def listed(probes: Probes) -> list[BaseEstimator]:
    """Return the option `probes` as a list, which is empty for None."""
    if probes is None:
        return []
    return list(probes) if isinstance(probes, list | tuple) else [probes]


def parts_of(estimator: BaseEstimator) -> Iterator[BaseEstimator]:
    """Yield the estimator, and then all the probes and Pipeline steps inside it."""
    yield estimator
    probes = listed(getattr(estimator, "probes", None))
    steps = [step for _, step in getattr(estimator, "steps", [])]
    for part in probes or steps:
        yield from parts_of(part)


def unknown_of(estimator: BaseEstimator) -> Label | None:
    """Return the label that rows of no class had in an estimator's fit, or None if it knows of no such label."""
    of_policy = getattr(policy_of(estimator), "unknown", None)
    schema = getattr(last_step(estimator), "schema_", None)
    if of_policy is not None or schema is None:
        return of_policy
    return schema.provenance.unknown


def labels_to_score(
    estimator: BaseEstimator, X: object, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[ArrayLike, ArrayLike | None]:
    """Return labels and weights that leave the rows of no class out of a score, which has no right answer for them."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    source = source_of(X)
    schema = source.schema if isinstance(source, Activations) else None
    if schema is None or schema.provenance.unknown is None:
        if unknown_of(estimator) is None:
            return y, sample_weight
        schema = last_step(estimator).schema_
    labels = check_labels(y, len(as_numpy(y)))
    return leave_out_unknown(labels, check_weights(sample_weight, len(labels)), schema, unknown_of(estimator))


def class_names(calibrator: BaseEstimator) -> list[Any]:
    """Return what to call each of the network's columns: its label, or its class name if labels are column numbers."""
    step = last_step(calibrator)
    labels = step.column_labels_.tolist()
    is_numbered = labels == list(range(len(labels)))
    if is_numbered and step.schema_.class_names:
        return list(step.schema_.class_names)
    return labels


def network_order(calibrator: BaseEstimator) -> np.ndarray:
    """Return the index of each of the network's columns in the result of `predict_proba`."""
    step = last_step(calibrator)
    if np.array_equal(step.classes_, step.column_labels_):  # Independent labels stay in this order, and are not sorted.
        return np.arange(len(step.classes_))
    return step.classes_.searchsorted(step.column_labels_)
