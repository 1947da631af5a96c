"""Probe scaling: softmax(R(x) beta), with beta >= 0 fitted on hold-out rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils import check_random_state

from skprobe.activations import Activations
from skprobe.calibrators.algorithm1 import combined_logits, combined_logits_torch, projected_sgd
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.beta import Score, newton, penalties
from skprobe.calibrators.fading import fade_constants, faded_logits, faded_logits_torch, fit_fade
from skprobe.calibrators.penalty import choose_penalty
from skprobe.calibrators.probing import (
    fit_probes,
    logits_alone,
    refuse_fitted,
    rows_for_beta,
    served_probes,
    transformed,
)
from skprobe.calibrators.temperature import inverse_temperature
from skprobe.common.arrays import row_max
from skprobe.messages import check_choice, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.folds import find_clusters
from skprobe.rows.validation import (
    check_activations,
    check_groups,
    check_labels,
    check_penalty,
    check_weights,
    source_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Head


class ProbeScalingCalibrator(BaseCalibrator):
    """Combine the logits of a probe on each block with the network's own into calibrated probabilities.

    Parameters
    ----------
    probes : probe estimator, FrozenEstimator of a fitted one, a list of those, or None
        Unfitted probes, by default `LinearProbes()`, are cross-fitted on the hold-out set. Frozen ones must
        have been trained on other rows. Leave it None after probes in a Pipeline.
    loss : "log" or "brier"
        The proper score that beta minimises.
    alpha : "auto" or float
        Adds alpha / 2 times the squared weights of the probes, not of the network, so its limit is exactly
        temperature scaling. "auto" leans to that limit when the hold-out set's evidence is thin.
    solver : "auto" or "sgd"
        "auto" converges in float64, or warns. "sgd" is the paper's projected SGD.
    fade : bool
        Fall back to temperature scaling on rows that are novel and on which the probes overrule the network,
        beyond 97% of the hold-out set. The paper's solvers never fade.
    cv : int, splitter or list of splits
        The folds for cross-fitting. Like `classes`, `device` and `random_state`, a value other than the
        default is passed on to unfitted probes.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
    random_state : int, RandomState or None

    Attributes
    ----------
    weights_ : array of shape (d,)
        beta: one weight for each of `probe_names_`, then the network's.
    alpha_ : float
        The penalty used. Infinity means that the result is temperature scaling.
    fade_ : dict, or None if no row is faded
    probes_ : fitted probe estimator or a list of them, or None after probes in a Pipeline
    probe_names_ : list of str
    classes_ : array of shape (n_classes,)
    """

    stored = ("probes_", "probe_names_", "probe_blocks_", "probes_id_", "alpha_", "weights_", "fade_")
    __metadata_request__fit = {"sample_weight": True, "groups": True}

    def __init__(
        self,
        *,
        probes: Any = None,
        loss: str = "log",
        alpha: float | str = "auto",
        solver: str = "auto",
        fade: bool = True,
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.probes = probes
        self.loss = loss
        self.alpha = alpha
        self.solver = solver
        self.fade = fade
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit on hold-out rows, which the network was not trained on. Rows of a group stay in one fold."""
        check_choice("loss", self.loss, ["log", "brier"])
        check_choice("solver", self.solver, ["auto", "sgd"])
        check_penalty(self.alpha)
        if self.fade not in (True, False):
            raise ValueError(f"fade must be True or False; got {self.fade!r}.")
        self.__dict__.pop("classes_", None)
        source = check_activations(self, source_of(X), reset=True, plain="block")
        y = check_labels(y, len(source))
        weights = check_weights(sample_weight, len(source))
        has_logits = source.schema.n_logits is not None
        if has_logits:
            logits = source.shifted_logits()
        else:
            warn(
                "X has no logits, so this is a classifier on its features, not a calibration of a network. Pass "
                "Activations(blocks=..., logits=...); for logits alone, Activations(logits=X)."
            )

        self.probes_, R = fit_probes(self, X if isinstance(X, ProbeLogits) else source, y, sample_weight, groups)
        self.probe_names_ = R.names
        self.probe_blocks_ = R.blocks
        self.probes_id_ = R.fit_id
        targets = self._resolve_labels(R, y)
        if has_logits:
            self._review(source, y, targets, weights, logits)
        else:  # The last probe stands in for the network.
            logits = R.stack(slice(None))[-1]
            logits -= row_max(logits)
        groups = R.groups if groups is None else check_groups(groups, source)
        used = rows_for_beta(R, weights)
        if len(used) < len(R):
            R, logits, targets, weights = R[used], logits[used], targets[used], weights[used]
        clusters = find_clusters(R.keys, None if groups is None else groups[used])
        tempering = inverse_temperature(logits, targets, weights)
        has_errors = bool(logits[np.arange(len(R)), targets].any())
        self.alpha_, self.weights_ = self._fit_beta(R, tempering, has_errors, targets, weights, clusters)
        fades = self.fade and has_logits and self.solver != "sgd"
        self.fade_ = fit_fade(R, self.weights_, tempering, weights) if fades else None
        self.classes_ = np.sort(self.column_labels_)
        return self

    def __sklearn_clone__(self) -> Self:
        refuse_fitted(self.probes)
        return super().__sklearn_clone__()

    def _fit_beta(
        self,
        R: ProbeLogits,
        tempering: float,
        has_errors: bool,
        targets: np.ndarray,
        weights: np.ndarray,
        clusters: np.ndarray,
    ) -> tuple[float, np.ndarray]:
        alpha = math.inf if self.alpha == "auto" else float(self.alpha)
        beta = np.r_[np.zeros(R.depth - 1), tempering]
        if self.solver == "auto" and (not has_errors or (R.depth == 1 and self.loss == "log")):
            return math.inf, beta  # With no errors, any other optimum lies at infinity.
        score = Score(R, targets, weights, self.loss)
        if self.solver == "auto" or self.alpha == "auto":
            point = newton(score, score(beta), math.inf)
            if self.alpha == "auto" and R.depth > 1:
                alpha, point = choose_penalty(score, point, weights, R.keys, clusters)
        if self.solver == "sgd":
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            return alpha, projected_sgd(R, score.batch_gradient, penalties(alpha, R.depth), seed)
        return alpha, newton(score, point, alpha).beta

    def checked(self, X: Any) -> Activations | ProbeLogits:
        if isinstance(X, ProbeLogits):
            if X.fit_id != self.probes_id_:
                raise ValueError("X comes from other probes than the ones fitted on. Refit the calibrator with these.")
            return X
        if self.probes_ is None and self.probe_names_:
            raise ValueError(
                "This calibrator was fitted on the output of probes, so it needs that to predict. Call the "
                "whole Pipeline, or pass probes.transform(X)."
            )
        return check_activations(self, X, reset=False, plain="block")

    def probe_logits(self, X: Any) -> ProbeLogits:
        """R(x) for new rows, for skprobe's own use."""
        X = self.checked(X)
        if isinstance(X, ProbeLogits):
            return X
        return logits_alone(X, self.column_labels_) if self.probes_ is None else transformed(self.probes_, X)

    def head(self, probes: Any = None) -> Head:
        from skprobe.network.head import Constants, Head

        if self.schema_.n_logits is None:
            raise ValueError("The calibrator was fitted without logits, so it has no network. Fit it on a cache.")
        of_probes = self.weights_[:-1]
        beta = np.r_[of_probes[of_probes != 0], self.weights_[-1]]
        if len(beta) == 1:
            return Head(_calibrated_logits_torch, Constants({"beta": beta}))
        fade = {} if self.fade_ is None else fade_constants(beta, self.fade_)
        readers = served_probes(probes or self.probes_, self.probes_id_, of_probes, with_novelty=bool(fade))
        return Head(_calibrated_logits_torch, Constants({"beta": beta, **fade}), readers)

    def _calibrated_logits(self, X: Activations | ProbeLogits) -> np.ndarray:
        R = self.probe_logits(X)
        if self.fade_ is None:
            return combined_logits(R.stack(slice(None)), self.weights_)
        return faded_logits(R, self.weights_, self.fade_)


def _calibrated_logits_torch(logits: Tensor, state: dict[str, Tensor], *kinds: tuple[list[Tensor], Any]) -> Tensor:
    """Each of `kinds` is some probes' logits, and their novelty."""
    import torch

    of_probes = [part for parts, _ in kinds for part in parts]
    combined = combined_logits_torch([*of_probes, logits], state["beta"])
    if "allowances" not in state:
        return combined
    novelty = kinds[0][1] if len(kinds) == 1 else torch.cat([novelty for _, novelty in kinds], dim=1)
    return faded_logits_torch(combined, logits, novelty, state)
