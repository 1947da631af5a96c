"""The frame of calibrators that correct each class's probability on its own, then renormalise."""

from abc import abstractmethod

import numpy as np

from skprobe.calibrators.base import LogitCalibrator
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.rows.identity import effective_rows, logit_keys


class CurveCalibrator(LogitCalibrator):
    """Learns a piecewise linear curve for each class.

    Attributes
    ----------
    curves_ : list of arrays of shape (2, n_points)
        For each logit column, the network's probability and the calibrated one. A class that the hold-out
        set lacks keeps the network's.
    floor_ : float
        The least probability: n rows cannot show that anything is rarer than about 1 / n.
    """

    @abstractmethod
    def _fit_curve(self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> np.ndarray: ...

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits))

    def _fit_logits(self, logits: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> None:
        scores = np.empty(logits.shape[::-1])
        for rows in row_chunks(*logits.shape):
            scores[:, rows] = self._scores(logits[rows]).T
        n_rows = effective_rows(logit_keys(logits) + columns.astype(np.uint64), weights)
        self.floor_ = 1 / ((n_rows + 1) * logits.shape[1])
        self.curves_ = [
            self._fit_curve(scores[k], (columns == k).astype(np.float64), weights)
            if (columns == k).any()
            else np.array([[0.0, 1.0], [0.0, 1.0]])
            for k in range(logits.shape[1])
        ]

    def _calibrate(self, logits: np.ndarray) -> np.ndarray:
        scores = self._scores(logits).T
        calibrated = np.column_stack([np.interp(s, *curve) for s, curve in zip(scores, self.curves_, strict=True)])
        return np.log(np.clip(calibrated, self.floor_, 1))
