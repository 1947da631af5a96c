"""The honest rival of probe scaling: refit the network's last layer, then a temperature."""

import math
from typing import Any

import numpy as np

from skprobe.activations import MASKED
from skprobe.calibrators.beta import Score, newton
from skprobe.calibrators.class_prior import Priors
from skprobe.calibrators.holdout import HoldOut
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.tempering import inverse_temperature
from skprobe.common.arrays import row_chunks, row_max
from skprobe.messages import warn


class LastLayerCalibrator(ProbeScalingCalibrator):
    """One linear probe on the last block, then a temperature. The network's own logits get no weight.

    Parameters
    ----------
    probes : FrozenEstimator, optional
        The `probes_` of a LastLayerCalibrator that was fitted on the network's training set. By default the probe
        is cross-fitted on the hold-out set.
    class_prior, keep_top, cv, classes, device, random_state
        As for `ProbeScalingCalibrator`.

    Attributes
    ----------
    weights_ : array of shape (2,)
        The inverse temperature, and zero for the network.
    """

    # The options of probe scaling that this method fixes.
    loss = "log"
    alpha = 0.0
    solver = "auto"
    fade = False

    def __init__(
        self,
        *,
        probes: Any = None,
        class_prior: Any = None,
        keep_top: bool = False,
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.probes = probes
        self.class_prior = class_prior
        self.keep_top = keep_top
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def default_probes(self) -> Any:
        from skprobe.probes.linear import LastBlockProbe  # Here, so that logits alone never load torch.

        return LastBlockProbe()

    def _warn_of_new_classifier(self, holdout: HoldOut) -> None:
        """That is what was asked for."""

    def _fit_beta(self, holdout: HoldOut, inverse: float, priors: Priors | None) -> tuple[float, np.ndarray]:
        R = holdout.R
        if not R.names:
            warn("X has no hidden layers, so there is no last layer to refit, and this is temperature scaling.")
            return super()._fit_beta(holdout, inverse, priors)
        if len(R.names) > 1:
            raise ValueError("LastLayerCalibrator takes one probe. For several, use ProbeScalingCalibrator.")
        logits = np.empty(holdout.logits.shape)
        for rows in row_chunks(*R.shape):
            logits[rows] = R.stack(rows)[0]
        logits[holdout.logits == MASKED] = MASKED
        logits -= row_max(logits)
        beta = np.zeros(R.depth)
        beta[0] = inverse_temperature(logits, holdout.targets, holdout.weights)
        if priors is not None and logits[np.arange(len(R)), holdout.targets].any():  # The frequencies are not scaled.
            score = Score(R, holdout.targets, holdout.weights, "log", priors)
            beta = newton(score, score(beta), math.inf, alone=0).beta
        return 0.0, beta
