"""Probe scaling predicts softmax(R(x) beta).

For a row x, R(x) has d columns: each probe's log-probabilities, and last the network's logits. beta has one weight for
each column. `ProbeScalingCalibrator._fit` lists the steps that find beta >= 0 on hold-out rows.
"""

from __future__ import annotations

import math
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from skprobe.activations import LOG_OF_ZERO, Activations
from skprobe.calibrators.algorithm1 import combined_logits, combined_logits_torch, projected_sgd
from skprobe.calibrators.base import CalibratorInput, without_masked_labels
from skprobe.calibrators.beta import Objective, choose_penalty, newton, penalties
from skprobe.calibrators.class_prior import ClassPrior, NetworkAlone, Priors, estimate_priors, resolve_prior
from skprobe.calibrators.diagnostics import new_classifier, weighted_variances
from skprobe.calibrators.fading import Fade, faded_logits_torch, fit_fade
from skprobe.calibrators.keep_top import with_top_kept, with_top_kept_torch
from skprobe.calibrators.pipelines import Probes
from skprobe.calibrators.probing import HoldOut, fit_probes
from skprobe.calibrators.probing_base import ProbingCalibrator
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.common.arrays import row_max, spread_over
from skprobe.common.state import State
from skprobe.messages import check_choice, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.both_sets import Train
from skprobe.rows.folds import CrossValidation
from skprobe.rows.notes import needs_diagnostics, warn_of
from skprobe.rows.traits import check_keep_top, row_traits
from skprobe.rows.validation import (
    check_activations,
    check_labels,
    check_penalty,
    check_switch,
    check_weights,
    leave_out_unknown,
    source_of,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from skprobe.network.head import Head

_MIN_NETWORK_WEIGHT = 1e-20  # This is too small to change a probability, and large enough to keep a class masked.


def _add_biases(state: State) -> None:
    """Migrate version 1, which had no biases, and whose fallback was always plain temperature scaling."""
    if "weights_" in state:
        state["bias_"] = np.zeros(len(state["column_labels_"]))
        state["log_prior_"] = np.zeros(len(state["column_labels_"]))
    fade = state.get("fade_")
    if fade:
        state["fade_"] = fade | {
            "ramp": 2.0,
            "softening": 1.0,
            "is_watched": np.ones(len(state["weights_"]) - 1, bool),
            "inverse_temperature": max(float(fade["inverse_temperature"]), _MIN_NETWORK_WEIGHT),
            "bias": state["bias_"].copy(),
        }


class ProbeScalingCalibrator(ProbingCalibrator):
    """Combine the logits of a probe on each block with the network's own into calibrated probabilities.

    Parameters
    ----------
    probes : probe estimator, FrozenEstimator of a fitted one, a list of those, or None
        Unfitted probes, by default `LinearProbes()`, are cross-fitted on the hold-out set. Frozen probes must
        have been trained on other rows. Leave this None if the probes are an earlier step of a Pipeline.
    loss : "log" or "brier"
        The proper scoring rule that the weights beta minimise: the log loss or the Brier score.
    alpha : "auto" or float
        The strength of the L2 penalty: alpha / 2 times the sum of the probes' squared weights is added to the mean
        loss. The network's weight is not penalised, so a very large alpha gives exactly temperature scaling. "auto"
        chooses a larger alpha when the hold-out set gives less evidence.
    solver : "auto" or "sgd"
        "auto" is Newton's method in float64, which warns if it does not converge. "sgd" is the paper's projected
        stochastic gradient descent.
    fade : bool
        Whether out-of-distribution rows fall back to the network, calibrated on its own. These are rows that are more
        novel, and on which the probes disagree more with the network, than most hold-out rows. Nothing fades with
        solver="sgd", for the task "pixels", or if the probes do not measure novelty.
    class_prior : "uniform", dict of label to frequency, array of shape (n_classes,), or None
        The class frequencies of the data that the model will meet. An array follows the order of `classes_`. None
        means that they are those of the hold-out set. A response's own probability lacks the base rate of right
        responses, so for that task None acts as if the hold-out set's frequencies had been given.
    keep_top : bool
        If True, the predicted class is always the network's.
    cv : int, splitter or list of splits
        The folds for cross-fitting. This option, `classes`, `device` and `random_state` are passed on to unfitted
        probes, unless they have their default value.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
        Where the probes are trained.
    random_state : int, RandomState or None
        The seed of the folds and of the solvers.

    Attributes
    ----------
    weights_ : array of shape (d,)
        The weights beta: one for each of `probe_names_`, and then the network's.
    alpha_ : float
        The penalty that was used. Infinity means that the probes have no weight, so only a temperature is fitted.
        With solver="auto", that also happens whenever the network makes no errors on the hold-out set.
    bias_ : array of shape (n_classes,)
        This is added to R(x) beta to remove the class frequencies of the training data. It follows the network's
        column order, and is zero without a class prior.
    log_prior_ : array of shape (n_classes,)
        The log of `class_prior`, which is added after fading. It is zero without a class prior.
    fade_ : dict or None
        The parameters of the fallback, or None if no row ever fades.
    probes_ : fitted probe estimator, a list of them, or None
        This is None if the probes are an earlier step of a Pipeline, or if X has no blocks.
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
    __metadata_request__fit = {"sample_weight": True, "groups": True, "train": True}

    def __init__(
        self,
        *,
        probes: Probes = None,
        loss: str = "log",
        alpha: float | str = "auto",
        solver: str = "auto",
        fade: bool = True,
        class_prior: ClassPrior | None = None,
        keep_top: bool = False,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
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

    def fit(
        self,
        X: CalibratorInput,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        train: Train | None = None,
    ) -> Self:
        """Fit on hold-out rows, which the network was not trained on.

        Parameters
        ----------
        X : Activations, or the output of a probe estimator
        y : array of shape (n_rows,)
            Each row's label, as the number of a logit column or as a class name. A name must match `classes` exactly,
            or else the class names of X. With neither, the sorted labels name the columns. Rows that extraction
            marked with `unknown` are left out.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        groups : array of shape (n_rows,), optional
            Rows of the same group, such as one patient's, stay in one fold. The default is the groups that extraction
            recorded.
        train : (X, y), or the path of a cache, optional
            The network's training set. Unfitted probes also learn from these rows, in every fold, and nothing else
            does. A row that is also in X, or shares a group with rows of X, is held out with those. Each row has a
            weight of one and its recorded group, unless the tuple is (X, y, sample_weight, groups).
        """
        self._fit(X, y, sample_weight, groups, train)
        return self

    def fit_predict_proba(
        self,
        X: CalibratorInput,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        train: Train | None = None,
    ) -> np.ndarray:
        """Fit, and return the hold-out rows' probabilities from probes that never saw them, to set thresholds on."""
        return self.predict_proba(self._fit(X, y, sample_weight, groups, train))

    def _fit(
        self,
        X: CalibratorInput,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        train: Train | None = None,
    ) -> ProbeLogits:
        """Run every step of the fit, and return R(x) for all rows of X."""
        # 1. Check the input. Bad logits are refused here, before any probe is trained.
        self._forget_fit()
        source = check_activations(self, source_of(X), reset=True, plain="block")
        self._check_options(source)
        y = check_labels(y, len(source))
        row_weights = check_weights(sample_weight, len(source))
        logits = None if source.schema.n_logits is None else source.shifted_logits()

        # 2. Get R(x) from probes that never saw these rows, and select the rows to fit on.
        rows = X if isinstance(X, ProbeLogits) else source
        self.probes_, R = fit_probes(self, rows, y, row_weights, groups, train)
        self._record_probes(R)
        holdout = self._holdout(R, logits, y, row_weights)

        # 3. Calibrate the network on its own. With a class prior, also estimate the class frequencies within R(x).
        zeros = np.zeros(len(self.column_labels_))
        frequencies = self._class_frequencies(holdout)
        if frequencies is None:
            self.log_prior_ = zeros.copy()
            priors = None
            alone = NetworkAlone(inverse_temperature(holdout.logits, holdout.targets, holdout.weights), zeros.copy())
        else:
            self.log_prior_ = np.log(np.maximum(frequencies, np.exp(LOG_OF_ZERO)))
            priors, alone = estimate_priors(holdout)

        # 4. Starting from the network alone, find the penalty and beta.
        self.alpha_, self.weights_ = self._fit_beta(holdout, alone.inverse_temperature, priors)
        self.bias_ = zeros if priors is None else -self.weights_ @ priors.implied

        # 5. If the probes got any weight, fit the fallback for out-of-distribution rows, and check the result.
        self.fade_: State | None = None
        if logits is not None and self._uses_probes:
            if self.fade and self.solver != "sgd" and row_traits(self.schema_.task).can_fade:
                self._fit_fade(holdout, alone)
            self._warn_of_new_classifier(holdout)
        self.classes_ = np.sort(self.column_labels_)
        return R

    def _check_options(self, X: Activations) -> None:
        check_choice("loss", self.loss, ["log", "brier"])
        check_choice("solver", self.solver, ["auto", "sgd"])
        check_penalty(self.alpha)
        check_switch("fade", self.fade)
        check_switch("keep_top", self.keep_top)
        check_keep_top(self.keep_top, X.schema.task)
        if X.schema.n_logits is None:
            remedy = "Pass Activations(blocks=..., logits=...), or Activations(logits=X) if X holds only logits."
            if self.keep_top:
                raise ValueError(f"keep_top keeps the network's predictions, but X has no logits. {remedy}")
            warn(f"X has no logits, so this is a classifier on its features, not a calibration of a network. {remedy}")

    def _holdout(self, R: ProbeLogits, logits: np.ndarray | None, y: np.ndarray, weights: np.ndarray) -> HoldOut:
        """Match the labels to the columns, warn of problems in the rows, and return those that beta is fitted on."""
        y, weights = leave_out_unknown(y, weights, R.source.schema)
        targets = self._resolve_labels(R, y)
        if logits is None:  # There is no network, so the last probe takes its role.
            last_probe = R.stack(slice(None))[-1]
            return HoldOut.of(R, last_probe - row_max(last_probe), targets, weights)
        weights = without_masked_labels(logits[np.arange(len(y)), targets], weights)
        self._diagnose(R.source, y, targets, weights, logits, R.groups)
        self._remember_rows(logits, weights)
        return HoldOut.of(R, logits, targets, weights)

    def _class_frequencies(self, holdout: HoldOut) -> np.ndarray | None:
        """Return the class frequencies to predict with, or None to leave them to the logits and the probes."""
        if self.class_prior is not None:
            return resolve_prior(self.class_prior, self.column_labels_, self.schema_.class_names)
        if row_traits(self.schema_.task).predicts_class:
            return None
        weights = holdout.weights * holdout.effective_size / holdout.weights.sum()
        counts = np.bincount(holdout.targets, weights, len(self.column_labels_))
        counts = np.maximum(counts, 0.5)  # A class that the hold-out set lacks counts as half a row.
        return counts / counts.sum()

    def _fit_beta(self, holdout: HoldOut, network_weight: float, priors: Priors | None) -> tuple[float, np.ndarray]:
        """Return the penalty alpha, and beta. `network_weight` is the inverse temperature of the network alone."""
        depth = holdout.R.depth  # This is the length of beta: the probes, and then the network.
        start = np.r_[np.zeros(depth - 1), network_weight]
        if self.solver == "auto":
            if not holdout.has_errors:
                return math.inf, start  # The loss would keep falling as beta grows, so there is no optimum to find.
            if depth == 1 and self.loss == "log":
                return math.inf, start  # This is temperature scaling, which is solved already.

        objective = Objective(holdout, self.loss, priors)
        point = objective(start)
        if self.solver == "auto" or self.alpha == "auto":
            # An infinite penalty holds the probes' weights at zero, so this finds the network's best weight alone.
            point = newton(objective, point, alpha=math.inf)
        if self.alpha != "auto":
            alpha = float(self.alpha)
        elif depth == 1:
            alpha = math.inf
        else:
            alpha, point = choose_penalty(objective, point, holdout)

        if self.solver == "sgd":
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            return alpha, projected_sgd(holdout.R, objective.batch_gradient, penalties(alpha, depth), seed)
        return alpha, newton(objective, point, alpha).beta

    def _fit_fade(self, holdout: HoldOut, alone: NetworkAlone) -> None:
        """Set `fade_`, if the probes can measure novelty."""
        if not self.log_prior_.any():  # With a class prior, `estimate_priors` has tried intercepts already.
            alone = alone.with_intercepts_if_better(holdout)
        fallback = NetworkAlone(max(float(alone.inverse_temperature), _MIN_NETWORK_WEIGHT), alone.bias)
        fade = fit_fade(holdout.R, self._beta, self.bias_, fallback, holdout.weights)
        if fade is not None:
            self.fade_ = asdict(fade)

    def _warn_of_new_classifier(self, holdout: HoldOut) -> None:
        """Warn if, on a sample of the hold-out rows, the probes have all but replaced the network."""
        if not (needs_diagnostics() and row_traits(self.schema_.task).predicts_class):
            return
        rows = spread_over(len(holdout.R), 1 + 2**20 // holdout.R.shape[1])
        is_changed = self._formula(holdout.R[rows]).argmax(axis=1) != holdout.logits[rows].argmax(axis=1)
        spreads = np.sqrt(weighted_variances(holdout.R.stack(rows), self.weights_))
        if spreads[:-1].any():
            warn_of(new_classifier(spreads[-1] / spreads.sum(), is_changed.mean()))

    @property
    def _uses_probes(self) -> bool:
        return bool(self.weights_[:-1].any())

    @property
    def _beta(self) -> np.ndarray:
        """The weights to predict with. The network's is never zero, so a class with a logit of -inf stays ruled out."""
        return np.r_[self.weights_[:-1], max(self.weights_[-1], _MIN_NETWORK_WEIGHT)]

    @property
    def _fade(self) -> Fade | None:
        return None if self.fade_ is None else Fade(**self.fade_)

    def _calibrated_logits(self, X: Activations | ProbeLogits) -> np.ndarray:
        R = self.probe_logits(X)
        if self._uses_probes:
            self._warn_if_trained_on(R)
        return self._formula(R)

    def _formula(self, R: ProbeLogits) -> np.ndarray:
        """Return the calibrated logits: R(x) beta, then the fallback, the class prior and `keep_top`, in that order."""
        stack = R.stack(slice(None))
        network_logits = stack[-1]
        calibrated = combined_logits(stack, self._beta) + self.bias_
        fade = self._fade
        if fade is not None:
            novelty = (self.weights_[:-1] * fade.is_watched) @ R.novelty
            calibrated = fade.apply(calibrated, network_logits, novelty)
        calibrated += self.log_prior_
        if self.keep_top:
            calibrated = with_top_kept(calibrated, network_logits)
        return calibrated

    def head(self, probes: Probes = None) -> Head:
        """Return the prediction as a torch module, for serving. In a Pipeline, `probes` is the step before this one."""
        from skprobe.network.head import Constants, Head, normalised, shifted
        from skprobe.probes.served_maps import linear_map_head

        self._require_logits()
        probe_weights = self.weights_[:-1]
        is_used = probe_weights != 0
        # The module computes several weighted sums of R(x). The first is R(x) beta, and any others are the fallback's.
        betas = [np.r_[probe_weights[is_used], self._beta[-1]]]
        biases = [self.bias_]
        state = {}
        if self.log_prior_.any():
            state["log_prior"] = self.log_prior_

        is_watched = np.zeros_like(is_used)
        fade = self._fade
        if fade is not None and (is_used & fade.is_watched).any():
            is_watched = is_used & fade.is_watched
            state |= fade.constants(probe_weights[is_watched])
            for scale in fade.network_scales():
                betas.append(np.r_[np.zeros(is_used.sum()), scale])
                biases.append(fade.bias)
        state |= _product_constants(np.array(betas), np.array(biases))

        readers = []
        if is_used.any():
            readers = self._served_probes(probes, is_used, is_watched)
        formula = partial(_calibrated_logits_torch, keep_top=self.keep_top)
        for_maps = None
        if fade is None:
            last_step = with_top_kept_torch if self.keep_top else None
            for_maps = partial(linear_map_head, readers, betas[0], self.bias_ + self.log_prior_, last_step)
        return Head(formula, Constants(state), readers, shifted if self.keep_top else normalised, for_maps)


def _product_constants(betas: np.ndarray, biases: np.ndarray) -> dict[str, np.ndarray]:
    """Return constants with which one matrix product computes R(x) beta + bias for each row of `betas` and `biases`.

    The biases are appended to R(x). Each has a weight of one in its own sum, and of zero in the others.
    """
    if not biases.any():
        return {"betas": betas}
    return {"betas": np.hstack([betas, np.eye(len(betas))]), "biases": biases[:, None]}


def _calibrated_logits_torch(
    logits: Tensor, state: dict[str, Tensor], *outputs: tuple[Tensor, Tensor | None], keep_top: bool
) -> Tensor:
    """Compute `ProbeScalingCalibrator._formula` in torch. The joblib files of served models name this function.

    Each of `outputs` holds the stacked logits of some probes, and their novelty if they are watched.
    """
    import torch

    parts = [probe_logits for probe_logits, _ in outputs]
    parts.append(logits[None])
    if "biases" in state:
        parts.append(state["biases"].expand(-1, logits.shape[0], -1))
    sums = combined_logits_torch(torch.cat(parts), state["betas"])
    if "of_signs" in state:  # The state includes `Fade.constants`.
        novelties = [novelty for _, novelty in outputs if novelty is not None]
        calibrated = faded_logits_torch(sums, novelties, state)
    else:
        calibrated = sums[0]
    if "log_prior" in state:
        calibrated = calibrated + state["log_prior"]
    if keep_top:
        calibrated = with_top_kept_torch(calibrated, logits)
    return calibrated
