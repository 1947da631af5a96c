"""The honest rival of probe scaling: refit the network's last layer, then a temperature."""

import math
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from skprobe.activations import MASKED
from skprobe.calibrators.beta import Score, newton
from skprobe.calibrators.class_prior import Priors
from skprobe.calibrators.holdout import HoldOut
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.tempering import inverse_temperature
from skprobe.common.arrays import row_chunks, row_max
from skprobe.messages import counted, warn
from skprobe.rows.notes import needs_review

_LEAST_ROWS = 100
_LEAST_ROWS_A_CLASS = 10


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

    def _warn_of_few_rows(self, holdout: HoldOut) -> None:
        """Unlike probe scaling, this method cannot fall back to the network."""
        needed = max(_LEAST_ROWS, _LEAST_ROWS_A_CLASS * len(self.column_labels_))
        is_trained_elsewhere = bool(holdout.R.sketches) or isinstance(self.probes, FrozenEstimator)
        if round(holdout.n_units) < needed and not is_trained_elsewhere and needs_review():
            warn(
                f"A last layer that is refitted on {counted(round(holdout.n_units), 'separate row')} is likely to be "
                f"worse than the network's own. Use at least {needed:,}, or probe scaling, which falls back to it."
            )

    def _fit_beta(self, holdout: HoldOut, inverse: float, priors: Priors | None) -> tuple[float, np.ndarray]:
        R = holdout.R
        if not R.names:
            warn("X has no hidden layers, so there is no last layer to refit, and this is temperature scaling.")
            return super()._fit_beta(holdout, inverse, priors)
        if len(R.names) > 1:
            raise ValueError("LastLayerCalibrator takes one probe. For several, use ProbeScalingCalibrator.")
        self._warn_of_few_rows(holdout)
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
