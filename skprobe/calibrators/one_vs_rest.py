"""The frame of calibrators that correct each class's probability on its own, then renormalise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from skprobe.calibrators.base import BaseCalibrator
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.rows.identity import effective_rows, logit_keys

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Constants


class CurveCalibrator(BaseCalibrator, ABC):
    """Learns a piecewise linear curve for each class.

    Attributes
    ----------
    curves_ : list of arrays of shape (2, n_points)
        For each logit column, the network's probability and the calibrated one. A class that the hold-out
        set lacks keeps the network's.
    floor_ : float
        The least probability: n rows cannot show that anything is rarer than about 1 / n.
    """

    stored: ClassVar[tuple[str, ...]] = ("curves_", "floor_")
    inverse_temperature_ = 1.0  # Of the softmax that the curves act on, unless a subclass fits one.

    @abstractmethod
    def _fit_curve(self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> np.ndarray: ...

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits * self.inverse_temperature_))

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        scores = np.empty(logits.shape[::-1])
        for rows in row_chunks(*logits.shape):
            scores[:, rows] = self._scores(logits[rows]).T
        n_rows = effective_rows(logit_keys(logits) + targets.astype(np.uint64), weights)
        self.floor_ = 1 / ((n_rows + 1) * logits.shape[1])
        self.curves_ = [
            self._fit_curve(scores[k], (targets == k).astype(np.float64), weights)
            if (targets == k).any()
            else np.array([[0.0, 1.0], [0.0, 1.0]])
            for k in range(logits.shape[1])
        ]

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        scores = self._scores(logits).T
        calibrated = np.column_stack([np.interp(s, *curve) for s, curve in zip(scores, self.curves_, strict=True)])
        return np.log(np.clip(calibrated, self.floor_, 1))

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        """A piecewise linear curve is a sum of ramps."""
        if logits.device.type == "mps":  # It has no float64.
            return self.calibrate_torch(logits.cpu(), state).to(logits.device)
        scores = (logits.double() * self.inverse_temperature_).softmax(dim=1)
        climbed = ((scores[..., None] - state["starts"]) / state["widths"]).clamp(0.0, 1.0)
        calibrated = state["first"] + (climbed * state["rises"]).sum(dim=2)
        return calibrated.float().clamp(self.floor_, 1.0).log()

    def _constants(self) -> Constants:
        """The ramps, in float64, as steps near 1 can be very narrow."""
        from skprobe.network.head import Constants

        length = 1 + max(curve.shape[1] for curve in self.curves_)
        padded = [np.pad(curve, ((0, 0), (0, length - curve.shape[1])), "edge") for curve in self.curves_]
        x, y = np.stack(padded, axis=1)
        widths = np.where(np.diff(x) > 0, np.diff(x), 1)
        return Constants({"starts": x[:, :-1], "widths": widths, "rises": np.diff(y), "first": y[:, 0]}, np.float64)
