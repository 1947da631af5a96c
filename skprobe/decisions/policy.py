"""DecisionPolicy: a calibrator, with thresholds on its probabilities that come with statistical guarantees."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import last_step, steps_of, unfrozen
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.arrays import as_numpy
from skprobe.common.state import StoredEstimator
from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.drift import DriftCheck, check_drift
from skprobe.decisions.guarantees import guarantees, shortfalls
from skprobe.decisions.reference import as_activations, familiarity, fit_reference
from skprobe.decisions.sets import SCORES, prediction_sets, set_thresholds
from skprobe.decisions.threshold_rows import (
    IndexableRows,
    PolicySplit,
    indexable_rows,
    label_columns,
    refuse_calibration_rows,
    refuse_raw_inputs,
    split_rows,
    take_rows,
    unseen_probabilities,
)
from skprobe.labels.headers import header_of
from skprobe.messages import advice, check_choice, option, warn
from skprobe.rows.validation import check_labels, check_switch, source_of

if TYPE_CHECKING:
    from skprobe.decisions.served import ServedPolicy


class DecisionPolicy(ClassifierMixin, StoredEstimator):
    """A calibrated classifier that also gives conformal prediction sets, and says which predictions to accept.

    Each guarantee holds while new rows come from the same distribution as the hold-out set, with the same class
    frequencies. A group, or a row with its copies, counts as one row, so the guarantee is then for a random row of a
    new group. `fit` takes no sample weights, because the guarantees count rows.

    Parameters
    ----------
    calibrator : calibrator, Pipeline that ends in one, FrozenEstimator of either, or None
        None stands for `ProbeScalingCalibrator()`. A frozen calibrator must have been fitted on other rows than
        those that the policy is fitted on.
    coverage : float between 0 and 1, optional
        `predict_set` contains the true class for at least this share of rows, on average over hold-out sets.
    max_error : float between 0 and 1, optional
        At most this share of the rows that `accept` passes are predicted wrongly.
    confidence : float between 0 and 1
        The bound `max_error` holds for at least this share of hold-out sets.
    by_class : bool
        Guarantee `coverage` within each true class, and `max_error` within all predicted classes at once.
    set_score : "probability" or "adaptive"
        "probability" includes every class above some probability, which gives the smallest sets. "adaptive" includes
        classes from the most probable down until they reach some total. That gives hard rows larger sets, and never
        gives an empty one.
    threshold_share : float between 0 and 1
        The share of the rows that is set aside to set the thresholds. In conformal prediction, these threshold rows
        are called the calibration set. With a frozen calibrator, all rows are threshold rows.
    random_state : int, RandomState or None
        Decides which rows are set aside.

    Attributes
    ----------
    calibrator_ : calibrator or Pipeline
        The fitted calibrator, which never saw the threshold rows.
    set_thresholds_ : array of shape (n_classes,), or None
        The highest nonconformity score at which each class is in a set. It is infinite where rows were too few.
    accept_thresholds_ : array of shape (n_classes,), or None
        The lowest probability at which each predicted class is accepted. It is infinite where none is accepted.
    n_threshold_rows_ : int
    mean_set_size_, accepted_share_ : float or None
        Both are measured on the threshold rows.
    guarantees_ : list of str
        The guarantees and the condition under which they hold, as sentences.
    reference_ : dict
        What `familiarity` and `check` compare new rows with: a few numbers for each of up to 5,000 threshold rows.
    classes_ : array of shape (n_classes,)

    References
    ----------
    Sets by probability: Sadinle et al. (2019), "Least ambiguous set-valued classifiers with bounded error levels".
    https://arxiv.org/abs/1609.00451

    Adaptive sets: Romano et al. (2020), "Classification with valid and adaptive coverage".
    https://arxiv.org/abs/2006.02544

    `max_error`: Angelopoulos et al. (2021), "Learn then Test". https://arxiv.org/abs/2110.01052

    `familiarity`: Bates et al. (2023), "Testing for outliers with conformal p-values".
    https://arxiv.org/abs/2104.08279

    The class frequencies in `check`: Saerens et al. (2002), "Adjusting the outputs of a classifier to new a priori
    probabilities". https://doi.org/10.1162/089976602753284446
    """

    stored = (
        "calibrator_",
        "set_thresholds_",
        "accept_thresholds_",
        "n_threshold_rows_",
        "mean_set_size_",
        "accepted_share_",
        "guarantees_",
        "reference_",
    )
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        calibrator: BaseEstimator | None = None,
        *,
        coverage: float | None = None,
        max_error: float | None = None,
        confidence: float = 0.9,
        by_class: bool = False,
        set_score: str = "probability",
        threshold_share: float = 0.5,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.calibrator = calibrator
        self.coverage = coverage
        self.max_error = max_error
        self.confidence = confidence
        self.by_class = by_class
        self.set_score = set_score
        self.threshold_share = threshold_share
        self.random_state = random_state

    def fit(self, X: Activations | ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the calibrator on some of the hold-out rows, unless it is frozen, and set the thresholds on the others.

        Parameters
        ----------
        X : Activations, or logits of shape (n_rows, n_classes)
        y : array of shape (n_rows,)
            The labels, as indices of logit columns or as class names.
        groups : array of shape (n_rows,), optional
            A name for each row's group, such as its patient. The default is the groups that extraction recorded.
        """
        self.__dict__.pop("classes_", None)  # If this fit fails, the policy must not look fitted.
        self.check_options()
        data = indexable_rows(X)
        labels = check_labels(y, len(data))
        split = self.split(data, labels, groups)
        if self._is_frozen:
            self.calibrator_ = unfrozen(self.calibrator)
            refuse_calibration_rows(last_step(self.calibrator_), data, labels)
        else:
            self.calibrator_ = self._fit_calibrator(data, labels, groups, split.fitting)

        targets = label_columns(labels, self.calibrator_.classes_, "calibrator")
        unseen, proba = unseen_probabilities(self.calibrator_, take_rows(data, split.thresholds))
        rows = split.thresholds[unseen]
        self._fit_thresholds(proba, targets[rows])
        self.reference_ = fit_reference(self.calibrator_, take_rows(data, rows), proba, targets[rows])

        self._copy_input_attributes()
        self.classes_ = self.calibrator_.classes_
        self.guarantees_ = guarantees(self)
        for message in shortfalls(self):
            warn(message)
        self._warn_of_class_prior()
        return self

    def predict(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return the calibrator's most probable label for each row, whether or not the row is accepted."""
        self._check_ready_for(X)
        return self.calibrator_.predict(X)

    def predict_proba(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return the calibrator's probabilities, of shape (n_rows, n_classes), in the order of `classes_`."""
        self._check_ready_for(X)
        return self.calibrator_.predict_proba(X)

    def predict_log_proba(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return the calibrator's log-probabilities, of shape (n_rows, n_classes), in the order of `classes_`."""
        self._check_ready_for(X)
        return self.calibrator_.predict_log_proba(X)

    def predict_set(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return each row's prediction set, as booleans of shape (n_rows, n_classes) in the order of `classes_`."""
        check_is_fitted(self)
        if self.set_thresholds_ is None:
            raise ValueError(
                "This policy has no prediction sets, because it was fitted without a coverage. Fit it with one, such "
                f"as {option('coverage', 0.95)}."
            )
        return prediction_sets(self.predict_proba(X), self.set_thresholds_, self.set_score)

    def accept(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return whether each row's prediction can be used without review, as booleans of shape (n_rows,)."""
        check_is_fitted(self)
        if self.accept_thresholds_ is None:
            raise ValueError(
                "This policy has no rule for accepting rows, because it was fitted without a bound on the error rate. "
                f"Fit it with one, such as {option('max_error', 0.01)}."
            )
        return accepted(self.predict_proba(X), self.accept_thresholds_)

    def familiarity(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return a conformal p-value for each row, of shape (n_rows,), which is small for out-of-distribution inputs.

        On rows like the hold-out set's, the values are uniform between 0 and 1.
        """
        proba = self.predict_proba(X)
        return familiarity(self.reference_, as_activations(self.calibrator_, X), proba)

    def check(
        self, X: Activations | ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> DriftCheck:
        """Test whether new rows have drifted from the hold-out set. With labels, also test the guarantees.

        The arguments are those of `fit`, except that y is optional.

        Returns
        -------
        DriftCheck
        """
        self._check_ready_for(X)
        return check_drift(self, X, y, groups)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    # The next four methods are meant for skprobe's own commands and served models.

    def check_options(self) -> None:
        """Refuse options that are out of range or of the wrong type."""
        if self.coverage is not None:
            _check_fraction("coverage", self.coverage)
        if self.max_error is not None:
            _check_fraction("max_error", self.max_error)
        _check_fraction("confidence", self.confidence)
        _check_fraction("threshold_share", self.threshold_share)
        check_switch("by_class", self.by_class)
        check_choice("set_score", self.set_score, SCORES)
        if self.calibrator is not None and not isinstance(last_step(self.calibrator), BaseCalibrator):
            raise TypeError(
                f"calibrator must be a calibrator, or a Pipeline that ends in one, not {self.calibrator!r}."
            )

    def split(self, X: IndexableRows, y: np.ndarray, groups: ArrayLike | None = None) -> PolicySplit:
        """Return the rows for the calibrator and the rows for the thresholds, which are the same for every method."""
        threshold_share = 1 if self._is_frozen else self.threshold_share
        return split_rows(X, y, groups, threshold_share, self.random_state)

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Return "accept", "prediction_set" and "familiarity", as far as this policy gives them.

        `proba` holds the calibrated probabilities of X. Its columns and the sets' are in the order of `classes_`.
        """
        outputs = {}
        if self.accept_thresholds_ is not None:
            outputs["accept"] = accepted(proba, self.accept_thresholds_)
        if self.set_thresholds_ is not None:
            outputs["prediction_set"] = prediction_sets(proba, self.set_thresholds_, self.set_score)
        activations = as_activations(self.calibrator_, X)
        if self.reference_["scorer"]["blocks"] and not activations.block_names:
            warn(
                "There is no familiarity for these rows, because the policy computes it from hidden layers and they "
                "have only logits. To get it, extract the rows to a cache, as the hold-out set was extracted."
            )
        else:
            outputs["familiarity"] = familiarity(self.reference_, activations, proba)
        return outputs

    def served(self) -> ServedPolicy:
        """Return a torch module that computes the same outputs as `decisions`."""
        from skprobe.decisions.served import ServedPolicy  # Imported here, so that work on logits never loads torch.

        return ServedPolicy(self)

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.calibrator, FrozenEstimator)

    def _check_ready_for(self, X: Activations | ArrayLike) -> None:
        check_is_fitted(self)
        refuse_raw_inputs(X)

    def _fit_calibrator(
        self, X: IndexableRows, y: np.ndarray, groups: ArrayLike | None, rows: np.ndarray
    ) -> BaseEstimator:
        """Return a copy of the calibrator that is fitted on `rows`."""
        if not len(rows):
            # scikit-learn's estimator checks look for the words "1 sample".
            raise ValueError(
                "X has only 1 sample or group, so it cannot be split between the calibrator and the thresholds. "
                "Use a few hundred."
            )
        calibrator = ProbeScalingCalibrator() if self.calibrator is None else clone(self.calibrator)
        lacks_a_class = len(np.unique(y[rows])) < len(np.unique(y))
        fit_options = {}
        for prefix, step in _unfrozen_steps(calibrator).items():
            if lacks_a_class:
                _set_all_classes(step, X, y)
            if groups is not None and has_fit_parameter(step, "groups"):
                fit_options[f"{prefix}groups"] = as_numpy(groups)[rows]
        return calibrator.fit(take_rows(X, rows), y[rows], **fit_options)

    def _fit_thresholds(self, proba: np.ndarray, targets: np.ndarray) -> None:
        """Set the thresholds from the threshold rows' probabilities, and measure what they give on those rows."""
        self.n_threshold_rows_ = len(targets)
        self.set_thresholds_: np.ndarray | None = None
        self.accept_thresholds_: np.ndarray | None = None
        self.mean_set_size_: float | None = None
        self.accepted_share_: float | None = None
        if self.coverage is not None:
            self.set_thresholds_ = set_thresholds(
                proba, targets, self.coverage, by_class=self.by_class, score=self.set_score
            )
            sets = prediction_sets(proba, self.set_thresholds_, self.set_score)
            self.mean_set_size_ = float(sets.sum(axis=1).mean())
        if self.max_error is not None:
            self.accept_thresholds_ = acceptance_thresholds(
                proba, targets, self.max_error, self.confidence, by_class=self.by_class
            )
            self.accepted_share_ = float(accepted(proba, self.accept_thresholds_).mean())

    def _copy_input_attributes(self) -> None:
        """Take scikit-learn's attributes that describe the input from the calibrator's first step."""
        first_step = steps_of(self.calibrator_)[0]
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(first_step, name):
                setattr(self, name, getattr(first_step, name))

    def _warn_of_class_prior(self) -> None:
        """Warn if the calibrator is fitted for other class frequencies than those that a guarantee is for."""
        if getattr(last_step(self.calibrator_), "class_prior", None) is None:
            return
        has_overall_coverage = self.coverage is not None and not self.by_class
        if self.max_error is not None or has_overall_coverage:
            warn(
                f"{option('class_prior')} changes the probabilities, but the guarantees still assume the hold-out "
                "set's own class frequencies, and fewer rows may be accepted, or none. At other frequencies, only "
                f"coverage with {option('by_class', True)} holds. Use a hold-out set that has the frequencies that "
                "you expect."
            )


def _check_fraction(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        spelled = advice(shell=option(name), python=name)
        raise ValueError(f"{spelled} must be a share above 0 and below 1 (5% is 0.05); got {value!r}.")


def _unfrozen_steps(calibrator: BaseEstimator) -> dict[str, BaseEstimator]:
    """Return the steps that a fit changes, each under the prefix that routes an argument of `fit` to it."""
    if not isinstance(calibrator, Pipeline):
        return {"": calibrator}
    return {
        f"{name}__": step
        for name, step in calibrator.steps
        if hasattr(step, "fit") and not isinstance(step, FrozenEstimator)
    }


def _set_all_classes(step: BaseEstimator, X: IndexableRows, y: np.ndarray) -> None:
    """Set the step's option `classes` from all the labels, because the rows that it will be fitted on lack some.

    A step that has no such option, or whose option the user has set, is left alone.
    """
    options = step.get_params()
    if "classes" not in options or options["classes"] is not None:
        return
    source = source_of(X)
    if header_of(X) is not None and isinstance(step, BaseCalibrator) and not isinstance(step, ProbeScalingCalibrator):
        source = Activations(logits=X)
    if isinstance(source, Activations):
        classes, _ = source.schema.resolve_classes(y)
        step.set_params(classes=classes)
        return
    has_label_for_each_column = len(np.unique(y)) == max(X.shape[1], 2)  # One logit stands for two classes.
    if isinstance(step, ProbeScalingCalibrator) or has_label_for_each_column:
        step.set_params(classes=np.unique(y))
