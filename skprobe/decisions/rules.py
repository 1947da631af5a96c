"""How a policy sets and applies its thresholds where each row is one input with one label.

`DecisionPolicy` chooses its rules once, by the task. `mean_rules` has those for inputs with many rows or labels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, network_order, unfrozen, unknown_of
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.arrays import spread_over
from skprobe.decisions.acceptance import AcceptanceTest, Predictions, accepted
from skprobe.decisions.drift import CheckedPolicy, DriftCheck, check_rows
from skprobe.decisions.fitting import columns_named, fit_calibrator, has_few_parameters, positive_columns, training_rows
from skprobe.decisions.guarantees import FitRecord, cautions, find_shortfalls, guarantees
from skprobe.decisions.recall import flag_threshold, flagged
from skprobe.decisions.reference import as_activations, familiarity, fit_reference
from skprobe.decisions.rejection import is_kept, plan_rejection
from skprobe.decisions.sets import prediction_sets, set_thresholds
from skprobe.decisions.threshold_rows import (
    IndexableRows,
    Observations,
    PolicySplit,
    find_observations,
    label_columns,
    labels_and_unknown,
    probabilities_and_overlap,
    refuse_calibration_rows,
    split_rows,
    take_rows,
)
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS, refuse_unknown_class, unknown_rows, warn_of_no_unknown_rows
from skprobe.messages import warn
from skprobe.rows.both_sets import Train, TrainingRows
from skprobe.rows.validation import check_labels
from skprobe.tasks import Task

if TYPE_CHECKING:
    from torch import nn

# With threshold_share="auto", a calibrator of a few parameters gets this share of the rows, up to the next number.
# It needs fewer, but the tests are planned on the same rows.
_SMALL_CALIBRATOR_SHARE = 0.25
_SMALL_CALIBRATOR_ROWS = 1000
_MAX_PLANNING_ROWS = 5000
_FLAG_MARGIN = 1e-4  # This keeps rounding from making a row both flagged and accepted as negative.


class Policy(CheckedPolicy, Protocol):
    """What the rules read and set of a `DecisionPolicy`. That class documents them."""

    calibrator: BaseEstimator | None
    unknown: Label | None
    threshold_share: float | str
    random_state: int | np.random.RandomState | None
    mean_set_size_: float | None
    guarantees_: list[str]
    shortfalls_: list[str]


class LabelledRows(NamedTuple):
    """Some hold-out rows, their calibrated probabilities, and the columns of their labels, with -1 for no class."""

    X: IndexableRows
    proba: np.ndarray
    targets: np.ndarray

    def take(self, rows: np.ndarray) -> LabelledRows:
        """Return the rows at these indices."""
        return LabelledRows(take_rows(self.X, rows), self.proba[rows], self.targets[rows])

    def known(self) -> LabelledRows:
        """Return the rows that have a class."""
        return self.take(np.flatnonzero(self.targets != NO_CLASS))


class HoldOut(NamedTuple):
    """All the rows of a fit, once the calibrator has been fitted on its share of them."""

    X: IndexableRows
    targets: np.ndarray
    observations: Observations
    split: PolicySplit
    fitting_proba: np.ndarray | None  # The probabilities of the calibrator's own rows, unless it is frozen.
    are_groups_given: bool


@dataclass(frozen=True)
class RowRules:
    """The rules for independent rows, on which the other tasks' rules build. They keep no state outside the policy."""

    policy: Policy
    task: Task

    def check_options(self) -> None:
        """Refuse the policy's options that the task has no guarantee for."""

    def fit(self, X: IndexableRows, y: ArrayLike, groups: ArrayLike | None, train: Train | None = None) -> list[str]:
        """Set the policy's fitted attributes, and return what to warn of."""
        policy = self.policy
        labels, is_unknown = self._labels_and_unknown(X, y)
        if policy.unknown is not None and not is_unknown.any():
            warn_of_no_unknown_rows(policy.unknown)
        observations = self._observations(X, labels, groups)
        split = self._split(X, labels, is_unknown, observations)
        calibrator_groups = self._calibrator_groups(groups, observations)
        training = None
        if train is not None:
            calibrator_groups = observations.units
            training = training_rows(train, X, groups, observations.units, policy.unknown)
        fitting_proba = self._fit_calibrator(X, labels, calibrator_groups, split, training)
        refuse_unknown_class(policy.unknown, class_names(policy.calibrator_))
        targets = self._holdout_targets(X, labels, is_unknown)

        policy.set_thresholds_ = policy.mean_set_size_ = None
        policy.positive_columns_ = policy.flag_threshold_ = policy.flagged_share_ = None
        policy.rejection_ = policy.accept_thresholds_ = policy.accepted_share_ = None
        return self._fit_thresholds(HoldOut(X, targets, observations, split, fitting_proba, groups is not None))

    def split(self, X: IndexableRows, y: ArrayLike, groups: ArrayLike | None) -> PolicySplit:
        """Return the split that `fit` makes."""
        labels, is_unknown = self._labels_and_unknown(X, y)
        return self._split(X, labels, is_unknown, self._observations(X, labels, groups))

    def share_for_thresholds(self, X: IndexableRows, y: np.ndarray, n_clusters: int, is_unknown: np.ndarray) -> float:
        """Return the share of the rows to set aside for the thresholds."""
        all_but_a_few = 1 - min(_SMALL_CALIBRATOR_SHARE, _SMALL_CALIBRATOR_ROWS / n_clusters)
        if self._is_frozen:
            needs_planning = self.policy.max_error is not None and is_unknown.any()
            return all_but_a_few if needs_planning else 1
        if self.policy.threshold_share != "auto":
            return float(self.policy.threshold_share)
        n_classes = len(np.unique(y[~is_unknown]))
        return all_but_a_few if has_few_parameters(self.policy.calibrator, X, n_classes) else 0.5

    def acceptable_columns(self) -> np.ndarray | None:
        """Return the indices in `classes_` of the predictions that can be accepted, or None if all can."""
        if self.policy.accept_classes is None:
            return None
        return columns_named(self.policy.calibrator_, "accept_classes", self.policy.accept_classes)

    def accepted(self, X: Activations | ArrayLike, proba: np.ndarray) -> np.ndarray:
        """Return whether each row can be accepted without review, given the probabilities of X."""
        assert self.policy.accept_thresholds_ is not None
        is_confident = accepted(proba, self.policy.accept_thresholds_)
        if self.policy.rejection_ is None:
            return is_confident
        return is_confident & is_kept(self.policy.rejection_, as_activations(self.policy.calibrator_, X))

    def flagged(self, proba: np.ndarray) -> np.ndarray:
        """Return whether each row is flagged as a possible positive, given its probabilities."""
        assert self.policy.positive_columns_ is not None
        assert isinstance(self.policy.flag_threshold_, float)
        return flagged(proba, self.policy.positive_columns_, self.policy.flag_threshold_)

    def familiarity(self, X: Activations, proba: np.ndarray) -> np.ndarray:
        """Return each row's conformal p-value against the hold-out rows, given the probabilities of X."""
        return familiarity(self.policy.reference_, X, proba)

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Return each of the policy's decisions by its name, given the probabilities of X."""
        outputs = self._threshold_decisions(X, proba)
        activations = as_activations(self.policy.calibrator_, X)
        if self.policy.reference_["scorer"]["blocks"] and not activations.block_names:
            warn(
                "There is no familiarity for these rows, because the policy computes it from hidden layers and they "
                "have only logits. To get it, extract the rows to a cache, as the hold-out set was extracted."
            )
        else:
            outputs["familiarity"] = self.familiarity(activations, proba)
        return outputs

    def served(self) -> nn.Module:
        """Return the torch module that makes the policy's decisions in a served model."""
        from skprobe.decisions.served import ServedPolicy  # Imported here, so that work on logits never loads torch.

        return ServedPolicy(self.policy)

    def targets(self, X: Activations, y: ArrayLike) -> np.ndarray:
        """Return the index in `classes_` of each new row's label, which is -1 for a row of no class."""
        labels = check_labels(y, len(X))
        has_class = ~unknown_rows(labels, X.schema, unknown_of(self.policy))
        targets = np.full(len(labels), NO_CLASS)
        if has_class.any():
            targets[has_class] = label_columns(labels[has_class], X.schema, self.policy.calibrator_, "policy")
        return targets

    def targets_of_file(self, columns: np.ndarray) -> np.ndarray:
        """Return `targets` for the labels of a cache or a score file, which are the network's columns."""
        return np.where(columns < 0, columns, network_order(self.policy)[columns])

    def check(self, X: IndexableRows, targets: np.ndarray | None, groups: ArrayLike | None = None) -> DriftCheck:
        """Return the tests of drift on new rows, and those of the guarantees if there are `targets`."""
        return check_rows(self.policy, X, targets, groups, self.task)

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.policy.calibrator, FrozenEstimator)

    def _template(self) -> BaseEstimator:
        """Return the unfitted calibrator."""
        return ProbeScalingCalibrator() if self.policy.calibrator is None else self.policy.calibrator

    def _labels_and_unknown(self, X: IndexableRows, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the checked labels, and whether each row is of no class."""
        return labels_and_unknown(X, y, self.policy.unknown)

    def _observations(self, X: IndexableRows, labels: np.ndarray, groups: ArrayLike | None) -> Observations:
        """Return which rows share a group, and which repeat each other."""
        return find_observations(X, labels, groups)

    def _calibrator_groups(self, groups: ArrayLike | None, observations: Observations) -> ArrayLike | None:
        """Return the groups that the calibrator must be told of. It finds those that extraction recorded itself."""
        return groups

    def _split(
        self, X: IndexableRows, labels: np.ndarray, is_unknown: np.ndarray, observations: Observations
    ) -> PolicySplit:
        """Return which rows fit the calibrator, and which set the thresholds."""
        share = self.share_for_thresholds(X, labels, observations.n_clusters, is_unknown)
        return split_rows(observations, is_unknown, share, self.policy.random_state)

    def _holdout_targets(self, X: IndexableRows, labels: np.ndarray, is_unknown: np.ndarray) -> np.ndarray:
        """Return the index in `classes_` of each hold-out row's label, which is -1 for a row of no class."""
        calibrator = self.policy.calibrator_
        schema = as_activations(calibrator, X).schema
        return np.where(is_unknown, NO_CLASS, label_columns(labels, schema, calibrator, "calibrator"))

    def _fit_thresholds(self, holdout: HoldOut) -> list[str]:
        """Set the thresholds, the reference and the sentences that state the guarantees. Return what to warn of."""
        policy = self.policy
        X, targets, observations, split, fitting_proba, are_groups_given = holdout
        samples = self._threshold_samples(X, targets, split)
        policy.n_threshold_rows_ = len(samples[0].targets)
        self._fit_sets(samples)
        self._fit_flags(samples)
        test = self._fit_acceptance(samples, self._planning_sample(X, targets, split, fitting_proba))
        self._fit_reference(samples[-1], holdout)

        schema = None if are_groups_given else as_activations(policy.calibrator_, X).schema
        record = FitRecord(observations, schema, targets, samples[0].targets, test, self.task)
        policy.guarantees_ = guarantees(policy, record)
        policy.shortfalls_ = find_shortfalls(policy, record)
        return [*cautions(policy, record), *policy.shortfalls_]

    def _fit_reference(self, traffic: LabelledRows, holdout: HoldOut) -> None:
        """Set `reference_` from the rows of `holdout.split.traffic`."""
        clusters = holdout.observations.clusters
        is_repeat = ~np.isin(clusters[holdout.split.traffic], clusters[holdout.split.thresholds])
        self.policy.reference_ = fit_reference(self.policy.calibrator_, *traffic, is_repeat)
        self.policy.reference_["has_groups"] = holdout.observations.n_units < len(clusters)

    def _threshold_decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Return the decisions that the policy has thresholds for."""
        outputs = {}
        if self.policy.accept_thresholds_ is not None:
            outputs["accept"] = self.accepted(X, proba)
        if self.policy.flag_threshold_ is not None:
            outputs["flag"] = self.flagged(proba)
        if self.policy.set_thresholds_ is not None:
            outputs["prediction_set"] = prediction_sets(proba, self.policy.set_thresholds_, self.policy.set_score)
        return outputs

    def _fit_calibrator(
        self, X: IndexableRows, y: np.ndarray, groups: ArrayLike | None, split: PolicySplit, train: TrainingRows | None
    ) -> np.ndarray | None:
        """Set `calibrator_`. Unless it is frozen, return the probabilities of the rows that it was fitted on."""
        if self._is_frozen:
            if train is not None:
                raise ValueError("The calibrator is frozen, so it cannot learn from train=. Leave that out.")
            self.policy.calibrator_ = unfrozen(self.policy.calibrator)
            refuse_calibration_rows(last_step(self.policy.calibrator_), X, y)
            return None
        if not len(split.fitting):
            # scikit-learn's estimator checks look for the words "1 sample".
            raise ValueError(
                "X has only 1 sample or group, or too few that are of a class, so it cannot be split between the "
                "calibrator and the thresholds. Use a few hundred."
            )
        self.policy.calibrator_, proba = fit_calibrator(self._template(), X, y, groups, split.fitting, train)
        return proba

    def _planning_sample(
        self, X: IndexableRows, targets: np.ndarray, split: PolicySplit, fitting_proba: np.ndarray | None
    ) -> LabelledRows:
        """Return the rows that no threshold is set on. `fitting_proba` is for those that the calibrator has seen."""
        proba = np.empty((len(split.planning), len(self.policy.calibrator_.classes_)))
        is_new = np.ones(len(split.planning), bool)
        if fitting_proba is not None:
            is_new = ~np.isin(split.planning, split.fitting)
            proba[~is_new] = fitting_proba
        if is_new.any():
            proba[is_new] = self.policy.calibrator_.predict_proba(take_rows(X, split.planning[is_new]))
        chosen = spread_over(len(proba), _MAX_PLANNING_ROWS)
        rows = split.planning[chosen]
        return LabelledRows(take_rows(X, rows), proba[chosen], targets[rows])

    def _threshold_samples(self, X: IndexableRows, targets: np.ndarray, split: PolicySplit) -> list[LabelledRows]:
        """Return one unseen row of each input, and then the rows as they come. Each guarantee must hold on both."""
        rows = take_rows(X, split.traffic)
        distinct = split.traffic.searchsorted(split.thresholds)
        proba, is_trained_on = probabilities_and_overlap(self.policy.calibrator_, rows, must_be_unseen=distinct)
        traffic = LabelledRows(rows, proba, targets[split.traffic])
        unseen = traffic.take(distinct[~is_trained_on[distinct]])
        if (unseen.targets == NO_CLASS).all():
            raise ValueError("No row that was set aside for the thresholds is of a class. Add rows of the classes.")
        return [unseen, traffic]

    def _fit_sets(self, samples: list[LabelledRows]) -> None:
        """Set the thresholds of the prediction sets, if the policy has a `coverage`."""
        policy = self.policy
        if policy.coverage is None:
            return
        of_each = [
            set_thresholds(proba, targets, policy.coverage, by_class=policy.by_class, score=policy.set_score)
            for _, proba, targets in map(LabelledRows.known, samples)
        ]
        thresholds = np.max(of_each, axis=0)
        policy.set_thresholds_ = thresholds
        sets = prediction_sets(samples[-1].proba, thresholds, policy.set_score)
        policy.mean_set_size_ = float(sets.sum(axis=1).mean())

    def _fit_flags(self, samples: list[LabelledRows]) -> None:
        """Set the threshold of the flags, if the policy has a `min_recall`."""
        policy = self.policy
        if policy.min_recall is None:
            return
        positive = positive_columns(policy.calibrator_, policy.positive)
        policy.positive_columns_ = positive
        policy.flag_threshold_ = min(
            flag_threshold(proba, targets, positive, policy.min_recall, policy.confidence, by_class=policy.by_class)
            for _, proba, targets in samples
        )
        policy.flagged_share_ = float(self.flagged(samples[-1].proba).mean())

    def _fit_acceptance(self, samples: list[LabelledRows], planning: LabelledRows) -> AcceptanceTest | None:
        """Plan the tests of `max_error` on the planning rows, run them on the samples, and return them."""
        policy = self.policy
        if policy.max_error is None:
            return None
        is_unknown = planning.targets == NO_CLASS
        if is_unknown.any():
            predictions = Predictions.of(planning.proba, planning.targets)
            activations = as_activations(policy.calibrator_, planning.X)
            policy.rejection_ = plan_rejection(activations, predictions, is_unknown, policy.max_error)
        test = AcceptanceTest(
            samples=[self._kept_predictions(sample) for sample in samples],
            planning=self._kept_predictions(planning),
            rows_per_row=policy.n_threshold_rows_ / max(len(planning.targets), 1),
            floors=self._acceptance_floors(),
            confidence=policy.confidence,
            by_class=policy.by_class,
        )
        policy.accept_thresholds_ = test.thresholds(policy.max_error)
        policy.accepted_share_ = float(self.accepted(samples[-1].X, samples[-1].proba).mean())
        return test

    def _kept_predictions(self, sample: LabelledRows) -> Predictions:
        """Return the predictions for the rows that are not turned away as unfamiliar."""
        predictions = Predictions.of(sample.proba, sample.targets)
        if self.policy.rejection_ is None:
            return predictions
        return predictions.take(is_kept(self.policy.rejection_, as_activations(self.policy.calibrator_, sample.X)))

    def _acceptance_floors(self) -> np.ndarray:
        """Return the probability that each class's threshold must exceed, or infinity if it is never accepted."""
        policy = self.policy
        floors = np.zeros(len(policy.calibrator_.classes_))
        if policy.flag_threshold_ is not None:
            # Above this, another class leaves the positive ones too little probability for a flag.
            floors[:] = 1 - policy.flag_threshold_ * (1 - _FLAG_MARGIN)
            floors[policy.positive_columns_] = 0
        columns = self.acceptable_columns()
        if columns is not None:
            floors[~np.isin(np.arange(len(floors)), columns)] = np.inf
        return floors


class ResponseRules(RowRules):
    """The rules for responses. Only a response that is predicted to be right is of any use without review."""

    def acceptable_columns(self) -> np.ndarray | None:
        if self.policy.accept_classes is None:
            return network_order(self.policy.calibrator_)[[1]]
        return super().acceptable_columns()
