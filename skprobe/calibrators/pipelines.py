"""Look inside what wraps a calibrator, or lies in one: Pipelines, policies, frozen estimators and lists of probes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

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
    return step.classes_.searchsorted(step.column_labels_)
