"""The usual calibrations of independent labels, which read only the logits and share no strength between labels.

Each takes logits and labels of shape (n_rows, n_labels), where -1 is a missing label, and a weight for each row.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import logit
from sklearn.isotonic import IsotonicRegression

from skprobe.activations import LOG_OF_ZERO
from skprobe.calibrators.platt import PlattCalibrator
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.rows.identity import counted_rows

if TYPE_CHECKING:
    from torch import Tensor

# Isotonic regression sees the logits rounded to multiples of this. Its steps are then too wide for the rounding errors
# of a served model to matter.
_LOGIT_STEP = 2.0**-6
_LARGEST_LOGIT = 40.0  # A curve that keeps the network's logit ends here, where the probability rounds to one.
_END_TOLERANCE = 1e-5  # The log-odds of a probability of 0 or 1 may have been rounded to single precision.


def fit_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the one factor on all logits that minimises the log loss."""
    is_known = labels >= 0
    cell_weights = np.broadcast_to(weights[:, None], labels.shape)[is_known]
    return inverse_temperature(_as_two_classes(logits[is_known]), labels[is_known].astype(np.intp), cell_weights)


def fit_platt(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's slope and intercept. A label that is always or never present keeps the network's logit."""
    coef = np.ones(labels.shape[1])
    intercept = np.zeros(labels.shape[1])
    for column, rows in _fittable_labels(labels):
        platt = PlattCalibrator()
        platt.fit_logits(_as_two_classes(logits[rows, column]), labels[rows, column].astype(np.intp), weights[rows])
        coef[column] = platt.coef_[1]
        intercept[column] = platt.intercept_[1]
    return coef, intercept


def fit_isotonic(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each label's increasing curve, as log-odds before and after, in the shape (2, n_labels, n_points).

    A label that is always or never present keeps the network's logit. With n rows, no probability is closer to 0
    or 1 than 0.5 / (n + 1).
    """
    ends = [-_LARGEST_LOGIT, _LARGEST_LOGIT]
    identity = np.array([ends, ends])
    curves = [identity] * labels.shape[1]
    for column, rows in _fittable_labels(labels):
        floor = 0.5 / (counted_rows(weights[rows]) + 1)
        rounded = np.round(logits[rows, column] / _LOGIT_STEP) * _LOGIT_STEP
        fitted = IsotonicRegression(y_min=floor, y_max=1 - floor).fit(rounded, labels[rows, column], weights[rows])
        curves[column] = np.array([fitted.X_thresholds_, logit(fitted.y_thresholds_)])
    # Each curve repeats its last point, so that all have the same length and at least one segment.
    n_points = 1 + max(curve.shape[1] for curve in curves)
    padded = [np.pad(curve, ((0, 0), (0, n_points - curve.shape[1])), "edge") for curve in curves]
    return np.stack(padded, axis=1)


def saturation_limits(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """Return the log-odds that probabilities of exactly 0 and 1 stand for, or None if there are no such values.

    Those values are read as if they were 1e-12 away, but rounding may have made them from 0.004 or 0.996. Such outliers
    would flatten every line. So they move to where one line through the other cells gives their share of positives.
    """
    ends = np.array([LOG_OF_ZERO, -LOG_OF_ZERO])
    is_known = labels >= 0
    is_at_end = [is_known & (np.abs(logits - end) < _END_TOLERANCE) for end in ends]
    is_inner = is_known & (np.abs(logits) <= -LOG_OF_ZERO - _END_TOLERANCE)
    if not np.any(is_at_end) or not is_inner.any():
        return None
    if np.abs(logits).max() > -LOG_OF_ZERO + _END_TOLERANCE:  # Then the logits were not clipped at those ends.
        return None
    cell_weights = np.broadcast_to(weights[:, None], labels.shape)
    inner = logits[is_inner]
    [slope], [intercept] = fit_platt(inner[:, None], labels[is_inner][:, None], cell_weights[is_inner])
    if slope <= 0:
        return None

    limits = ends.copy()
    for side, cells in enumerate(is_at_end):
        if cells.any():
            n_cells = counted_rows(cell_weights[cells])
            n_present = n_cells * np.average(labels[cells], weights=cell_weights[cells])
            share = (n_present + 0.5) / (n_cells + 1)  # Half a positive and half a negative keep it from 0 and 1.
            limits[side] = (logit(share) - intercept) / slope
    # Each limit lies between its end and the other logits, so the order of the logits stays the same.
    return limits.clip([ends[0], inner.max()], [inner.min(), ends[1]])


def apply_curves(logits: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return the log-odds that the curves of `fit_isotonic` give."""
    before, after = curves
    return np.column_stack([np.interp(z, x, y) for z, x, y in zip(logits.T, before, after, strict=True)])


def curve_constants(curves: np.ndarray) -> dict[str, np.ndarray]:
    """Return the curves as their first values and the ends and slopes of their segments, for `apply_curves_torch`."""
    before, after = curves
    widths = np.diff(before)
    slopes = np.diff(after) / np.where(widths > 0, widths, 1)
    return {"starts": before[:, :-1], "ends": before[:, 1:], "slopes": slopes, "first": after[:, 0]}


def apply_curves_torch(logits: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Compute `apply_curves` in torch. The joblib files of served models name this function."""
    # This is how much of each segment lies below the logit.
    covered = logits[..., None].maximum(state["starts"]).minimum(state["ends"]) - state["starts"]
    return state["first"] + (covered * state["slopes"]).sum(dim=2)


def _fittable_labels(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each label that is present in some rows and absent from others, with the rows in which it is known."""
    for column, values in enumerate(labels.T):
        if (values == 1).any() and (values == 0).any():
            yield column, np.flatnonzero(values >= 0)


def _as_two_classes(log_odds: np.ndarray) -> np.ndarray:
    """Return the logits of "absent" and "present", of which the larger is zero, as single-label solvers take them."""
    return np.minimum(np.column_stack([-log_odds, log_odds]), 0)
