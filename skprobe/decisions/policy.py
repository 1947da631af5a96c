"""DecisionPolicy: a calibrator, with thresholds on its probabilities that come with statistical guarantees."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import class_names, last_step, steps_of, unfrozen
from skprobe.common.arrays import spread_over
from skprobe.common.state import State, StoredEstimator
from skprobe.decisions.acceptance import AcceptanceTest, Predictions, accepted
from skprobe.decisions.drift import DriftCheck, check_drift
from skprobe.decisions.fitting import columns_named, fit_calibrator, has_few_parameters, positive_columns
from skprobe.decisions.guarantees import FitRecord, cautions, find_shortfalls, guarantees
from skprobe.decisions.recall import flag_threshold, flagged
from skprobe.decisions.reference import as_activations, familiarity, fit_reference
from skprobe.decisions.rejection import Rejection, is_kept, plan_rejection
from skprobe.decisions.sets import SCORES, prediction_sets, set_thresholds
from skprobe.decisions.threshold_rows import (
    IndexableRows,
    PolicySplit,
    find_observations,
    indexable_rows,
    label_columns,
    labels_and_unknown,
    probabilities_and_overlap,
    refuse_calibration_rows,
    refuse_raw_inputs,
    split_rows,
    take_rows,
)
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS, refuse_unknown_class, warn_of_no_unknown_rows
from skprobe.messages import advice, check_choice, listing, option, warn
from skprobe.rows.validation import check_switch

if TYPE_CHECKING:
    from skprobe.decisions.served import ServedPolicy

# With threshold_share="auto", a calibrator of a few parameters gets this share of the rows, up to the next number.
# It needs fewer, but the tests are planned on the same rows.
_SMALL_CALIBRATOR_SHARE = 0.25
_SMALL_CALIBRATOR_ROWS = 1000
_MAX_PLANNING_ROWS = 5000
_FLAG_MARGIN = 1e-4  # This keeps rounding from making a row both flagged and accepted as negative.


class _Sample(NamedTuple):
    """Some hold-out rows, their calibrated probabilities, and the columns of their labels, with -1 for no class."""

    X: IndexableRows
    proba: np.ndarray
    targets: np.ndarray

    def take(self, rows: np.ndarray) -> _Sample:
        return _Sample(take_rows(self.X, rows), self.proba[rows], self.targets[rows])

    def known(self) -> _Sample:
        return self.take(np.flatnonzero(self.targets != NO_CLASS))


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

    Parameters
    ----------
    calibrator : calibrator, Pipeline that ends in one, FrozenEstimator of either, or None
        None stands for `ProbeScalingCalibrator()`. A frozen calibrator must have been fitted on other rows than
        those that the policy is fitted on.
    coverage : float between 0 and 1, optional
        `predict_set` contains the true class for at least this share of rows, on average over hold-out sets.
    max_error : float between 0 and 1, optional
        At most this share of the rows that `accept` passes are predicted wrongly.
    accept_classes : class or list of classes, optional
        Only predictions of these classes can be accepted, and `max_error` bounds the errors among them.
    min_recall : float between 0 and 1, optional
        `flag` is true for at least this share of the rows of the `positive` classes. With `max_error` too, a flagged
        row is never accepted as another class.
    positive : class or list of classes, optional
        The classes that `flag` must find. For the labels 0 and 1, or False and True, the default is the second.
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
    flag_threshold_ : float or None
        The lowest probability of the positive classes together at which a row is flagged.
    positive_columns_ : array of indices into `classes_`, or None
    rejection_ : dict or None
        The rule by which unfamiliar rows are never accepted, if rows of no class made one worth having.
        `guarantees_` says in words whether there is one.
    n_threshold_rows_ : int
        Repeated rows count once here.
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
    __metadata_request__fit = {"groups": True}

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
        labels, is_unknown = labels_and_unknown(data, y, self.unknown)
        if self.unknown is not None and not is_unknown.any():
            warn_of_no_unknown_rows(self.unknown)
        observations = find_observations(data, labels, groups)
        share = self.share_for_thresholds(data, labels, observations.n_clusters, is_unknown)
        split = split_rows(observations, is_unknown, share, self.random_state)
        fitting_proba = self._fit_calibrator(data, labels, groups, split)
        refuse_unknown_class(self.unknown, class_names(self.calibrator_))

        schema = as_activations(self.calibrator_, data).schema
        targets = np.where(is_unknown, NO_CLASS, label_columns(labels, schema, self.calibrator_, "calibrator"))
        samples = self._threshold_samples(data, targets, split)
        self.n_threshold_rows_ = len(samples[0].targets)
        self._fit_sets(samples)
        self._fit_flags(samples)
        test = self._fit_acceptance(samples, self._planning_sample(data, targets, split, fitting_proba))
        is_repeat = ~np.isin(observations.clusters[split.traffic], observations.clusters[split.thresholds])
        self.reference_ = fit_reference(self.calibrator_, *samples[-1], is_repeat)
        self.reference_["has_groups"] = observations.n_units < len(labels)

        self._copy_input_attributes()
        self.classes_ = self.calibrator_.classes_
        record = FitRecord(observations, schema if groups is None else None, targets, samples[0].targets, test)
        self.guarantees_ = guarantees(self, record)
        self.shortfalls_ = find_shortfalls(self, record)
        for message in [*cautions(self, record), *self.shortfalls_]:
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
        return self._accepted(X, self.predict_proba(X))

    def flag(self, X: Activations | ArrayLike) -> np.ndarray:
        """Return whether each row may be of a `positive` class, as booleans of shape (n_rows,)."""
        check_is_fitted(self)
        if self.flag_threshold_ is None:
            raise ValueError(
                "This policy has no rule for flagging rows, because it was fitted without a recall. Fit it with one, "
                f"such as {option('min_recall', 0.95)}."
            )
        return self._flagged(self.predict_proba(X))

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

    # The next five methods are meant for skprobe's own commands and served models.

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
        y, is_unknown = labels_and_unknown(X, y, self.unknown)
        observations = find_observations(X, y, groups)
        share = self.share_for_thresholds(X, y, observations.n_clusters, is_unknown)
        return split_rows(observations, is_unknown, share, self.random_state)

    def share_for_thresholds(self, X: IndexableRows, y: np.ndarray, n_clusters: int, is_unknown: np.ndarray) -> float:
        """Return the share of the rows to set aside for the thresholds."""
        all_but_a_few = 1 - min(_SMALL_CALIBRATOR_SHARE, _SMALL_CALIBRATOR_ROWS / n_clusters)
        if self._is_frozen:
            needs_planning = self.max_error is not None and is_unknown.any()
            return all_but_a_few if needs_planning else 1
        if self.threshold_share != "auto":
            return float(self.threshold_share)
        n_classes = len(np.unique(y[~is_unknown]))
        return all_but_a_few if has_few_parameters(self.calibrator, X, n_classes) else 0.5

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Return "accept", "flag", "prediction_set" and "familiarity", as far as this policy gives them.

        `proba` holds the calibrated probabilities of X. Its columns and the sets' are in the order of `classes_`.
        """
        outputs = {}
        if self.accept_thresholds_ is not None:
            outputs["accept"] = self._accepted(X, proba)
        if self.flag_threshold_ is not None:
            outputs["flag"] = self._flagged(proba)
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

    def _accepted(self, X: Activations | ArrayLike, proba: np.ndarray) -> np.ndarray:
        assert self.accept_thresholds_ is not None
        is_confident = accepted(proba, self.accept_thresholds_)
        if self.rejection_ is None:
            return is_confident
        return is_confident & is_kept(self.rejection_, as_activations(self.calibrator_, X))

    def _flagged(self, proba: np.ndarray) -> np.ndarray:
        assert self.positive_columns_ is not None
        assert self.flag_threshold_ is not None
        return flagged(proba, self.positive_columns_, self.flag_threshold_)

    def _fit_calibrator(
        self, X: IndexableRows, y: np.ndarray, groups: ArrayLike | None, split: PolicySplit
    ) -> np.ndarray | None:
        """Set `calibrator_`. Unless it is frozen, return the probabilities of the rows that it was fitted on."""
        if self._is_frozen:
            self.calibrator_ = unfrozen(self.calibrator)
            refuse_calibration_rows(last_step(self.calibrator_), X, y)
            return None
        if not len(split.fitting):
            # scikit-learn's estimator checks look for the words "1 sample".
            raise ValueError(
                "X has only 1 sample or group, or too few that are of a class, so it cannot be split between the "
                "calibrator and the thresholds. Use a few hundred."
            )
        self.calibrator_, proba = fit_calibrator(self.calibrator, X, y, groups, split.fitting)
        return proba

    def _planning_sample(
        self, X: IndexableRows, targets: np.ndarray, split: PolicySplit, fitting_proba: np.ndarray | None
    ) -> _Sample:
        """Return the rows that no threshold is set on. `fitting_proba` is for those that the calibrator has seen."""
        proba = np.empty((len(split.planning), len(self.calibrator_.classes_)))
        is_new = np.ones(len(split.planning), bool)
        if fitting_proba is not None:
            is_new = ~np.isin(split.planning, split.fitting)
            proba[~is_new] = fitting_proba
        if is_new.any():
            proba[is_new] = self.calibrator_.predict_proba(take_rows(X, split.planning[is_new]))
        chosen = spread_over(len(proba), _MAX_PLANNING_ROWS)
        rows = split.planning[chosen]
        return _Sample(take_rows(X, rows), proba[chosen], targets[rows])

    def _threshold_samples(self, X: IndexableRows, targets: np.ndarray, split: PolicySplit) -> list[_Sample]:
        """Return one unseen row of each input, and then the rows as they come. Each guarantee must hold on both."""
        rows = take_rows(X, split.traffic)
        distinct = split.traffic.searchsorted(split.thresholds)
        proba, is_trained_on = probabilities_and_overlap(self.calibrator_, rows, must_be_unseen=distinct)
        traffic = _Sample(rows, proba, targets[split.traffic])
        unseen = traffic.take(distinct[~is_trained_on[distinct]])
        if (unseen.targets == NO_CLASS).all():
            raise ValueError("No row that was set aside for the thresholds is of a class. Add rows of the classes.")
        return [unseen, traffic]

    def _fit_sets(self, samples: list[_Sample]) -> None:
        self.set_thresholds_: np.ndarray | None = None
        self.mean_set_size_: float | None = None
        if self.coverage is None:
            return
        of_each = [
            set_thresholds(known.proba, known.targets, self.coverage, by_class=self.by_class, score=self.set_score)
            for known in map(_Sample.known, samples)
        ]
        thresholds = np.max(of_each, axis=0)
        self.set_thresholds_ = thresholds
        self.mean_set_size_ = float(prediction_sets(samples[-1].proba, thresholds, self.set_score).sum(axis=1).mean())

    def _fit_flags(self, samples: list[_Sample]) -> None:
        self.positive_columns_: np.ndarray | None = None
        self.flag_threshold_: float | None = None
        self.flagged_share_: float | None = None
        if self.min_recall is None:
            return
        positive = positive_columns(self.calibrator_, self.positive)
        self.positive_columns_ = positive
        self.flag_threshold_ = min(
            flag_threshold(proba, targets, positive, self.min_recall, self.confidence, by_class=self.by_class)
            for _, proba, targets in samples
        )
        self.flagged_share_ = float(self._flagged(samples[-1].proba).mean())

    def _fit_acceptance(self, samples: list[_Sample], planning: _Sample) -> AcceptanceTest | None:
        """Plan the tests of `max_error` on the planning rows, run them on the samples, and return them."""
        self.rejection_: Rejection | None = None
        self.accept_thresholds_: np.ndarray | None = None
        self.accepted_share_: float | None = None
        if self.max_error is None:
            return None
        is_unknown = planning.targets == NO_CLASS
        if is_unknown.any():
            predictions = Predictions.of(planning.proba, planning.targets)
            activations = as_activations(self.calibrator_, planning.X)
            self.rejection_ = plan_rejection(activations, predictions, is_unknown, self.max_error)
        test = AcceptanceTest(
            samples=[self._kept_predictions(sample) for sample in samples],
            planning=self._kept_predictions(planning),
            rows_per_row=self.n_threshold_rows_ / max(len(planning.targets), 1),
            floors=self._acceptance_floors(),
            confidence=self.confidence,
            by_class=self.by_class,
        )
        self.accept_thresholds_ = test.thresholds(self.max_error)
        self.accepted_share_ = float(self._accepted(samples[-1].X, samples[-1].proba).mean())
        return test

    def _kept_predictions(self, sample: _Sample) -> Predictions:
        """Return the predictions for the rows that are not turned away as unfamiliar."""
        predictions = Predictions.of(sample.proba, sample.targets)
        if self.rejection_ is None:
            return predictions
        return predictions.take(is_kept(self.rejection_, as_activations(self.calibrator_, sample.X)))

    def _acceptance_floors(self) -> np.ndarray:
        """Return the probability that each class's threshold must exceed, or infinity if it is never accepted."""
        floors = np.zeros(len(self.calibrator_.classes_))
        if self.flag_threshold_ is not None:
            # Above this, another class leaves the positive ones too little probability for a flag.
            floors[:] = 1 - self.flag_threshold_ * (1 - _FLAG_MARGIN)
            floors[self.positive_columns_] = 0
        if self.accept_classes is not None:
            columns = columns_named(self.calibrator_, "accept_classes", self.accept_classes)
            floors[~np.isin(np.arange(len(floors)), columns)] = np.inf
        return floors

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
