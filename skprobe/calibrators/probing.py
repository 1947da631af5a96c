"""How probe scaling gets R(x) for its hold-out rows, and never from probes that trained on them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import listed, thawed
from skprobe.common.reuse import reusable, reusing
from skprobe.probes.logits import ProbeLogits, concatenated
from skprobe.rows.classes import resolve_classes
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.notes import already_reviewed, needs_review, warn_of
from skprobe.rows.validation import check_groups

_FROZEN = "The probes are frozen, so they cannot learn from train=. Leave out one or the other."
_PASSED_ON = {"cv": 5, "classes": None, "device": "auto", "random_state": 0}


@reusing()
def fit_probes(
    calibrator: Any, X: Activations | ProbeLogits, y: np.ndarray, weights: np.ndarray, groups: Any
) -> tuple[Any, ProbeLogits]:
    """The probes to predict with, if the calibrator is to hold any, and their logits for X.

    The groups of those logits also tie near copies together.
    """
    if isinstance(X, ProbeLogits):
        if calibrator.probes is not None:
            raise ValueError("X is already the output of probes. Leave probes=None, or pass the Activations.")
        return None, replace(X, groups=_with_near_copies(X.source, weights, groups, known=X.groups))
    refuse_fitted(calibrator.probes)
    merged = _with_near_copies(X, weights, groups, known=None)
    if not X.block_names and not any(isinstance(kind, FrozenEstimator) for kind in listed(calibrator.probes)):
        labels = resolve_classes(y, X.schema.n_classes, X.class_names, calibrator.classes)[0]
        return None, replace(logits_alone(X, labels), groups=merged)
    fitted = []
    parts = []
    for kind in ready_probes(calibrator):
        options: dict[str, Any] = {} if (weights == 1).all() else {"sample_weight": weights}
        is_wrapped = isinstance(kind, Pipeline)  # It takes only what it routes, and its probes search for themselves.
        if groups is not None or not is_wrapped:
            options["groups"] = merged
        with already_reviewed(not is_wrapped):
            probes, logits = _probed(kind, X, y, options)
        fitted.append(probes)
        parts.append(logits)
    return fitted if len(fitted) > 1 else fitted[0], replace(_concatenated(parts, fitted), groups=merged)


@reusable
def _probed(kind: Any, X: Activations, y: np.ndarray, options: dict[str, Any]) -> tuple[Any, ProbeLogits]:
    """The fitted probes, and their logits for X."""
    if isinstance(kind, FrozenEstimator):
        return thawed(kind), kind.transform(X)
    return kind, kind.fit_transform(X, y, **options)


@reusable
def _trained(kind: Any, X: Activations, y: Any) -> FrozenEstimator:
    return FrozenEstimator(kind.fit(X, y))


def _with_near_copies(X: Activations, weights: np.ndarray, given: Any, known: np.ndarray | None) -> np.ndarray | None:
    groups = known if given is None and known is not None else check_groups(given, X)
    if needs_review():
        groups, note = with_near_copies(X, weights, groups)
        warn_of(note)
    return groups


@reusing()
def transformed(probes: Any, X: Activations) -> ProbeLogits:
    """The logits of what `fit_probes` returned."""
    return _concatenated([kind.transform(X) for kind in listed(probes)], listed(probes))


def served_probes(probes: Any, fit_id: str, beta: np.ndarray, watched: np.ndarray) -> list[Any]:
    """The torch modules of every kind. Probes of weight zero are left out, so their blocks need not be tapped.

    A kind also gives its novelty if any of its probes is `watched`.
    """
    from skprobe.probes.base import BaseProbes

    if probes is None:
        raise ValueError("This calibrator was fitted on the output of probes. Serve the whole Pipeline.")
    for kind in listed(probes):
        if not isinstance(kind, BaseProbes):
            raise TypeError(f"Probes inside a {type(kind).__name__} cannot be served. Fit them on the cache itself.")
    if "+".join(kind.fit_id_ for kind in listed(probes)) != fit_id:
        raise ValueError("The probes were refitted after the calibrator. Fit the calibrator again.")
    modules = []
    edges = np.cumsum([len(kind.inputs_) for kind in listed(probes)])[:-1]
    for kind, own, own_watched in zip(listed(probes), np.split(beta, edges), np.split(watched, edges), strict=True):
        if own.any():
            modules += kind.served(np.flatnonzero(own), with_novelty=bool(own_watched.any()))
    return modules


def ready_probes(calibrator: Any) -> list[Any]:
    """Each kind of probe: frozen as it is, or else a fresh copy with the calibrator's options."""
    values = {name: getattr(calibrator, name) for name in _PASSED_ON}
    changed = {k: v for k, v in values.items() if type(v) is not type(_PASSED_ON[k]) or v != _PASSED_ON[k]}
    kinds = listed(calibrator.probes) or [calibrator.default_probes()]
    return [kind if isinstance(kind, FrozenEstimator) else _with_options(clone(kind), changed) for kind in kinds]


