"""Probe scaling: softmax(R(x) beta), with beta >= 0 fitted on hold-out rows."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils import check_random_state

from skprobe.activations import LOG_OF_ZERO, Activations
from skprobe.calibrators.algorithm1 import combined_logits, combined_logits_torch, projected_sgd
from skprobe.calibrators.base import BaseCalibrator, without_masked_labels
from skprobe.calibrators.beta import Score, newton, penalties
from skprobe.calibrators.class_prior import Priors, resolve_prior
from skprobe.calibrators.fading import fade_constants, faded_logits, faded_logits_torch, fallbacks, fit_fade
from skprobe.calibrators.holdout import HoldOut, stray_rows
from skprobe.calibrators.keep_top import with_top_kept, with_top_kept_torch
from skprobe.calibrators.network_alone import NetworkAlone
from skprobe.calibrators.penalty import choose_penalty
from skprobe.calibrators.probing import (
    fit_probes,
    logits_alone,
    one_kind,
    refuse_fitted,
    served_probes,
    transformed,
)
from skprobe.calibrators.review import new_classifier, weighted_variances
from skprobe.common.arrays import row_max, spread_over
from skprobe.common.state import State
from skprobe.messages import check_choice, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.notes import needs_review, warn_of
from skprobe.rows.validation import (
    check_activations,
    check_labels,
    check_penalty,
    check_switch,
    check_weights,
    source_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Head

_LEAST_OWN_WEIGHT = 1e-20  # Too little to change a probability, and enough to keep a masked class masked.


def _add_biases(state: State) -> None:
    """Version 1 had no bias, and one way to fade: to a temperature alone."""
    if "weights_" in state:
        state["bias_"], state["log_prior_"] = np.zeros((2, len(state["column_labels_"])))
    if fade := state.get("fade_"):
        style = {"ramp": 2.0, "softening": 1.0, "is_watched": np.ones(len(state["weights_"]) - 1, bool)}
        state["fade_"] = fade | style | _fallback(fade["inverse_temperature"], state["bias_"])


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
        Fall back to the network, calibrated on its own, on rows that are novel and on which the probes overrule
        it, beyond most of the hold-out set. The paper's solvers never fade.
    class_prior : "uniform", dict of label to frequency, array of shape (n_classes,), or None
        The class frequencies where the model will run; an array follows `classes_`. None means as in the
        hold-out set.
    keep_top : bool
        Never change the network's predicted class.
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
    bias_ : array of shape (n_classes,)
        Added to R(x) beta, in the network's order, to take off the class frequencies that it carries.
    log_prior_ : array of shape (n_classes,)
        Added after fading. Both are zero without `class_prior`.
    fade_ : dict, or None if no row is faded
    probes_ : fitted probe estimator or a list of them, or None after probes in a Pipeline
    probe_names_ : list of str
    classes_ : array of shape (n_classes,)

    References
    ----------
    Khalifa and Alabdulmohsin (2021), "Improving the post-hoc calibration of modern neural networks with probe
    scaling".

    For `alpha="auto"`: MacKay (1992), "Bayesian interpolation". https://doi.org/10.1162/neco.1992.4.3.415
    """

    stored = (
        "probes_",
        "probe_names_",
        "probe_blocks_",
        "probes_id_",
        "alpha_",
        "weights_",
        "bias_",
        "log_prior_",
        "fade_",
    )
    migrations = (_add_biases,)
    __metadata_request__fit = {"sample_weight": True, "groups": True}

    def __init__(
        self,
        *,
        probes: Any = None,
        loss: str = "log",
        alpha: float | str = "auto",
        solver: str = "auto",
        fade: bool = True,
        class_prior: Any = None,
        keep_top: bool = False,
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
        self.class_prior = class_prior
        self.keep_top = keep_top
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit on hold-out rows, which the network was not trained on. Rows of a group stay in one fold.

        Parameters
        ----------
        X : Activations, or the output of a probe estimator
        y : array of shape (n_rows,)
            Numbers of logit columns, or class names.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        groups : array of shape (n_rows,), optional
            Rows that belong together, such as one patient's. By default those that extraction recorded.
        """
        self._fit(X, y, sample_weight, groups)
        return self

    def fit_predict_proba(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> np.ndarray:
        """Fit, and give the hold-out rows' probabilities from probes that never saw them, to set thresholds on."""
        return self.predict_proba(self._fit(X, y, sample_weight, groups))

    def set_params(self, **params: Any) -> Self:
        """With `probes=None`, a name such as `probes__alpha` sets that option of the default probes."""
        if any(name.startswith("probes__") for name in params):
            params["probes"] = one_kind(params.get("probes", self.probes), self.default_probes)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        refuse_fitted(self.probes)
        return super().__sklearn_clone__()

    # The next four are for skprobe's own use.

    def default_probes(self) -> Any:
        from skprobe.probes.linear import LinearProbes  # Here, so that logits alone never load torch.

        return LinearProbes()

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
        from skprobe.network.head import Constants, Head, normalised, shifted

        if self.schema_.n_logits is None:
            raise ValueError("The calibrator was fitted without logits, so it has no network. Fit it on a cache.")
        of_probes = self.weights_[:-1]
        used = of_probes[of_probes != 0]
        sums = [(np.r_[used, self._beta[-1]], self.bias_)]
        state = {"log_prior": self.log_prior_} if self.log_prior_.any() else {}
        readers = []
        if used.size:
            watched = (of_probes != 0) & (self.fade_ is not None and self.fade_["is_watched"])
            readers = served_probes(probes or self.probes_, self.probes_id_, of_probes, watched)
            if self.fade_ is not None and watched.any():
                state |= fade_constants(self.fade_, of_probes[watched])
                sums += [(np.r_[np.zeros_like(used), weight], bias) for weight, bias in fallbacks(self.fade_)]
        formula = partial(_calibrated_logits_torch, keep_top=self.keep_top)
        constants = Constants(state | _as_one_product(sums))
        return Head(formula, constants, readers, shifted if self.keep_top else normalised)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> ProbeLogits:
        """Gives R(x) for all rows of X, from probes that never saw them."""
        self.__dict__.pop("classes_", None)
        source = check_activations(self, source_of(X), reset=True, plain="block")
        self._check_options(source)
        y = check_labels(y, len(source))
        weights = check_weights(sample_weight, len(source))
        logits = None if source.schema.n_logits is None else source.shifted_logits()

        self.probes_, R = fit_probes(self, X if isinstance(X, ProbeLogits) else source, y, weights, groups)
        self.probe_names_ = R.names
        self.probe_blocks_ = R.blocks
        self.probes_id_ = R.fit_id
        targets = self._resolve_labels(R, y)
        if logits is None:  # The last probe stands in for the network.
            logits = R.stack(slice(None))[-1]
            logits -= row_max(logits)
        else:
            weights = without_masked_labels(logits[np.arange(len(y)), targets], weights)
            self._review(source, y, targets, weights, logits, R.groups)
            self._remember_rows(logits)
        self._fit_combination(HoldOut.of(R, logits, targets, weights, R.groups))
        self.classes_ = np.sort(self.column_labels_)
        return R

    def _check_options(self, X: Activations) -> None:
        check_choice("loss", self.loss, ["log", "brier"])
        check_choice("solver", self.solver, ["auto", "sgd"])
        check_penalty(self.alpha)
        check_switch("fade", self.fade)
        check_switch("keep_top", self.keep_top)
        if X.schema.n_logits is None:
            remedy = "Pass Activations(blocks=..., logits=...); for logits alone, Activations(logits=X)."
            if self.keep_top:
                raise ValueError(f"keep_top keeps the network's predictions, and X has no logits. {remedy}")
            warn(f"X has no logits, so this is a classifier on its features, not a calibration of a network. {remedy}")

    def _fit_combination(self, holdout: HoldOut) -> None:
        """Set beta, the offsets and the fading."""
        has_logits = self.schema_.n_logits is not None
        self.bias_, self.log_prior_ = np.zeros((2, len(self.column_labels_)))
        if self.class_prior is None:
            alone = NetworkAlone.by_temperature(holdout)
            self.alpha_, self.weights_ = self._fit_beta(holdout, alone.inverse_temperature, None)
        else:
            wanted = resolve_prior(self.class_prior, self.column_labels_, self.schema_.class_names)
            alone, priors = NetworkAlone.without_frequencies(holdout)
            self.alpha_, self.weights_ = self._fit_beta(holdout, alone.inverse_temperature, priors)
            self.bias_ = -self.weights_ @ priors.implied
            self.log_prior_ = np.log(np.maximum(wanted, np.exp(LOG_OF_ZERO)))
        self.fade_ = None
        if self.fade and has_logits and self.solver != "sgd" and self.weights_[:-1].any():
            alone = alone.with_intercepts_if_better(holdout) if self.class_prior is None else alone
            fallback = _fallback(alone.inverse_temperature, alone.bias)
            self.fade_ = fit_fade(holdout.R, self._beta, self.bias_, fallback, holdout.weights)
        if has_logits and needs_review():
            self._warn_of_new_classifier(holdout)

    def _warn_of_new_classifier(self, holdout: HoldOut) -> None:
        rows = spread_over(len(holdout.R), 1 + 2**20 // holdout.R.shape[1])
        changed = self._formula(holdout.R[rows]).argmax(axis=1) != holdout.logits[rows].argmax(axis=1)
        spreads = np.sqrt(weighted_variances(holdout.R.stack(rows), self.weights_))
        if spreads[:-1].any():
            warn_of(new_classifier(spreads[-1] / spreads.sum(), changed.mean()))

    def _fit_beta(self, holdout: HoldOut, inverse: float, priors: Priors | None) -> tuple[float, np.ndarray]:
        """The penalty and beta, from a start at the network alone with this inverse temperature."""
        R = holdout.R
        alpha = math.inf if self.alpha == "auto" else float(self.alpha)
        beta = np.r_[np.zeros(R.depth - 1), inverse]
        if self.solver == "auto" and (not holdout.has_errors or (R.depth == 1 and self.loss == "log")):
            return math.inf, beta  # With no errors, any other optimum lies at infinity.
        score = Score(R, holdout.targets, holdout.weights, self.loss, priors)
        if self.solver == "auto" or self.alpha == "auto":
            point = newton(score, score(beta), math.inf)
            if self.alpha == "auto" and R.depth > 1:
                alpha, point = choose_penalty(score, point, holdout.weights, R.keys, holdout.clusters)
        if self.solver == "sgd":
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            return alpha, projected_sgd(R, score.batch_gradient, penalties(alpha, R.depth), seed)
        return alpha, newton(score, point, alpha).beta

    @property
    def _beta(self) -> np.ndarray:
        return np.r_[self.weights_[:-1], max(self.weights_[-1], _LEAST_OWN_WEIGHT)]

    def _calibrated_logits(self, X: Activations | ProbeLogits) -> np.ndarray:
        R = self.probe_logits(X)
        if R.trained_on.sum() > stray_rows(len(R)) and self.weights_[:-1].any():
            warn(
                "The probes were trained on rows of X, so those probabilities look better than new rows' will. Set "
                "no thresholds on them: for the hold-out rows themselves, use fit_predict_proba."
            )
        return self._formula(R)

    def _formula(self, R: ProbeLogits) -> np.ndarray:
        stack = R.stack(slice(None))
        calibrated = combined_logits(stack, self._beta) + self.bias_
        if self.fade_ is not None:
            novelty = (self.weights_[:-1] * self.fade_["is_watched"]) @ R.novelty
            calibrated = faded_logits(calibrated, stack[-1], novelty, self.fade_)
        calibrated += self.log_prior_
        return with_top_kept(calibrated, stack[-1]) if self.keep_top else calibrated


def _as_one_product(sums: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    """Each of `sums` is a beta and a bias. The biases join R(x), each with a weight of one in its own sum."""
    betas, biases = map(np.array, zip(*sums, strict=True))
    if not biases.any():
        return {"betas": betas}
    return {"betas": np.hstack([betas, np.eye(len(sums))]), "biases": biases[:, None]}


def _calibrated_logits_torch(logits: Tensor, state: dict[str, Tensor], *outputs: Any, keep_top: bool) -> Tensor:
    """As `_formula`. Each of `outputs` is some probes' stacked logits, and their novelty."""
    import torch

    biases = [state["biases"].expand(-1, logits.shape[0], -1)] if "biases" in state else []
    stack = torch.cat([*(of_probes for of_probes, _ in outputs), logits[None], *biases])
    sums = combined_logits_torch(stack, state["betas"])
    if "of_signs" in state:
        calibrated = faded_logits_torch(sums, [novelty for _, novelty in outputs if novelty is not None], state)
    else:
        calibrated = sums[0]
    if "log_prior" in state:
        calibrated = calibrated + state["log_prior"]
    return with_top_kept_torch(calibrated, logits) if keep_top else calibrated


def _fallback(inverse: float, bias: np.ndarray) -> dict[str, Any]:
    return {"inverse_temperature": max(float(inverse), _LEAST_OWN_WEIGHT), "bias": bias.copy()}
