"""What every calibrator shares: labels, warnings about the hold-out set, and prediction in chunks."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import MASKED, Activations
from skprobe.calibrators.review import Review
from skprobe.common.arrays import log_softmax, row_chunks, spread_over
from skprobe.common.state import StoredEstimator, defining_class, stored_names
from skprobe.messages import counted, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.classes import check_numbering, resolve_classes
from skprobe.rows.identity import logit_keys
from skprobe.rows.notes import needs_review, warn_of
from skprobe.rows.validation import check_activations, check_labels, check_weights, source_of

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Constants, Head

_REMEMBERED_ROWS = 256


class BaseCalibrator(ClassifierMixin, StoredEstimator):
    """The base of every calibrator; see docs/guides/extending.md.

    A new method defines `fit_logits`, `calibrate` and, to be served, `calibrate_torch`. All three work in the
    network's column order, on finite logits whose largest in each row is zero. A class that is masked with -inf
    comes as -2**100, and is masked again afterwards.

    Parameters
    ----------
    classes : sequence, optional
        The label of each logit column, in the network's order.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        Sorted, as scikit-learn assumes.
    column_labels_ : array of shape (n_classes,)
        The same labels, in the network's order.
    """

    classes: Any = None  # For a subclass whose constructor does not take it.
    _learns_class_mix: ClassVar[bool] = True
    __metadata_request__fit = {"sample_weight": True}

    def __init__(self, *, classes: Any = None) -> None:
        self.classes = classes

    def fit_logits(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Set the fitted attributes that `stored` lists.

        `logits` has the shape (n_rows, n_classes). `targets` and `weights` have the shape (n_rows,), and hold the
        column of each row's label, and weights above zero.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fit_logits.")

    def calibrate(self, logits: np.ndarray) -> np.ndarray:
        """Calibrated logits of the same shape, up to a constant for each row."""
        raise NotImplementedError(f"{type(self).__name__} must define calibrate.")

    def calibrate_torch(self, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
        """The same on a float32 tensor. `state` holds the stored arrays of numbers, as tensors on its device."""
        raise NotImplementedError(f"{type(self).__name__} must define calibrate_torch.")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on hold-out rows, which the network was not trained on.

        Parameters
        ----------
        X : Activations, or logits of shape (n_rows, n_classes)
        y : array of shape (n_rows,)
            Numbers of logit columns, or class names.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        """
        self.__dict__.pop("classes_", None)
        source = check_activations(self, X, reset=True, plain="logits")
        logits = source.shifted_logits()
        y = check_labels(y, len(source))
        weights = check_weights(sample_weight, len(source))
        targets = self._resolve_labels(X if isinstance(X, ProbeLogits) else source, y)
        weights = without_masked_labels(logits[np.arange(len(y)), targets], weights)
        self._review(source, y, targets, weights, logits)
        used = slice(None) if weights.all() else weights > 0
        self._remember_rows(logits)
        self.fit_logits(logits[used], targets[used], weights[used])
        self.classes_ = np.sort(self.column_labels_)
        return self

    def fit_predict_proba(self, X: Any, y: Any, sample_weight: Any = None) -> np.ndarray:
        """Fit, and give the hold-out rows' probabilities. Where there are probes, from ones that never saw them.

        The arguments are those of `fit`, and the result is shaped as that of `predict_proba`.
        """
        return self.fit(X, y, sample_weight).predict_proba(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Log-probabilities of shape (n_rows, n_classes), in the order of `classes_`. They are not clipped."""
        n_rows, chunks = self._log_proba_chunks(X)
        result = np.empty((n_rows, len(self.classes_)))
        for rows, values in chunks:
            result[rows] = values
        return result

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (n_rows, n_classes), in the order of `classes_`, never exactly 0 or 1."""
        return as_probabilities(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row, of shape (n_rows,)."""
        best = [values.argmax(axis=1) for _, values in self._log_proba_chunks(X)[1]]
        return self.classes_[np.concatenate(best)]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def head(self, probes: Any = None) -> Head:
        """The prediction as a torch module, for skprobe's own serving. `probes` is the step before, in a Pipeline."""
        from skprobe.network.head import Head  # Here, so that logits alone never load torch.

        if not issubclass(defining_class(self, "calibrate_torch"), defining_class(self, "calibrate")):
            raise TypeError(f"{type(self).__name__} cannot be served: define calibrate_torch beside its calibrate.")
        own = deepcopy(self)
        return Head(partial(_masked_torch, own.calibrate_torch), own._constants())

    def _constants(self) -> Constants:
        """What `calibrate_torch` is given as its state."""
        from skprobe.network.head import Constants

        values = {name: getattr(self, name, None) for name in stored_names(type(self))}
        arrays = {name: array for name, array in values.items() if isinstance(array, np.ndarray)}
        return Constants({name: array for name, array in arrays.items() if array.dtype.kind in "bif"})

    def checked(self, X: Any) -> Activations | ProbeLogits:
        """X at prediction, if it matches the fit. This is for skprobe's own use."""
        return check_activations(self, X, reset=False, plain="logits")

    def _calibrated_logits(self, X: Any) -> np.ndarray:
        """For a chunk of checked rows, in the network's column order."""
        logits = X.shifted_logits()
        is_masked = logits == MASKED
        calibrated = self.calibrate(logits)
        return np.where(is_masked, MASKED, np.maximum(calibrated, MASKED / 2)) if is_masked.any() else calibrated

    def _log_proba_chunks(self, X: Any) -> tuple[int, Iterator[tuple[slice, np.ndarray]]]:
        check_is_fitted(self)
        X = self.checked(X)
        order = np.argsort(self.column_labels_, kind="stable")
        source = source_of(X)
        for rows in row_chunks(len(X), len(order)) if source.schema.n_logits else ():
            source.shifted_logits(rows)  # Here a bad row is still known by its number in X.
        chunks = row_chunks(len(X), len(order) * (len(source.block_names) + 1), 2**24)
        return len(X), ((rows, log_softmax(self._calibrated_logits(X[rows]))[:, order]) for rows in chunks)

    def _resolve_labels(self, X: Activations | ProbeLogits, y: np.ndarray) -> np.ndarray:
        """Set `column_labels_`, and give each row's column."""
        schema = source_of(X).schema
        if isinstance(X, ProbeLogits):
            n_classes = len(X.column_labels)
            classes = X.agreed_classes(self.classes)
        else:
            n_classes = schema.n_classes or 0
            classes = self.classes
        self.column_labels_, targets = resolve_classes(y, n_classes, schema.class_names, classes)
        return targets

    def _remember_rows(self, logits: np.ndarray) -> None:
        """Keep the keys of a few hold-out rows, by which a policy refuses them. `skprobe.save` leaves them out."""
        self._holdout_keys = logit_keys(logits[spread_over(len(logits), _REMEMBERED_ROWS)])

    def _review(
        self,
        X: Activations,
        y: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        logits: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> None:
        """Warn of a hold-out set that cannot support a calibration."""
        check_numbering(y, targets, logits.argmax(axis=1), X.class_names if self.classes is None else None)
        if not needs_review():  # A comparison speaks once, and not of a fold.
            return
        used = slice(None) if weights.all() else weights > 0
        review = Review(logits[used], targets[used], weights[used], None if groups is None else groups[used])
        warn_of(review.too_few_rows(), review.at_chance(X.schema.provenance))
        has_no_errors = review.error_rate == 0
        if has_no_errors:
            warn(
                "The network makes no errors on the hold-out set, so its confidence cannot be measured, only "
                "bounded. Use more rows, and none that it was trained on."
            )
        warn_of(review.class_subset(), None if has_no_errors else review.seen_by_network())
        if self._learns_class_mix and getattr(self, "class_prior", None) is None:
            warn_of(review.class_mix())
        if review.n_absent:
            warn(
                f"The hold-out set lacks {review.n_absent:,} of the {logits.shape[1]:,} classes. On such rows "
                'scoring="neg_log_loss" gives NaN, so in a scikit-learn search use skprobe.metrics.scorer("nll").'
            )


def without_masked_labels(of_label: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights, with zero for each row whose label's logit is masked. No calibration can help such a row."""
    is_masked = (of_label == MASKED) & (weights > 0)
    if not is_masked.any():
        return weights
    cause = f"The label's own logit is -inf in {counted(is_masked.sum())}, first in row {is_masked.argmax()}"
    remedy = "If these are logs of probabilities that were rounded to 0, use Activations.from_probabilities."
    if not weights[~is_masked].any():
        raise ValueError(f"{cause}, and no others are left. Check that the labels match the columns. {remedy}")
    warn(f"{cause}. A masked class stays masked, so they are left out. {remedy}")
    return weights * ~is_masked


def _masked_torch(formula: Any, logits: Tensor, state: dict[str, Tensor]) -> Tensor:
    return formula(logits, state).clamp(min=MASKED / 2).masked_fill(logits == MASKED, MASKED)


def as_probabilities(log_proba: np.ndarray) -> np.ndarray:
    """In place. Rounding must not claim a certainty that no hold-out set can show."""
    limits = np.finfo(np.float64)
    return np.clip(np.exp(log_proba, out=log_proba), limits.tiny, 1 - limits.epsneg, out=log_proba)
