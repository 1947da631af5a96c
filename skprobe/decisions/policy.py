"""DecisionPolicy: a calibrator, with thresholds on its probabilities that come with statistical guarantees."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import last_step, steps_of
from skprobe.common.state import State, StoredEstimator
from skprobe.decisions.drift import DriftCheck
from skprobe.decisions.fitting import task_of
from skprobe.decisions.label_rules import LabelRules
from skprobe.decisions.position_rules import PositionRules
from skprobe.decisions.reference import Reference, as_activations
from skprobe.decisions.rejection import Rejection
from skprobe.decisions.rules import ResponseRules, RowRules
from skprobe.decisions.sets import SCORES, prediction_sets
from skprobe.decisions.threshold_rows import (
    IndexableRows,
    PolicySplit,
    indexable_rows,
    refuse_raw_inputs,
)
from skprobe.labels.order import Label
from skprobe.messages import advice, check_choice, listing, option, warn
from skprobe.rows.both_sets import Train
from skprobe.rows.validation import check_switch, source_of
from skprobe.schema import Schema
from skprobe.tasks import Task

if TYPE_CHECKING:
    from torch import nn

_RULES: dict[Task, type[RowRules]] = {
    "classes": RowRules,
    "responses": ResponseRules,
    "tokens": PositionRules,
    "pixels": PositionRules,
    "multilabel": LabelRules,
}


def _add_flags_and_rejection(state: State) -> None:
    """Migrate a policy of version 0.2, which neither flags rows nor turns unfamiliar ones away."""
    if "calibrator_" not in state:
        return
    state.update(flag_threshold_=None, positive_columns_=None, flagged_share_=None, rejection_=None, shortfalls_=[])
    problems = {"set_thresholds_": "are in every prediction set", "accept_thresholds_": "are never accepted"}
    for name, problem in problems.items():
        if state[name] is not None and np.isinf(state[name]).any():
            classes = listing(state["classes_"][np.isinf(state[name])])
            state["shortfalls_"].append(f"The classes {classes} {problem}, because there were too few rows.")


class DecisionPolicy(ClassifierMixin, StoredEstimator):
    """A calibrated classifier that also says which predictions to accept and which rows to flag, and gives sets.

    Each guarantee holds while new rows come from the same distribution as the hold-out set, with the same class
    frequencies. It holds whether equal rows are copies or inputs that really recur. A group counts as one row, so the
    guarantee is then for a random row of a new group. `fit` takes no sample weights, because the guarantees count rows.

    For tokens, pixels and many labels, `coverage` and `min_recall` are means over inputs of the share in each input,
    and there is no `max_error`. Many labels have no `coverage` either. docs/guides/decisions.md has the details.

    Parameters
    ----------
    calibrator : calibrator, Pipeline that ends in one, FrozenEstimator of either, or None
        None stands for `ProbeScalingCalibrator()`, or for many labels `MultiLabelCalibrator()`. A frozen calibrator
        must have been fitted on other rows than those that the policy is fitted on.
    coverage : float between 0 and 1, optional
        `predict_set` contains the true class for at least this share of rows, on average over hold-out sets.
    max_error : float between 0 and 1, optional
        At most this share of the rows that `accept` passes are predicted wrongly.
    accept_classes : class or list of classes, optional
        Only predictions of these classes can be accepted, and `max_error` bounds the errors among them. For responses,
        the default is the class of the right ones.
    min_recall : float between 0 and 1, optional
        `flag` is true for at least this share of the rows of the `positive` classes. With `max_error` too, a flagged
        row is never accepted as another class.
    positive : class or list of classes, optional
        The classes that `flag` must find. For the labels 0 and 1, or False and True, the default is the second. For
        a tagger it is every entity, and a type such as "PER" stands for all its tags. For many labels it is all.
    unknown : label, optional
        The label of rows that are of none of the classes. The default is the one that extraction recorded. Such rows
        do not train the calibrator, are errors if they are accepted, and take no part in `coverage` or `min_recall`.
    confidence : float between 0 and 1
        `max_error` and `min_recall` each hold for at least this share of hold-out sets.
    by_class : bool
        Guarantee `coverage` within each true class, `max_error` within all predicted classes at once, and
        `min_recall` within all positive classes at once.
    set_score : "probability" or "adaptive"
        "probability" includes every class above some probability, which gives the smallest sets. "adaptive" includes
        classes from the most probable down until they reach some total. That gives hard rows larger sets, and never
        gives an empty one.
    threshold_share : "auto" or float between 0 and 1
        The share of the rows that is set aside to set the thresholds. In conformal prediction, these threshold rows
        are called the calibration set. "auto" leaves temperature scaling and other calibrators of a few parameters a
        quarter of the rows, up to 1,000, and leaves any other calibrator half. With a frozen calibrator, all rows are
        threshold rows, unless some are `unknown` and there is a `max_error`: then a quarter plan how to turn them away.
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
    flag_threshold_ : float, array of shape (n_labels,), or None
        The lowest probability of the positive classes together at which a row is flagged. For many labels, it is the
        lowest probability at which each label is flagged, and is infinite for a label that is not `positive`.
    positive_columns_ : array of indices into `classes_`, or None
    rejection_ : dict or None
        The rule by which unfamiliar rows are never accepted, if rows of no class made one worth having.
        `guarantees_` says in words whether there is one.
    n_threshold_rows_ : int
        Repeated rows count once here, and so do the rows of a group, a text or an image.
    mean_set_size_, accepted_share_, flagged_share_ : float or None
        These are measured on the threshold rows, with repeated rows as often as they come.
    guarantees_ : list of str
        The guarantees and the condition under which they hold, as sentences.
    shortfalls_ : list of str
        What `fit` warned of where a guarantee is met in a way that is of little use, such as by accepting nothing.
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

    `min_recall`: Wilks (1941), "Determination of sample sizes for setting tolerance limits".

    Means over inputs: Angelopoulos et al. (2022), "Conformal risk control", and Bates et al. (2021),
    "Distribution-free, risk-controlling prediction sets".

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
        "flag_threshold_",
        "positive_columns_",
        "flagged_share_",
        "rejection_",
        "shortfalls_",
    )
    migrations = (_add_flags_and_rejection,)
    __metadata_request__fit = {"groups": True, "train": True}

    # The rules of the task set these.
    calibrator_: BaseEstimator
    set_thresholds_: np.ndarray | None
    accept_thresholds_: np.ndarray | None
    flag_threshold_: float | np.ndarray | None
    positive_columns_: np.ndarray | None
    rejection_: Rejection | None
    n_threshold_rows_: int
    mean_set_size_: float | None
    accepted_share_: float | None
    flagged_share_: float | None
    guarantees_: list[str]
    shortfalls_: list[str]
    reference_: Reference

    def __init__(
        self,
        calibrator: BaseEstimator | None = None,
        *,
        coverage: float | None = None,
        max_error: float | None = None,
        accept_classes: Label | Sequence[Label] | None = None,
        min_recall: float | None = None,
        positive: Label | Sequence[Label] | None = None,
        unknown: Label | None = None,
        confidence: float = 0.9,
        by_class: bool = False,
        set_score: str = "probability",
        threshold_share: float | str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.calibrator = calibrator
        self.coverage = coverage
        self.max_error = max_error
        self.accept_classes = accept_classes
        self.min_recall = min_recall
        self.positive = positive
        self.unknown = unknown
        self.confidence = confidence
        self.by_class = by_class
        self.set_score = set_score
        self.threshold_share = threshold_share
        self.random_state = random_state

    def fit(
        self, X: Activations | ArrayLike, y: ArrayLike, groups: ArrayLike | None = None, train: Train | None = None
    ) -> Self:
        """Fit the calibrator on some of the hold-out rows, unless it is frozen, and set the thresholds on the others.

        Parameters
        ----------
        X : Activations, or logits of shape (n_rows, n_classes)
        y : array of shape (n_rows,)
            The labels, as indices of logit columns or as class names. For many labels, the shape is (n_rows, n_labels).
        groups : array of shape (n_rows,), optional
            A name for each row's group, such as its patient. The default is the groups that extraction recorded.
        train : (X, y), or the path of a cache, optional
            More rows for the calibrator's probes, as for `ProbeScalingCalibrator.fit`. Those that share a group with
            the threshold rows are left out.
        """
        self.__dict__.pop("classes_", None)  # If this fit fails, the policy must not look fitted.
        self.check_options()
        data = indexable_rows(X)
        messages = self.rules_for(_schema_of(data)).fit(data, y, groups, train)
        self._copy_input_attributes()
        self.classes_ = self.calibrator_.classes_
        for message in messages:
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
        return self.rules.accepted(X, self.predict_proba(X))

    def flag(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return whether each row may be of a `positive` class, as booleans of shape (n_rows,).

        For many labels, return whether each row may have each label, in the shape (n_rows, n_labels).
        """
        check_is_fitted(self)
        if self.flag_threshold_ is None:
            raise ValueError(
                "This policy has no rule for flagging rows, because it was fitted without a recall. Fit it with one, "
                f"such as {option('min_recall', 0.95)}."
            )
        return self.rules.flagged(self.predict_proba(X))

    def familiarity(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return a conformal p-value for each row, of shape (n_rows,), which is small for out-of-distribution inputs.

        On rows like the hold-out set's, the values are uniform between 0 and 1.
        """
        proba = self.predict_proba(X)
        return self.rules.familiarity(as_activations(self.calibrator_, X), proba)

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
        if not hasattr(X, "shape"):
            X = np.asarray(X)
        targets = None if y is None else self.rules.targets(as_activations(self.calibrator_, X), y)
        return self.rules.check(X, targets, groups)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    # The other public methods are meant for skprobe's own commands and served models.

    @property
    def rules(self) -> RowRules:
        """The rules of the task that the policy was fitted for."""
        task = task_of(self.calibrator_, self.reference_["schema"])
        return _RULES[task](self, task)

    def rules_for(self, schema: Schema | None) -> RowRules:
        """Return the rules for a fit on rows of this schema, or on a plain array. Refuse the options that they lack."""
        task = task_of(self.calibrator, schema)
        rules = _RULES[task](self, task)
        rules.check_options()
        return rules

    def check_options(self) -> None:
        """Refuse options that are out of range or of the wrong type."""
        for name in ("coverage", "max_error", "min_recall"):
            if getattr(self, name) is not None:
                _check_fraction(name, getattr(self, name))
        _check_fraction("confidence", self.confidence)
        if self.threshold_share != "auto":
            _check_fraction("threshold_share", self.threshold_share)
        check_switch("by_class", self.by_class)
        check_choice("set_score", self.set_score, SCORES)
        if self.calibrator is not None and not isinstance(last_step(self.calibrator), BaseCalibrator):
            raise TypeError(
                f"calibrator must be a calibrator, or a Pipeline that ends in one, not {self.calibrator!r}."
            )

    def split(self, X: IndexableRows, y: np.ndarray, groups: ArrayLike | None = None) -> PolicySplit:
        """Return the rows for the calibrator and the rows for the thresholds.

        With `threshold_share="auto"` they depend on the calibrator. A caller that chooses the calibrator on the fitting
        rows must therefore set `threshold_share` to the split's `share` before it fits the policy.
        """
        return self.rules_for(_schema_of(X)).split(X, y, groups)

    def share_for_thresholds(self, X: IndexableRows, y: np.ndarray, n_clusters: int, is_unknown: np.ndarray) -> float:
        """Return the share of the rows to set aside for the thresholds."""
        return self.rules_for(_schema_of(X)).share_for_thresholds(X, y, n_clusters, is_unknown)

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Return "accept", "flag", "prediction_set" and "familiarity", as far as this policy gives them.

        `proba` holds the calibrated probabilities of X. Its columns and the sets' are in the order of `classes_`.
        """
        return self.rules.decisions(X, proba)

    def served(self) -> nn.Module:
        """Return a torch module that computes the outputs of `decisions`, from logits of shape (n_rows, n_classes)."""
        return self.rules.served()

    def _check_ready_for(self, X: Activations | ArrayLike) -> None:
        check_is_fitted(self)
        refuse_raw_inputs(X)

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


def _schema_of(X: IndexableRows) -> Schema | None:
    source = source_of(X)
    return source.schema if isinstance(source, Activations) else None


def _check_fraction(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        spelled = advice(shell=option(name), python=name)
        raise ValueError(f"{spelled} must be a share above 0 and below 1 (5% is 0.05); got {value!r}.")
