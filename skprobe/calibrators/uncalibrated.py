"""The baseline that leaves the network as it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skprobe.calibrators.base import BaseCalibrator

if TYPE_CHECKING:
    from torch import Tensor


class Uncalibrated(BaseCalibrator):
    """Predict the softmax of the network's own logits. As an estimator, this can be compared with the others.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.
    """

    _learns_class_mix = False

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Do nothing, because this calibrator has no parameters."""

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        return logits
