"""How probe scaling gets R(x) for its hold-out rows, and never from probes that trained on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.classes import resolve_classes
from skprobe.messages import warn
from skprobe.probes.logits import ProbeLogits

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
    if isinstance(probes, FrozenEstimator):
        return probes.estimator, _checked(probes.transform(X))
    refuse_fitted(probes)
    if not X.block_names:
        labels = resolve_classes(y, X._schema.n_classes, X.class_names, calibrator.classes)[0]
        return None, logits_alone(X, labels)
    probes = unfitted_probes(calibrator)
    given = {"sample_weight": sample_weight, "groups": groups}
    return probes, _checked(probes.fit_transform(X, y, **{k: v for k, v in given.items() if v is not None}))


def unfitted_probes(calibrator: ProbeScalingCalibrator) -> Any:
    from skprobe.probes.linear import LinearProbes  # Here, so that logits alone never load torch.

    probes = LinearProbes() if calibrator.probes is None else clone(calibrator.probes)
    for name, default in _PASSED_ON.items():
        value = getattr(calibrator, name)
        if type(value) is not type(default) or value != default:
            probes.set_params(**{name: value})
    return probes


def logits_alone(X: Activations, labels: np.ndarray) -> ProbeLogits:
    return ProbeLogits(X, [], [], [], labels, "", np.zeros(len(X), bool), np.arange(len(X), dtype=np.uint64))


def refuse_fitted(probes: Any) -> None:
    if probes is None or isinstance(probes, FrozenEstimator):
        return
    if not hasattr(probes, "fit_transform"):
        raise TypeError(f"probes must be a probe estimator such as LinearProbes(), not {probes!r}.")
    try:
        check_is_fitted(probes)
    except NotFittedError:
        return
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


def _checked(result: Any) -> ProbeLogits:
    if not isinstance(result, ProbeLogits):
        raise TypeError(f"probes must be a probe estimator such as LinearProbes(); it gave {type(result).__name__}.")
    return result
