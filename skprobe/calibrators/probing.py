"""How probe scaling gets R(x) for its hold-out rows, and never from probes that trained on them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import listed, thawed
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits, concatenated
from skprobe.rows.classes import resolve_classes

_FROZEN = "The probes are frozen, so they cannot learn from train=. Leave out one or the other."
_PASSED_ON = {"cv": 5, "classes": None, "device": "auto", "random_state": 0}


def fit_probes(
    calibrator: Any, X: Activations | ProbeLogits, y: np.ndarray, sample_weight: Any, groups: Any
) -> tuple[Any, ProbeLogits]:
    """The probes to predict with, if the calibrator is to hold any, and their logits for X."""
    probes = calibrator.probes
    if isinstance(X, ProbeLogits):
        if probes is not None:
            raise ValueError("X is already the output of probes. Leave probes=None, or pass the Activations.")
        return None, X
    refuse_fitted(probes)
    if not X.block_names and not any(isinstance(kind, FrozenEstimator) for kind in listed(probes)):
        return None, logits_alone(X, resolve_classes(y, X.schema.n_classes, X.class_names, calibrator.classes)[0])
    given = {name: value for name, value in (("sample_weight", sample_weight), ("groups", groups)) if value is not None}
    kinds = ready_probes(calibrator)
    parts = [k.transform(X) if isinstance(k, FrozenEstimator) else k.fit_transform(X, y, **given) for k in kinds]
    fitted = [thawed(kind) for kind in kinds]
    return fitted if len(fitted) > 1 else fitted[0], _concatenated(parts, fitted)


def transformed(probes: Any, X: Activations) -> ProbeLogits:
    """The logits of what `fit_probes` returned."""
    return _concatenated([kind.transform(X) for kind in listed(probes)], listed(probes))


def served_probes(probes: Any, fit_id: str, beta: np.ndarray, with_novelty: bool) -> list[Any]:
    """A torch module for each kind. Probes of weight zero are left out, so their blocks need not be tapped."""
    from skprobe.probes.base import BaseProbes

    if probes is None:
        raise ValueError("This calibrator was fitted on the output of probes. Serve the whole Pipeline.")
    for kind in listed(probes):
        if not isinstance(kind, BaseProbes):
            raise TypeError(f"Probes inside a {type(kind).__name__} cannot be served. Fit them on the cache itself.")
    if "+".join(kind.fit_id_ for kind in listed(probes)) != fit_id:
        raise ValueError("The probes were refitted after the calibrator. Fit the calibrator again.")
    modules = []
    for kind in listed(probes):
        own, beta = np.split(beta, [len(kind.probes_)])
        if own.any():
            modules.append(kind.served(np.flatnonzero(own), with_novelty))
    return modules


def ready_probes(calibrator: Any) -> list[Any]:
    """Each kind of probe: frozen as it is, or else a fresh copy with the calibrator's options."""
    from skprobe.probes.linear import LinearProbes  # Here, so that logits alone never load torch.

    values = {name: getattr(calibrator, name) for name in _PASSED_ON}
    changed = {k: v for k, v in values.items() if type(v) is not type(_PASSED_ON[k]) or v != _PASSED_ON[k]}
    kinds = listed(calibrator.probes) or [LinearProbes()]
    return [kind if isinstance(kind, FrozenEstimator) else clone(kind).set_params(**changed) for kind in kinds]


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
    frozen = [FrozenEstimator(kind.fit(X, y)) for kind in kinds]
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


def stray_rows(n_rows: float) -> float:
    """How many rows two sets may share. Real data sets repeat a few; more is a leak."""
    return min(max(3, 0.01 * n_rows), n_rows / 2)


def rows_for_beta(R: ProbeLogits, weights: np.ndarray) -> np.ndarray:
    """The rows of some weight that the probes never saw."""
    n_rows, n_leaked = np.count_nonzero(weights), np.count_nonzero(weights[R.trained_on])
    if n_leaked > stray_rows(float(n_rows)):
        raise ValueError(
            f"The probes were trained on {n_leaked:,} of these {n_rows:,} hold-out rows. That leak would make the "
            "weights trust them far too much. Fit on rows that they never saw, or let unfitted probes cross-fit."
        )
    if n_leaked:
        warn(f"{n_leaked} of {n_rows:,} hold-out rows were also in the probes' training set, and are left out.")
    return np.flatnonzero((weights > 0) & ~R.trained_on)


def _concatenated(parts: list[Any], kinds: list[Any]) -> ProbeLogits:
    for part in parts:
        if not isinstance(part, ProbeLogits):
            raise TypeError(f"probes must be a probe estimator such as LinearProbes(); it gave {type(part).__name__}.")
    names = [getattr(kind, "kind", "pipeline") for kind in kinds]
    names = [name if names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names, 1)]
    return concatenated(parts, names) if len(parts) > 1 else parts[0]
