"""Every method's scores on one set of rows, and whether two of them differ."""

from typing import Any

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.evaluation.breakdown import Guesses, decision_figures
from skprobe.evaluation.significance import paired_interval
from skprobe.evaluation.splits import Split
from skprobe.scoring.calibration_error import noise_floor
from skprobe.scoring.predictions import Predictions

BASELINE = "temperature"

# On a large test set, even the chance difference between two fits of one model is significant. Half a percent
# of NLL is above that, and below any gain that is worth serving.
_LEAST_CHANGE = 0.005
LEAST_UNITS = 20  # An interval over fewer rows or groups cannot be trusted with a loss this skewed.


class Outcome:
    """Every method's results on one set of rows."""

    def __init__(self, split: Split, weights: np.ndarray | None) -> None:
        self.weights = weights
        self.n_rows = len(split.X)
        self.clusters = split.clusters
        self.n_units = int(self.clusters.max()) + 1
        chunks = row_chunks(len(split.X), split.X.schema.n_logits or 1)
        self._network = np.concatenate([split.X.shifted_logits(rows).argmax(axis=1) for rows in chunks])
        self._metrics: dict[str, dict[str, Any]] = {}
        self._losses: dict[str, dict[str, np.ndarray]] = {}
        self._seconds: dict[str, float] = {}
        self.answers: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # Each row's confidence and hit, for the plots.
        self.guesses: dict[str, Guesses] = {}
        self.decisions: dict[str, dict[str, Any] | None] = {}

    def add(self, method: str, predictions: Predictions, seconds: float) -> None:
        names = ("nll", "brier", "accuracy", "auc", "ece", "smooth_ece", "ks", "aurc")
        right = predictions.hits == 1
        was_right = self._network == predictions.columns
        self._metrics[method] = {name: getattr(predictions, name)() for name in names} | {
            "ece_floor": noise_floor(predictions.confidence),
            "changed": int((predictions.proba.argmax(axis=1) != self._network).sum()),
            "changed_for_better": int((right & ~was_right).sum()),
            "changed_for_worse": int((was_right & ~right).sum()),
        }
        self._losses[method] = {
            "nll": predictions.log_losses,
            "brier": predictions.brier_losses,
            "accuracy": predictions.hits,
        }
        self._seconds[method] = seconds
        self.answers[method] = predictions.confidence, predictions.hits
        self.guesses[method] = Guesses.of(predictions)
        self.decisions[method] = decision_figures(predictions, self.clusters)

    def scores(self, method: str) -> dict[str, Any]:
        scores = dict(self._metrics[method])
        for name in self._losses[method]:
            mean, low, high = self.interval(name, method, BASELINE)
            scores |= {f"{name}_difference": mean, f"{name}_interval": [low, high]}
        return scores | {"fit_seconds": self._seconds[method]}

    def nll(self, method: str) -> float:
        return float(self._metrics[method]["nll"])

    def confidence(self, method: str) -> float:
        return float(self.answers[method][0].mean())

    def gain(self, method: str, other: str) -> float:
        """The share of `other`'s NLL that `method` takes off."""
        return 1 - self.nll(method) / self.nll(other) if self.nll(other) else 0.0

    def interval(self, loss: str, method: str, other: str, level: float = 0.95) -> tuple[float, float, float]:
        """The mean of `method`'s loss minus `other`'s, and its interval."""
        with np.errstate(invalid="ignore"):
            differences = self._losses[method][loss] - self._losses[other][loss]
        return paired_interval(differences, self.clusters, self.weights, level)

    def verdict(self, method: str | None, other: str = BASELINE) -> str:
        if method is not None and self.n_units >= LEAST_UNITS:
            _, low, high = self.interval("nll", method, other)
            if abs(self.gain(method, other)) >= _LEAST_CHANGE and low * high > 0:
                return "better" if high < 0 else "worse"
        return "no clear difference"