def _with_options(kind: Any, options: dict[str, Any]) -> Any:
    """In a Pipeline, they are for the probes at its end."""
    final = kind
    while isinstance(final, Pipeline):
        final = final[-1]
    if not isinstance(final, FrozenEstimator):
        final.set_params(**options)
    return kind


def one_kind(probes: Any, default: Callable[[], Any]) -> Any:
    """The estimator that an option named probes__NAME belongs to."""
    if isinstance(probes, list | tuple):
        raise ValueError(
            "probes is a list, so probes__NAME cannot tell which kind it means. Set or search probes itself, as in "
            "{'probes': [[LinearProbes(alpha=alpha), MemoryProbes()] for alpha in (0.01, 0.1)]}."
        )
    return default() if probes is None else probes


@reusing()
def with_trained_probes(calibrator: Any, X: Any, y: Any) -> Any:
    """A copy of a ProbeScalingCalibrator, or its Pipeline, whose probes are trained on these rows and frozen."""
    from skprobe.probes.base import BaseProbes

    if isinstance(calibrator, Pipeline):
        *steps, (last, final) = clone(calibrator).steps
        for place, (name, step) in enumerate(steps):
            if isinstance(step, FrozenEstimator) and isinstance(step.estimator, BaseProbes):
                raise ValueError(_FROZEN)
            if hasattr(step, "fit"):
                steps[place] = name, FrozenEstimator(step.fit(X, y))
                if isinstance(step, BaseProbes):
                    return Pipeline([*steps, (last, final)])
                X = step.transform(X)
        return Pipeline([*steps, (last, with_trained_probes(final, X, y))])
    kinds = ready_probes(calibrator)
    if any(isinstance(kind, FrozenEstimator) for kind in kinds):
        raise ValueError(_FROZEN)
    frozen = [_trained(kind, X, y) for kind in kinds]
    return clone(calibrator).set_params(probes=frozen if len(frozen) > 1 else frozen[0])


def logits_alone(X: Activations, labels: np.ndarray) -> ProbeLogits:
    return ProbeLogits(X, [], [], [], labels, "", np.zeros(len(X), bool), np.arange(len(X), dtype=np.uint64))


def refuse_fitted(probes: Any) -> None:
    if isinstance(probes, list | tuple) and not probes:
        raise ValueError("probes is an empty list. Give at least one probe estimator, or None for the default.")
    for kind in listed(probes):
        if isinstance(kind, FrozenEstimator):
            continue
        if not hasattr(kind, "fit_transform") or isinstance(kind, type):
            raise TypeError(
                f"probes must be a probe estimator such as LinearProbes(), or a list of them, not {kind!r}."
            )
        with suppress(NotFittedError):
            check_is_fitted(kind)
            raise ValueError(
                "probes= is already fitted but not frozen, and clone would drop that fit. Wrap it in "
                "sklearn.frozen.FrozenEstimator to keep it, or pass unfitted probes to cross-fit them."
            )


def _concatenated(parts: list[Any], kinds: list[Any]) -> ProbeLogits:
    for part in parts:
        if not isinstance(part, ProbeLogits):
            raise TypeError(f"probes must be a probe estimator such as LinearProbes(); it gave {type(part).__name__}.")
    names = [getattr(kind, "kind", "pipeline") for kind in kinds]
    names = [name if names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names, 1)]
    return concatenated(parts, names) if len(parts) > 1 else parts[0]
