"""How probe scaling gets R(x) for its hold-out rows, and never from probes that trained on them."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits, joined
from skprobe.rows.classes import resolve_classes

if TYPE_CHECKING:
    from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator

_PASSED_ON = {"cv": 5, "classes": None, "device": "auto", "random_state": 0}


def fit_probes(
    calibrator: ProbeScalingCalibrator, X: Activations | ProbeLogits, y: np.ndarray, sample_weight: Any, groups: Any
) -> tuple[Any, ProbeLogits]:
    """The probes to predict with, if the calibrator is to hold any, and their logits for X."""
    probes = calibrator.probes
    if isinstance(X, ProbeLogits):
        if probes is not None:
            raise ValueError("X is already the output of probes. Leave probes=None, or pass the Activations.")
        return None, X
    refuse_fitted(probes)
    if not X.block_names and not any(isinstance(kind, FrozenEstimator) for kind in _listed(probes)):
        return None, logits_alone(X, resolve_classes(y, X.schema.n_classes, X.class_names, calibrator.classes)[0])
    given = {name: value for name, value in (("sample_weight", sample_weight), ("groups", groups)) if value is not None}
    kinds = ready_probes(calibrator)
    parts = [k.transform(X) if isinstance(k, FrozenEstimator) else k.fit_transform(X, y, **given) for k in kinds]
    fitted = [kind.estimator if isinstance(kind, FrozenEstimator) else kind for kind in kinds]
    return fitted if len(fitted) > 1 else fitted[0], _joined(parts, fitted)


def transformed(probes: Any, X: Activations) -> ProbeLogits:
    """The logits of what `fit_probes` returned."""
    return _joined([kind.transform(X) for kind in _listed(probes)], _listed(probes))


def ready_probes(calibrator: ProbeScalingCalibrator) -> list[Any]:
    """Each kind of probe: frozen as it is, or else a fresh copy with the calibrator's options."""
    from skprobe.probes.linear import LinearProbes  # Here, so that logits alone never load torch.

    values = {name: getattr(calibrator, name) for name in _PASSED_ON}
    changed = {k: v for k, v in values.items() if type(v) is not type(_PASSED_ON[k]) or v != _PASSED_ON[k]}
    kinds = _listed(calibrator.probes) or [LinearProbes()]
    return [kind if isinstance(kind, FrozenEstimator) else clone(kind).set_params(**changed) for kind in kinds]


def logits_alone(X: Activations, labels: np.ndarray) -> ProbeLogits:
    return ProbeLogits(X, [], [], [], labels, "", np.zeros(len(X), bool), np.arange(len(X), dtype=np.uint64))


def refuse_fitted(probes: Any) -> None:
    if isinstance(probes, list | tuple) and not probes:
        raise ValueError("probes is an empty list. Give at least one probe estimator, or None for the default.")
    for kind in _listed(probes):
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


def _listed(probes: Any) -> list[Any]:
    return [] if probes is None else list(probes) if isinstance(probes, list | tuple) else [probes]


def _joined(parts: list[Any], kinds: list[Any]) -> ProbeLogits:
    for part in parts:
        if not isinstance(part, ProbeLogits):
            raise TypeError(f"probes must be a probe estimator such as LinearProbes(); it gave {type(part).__name__}.")
    names = [getattr(kind, "_kind", "pipeline") for kind in kinds]
    names = [name if names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names, 1)]
    return joined(parts, names) if len(parts) > 1 else parts[0]
