"""What a calibrator may be wrapped in, or hold: Pipelines, policies, frozen estimators and lists of probes."""

from collections.abc import Iterator
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


def thawed(estimator: Any) -> Any:
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def steps_of(estimator: Any) -> list[Any]:
    """The steps of a Pipeline, thawed, with a fitted policy's calibrator in its place. Any other is its own step."""
    *before, final = _outer_steps(estimator)
    return [*before, *steps_of(final.calibrator_)] if hasattr(final, "calibrator_") else [*before, final]


def policy_of(estimator: Any) -> Any:
    """The fitted DecisionPolicy that it is or ends in, or None."""
    final = _outer_steps(estimator)[-1]
    return final if hasattr(final, "calibrator_") else None


def _outer_steps(estimator: Any) -> list[Any]:
    estimator = thawed(estimator)
    return [thawed(step) for _, step in estimator.steps] if isinstance(estimator, Pipeline) else [estimator]


def last_step(estimator: Any) -> Any:
    return steps_of(estimator)[-1]


def listed(probes: Any) -> list[Any]:
    """The option `probes`, in any of its forms, as a list."""
    if probes is None:
        return []
    return list(probes) if isinstance(probes, list | tuple) else [probes]


def parts_of(estimator: Any) -> Iterator[Any]:
    """An estimator, and the steps and probes inside it."""
    yield estimator
    for part in listed(getattr(estimator, "probes", None)) or [step for _, step in getattr(estimator, "steps", [])]:
        yield from parts_of(part)


def class_names(calibrator: Any) -> list[Any]:
    """In the network's order: the names if they are known, else the labels that it was fitted on."""
    step = last_step(calibrator)
    labels = step.column_labels_.tolist()
    is_numbered = labels == list(range(len(labels)))
    return list(step.schema_.class_names or labels) if is_numbered else labels


def network_order(calibrator: Any) -> Any:
    """Where each of the network's columns is in the result of `predict_proba`."""
    step = last_step(calibrator)
    return step.classes_.searchsorted(step.column_labels_)
