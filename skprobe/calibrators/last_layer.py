"""A baseline that uses hidden features too: refit the network's last layer, and then fit a temperature."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from skprobe.activations import MASKED
from skprobe.calibrators.beta import Objective, newton
from skprobe.calibrators.class_prior import ClassPrior, Priors
from skprobe.calibrators.pipelines import Probes
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.calibrators.probing import HoldOut
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.common.arrays import row_chunks, row_max
from skprobe.messages import counted, warn
from skprobe.rows.folds import CrossValidation
from skprobe.rows.notes import needs_diagnostics

if TYPE_CHECKING:
    import torch

_MIN_ROWS = 100
_MIN_ROWS_PER_CLASS = 10


class LastLayerCalibrator(ProbeScalingCalibrator):
    """Fit one linear probe on the last block, and then a temperature. The network's own logits get no weight.

    Parameters
    ----------
    probes : FrozenEstimator, optional
        The `probes_` of a LastLayerCalibrator that was fitted on the network's training set. By default the probe
        is cross-fitted on the hold-out set.
    class_prior, keep_top, cv, classes, device, random_state
        These are the same as in `ProbeScalingCalibrator`.

    Attributes
    ----------
    weights_ : array of shape (2,)
        The probe's inverse temperature, and then zero for the network.
    """

    # This method fixes these options of probe scaling.
    loss = "log"
    alpha = 0.0
    solver = "auto"
    fade = False

    def __init__(
        self,
        *,
        probes: Probes = None,
        class_prior: ClassPrior | None = None,
        keep_top: bool = False,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.probes = probes
        self.class_prior = class_prior
        self.keep_top = keep_top
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def default_probes(self) -> BaseEstimator:
        """Return the unfitted probe that `probes=None` stands for."""
        from skprobe.probes.linear import LastBlockProbe  # A fit on logits alone never loads torch.

        return LastBlockProbe()

    def _fit_beta(self, holdout: HoldOut, inverse: float, priors: Priors | None) -> tuple[float, np.ndarray]:
        """Return a penalty of zero, and a beta whose only weight is the probe's inverse temperature."""
        R = holdout.R
        if not R.names:
            warn("X has no hidden layers, so there is no last layer to refit, and this is temperature scaling.")
            return super()._fit_beta(holdout, inverse, priors)
        if len(R.names) > 1:
            raise ValueError("LastLayerCalibrator takes one probe. For several, use ProbeScalingCalibrator.")
        self._warn_of_few_rows(holdout)

        probe_logits = np.empty(holdout.logits.shape)
        for rows in row_chunks(*R.shape):
            probe_logits[rows] = R.stack(rows)[0]
        probe_logits[holdout.logits == MASKED] = MASKED
        probe_logits -= row_max(probe_logits)
        beta = np.zeros(R.depth)
        beta[0] = inverse_temperature(probe_logits, holdout.targets, holdout.weights)
        has_errors = probe_logits[np.arange(len(R)), holdout.targets].any()
        if priors is not None and has_errors:
            # The temperature must not scale the class frequencies, so fit it again with those held apart.
            objective = Objective(holdout, "log", priors)
            beta = newton(objective, objective(beta), alpha=math.inf, only=0).beta
        return 0.0, beta

    def _warn_of_few_rows(self, holdout: HoldOut) -> None:
        """Warn if the probe was trained on few rows. Unlike probe scaling, this method cannot rely on the network."""
        is_trained_elsewhere = bool(holdout.R.sketches) or isinstance(self.probes, FrozenEstimator)
        if is_trained_elsewhere or not needs_diagnostics():
            return
        n_rows = round(holdout.effective_size) + holdout.R.n_train
        needed = max(_MIN_ROWS, _MIN_ROWS_PER_CLASS * len(self.column_labels_))
        if n_rows < needed:
            warn(
                f"A last layer that is refitted on {counted(n_rows, 'independent row')} is likely to be worse than the "
                f"network's own. Use at least {needed:,} rows, or use probe scaling, which keeps the network's logits."
            )

    def _warn_of_new_classifier(self, holdout: HoldOut) -> None:
        """Do not warn, because replacing the network's last layer is the purpose of this method."""
