"""The network, calibrated with no probes: where the search for beta starts, and what doubtful rows fade to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skprobe.calibrators.class_prior import Priors
from skprobe.calibrators.holdout import HoldOut
from skprobe.calibrators.intercepts import InterceptModels
from skprobe.calibrators.tempering import inverse_temperature


@dataclass(frozen=True)
class NetworkAlone:
    """softmax(inverse_temperature * logits + bias)."""

    inverse_temperature: float
    bias: np.ndarray

    @classmethod
    def by_temperature(cls, holdout: HoldOut) -> Self:
        inverse = inverse_temperature(holdout.logits, holdout.targets, holdout.weights)
        return cls(inverse, np.zeros(holdout.logits.shape[1]))

    def with_intercepts_if_better(self, holdout: HoldOut) -> Self:
        models = _models(holdout)
        best = models.best_from(models.temperature)
        return self if best is models.temperature else type(self)(best.inverse_temperature, best.bias)

    @classmethod
    def without_frequencies(cls, holdout: HoldOut) -> tuple[Self, Priors]:
        """Calibrated as if all classes were equally common; and the frequencies that the fit of beta takes off."""
        models = _models(holdout)
        best = models.best_from(models.with_frequencies(fit_multiple=False))
        priors = Priors.of(holdout.R, models, best)
        return cls(best.inverse_temperature, -best.inverse_temperature * priors.implied[-1]), priors


def _models(holdout: HoldOut) -> InterceptModels:
    return InterceptModels(holdout.logits, holdout.targets, holdout.weights, holdout.n_units)
