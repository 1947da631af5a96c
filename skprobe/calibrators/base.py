"""The base class of every calibrator. It checks the input, warns about the hold-out set, and predicts in chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import MASKED, Activations
from skprobe.calibrators.diagnostics import Diagnostics, zero_probabilities
from skprobe.calibrators.pipelines import Probes, labels_to_score
from skprobe.common.arrays import as_numpy, log_softmax, row_chunks, spread_over
from skprobe.common.state import StoredEstimator, defining_class, stored_names
from skprobe.labels.targets import check_numbering, in_header_order, resolve_classes
from skprobe.messages import advice, counted, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.identity import logit_keys
from skprobe.rows.notes import needs_diagnostics, warn_of
from skprobe.rows.traits import row_traits
from skprobe.rows.validation import (
    check_activations,
    check_labels,
    check_weights,
    leave_out_unknown,
    look_like_probabilities,
    refuse_many_labels,
    source_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Constants, Head

CalibratorInput: TypeAlias = Activations | ProbeLogits | ArrayLike

_REMEMBERED_ROWS = 256
_ROWS_LOOKED_AT = 1000  # The first rows show whether X holds probabilities.
_MIN_TELLING_VALUES = 20  # Fewer logits may well look like probabilities by chance.


class BaseCalibrator(ClassifierMixin, StoredEstimator):
    """The base of every calibrator; see docs/guides/extending.md.

    A subclass defines `fit_logits` and `calibrate`, and also `calibrate_torch` if it is to be served. All three get
    finite logits in the network's column order, shifted so that the largest of each row is zero. A logit of -inf,
    which masks its class, arrives as -2**100, and the class is masked again afterwards.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The labels in sorted order, as scikit-learn assumes.
    column_labels_ : array of shape (n_classes,)
        The same labels, in the network's order.
    fitted_on_probabilities_ : True
        This is set only if the logits of the fit looked like probabilities. Such rows then get no warning later.
    """

    stored: ClassVar[tuple[str, ...]] = ("fitted_on_probabilities_",)
    classes: ArrayLike | None = None  # This is the default for a subclass whose constructor does not take the option.
    _learns_class_mix: ClassVar[bool] = True  # Whether the method can pick up the hold-out set's class frequencies.
    __metadata_request__fit = {"sample_weight": True}

    def __init__(self, *, classes: ArrayLike | None = None) -> None:
        self.classes = classes

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Set the fitted attributes that `stored` lists.

        `logits` has the shape (n_rows, n_classes). `targets` and `weights` have the shape (n_rows,). `targets` holds
        the column of each row's label, and every weight is above zero.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fit_logits.")

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        """Return calibrated logits of the same shape. A constant that is added to a row makes no difference."""
        raise NotImplementedError(f"{type(self).__name__} must define calibrate.")

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Compute `calibrate` on a float32 tensor. `state` holds the stored arrays, as tensors on its device."""
        raise NotImplementedError(f"{type(self).__name__} must define calibrate_torch.")

    def fit(self, X: CalibratorInput, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on hold-out rows, which the network was not trained on.

        Parameters
        ----------
        X : Activations, or logits of shape (n_rows, n_classes)
            The columns of a DataFrame name the classes.
        y : array of shape (n_rows,)
            Each row's label, as the number of a logit column or as a class name. A name must match `classes` exactly,
            or else the class names of X. With neither, the sorted labels name the columns. Rows that extraction
            marked with `unknown` are left out.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        """
        self._forget_fit()
        source = check_activations(self, X, reset=True, plain="logits")
        logits = source.shifted_logits()
        y = check_labels(y, len(source))
        weights = check_weights(sample_weight, len(source))
        y, weights = leave_out_unknown(y, weights, source.schema)
        targets = self._resolve_labels(X if isinstance(X, ProbeLogits) else source, y)
        weights = without_masked_labels(logits[np.arange(len(y)), targets], weights)
        self._diagnose(source, y, targets, weights, logits)
        self._remember_rows(logits, weights)
        if _has_probabilities(source):
            self.fitted_on_probabilities_ = True
        used = _rows_with_weight(weights)
        self.fit_logits(logits[used], targets[used], weights[used])
        self.classes_ = np.sort(self.column_labels_)
        return self

    def fit_predict_proba(self, X: CalibratorInput, y: ArrayLike, sample_weight: ArrayLike | None = None) -> np.ndarray:
        """Fit, and return the probabilities of the hold-out rows. Any probes that give them never saw those rows.

        The arguments are those of `fit`, and the result is shaped as that of `predict_proba`.
        """
        return self.fit(X, y, sample_weight).predict_proba(X)

    def predict_log_proba(self, X: CalibratorInput) -> np.ndarray:
        """Return log-probabilities of shape (n_rows, n_classes), in the order of `classes_`. They are not clipped."""
        check_is_fitted(self)
        X = self.checked(X)
        result = np.empty((len(X), len(self.classes_)))
        for rows, log_proba in self._log_proba_chunks(X):
            result[rows] = log_proba
        return result

    def predict_proba(self, X: CalibratorInput) -> np.ndarray:
        """Return probabilities of shape (n_rows, n_classes), in the order of `classes_`. None is exactly 0 or 1."""
        return as_probabilities(self.predict_log_proba(X))

    def predict(self, X: CalibratorInput) -> np.ndarray:
        """Return the most probable label of each row, as an array of shape (n_rows,)."""
        check_is_fitted(self)
        best = [log_proba.argmax(axis=1) for _, log_proba in self._log_proba_chunks(self.checked(X))]
        return self.classes_[np.concatenate(best)]

    def score(self, X: CalibratorInput, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`. Rows that extraction marked with `unknown` are left out."""
        return super().score(X, *labels_to_score(self, X, y, sample_weight))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    # Other packages of skprobe call the next two methods. The manual leaves them out, but they are released names.

    def checked(self, X: CalibratorInput) -> Activations | ProbeLogits:
        """Return X in the form that prediction takes. Raise an error if X does not match the data of the fit."""
        activations = check_activations(self, X, reset=False, plain="logits")
        if not isinstance(source_of(X), Activations):
            self._warn_of_probabilities(activations)
        return activations

    def head(self, probes: Probes = None) -> Head:
        """Return the prediction as a torch module, for serving. In a Pipeline, `probes` is the step before this one."""
        from skprobe.network.head import Head  # A calibrator of logits loads torch only if it is served.

        if not issubclass(defining_class(self, "calibrate_torch"), defining_class(self, "calibrate")):
            raise TypeError(
                f"{type(self).__name__} cannot be served, because its calibrate has no matching torch form. Define "
                "calibrate_torch in the same class."
            )
        snapshot = deepcopy(self)  # Fitting this calibrator again must not change a served model.
        return Head(partial(_masked_torch, snapshot.calibrate_torch), snapshot._constants())

    def _constants(self) -> Constants:
        """Return the state that `calibrate_torch` gets: the stored arrays of numbers and truth values."""
        from skprobe.network.head import Constants

        arrays = {}
        for name in stored_names(type(self)):
            value = getattr(self, name, None)
            if isinstance(value, np.ndarray) and value.dtype.kind in "bif":
                arrays[name] = value
        return Constants(arrays)

    def _calibrated_logits(self, X: Activations | ProbeLogits) -> np.ndarray:
        """Return the calibrated logits of a chunk of checked rows, in the network's column order."""
        logits = source_of(X).shifted_logits()
        is_masked = logits == MASKED
        calibrated = self.calibrate(logits)
        if not is_masked.any():
            return calibrated
        return np.where(is_masked, MASKED, np.maximum(calibrated, MASKED / 2))

    def _log_proba_chunks(self, X: Activations | ProbeLogits) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each chunk of the checked rows, with its log-probabilities in the order of `classes_`."""
        order = np.argsort(self.column_labels_, kind="stable")
        source = source_of(X)
        if source.schema.n_logits:
            # Refuse logits that are not finite now, while an error can still give the row's number in the whole of X.
            for rows in row_chunks(len(X), len(order)):
                source.shifted_logits(rows)
        values_per_row = len(order) * (len(source.block_names) + 1)
        for rows in row_chunks(len(X), values_per_row, 2**24):
            yield rows, log_softmax(self._calibrated_logits(X[rows]))[:, order]

    def _forget_fit(self) -> None:
        """Mark the calibrator as unfitted, so that a fit that fails halfway leaves nothing to predict with."""
        self.__dict__.pop("classes_", None)
        self.__dict__.pop("fitted_on_probabilities_", None)

    def _warn_of_probabilities(self, X: Activations) -> None:
        """Warn if new rows look like probabilities, and those of the fit did not."""
        if hasattr(self, "fitted_on_probabilities_") or X.shape[0] * X.shape[1] < _MIN_TELLING_VALUES:
            return
        if _has_probabilities(X):
            warn(
                "The rows of X look like probabilities, but are read as logits. If the calibrator was fitted on "
                "logits, the results are wrong: pass logits, or Activations.from_probabilities(X)."
            )

    def _resolve_labels(self, X: Activations | ProbeLogits, y: np.ndarray) -> np.ndarray:
        """Set `column_labels_`, and return the logit column of each row's label."""
        schema = source_of(X).schema
        refuse_many_labels(self, schema)
        header = schema.provenance.logit_header
        classes: ArrayLike | None = None if self.classes is None else in_header_order(as_numpy(self.classes), header)
        n_classes = schema.n_classes or 0
        if isinstance(X, ProbeLogits):
            n_classes = len(X.column_labels)
            classes = X.agreed_classes(classes)
        self.column_labels_, targets = resolve_classes(y, n_classes, schema.class_names, classes, header)
        return targets

    def _remember_rows(self, logits: np.ndarray, weights: np.ndarray) -> None:
        """Keep the hashes of a few hold-out rows, so that a policy can refuse to set its thresholds on the same rows.

        `skprobe.save` does not store these hashes.
        """
        used = np.flatnonzero(weights)
        self._holdout_keys = logit_keys(logits[used[spread_over(len(used), _REMEMBERED_ROWS)]])

    def _diagnose(
        self,
        X: Activations,
        y: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        logits: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> None:
        """Check that the labels match the columns, and warn if the hold-out set cannot support a calibration."""
        class_names = X.class_names if self.classes is None else None
        used = _rows_with_weight(weights)
        traits = row_traits(X.schema.task)
        predicts_class = traits.predicts_class
        if predicts_class:
            check_numbering(y[used], targets[used], logits.argmax(axis=1)[used], class_names)
        if not needs_diagnostics():  # A comparison diagnoses the whole set once, and not each fold.
            return
        if groups is not None:
            groups = groups[used]
        diagnostics = Diagnostics(logits[used], targets[used], weights[used], groups, traits.input is not None)
        warn_of(diagnostics.too_few_rows())
        if not predicts_class:
            warn_of(*diagnostics.of_responses())
            if not self._learns_class_mix:
                warn_of(diagnostics.unmoved_base_rate())
            return
        warn_of(diagnostics.at_chance(X.schema.provenance), diagnostics.class_subset())
        warn_of(zero_probabilities(X[used], targets[used]))
        if diagnostics.error_rate == 0:
            warn(
                "The network makes no errors on the hold-out set, so the fit cannot measure how confident it should "
                "be. Use more rows, and none that the network was trained on."
            )
        else:
            warn_of(diagnostics.seen_by_network())
        if self._learns_class_mix and getattr(self, "class_prior", None) is None:
            warn_of(diagnostics.class_mix(takes_prior=hasattr(self, "class_prior")))
        if diagnostics.n_absent:
            consequence = advice(
                shell="The calibration of those classes cannot be checked until you add rows of them.",
                python='On such rows, scikit-learn\'s scoring="neg_log_loss" gives NaN. In a search, use '
                'skprobe.metrics.scorer("nll") instead.',
            )
            warn(f"The hold-out set lacks {diagnostics.n_absent:,} of the {logits.shape[1]:,} classes. {consequence}")


def _has_probabilities(X: Activations) -> bool:
    """Tell whether what X holds as logits looks like probabilities."""
    return look_like_probabilities(X.stored(None, slice(_ROWS_LOOKED_AT)))


def _rows_with_weight(weights: np.ndarray) -> slice | np.ndarray:
    """Return an index of the rows whose weight is above zero. If that is all of them, it is a slice, to save a copy."""
    return slice(None) if weights.all() else weights > 0


def without_masked_labels(label_logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weights, with zero for each row whose label has a masked logit. No calibration can help such a row."""
    is_masked = (label_logits == MASKED) & (weights > 0)
    if not is_masked.any():
        return weights
    cause = f"The label's own logit is -inf in {counted(is_masked.sum())}, first in row {is_masked.argmax()}"
    remedy = "If the logits are logs of probabilities that were rounded to 0, " + advice(
        shell="give the probabilities themselves, with --probabilities.",
        python="pass the probabilities to Activations.from_probabilities.",
    )
    if not weights[~is_masked].any():
        raise ValueError(f"{cause}, and no other rows are left. Check that the labels match the columns. {remedy}")
    warn(f"{cause}. No calibration can give that label any probability, so such rows are left out. {remedy}")
    return weights * ~is_masked


def _masked_torch(
    formula: Callable[[Tensor, dict[str, Tensor]], Tensor], logits: Tensor, state: dict[str, Tensor]
) -> Tensor:
    """Apply `formula`, and keep masked classes masked. The joblib files of served models name this function."""
    return formula(logits, state).clamp(min=MASKED / 2).masked_fill(logits == MASKED, MASKED)


def as_probabilities(log_proba: np.ndarray) -> np.ndarray:
    """Turn log-probabilities into probabilities in place, and return them.

    They are kept strictly between 0 and 1, because rounding must not claim a certainty that no hold-out set can show.
    """
    limits = np.finfo(np.float64)
    proba = np.exp(log_proba, out=log_proba)
    return np.clip(proba, limits.tiny, 1 - limits.epsneg, out=proba)
