"""A policy's rules for tokens and pixels, where each input has a row for each of its labelled positions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names
from skprobe.decisions.class_frequencies import class_shares
from skprobe.decisions.drift import DriftCheck, compare_with_reference
from skprobe.decisions.fitting import entity_tags, positive_columns
from skprobe.decisions.guarantees import named, percent
from skprobe.decisions.mean_rules import GroupedRows, MeanRules, Promise, copied_groups
from skprobe.decisions.recall import with_slack
from skprobe.decisions.reference import ClassShares
from skprobe.decisions.risk import Items, confident_threshold, conformal_threshold
from skprobe.decisions.rules import HoldOut
from skprobe.decisions.sets import prediction_sets, rows_for_coverage, set_scores
from skprobe.decisions.threshold_rows import IndexableRows, Observations
from skprobe.labels.entities import are_entity_tags
from skprobe.labels.unknown import NO_CLASS
from skprobe.messages import counted
from skprobe.rows.folds import find_clusters
from skprobe.rows.traits import row_traits
from skprobe.rows.validation import check_groups, source_of

if TYPE_CHECKING:
    from torch import nn


class PositionRules(MeanRules):
    """Coverage is about every labelled position of an input, and recall about its positive ones.

    For pixels, familiarity is not among the decisions, because it would enlarge every wide block that it reads.
    """

    refused_options = ("max_error", "accept_classes")
    remedy = "Only the coverage and the recall have guarantees, which are means over inputs."

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]:
        if row_traits(self.task).has_coarse_blocks:
            return self._threshold_decisions(X, proba)
        return super().decisions(X, proba)

    def served(self) -> nn.Module:
        from skprobe.decisions.served import ServedPolicy  # Imported here, so that work on logits never loads torch.

        served = ServedPolicy(self.policy)
        if row_traits(self.task).has_coarse_blocks:
            served.drop_familiarity()
        return served

    def _inputs_and_groups(self, X: Activations, groups: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        ids, inputs = np.unique(X.row_ids, return_inverse=True)
        numbers = check_groups(groups, X)
        if len(ids) < len(X) or X.positions is not None:
            # Groups that share an input are joined, so that no input is split.
            return inputs, find_clusters(inputs, numbers)
        if numbers is None:
            traits = row_traits(self.task)
            raise ValueError(
                f"These {traits.rows} do not say which {traits.input} each is from, and the guarantees are means over "
                f"{traits.input}s. Give each {traits.row} its {traits.input} as its group, or use extracted rows."
            )
        return numbers, numbers  # The groups are all that these rows say of their inputs.

    def _observations(self, X: IndexableRows, labels: np.ndarray, groups: ArrayLike | None) -> Observations:
        """Return the groups. They are merged only if all their rows are equal, since a word may recur anywhere."""
        source = source_of(X)
        if not isinstance(source, Activations):
            source = Activations(logits=source)
        _, units = self._inputs_and_groups(source, groups)
        return Observations(units, copied_groups(source, units)[units], has_groups=True)

    def _calibrator_groups(self, groups: ArrayLike | None, observations: Observations) -> ArrayLike | None:
        return observations.units

    def _set_thresholds(self, samples: list[GroupedRows], holdout: HoldOut) -> None:
        if self.policy.coverage is not None:
            self._set_coverage_thresholds(samples, self.policy.coverage)
        if self.policy.min_recall is not None:
            self._set_recall_threshold(samples, self.policy.min_recall)

    def _set_coverage_thresholds(self, samples: list[GroupedRows], coverage: float) -> None:
        """Set the thresholds of the prediction sets, so that the coverage holds on each of the samples."""
        policy = self.policy
        proba = samples[-1].proba
        limits = []
        for sample in samples:
            bounded = self._bounded_together(self._labelled(sample))
            limits.append([conformal_threshold(items, 1 - coverage) for items in bounded])
        # The items' scores are minus the nonconformity scores, so the sign is changed back.
        thresholds = np.full(proba.shape[1], -np.min(limits, axis=0))
        policy.set_thresholds_ = thresholds
        sets = prediction_sets(proba, thresholds, policy.set_score)
        policy.mean_set_size_ = float(sets.sum(axis=1).mean())

    def _set_recall_threshold(self, samples: list[GroupedRows], min_recall: float) -> None:
        """Set the threshold of the flags, so that the recall holds on each of the samples."""
        policy = self.policy
        columns = self._positive_columns()
        policy.positive_columns_ = columns
        level = (1 - policy.confidence) / self._n_recall_bounds
        positives = [self._positives(sample) for sample in samples]
        if policy.by_class:
            positives = [items.of_class(column) for items in positives for column in columns]
        limits = [confident_threshold(items, 1 - min_recall, level) for items in positives]
        policy.flag_threshold_ = with_slack(min(limits))
        policy.flagged_share_ = float(self.flagged(samples[-1].proba).mean())

    def _positive_columns(self) -> np.ndarray:
        """Return the columns of the classes to flag. For a tagger, an entity type stands for all its tags."""
        positive = self.policy.positive
        names = class_names(self.policy.calibrator_)
        if self.task == "tokens" and are_entity_tags(names):
            positive = entity_tags(names, positive)
        return positive_columns(self.policy.calibrator_, positive)

    def _labelled(self, rows: GroupedRows) -> Items:
        """Return the positions that have a class. Each one's score is minus the nonconformity score of that class."""
        proba, targets, inputs, groups = rows.take(rows.targets != NO_CLASS)
        scores = set_scores(proba, self.policy.set_score)[np.arange(len(targets)), targets]
        return Items(-scores, targets, inputs, groups)

    def _positives(self, rows: GroupedRows) -> Items:
        """Return the positions of the positive classes, with the probability of those classes together."""
        columns = self.policy.positive_columns_
        assert columns is not None
        proba, targets, inputs, groups = rows.take(np.isin(rows.targets, columns))
        return Items(proba[:, columns].sum(axis=1), targets, inputs, groups)

    def _promises(self, rows: GroupedRows) -> dict[str, Promise]:
        policy = self.policy
        promises = {}
        if policy.coverage is not None and policy.set_thresholds_ is not None:
            items = self._labelled(rows)
            is_missed = -items.scores > policy.set_thresholds_[items.classes]
            promises["coverage"] = Promise(items, is_missed, 1 - policy.coverage)
        if policy.min_recall is not None and policy.flag_threshold_ is not None:
            items = self._positives(rows)
            promises["recall"] = Promise(items, items.scores < policy.flag_threshold_, 1 - policy.min_recall)
        return promises

    def _sentences(self, noun: str, holdout: HoldOut) -> tuple[list[str], list[str]]:
        policy = self.policy
        traits = row_traits(self.task)
        mean = f"as a mean over the {traits.input}s that have any"
        guarantees = []
        shortfalls = []
        if policy.coverage is not None and policy.set_thresholds_ is not None:
            scope = f"labelled {traits.rows} in one {traits.input}, as a mean over {traits.input}s"
            if policy.by_class:
                scope = f"{traits.rows} of each class in one {traits.input}, {mean}"
            guarantees.append(
                f"On average, the prediction set contains the true class for at least {percent(policy.coverage)} of "
                f"the {scope}."
            )
            if np.isinf(policy.set_thresholds_).any():
                shortfalls.append(self._full_sets_message(noun))
        if policy.min_recall is not None and policy.positive_columns_ is not None:
            classes = named(policy, policy.positive_columns_)
            if len(policy.positive_columns_) > 1:
                classes = f"each of {classes}" if policy.by_class else f"{classes} together"
            sentence = (
                f"With {percent(policy.confidence)} confidence, at least {percent(policy.min_recall)} of the "
                f"{traits.rows} of {classes} in one {traits.input} are flagged, {mean}."
            )
            if self.task == "pixels":
                sentence += " An image counts for less if it has so few of them that its sample may hold none."
            guarantees.append(sentence)
            if policy.flag_threshold_ == 0:
                cause = self._why_all_are_flagged(policy.positive_columns_, noun, holdout)
                shortfalls.append(f"Every {traits.row} is flagged. {cause}")
        return guarantees, shortfalls

    def _full_sets_message(self, noun: str) -> str:
        """Return the message that says why some or all classes are in every prediction set."""
        policy = self.policy
        assert policy.coverage is not None
        assert policy.set_thresholds_ is not None
        need = f"A coverage of {percent(policy.coverage)} needs {counted(rows_for_coverage(policy.coverage), noun)}"
        if policy.by_class:
            classes = named(policy, np.flatnonzero(np.isinf(policy.set_thresholds_)))
            return (
                f"These classes are in every prediction set: {classes}. {need} with a class to set its threshold, and "
                f"they have fewer. Add {noun}s that have these classes."
            )
        [n_found] = policy.reference_["n_supporting"]["coverage"]
        return (
            f"Every prediction set contains every class. {need} to set the threshold, and it was set on {n_found:,}. "
            f"Add {noun}s, or ask for less coverage."
        )

    def _drift(self, X: Activations, proba: np.ndarray, targets: np.ndarray | None) -> DriftCheck:
        return compare_with_reference(self.policy, X, proba, targets, self.task)

    def _class_shares(self, proba: np.ndarray, targets: np.ndarray | None) -> ClassShares:
        shares = ClassShares(predicted=class_shares(proba.argmax(axis=1), proba.shape[1]))
        if targets is not None:
            shares["labelled"] = class_shares(targets, proba.shape[1])
        return shares

    def _mean_confidence(self, proba: np.ndarray) -> float:
        return float(proba.max(axis=1).mean())

    def _accuracy(self, proba: np.ndarray, targets: np.ndarray) -> float:
        return float(np.mean(proba.argmax(axis=1) == targets))
