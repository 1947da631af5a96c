"""A policy's rules for rows that have many labels, each with a probability of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, parts_of
from skprobe.decisions.drift import DriftCheck, compare_with_reference
from skprobe.decisions.drift_samples import one_row_per_group
from skprobe.decisions.familiarity import MIN_LABEL_ERROR
from skprobe.decisions.fitting import columns_named
from skprobe.decisions.guarantees import named, percent
from skprobe.decisions.mean_rules import GroupedRows, MeanRules, Promise
from skprobe.decisions.recall import tolerance_limit, with_slack
from skprobe.decisions.reference import ClassShares, input_clusters
from skprobe.decisions.risk import Items, confident_threshold
from skprobe.decisions.rules import HoldOut, LabelledRows
from skprobe.decisions.threshold_rows import IndexableRows
from skprobe.labels.label_sets import MISSING
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.rows.both_sets import Train
from skprobe.rows.label_matrix import as_multilabel, check_label_matrix
from skprobe.rows.validation import PLAIN_BLOCK, check_groups, source_of

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class LabelRules(MeanRules):
    """Recall is about the labels that a row is known to have. Targets are a matrix of 0, 1, and -1 for missing."""

    names: np.ndarray | None = None  # During a fit on rows that do not name the labels, these are the names of y.

    refused_options = ("coverage", "max_error", "accept_classes", "unknown", "set_score")
    remedy = "Only the recall has a guarantee, and a row of no class is one that has no labels."

    def fit(self, X: IndexableRows, y: ArrayLike, groups: ArrayLike | None, train: Train | None = None) -> list[str]:
        names, matrix = self._read_labels(X, y)
        rules = self
        if not getattr(source_of(X), "class_names", None):
            rules = replace(self, names=_unless_numbers(names))
        return MeanRules.fit(rules, X, matrix, groups, train)

    def flagged(self, proba: np.ndarray) -> np.ndarray:
        assert self.policy.flag_threshold_ is not None
        return proba >= self.policy.flag_threshold_

    def familiarity(self, X: Activations, proba: np.ndarray) -> np.ndarray:
        return super().familiarity(X, _right_and_wrong(proba))

    def served(self) -> nn.Module:
        from skprobe.decisions.served import ServedLabelPolicy  # Imported here, as work on logits never loads torch.

        return ServedLabelPolicy(self.policy)

    def targets(self, X: Activations, y: ArrayLike) -> np.ndarray:
        names = np.asarray(class_names(self.policy.calibrator_))
        _, matrix = check_label_matrix(y, as_multilabel(X), _unless_numbers(names))
        return matrix

    def targets_of_file(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def _read_labels(self, X: IndexableRows, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the names of the labels and their matrix, as the calibrator would read them from all the rows."""
        template = self._template()
        step = last_step(template)
        source = source_of(X)
        if not isinstance(source, Activations):
            has_probes = step.get_params().get("probes") is not None or hasattr(template, "steps")
            source = Activations({PLAIN_BLOCK: X}) if has_probes else Activations(logits=X)
        names = _unless_numbers(step.classes_) if self._is_frozen else step.classes
        return check_label_matrix(y, as_multilabel(source), names)

    def _template(self) -> BaseEstimator:
        template = MultiLabelCalibrator() if self.policy.calibrator is None else clone(self.policy.calibrator)
        if self.names is not None and not self._is_frozen:
            for part in parts_of(template):
                if not isinstance(part, FrozenEstimator) and getattr(part, "classes", ()) is None:
                    part.set_params(classes=self.names)
        return template

    def _labels_and_unknown(self, X: IndexableRows, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        _, matrix = self._read_labels(X, y)
        return matrix, np.zeros(len(matrix), bool)

    def _holdout_targets(self, X: IndexableRows, labels: np.ndarray, is_unknown: np.ndarray) -> np.ndarray:
        return labels

    def _inputs_and_groups(self, X: Activations, groups: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(len(X))
        numbers = check_groups(groups, X)
        return rows, rows if numbers is None else numbers

    def _set_thresholds(self, samples: list[GroupedRows], holdout: HoldOut) -> None:
        policy = self.policy
        if policy.min_recall is None:
            return
        proba = samples[-1].proba
        columns = np.arange(proba.shape[1])
        if policy.positive is not None:
            columns = columns_named(policy.calibrator_, "positive", policy.positive)
        policy.positive_columns_ = columns
        level = (1 - policy.confidence) / self._n_recall_bounds
        positives = [self._positives(sample) for sample in samples]
        # If each group is one row, one label's loss is 0 or 1, for which there is an exact bound.
        is_exact = policy.by_class and holdout.observations.n_units == len(holdout.targets)

        thresholds = np.full(proba.shape[1], np.inf)
        # With `by_class`, each label has its own bound and threshold. Otherwise all of them share one.
        bounded_together = [[column] for column in columns] if policy.by_class else [list(columns)]
        for bounded in bounded_together:
            of_each = [items.take(np.isin(items.classes, bounded)) for items in positives]
            if is_exact:
                limits = [tolerance_limit(items.scores, policy.min_recall, level) for items in of_each]
            else:
                limits = [confident_threshold(items, 1 - policy.min_recall, level) for items in of_each]
            thresholds[bounded] = with_slack(min(limits))
        policy.flag_threshold_ = thresholds
        policy.flagged_share_ = float(self.flagged(proba).mean())

    def _positives(self, rows: GroupedRows) -> Items:
        """Return the `positive` labels that the rows are known to have, with their probabilities."""
        columns = self.policy.positive_columns_
        assert columns is not None
        row_numbers, indices = np.nonzero(rows.targets[:, columns] == 1)
        labels = columns[indices]
        return Items(rows.proba[row_numbers, labels], labels, rows.inputs[row_numbers], rows.groups[row_numbers])

    def _promises(self, rows: GroupedRows) -> dict[str, Promise]:
        if self.policy.min_recall is None:
            return {}
        items = self._positives(rows)
        thresholds = np.asarray(self.policy.flag_threshold_)
        return {"recall": Promise(items, items.scores < thresholds[items.classes], 1 - self.policy.min_recall)}

    def _sentences(self, noun: str, holdout: HoldOut) -> tuple[list[str], list[str]]:
        policy = self.policy
        columns = policy.positive_columns_
        if policy.min_recall is None or columns is None:
            return [], []
        sentence = f"With {percent(policy.confidence)} confidence, "
        recall = percent(policy.min_recall)
        if policy.by_class:
            sentence += f"every label at once is flagged in at least {recall} of the rows that have it."
        else:
            sentence += f"at least {recall} of a row's labels are flagged, as a mean over the rows that have any."
        if policy.positive is not None:
            sentence += f" Only the labels {named(policy, columns)} count, and no other is flagged."
        if (holdout.targets[:, columns] == MISSING).any():
            sentence += " Missing labels are left out, so this is about labels like those that are known."

        always = np.flatnonzero(np.asarray(policy.flag_threshold_) == 0)
        if not len(always):
            return [sentence], []
        cause = self._why_all_are_flagged(always, noun, holdout)
        return [sentence], [f"These labels are flagged in every row: {named(policy, always)}. {cause}"]

    def _fit_reference(self, traffic: LabelledRows, holdout: HoldOut) -> None:
        """Keep the rows as if they were of one class, so that no change in them is put down to label shift."""
        X, proba, targets = traffic
        one_class = np.zeros(len(proba), np.intp)
        super()._fit_reference(LabelledRows(X, _right_and_wrong(proba), one_class), holdout)
        self.policy.reference_["to_uniform"] = np.array([1.0, 0.0])
        is_distinct = np.isin(holdout.split.traffic, holdout.split.thresholds)
        # The first axis is the predicted and the given labels. The second is all rows, and the rows without copies.
        self.policy.reference_["label_counts"] = np.array(
            [[_counts(labels), _counts(labels[is_distinct])] for labels in (proba > 0.5, targets)]
        )

    def _drift(self, X: Activations, proba: np.ndarray, targets: np.ndarray | None) -> DriftCheck:
        """Compare the inputs, and how often each label is given or else predicted, with and without copies."""
        result = compare_with_reference(self.policy, X, _right_and_wrong(proba), None, self.task)
        labels = proba > 0.5 if targets is None else targets
        predicted_counts, given_counts = self.policy.reference_["label_counts"]
        before, distinct_before = predicted_counts if targets is None else given_counts
        now = _counts(labels)
        distinct_now = _counts(labels[one_row_per_group(input_clusters(X), len(X))])
        result.p_values["class mix"] = max(_change_p_value(before, now), _change_p_value(distinct_before, distinct_now))
        is_known = (now[1] > 0) & (before[1] > 0)
        changes = np.abs(_shares(now) - _shares(before))
        result.sizes["class mix"] = float(changes[is_known].max(initial=0))
        frequencies = proba.mean(axis=0) if targets is None else _shares(now)
        return replace(result, class_prior=frequencies, suggested_prior=frequencies)

    def _class_shares(self, proba: np.ndarray, targets: np.ndarray | None) -> ClassShares:
        shares = ClassShares(predicted=(proba > 0.5).mean(axis=0))
        if targets is not None:
            shares["labelled"] = _shares(_counts(targets))
        return shares

    def _mean_confidence(self, proba: np.ndarray) -> float:
        return float(np.maximum(proba, 1 - proba).mean())

    def _accuracy(self, proba: np.ndarray, targets: np.ndarray) -> float:
        is_right = (proba > 0.5) == targets
        return float(is_right[targets != MISSING].mean())


def _unless_numbers(names: np.ndarray) -> np.ndarray | None:
    """Return the names of the labels, or None if they are only the numbers of their columns."""
    return None if names.tolist() == list(range(len(names))) else names


def _right_and_wrong(proba: np.ndarray) -> np.ndarray:
    """Return, for each row, the chances that a random label's prediction is right and that it is wrong.

    Familiarity takes the entropy of these two, in place of that of the classes.
    """
    wrong = np.minimum(proba, 1 - proba).mean(axis=1) + MIN_LABEL_ERROR
    return np.column_stack([np.maximum(1 - wrong, wrong), wrong])


def _counts(labels: np.ndarray) -> np.ndarray:
    """Return the number of rows that have each label, and below it the number for which the label is known."""
    return np.array([(labels == 1).sum(axis=0), (labels != MISSING).sum(axis=0)])


def _shares(counts: np.ndarray) -> np.ndarray:
    """Return each label's frequency among the rows in which it is known, from the result of `_counts`."""
    n_positive, n_known = counts
    return n_positive / np.maximum(n_known, 1)


def _change_p_value(before: np.ndarray, now: np.ndarray) -> float:
    """Return the p-value that no label's frequency has changed, by Fisher's exact test with Bonferroni's correction."""
    n_positive, n_known = before + now
    n_positive_now, n_known_now = now
    if_unchanged = stats.hypergeom(np.maximum(n_known, 1), n_positive, n_known_now)
    tails = np.minimum(if_unchanged.cdf(n_positive_now), if_unchanged.sf(n_positive_now - 1))
    return float(min(1, 2 * len(tails) * tails.min()))
