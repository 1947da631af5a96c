"""The base class of the calibrators that fit a curve to each class's probability, and then renormalise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from skprobe.calibrators.base import BaseCalibrator, Probes
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.rows.identity import effective_labelled_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Constants, Head

# Two log-odds this close may be one value, rounded twice: float32 has steps of 4e-6 between logits of 32 and 64.
_LOG_ODDS_ROUNDING = 1e-5
_SCORE_ROUNDING = 1e-13  # Near 1, a probability's own rounding in float64 is the larger.
_MAX_TIE_WIDTH = 4  # A run of close scores that spans more roundings than this is dense data, and not one value.


class CurveCalibrator(BaseCalibrator, ABC):
    """Learn a piecewise linear curve for each class.

    Attributes
    ----------
    curves_ : list of arrays of shape (2, n_points)
        For each logit column, the network's probability and the calibrated one at the points of the curve. A class
        that the hold-out set lacks keeps the network's probability.
    floor_ : float
        The lowest probability that is predicted, because n rows cannot show that anything is rarer than about 1 / n.
    """

    stored: ClassVar[tuple[str, ...]] = ("curves_", "floor_")
    inverse_temperature_ = 1.0  # The curves act on the softmax at this temperature. A subclass may fit it.

    @abstractmethod
    def _fit_curve(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return one class's curve. `scores` is its probability in each row, and `is_positive` is 1 in its own rows."""

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        """Return the probabilities that the curves act on."""
        return np.exp(log_softmax(logits * self.inverse_temperature_))

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        n_classes = logits.shape[1]
        scores = np.empty((n_classes, len(logits)))
        for rows in row_chunks(*logits.shape):
            scores[:, rows] = self._scores(logits[rows]).T
        n_rows = effective_labelled_rows(logit_keys(logits), targets, weights)
        self.floor_ = 1 / ((n_rows + 1) * n_classes)
        self.curves_ = []
        for column in range(n_classes):
            is_positive = targets == column
            if is_positive.any():
                curve = self._fit_curve(_with_ties_merged(scores[column]), is_positive.astype(np.float64), weights)
            else:
                curve = np.array([[0.0, 1.0], [0.0, 1.0]])  # This is the identity.
            self.curves_.append(curve)

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        by_class = zip(self._scores(logits).T, self.curves_, strict=True)
        calibrated = np.column_stack([np.interp(scores, *curve) for scores, curve in by_class])
        return np.log(np.clip(calibrated, self.floor_, 1))

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Compute each curve as its first value plus a sum of ramps, one for each of its segments."""
        if logits.device.type == "mps":  # Apple's MPS has no float64.
            return self.calibrate_torch(logits.cpu(), state).to(logits.device)
        scores = (logits.double() * self.inverse_temperature_).softmax(dim=1)
        ramps = ((scores[..., None] - state["starts"]) / state["widths"]).clamp(0.0, 1.0)
        calibrated = state["first"] + (ramps * state["rises"]).sum(dim=2)
        return calibrated.float().clamp(self.floor_, 1.0).log()

    def head(self, probes: Probes = None) -> Head:
        """Return the torch form. It shifts the logits in float64, since rounding could cross a narrow step."""
        from skprobe.network.head import shifted_exactly

        head = super().head(probes)
        head.centre = shifted_exactly
        return head

    def _constants(self) -> Constants:
        """Return the ramps of all curves. They stay in float64, because a segment near 1 can be very narrow."""
        from skprobe.network.head import Constants

        length = 1 + max(curve.shape[1] for curve in self.curves_)
        padded = [np.pad(curve, ((0, 0), (0, length - curve.shape[1])), "edge") for curve in self.curves_]
        x, y = np.stack(padded, axis=1)
        widths = np.where(np.diff(x) > 0, np.diff(x), 1)
        return Constants({"starts": x[:, :-1], "widths": widths, "rises": np.diff(y), "first": y[:, 0]}, np.float64)


def _with_ties_merged(scores: np.ndarray) -> np.ndarray:
    """Give one value to the scores that differ only by the rounding of their logits to float32.

    Logits of 0.3 and 0.1 give another score than logits of 0.5 and 0.3. A curve with a step between the two would have
    fitted noise, and a served model, which rounds otherwise, would land on either side of it.
    """
    order = scores.argsort()
    ascending = scores[order]
    rounding = ascending * (_LOG_ODDS_ROUNDING * (1 - ascending) + _SCORE_ROUNDING)
    is_first = np.r_[True, np.diff(ascending) > rounding[1:]]
    firsts = np.flatnonzero(is_first)
    lasts = np.r_[firsts[1:], len(scores)] - 1
    is_tie = ascending[lasts] - ascending[firsts] <= _MAX_TIE_WIDTH * rounding[firsts]
    run_of_row = is_first.cumsum() - 1
    merged = np.empty_like(scores)
    merged[order] = np.where(is_tie[run_of_row], ascending[firsts][run_of_row], ascending)
    return merged
