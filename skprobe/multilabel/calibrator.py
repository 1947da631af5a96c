"""MultiLabelCalibrator: probe scaling with a sigmoid for each label."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.base import CalibratorInput
from skprobe.calibrators.pipelines import Probes, class_names
from skprobe.calibrators.probing import HoldOut, fit_probes, logits_alone
from skprobe.calibrators.probing_base import ProbingCalibrator
from skprobe.common.arrays import row_chunks
from skprobe.messages import check_choice, listing, warn
from skprobe.multilabel import separate
from skprobe.multilabel.diagnostics import LabelDiagnostics, are_probabilities, probabilities_note
from skprobe.multilabel.pooling import Fit, fit_pooled
from skprobe.probes.logits import ProbeLogits, network_scores
from skprobe.rows.both_sets import Train, check_train
from skprobe.rows.folds import CrossValidation
from skprobe.rows.label_matrix import as_multilabel, check_label_matrix, without_unlabelled
from skprobe.rows.notes import needs_diagnostics, warn_of
from skprobe.rows.validation import check_activations, check_groups, check_penalty, check_weights, source_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from skprobe.network.head import Head

METHODS = ("probe", "pooled", "platt", "isotonic", "temperature", "uncalibrated")
_VALUES_PER_CHUNK = 2**24  # A chunk of R(x) in a prediction then takes 128 MB.
_ROWS_LOOKED_AT = 1000  # The first rows show whether X holds probabilities.


class MultiLabelCalibrator(ProbingCalibrator):
    """Calibrate rows that have any number of labels, from an independent logit for each label.

    A label's calibrated log-odds are a weighted sum of its logits from the probes and from the network, plus a line of
    its own. All labels share the weights, and their lines are shrunk towards a shared one, so that a rare label borrows
    strength from the others. On logits alone, this is Platt scaling for each label, shrunk towards one shared curve.

    Parameters
    ----------
    probes : probe estimator, FrozenEstimator of a fitted one, a list of those, or None
        Linear, memory or MLP probes. Unfitted ones, by default `LinearProbes()`, are cross-fitted on the hold-out set.
        Frozen ones must have been trained on other rows. Leave this None if the probes are an earlier step of a
        Pipeline.
    method : "probe", "pooled", "platt", "isotonic", "temperature" or "uncalibrated"
        "probe" is described above, and the others read only the logits. "pooled" is "probe" without probes. "platt" and
        "isotonic" fit each label on its own. "temperature" divides all logits by one number.
    alpha : "auto" or float
        The strength of the L2 penalty on the probes' weights, as for `ProbeScalingCalibrator`. The loss is the mean
        over rows of the sum over labels.
    cv : int, splitter or list of splits
        The folds for cross-fitting. This option, `classes`, `device` and `random_state` are passed on to unfitted
        probes, unless they have their default value.
    classes : sequence, optional
        The name of each logit column, in the network's order.
    device : "auto" or a torch device
        Where the probes are trained.
    random_state : int, RandomState or None
        The seed of the folds and of the solvers.

    Attributes
    ----------
    classes_ : array of shape (n_labels,)
        The name of each label if names are known, and otherwise its number. Unlike the classes of the other
        calibrators they are not sorted: all columns stay in the network's order.
    weights_ : array of shape (d,)
        The non-negative weights that all labels share: one for each of `probe_names_`, and then the network's.
    coef_, intercept_ : arrays of shape (n_labels,)
        Each label's own line. Its log-odds are ``R(x) @ weights_ + coef_ * logit + intercept_``.
    curves_ : array of shape (2, n_labels, n_points), or None
        The log-odds before and after at the points of each label's curve, which is level beyond them. There are curves
        with method="isotonic", and if the fit met probabilities of exactly 0 or 1: each line then ends at the log-odds
        that those were found to stand for.
    alpha_ : float
        The penalty that was used. Infinity means that there are no probes with any weight.
    probes_ : fitted probe estimator, a list of them, or None
    probe_names_ : list of str

    Examples
    --------
    >>> logits = [[4.0, -4.0], [4.0, 4.0], [-4.0, -4.0], [-4.0, 4.0]] * 10
    >>> tags = [["joy"], ["joy", "love"], [], ["love"]] * 8 + [[], ["love"], ["love"], []] * 2
    >>> calibrator = MultiLabelCalibrator(classes=["joy", "love"]).fit(logits, tags)
    >>> calibrator.predict([[4.0, -4.0]])
    array([[1, 0]])
    """

    stored = (
        "probes_",
        "probe_names_",
        "probe_blocks_",
        "probes_id_",
        "alpha_",
        "weights_",
        "coef_",
        "intercept_",
        "curves_",
    )
    __metadata_request__fit = {"sample_weight": True, "groups": True, "train": True}

    def __init__(
        self,
        probes: Probes = None,
        *,
        method: str = "probe",
        alpha: float | str = "auto",
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.probes = probes
        self.method = method
        self.alpha = alpha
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
        X : Activations, the output of a probe estimator, or logits of shape (n_rows, n_labels)
            If `probes` is given, a plain array is one block of features instead.
        y : array of shape (n_rows, n_labels), a table with a column for each label, or each row's list of names
            A matrix holds 1 where a label applies and 0 where it does not. NaN and -1 mark a missing label, which is
            left out of every loss. A list of names may also be written as a text, such as "joy,love".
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

    def decision_function(self, X: CalibratorInput) -> np.ndarray:
        """Return the calibrated log-odds of each label, of shape (n_rows, n_labels)."""
        check_is_fitted(self)
        X = self.checked(X)
        result = np.empty((len(X), len(self.classes_)))
        for rows, log_odds in self._log_odds_chunks(X):
            result[rows] = log_odds
        return result

    def predict_proba(self, X: CalibratorInput) -> np.ndarray:
        """Return each label's probability, of shape (n_rows, n_labels). A row need not sum to one."""
        return super().predict_proba(X)

    def predict(self, X: CalibratorInput) -> np.ndarray:
        """Return 1 where a label's probability is above a half and 0 elsewhere, in the shape (n_rows, n_labels)."""
        return (self.decision_function(X) > 0).astype(np.int64)

    def score(self, X: CalibratorInput, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the share of rows in which `predict` has every known label right, as scikit-learn's accuracy does."""
        check_is_fitted(self)
        X = self.checked(X)
        is_numbered = self.classes_.tolist() == list(range(len(self.classes_)))
        _, labels = check_label_matrix(y, source_of(X), None if is_numbered else self.classes_)
        weights = without_unlabelled(labels, check_weights(sample_weight, len(X)))
        is_right = (self.predict(X) == labels) | (labels < 0)
        return float(np.average(is_right.all(axis=1), weights=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.classifier_tags.multi_label = True
        tags.target_tags.single_output = False
        tags.target_tags.multi_output = True
        tags.target_tags.two_d_labels = True
        return tags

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
        self._check_options()
        if train is not None and self.method != "probe":
            raise ValueError(f"method={self.method!r} reads only the logits. Leave out train=, or use method='probe'.")
        has_features = isinstance(X, ProbeLogits) or bool(getattr(X, "block_names", ()))
        is_probed = self.probes is not None or (self.method == "probe" and has_features)
        source = check_activations(self, source_of(X), reset=True, plain="block" if is_probed else "logits")
        source = as_multilabel(source)
        self.schema_ = source.schema
        classes = self.classes
        if isinstance(X, ProbeLogits):
            classes = X.agreed_classes(classes)
        self.column_labels_, labels = check_label_matrix(y, source, classes, warn_of_order=True)
        weights = without_unlabelled(labels, check_weights(sample_weight, len(source)))
        logits = self._diagnosed_logits(source, labels, weights)
        if train is not None and not isinstance(X, ProbeLogits):  # The probes are not told the names that y has.
            train = check_train(self, train).with_label_matrix(self.column_labels_)

        # 2. Get R(x) from probes that never saw these rows, and select the rows to fit on.
        if is_probed and (source.block_names or isinstance(X, ProbeLogits)):
            rows = X if isinstance(X, ProbeLogits) else source
            self.probes_, R = fit_probes(self, rows, labels, weights, groups, train)
            self._check_probe_columns(R)
        else:
            self.probes_ = None
            R = replace(logits_alone(source, self.column_labels_), groups=check_groups(groups, source))
        self._record_probes(R)
        if logits is None:  # There is no network, so the last probe takes its role.
            logits = R.stack(slice(None))[-1]
        holdout = HoldOut.of(R, logits, labels, weights)

        # 3. Fit the method.
        self._fit_method(holdout)
        self.classes_ = _as_classes(self.column_labels_)
        return R

    def _fit_method(self, holdout: HoldOut) -> None:
        """Fit the weights and the lines, and the curves if there are any."""
        limits = None
        if not self.probe_names_ and self.method not in ("isotonic", "uncalibrated"):
            limits = separate.saturation_limits(holdout.logits, holdout.targets, holdout.weights)
        if limits is not None:
            holdout = replace(holdout, logits=holdout.logits.clip(*limits))
        self.alpha_, self.weights_, self.coef_, self.intercept_ = self._fit_lines(holdout)

        self.curves_ = None
        if self.method == "isotonic":
            self.curves_ = separate.fit_isotonic(holdout.logits, holdout.targets, holdout.weights)
        elif limits is not None:
            # Each line becomes a curve of two points, so that it is level beyond the limits.
            slopes = self.weights_[-1] + self.coef_
            at_limits = np.outer(slopes, limits) + self.intercept_[:, None]
            self.curves_ = np.stack([np.broadcast_to(limits, at_limits.shape), at_limits])

    def _check_options(self) -> None:
        check_choice("method", self.method, METHODS)
        check_penalty(self.alpha)
        if self.probes is not None and self.method != "probe":
            raise ValueError(f"method={self.method!r} reads only the logits. Leave out probes=, or use method='probe'.")

    def _diagnosed_logits(self, X: Activations, labels: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        """Return the network's logits, or None if X has none. Warn if the rows cannot support a calibration."""
        if X.schema.n_logits is None:
            warn(
                "X has no logits, so this is a classifier on its features, not a calibration of a network. Pass "
                "Activations(blocks=..., logits=...), or leave out probes= if X holds only logits."
            )
            return None
        logits = network_scores(X)
        self._remember_rows(X.shifted_logits(), weights)
        if are_probabilities(logits[:_ROWS_LOOKED_AT]):
            self.fitted_on_probabilities_ = True
            warn_of(probabilities_note())
        if needs_diagnostics():  # A comparison diagnoses the whole set once, and not each fold.
            used = weights > 0
            warn_of(*LabelDiagnostics(logits[used], labels[used], weights[used], class_names(self)).notes())
        return logits

    def _check_probe_columns(self, R: ProbeLogits) -> None:
        """Refuse probes that learnt other labels than this fit has, or the same ones in another order."""
        if R.source.schema.task != "multilabel":
            raise ValueError("The probes were trained on one class a row. Train them on a matrix of labels.")
        own = self.column_labels_.tolist()
        of_probes = R.column_labels.tolist()
        is_reordered = own != of_probes and set(own) == set(of_probes)
        if len(own) != len(of_probes) or is_reordered:
            raise ValueError(
                f"The probes took the columns to be {listing(of_probes)}, but this fit takes them to be "
                f"{listing(own)}. Give both the same classes=."
            )

    def _fit_lines(self, holdout: HoldOut) -> Fit:
        """Return the shared weights and each label's line."""
        if self.method in ("probe", "pooled"):
            return fit_pooled(holdout, self.alpha)
        zeros = np.zeros(len(self.column_labels_))
        if self.method == "platt":
            coef, intercept = separate.fit_platt(holdout.logits, holdout.targets, holdout.weights)
            return Fit(math.inf, np.zeros(1), coef, intercept)
        weight = 1.0
        if self.method == "temperature":
            weight = separate.fit_temperature(holdout.logits, holdout.targets, holdout.weights)
        return Fit(math.inf, np.array([weight]), zeros, zeros.copy())

    @property
    def _plain_array(self) -> Literal["block", "logits"]:
        return "block" if self.probe_names_ else "logits"

    def checked(self, X: CalibratorInput) -> Activations | ProbeLogits:
        """Return X in the form that prediction takes. Raise an error if X does not match the data of the fit."""
        if isinstance(X, ProbeLogits) and not self.probe_names_:
            X = X.source
        rows = super().checked(X)
        if isinstance(rows, ProbeLogits):
            return rows
        if rows.schema.n_logits != self.schema_.n_logits:  # The schema's check lets one logit match two classes.
            raise ValueError(f"X has {rows.schema.n_logits} logit columns, but the fit had {self.schema_.n_logits}.")
        if not isinstance(X, Activations) and self._plain_array == "logits":
            self._warn_of_probabilities(rows)
        return as_multilabel(rows)

    def _warn_of_probabilities(self, X: Activations) -> None:
        """Warn if X looks like probabilities, unless the rows of the fit did too."""
        if not hasattr(self, "fitted_on_probabilities_") and are_probabilities(X.stored(None, slice(_ROWS_LOOKED_AT))):
            warn_of(probabilities_note())

    def _calibrated_logits(self, X: Activations | ProbeLogits) -> np.ndarray:
        """Return the calibrated log-odds of rows that are already checked."""
        R = self.probe_logits(X)
        if self.weights_[:-1].any():
            self._warn_if_trained_on(R)
        stack = R.stack(slice(None))
        if self.curves_ is not None:
            return separate.apply_curves(stack[-1], self.curves_)
        return combined_logits(stack, self.weights_) + self.coef_ * stack[-1] + self.intercept_

    def _log_odds_chunks(self, X: Activations | ProbeLogits) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each chunk of the checked rows, with its calibrated log-odds."""
        n_labels = len(self.classes_)
        if self.schema_.n_logits:
            # Refuse logits that are not finite now, while an error can still give the row's number in the whole of X.
            for rows in row_chunks(len(X), n_labels):
                network_scores(source_of(X), rows)
        for rows in row_chunks(len(X), n_labels * len(self.weights_), _VALUES_PER_CHUNK):
            yield rows, self._calibrated_logits(X[rows])

    def _log_proba_chunks(self, X: Activations | ProbeLogits) -> Iterator[tuple[slice, np.ndarray]]:
        for rows, log_odds in self._log_odds_chunks(X):
            yield rows, log_expit(log_odds)

    def head(self, probes: Probes = None) -> Head:
        """Return `decision_function` as a torch module, for serving. A sigmoid gives the probabilities.

        In a Pipeline, `probes` is the step before this one.
        """
        from skprobe.network.head import Constants, Head

        self._require_logits()
        if self.curves_ is not None:
            return Head(separate.apply_curves_torch, Constants(separate.curve_constants(self.curves_)), (), _unshifted)

        is_used = self.weights_[:-1] != 0
        state = {"coef": self.weights_[-1] + self.coef_, "intercept": self.intercept_}
        readers = []
        if is_used.any():
            kinds = self._servable_probes(probes)
            seen = np.array([kind.seen_ for kind in kinds for _ in kind.inputs_])[is_used]
            probe_weights = self.weights_[:-1][is_used]
            # For a label that it has not seen, a probe repeats the network's logit. So its weight goes to that logit.
            state["coef"] = state["coef"] + probe_weights @ ~seen
            state["probe_weights"] = (probe_weights[:, None] * seen)[:, None]
            readers = self._served_probes(probes, is_used, is_watched=np.zeros_like(is_used))
        return Head(_log_odds_torch, Constants(state), readers, _unshifted)


def _as_classes(labels: np.ndarray) -> np.ndarray:
    """Return the labels as `classes_`, in a type that keeps scikit-learn from taking two numbers for two classes.

    Its scorers would negate the scores of the labels 1 and 2, to make 1 the positive class. They leave objects alone.
    """
    if len(labels) == 2 and labels.dtype.kind in "iuf" and labels.tolist() != [0, 1]:
        return labels.astype(object)
    return labels


def _unshifted(logits: Tensor) -> Tensor:
    """Return independent logits as they are. The joblib files of served models name this function."""
    return logits


def _log_odds_torch(logits: Tensor, state: dict[str, Tensor], *outputs: tuple[Tensor, Tensor | None]) -> Tensor:
    """Compute the calibrated log-odds in torch. The joblib files of served models name this function."""
    import torch

    log_odds = logits * state["coef"] + state["intercept"]
    if not outputs:
        return log_odds
    of_probes = torch.cat([probe_logits for probe_logits, _ in outputs])
    return log_odds + (of_probes * state["probe_weights"]).sum(dim=0)
