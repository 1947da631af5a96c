"""Temperature scaling (Guo et al. 2017)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.temperature_solver import inverse_temperature

if TYPE_CHECKING:
    from torch import Tensor


class TemperatureCalibrator(BaseCalibrator):
    """Divide the logits by the temperature that minimises the negative log-likelihood of the hold-out rows.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    temperature_ : float
        This is infinite if the logits say nothing about the labels.
    weights_ : array of shape (1,)
        This holds ``1 / temperature_``, which is what probe scaling's beta is when there are no blocks.

    References
    ----------
    Guo et al. (2017), "On calibration of modern neural networks". https://arxiv.org/abs/1706.04599

    Examples
    --------
    >>> calibrator = TemperatureCalibrator().fit([[4.0, 0.0]] * 20, [0] * 15 + [1] * 5)
    >>> calibrator.predict_proba([[4.0, 0.0]]).round(3)
    array([[0.75, 0.25]])
    """

    stored = ("temperature_", "weights_")
    _learns_class_mix = False

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        inverse = inverse_temperature(logits, targets, weights)
        self.weights_ = np.array([inverse])
        self.temperature_ = 1 / inverse if inverse else math.inf

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.weights_[0]

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        return logits * state["weights_"]
