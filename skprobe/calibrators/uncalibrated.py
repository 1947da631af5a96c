"""The network as it is."""

import numpy as np

from skprobe.calibrators.base import LogitCalibrator


class Uncalibrated(LogitCalibrator):
    """The softmax of the network's own logits, as an estimator, for comparisons.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.
    """

    def _fit_logits(self, logits: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> None:
        """There is nothing to learn but the labels."""

    def _calibrate(self, logits: np.ndarray) -> np.ndarray:
        return logits
