"""How a policy sets, states and checks guarantees that are means over inputs. `risk` has the statistics.

`position_rules` and `label_rules` say what the items of an input are: its words or pixels, or its labels.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skprobe.activations import Activations
from skprobe.common.arrays import spread_over
from skprobe.common.state import default_options
from skprobe.decisions.drift import MAX_ROWS, DriftCheck, warn_of_no_groups, with_decision_shares
from skprobe.decisions.drift_result import advice_for, cause_of, failed_tests_of
from skprobe.decisions.drift_samples import Sample, one_row_per_group
from skprobe.decisions.guarantee_tests import Trial
from skprobe.decisions.guarantees import idle_options, named, percent
from skprobe.decisions.recall import rows_for_recall
from skprobe.decisions.reference import ClassShares, as_activations
from skprobe.decisions.risk import Items
from skprobe.decisions.rules import HoldOut, LabelledRows, RowRules
from skprobe.decisions.threshold_rows import IndexableRows, Observations, probabilities_and_overlap, take_rows
from skprobe.messages import counted, option
from skprobe.rows.identity import content_keys
from skprobe.rows.traits import row_traits
from skprobe.tasks import ROW_OF


class GroupedRows(NamedTuple):
    """The calibrated probabilities and the targets of some rows, with the number of each row's input and group."""

    proba: np.ndarray
    targets: np.ndarray
    inputs: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> GroupedRows:
        """Return the rows that these indices or booleans select."""
        return GroupedRows(*(values[rows] for values in self))


class Promise(NamedTuple):
    """One guarantee, on some rows: the items that it is about, which of them were missed, and the risk allowed."""

    items: Items
    is_missed: np.ndarray
    max_risk: float


class MeanRules(RowRules):
    """The rules that tokens, pixels and many labels share. Every row of a group counts, and the group counts once."""

    refused_options: ClassVar[tuple[str, ...]]
    remedy: ClassVar[str]  # What to use in place of a refused option.

    def check_options(self) -> None:
        defaults = default_options(type(self.policy))
        for name in self.refused_options:
            if not np.array_equal(getattr(self.policy, name), defaults[name]):
                raise ValueError(
                    f"{option(name)} is not available where each row is {ROW_OF[self.task]}. Leave it out. "
                    f"{self.remedy}"
                )

    def check(self, X: IndexableRows, targets: np.ndarray | None, groups: ArrayLike | None = None) -> DriftCheck:
        """Test for drift on one random row of each group, and test the guarantees on all the rows of each."""
        policy = self.policy
        proba = policy.predict_proba(X)
        activations = as_activations(policy.calibrator_, X)
        inputs, units = self._inputs_and_groups(activations, groups)
        # Extraction makes each text or image a group of its own, where it is given no others.
        has_group_per_input = units.max() == inputs.max()
        has_many_rows_per_input = inputs.max() + 1 < len(inputs)
        has_no_groups = activations.groups is None or (has_group_per_input and has_many_rows_per_input)
        if policy.reference_["has_groups"] and groups is None and has_no_groups:
            warn_of_no_groups()
        tested = one_row_per_group(units, len(units))
        tested = tested[spread_over(len(tested), MAX_ROWS)]
        result = self._drift(activations[tested], proba[tested], None if targets is None else targets[tested])

        now = self._class_shares(proba, targets)
        before = policy.reference_["class_shares"]
        result = replace(
            with_decision_shares(result, policy, self._threshold_decisions(X, proba)),
            n_rows=len(proba),
            class_shares=now.get("labelled", now["predicted"]),
            reference_class_shares=before["predicted"] if targets is None else before["labelled"],
            expected_accuracy=self._mean_confidence(proba),
        )
        if len(tested) < len(proba):
            noun = self._group_noun(inputs, units)
            result.notes.append(
                f"The tests of drift used one random {row_traits(self.task).row} from each of "
                f"{counted(len(tested), noun)}, because those of one {noun} depend on each other."
            )
        if targets is not None:
            result.measured["accuracy"] = self._accuracy(proba, targets)
            self._test_promises(result, GroupedRows(proba, targets, inputs, units), copied_groups(activations, units))
        failed = failed_tests_of(result.p_values)
        advice = advice_for(failed, targets is not None, self.task)
        return replace(result, drifted=bool(failed), cause=cause_of(failed), advice=advice)

    # A task defines the next eight methods.

    def _inputs_and_groups(self, X: Activations, groups: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's input and its group, as numbers from zero. An input without a group is its own."""
        raise NotImplementedError

    def _set_thresholds(self, samples: list[GroupedRows], holdout: HoldOut) -> None:
        """Set thresholds that keep the guarantees on each of the samples."""
        raise NotImplementedError

    def _promises(self, rows: GroupedRows) -> dict[str, Promise]:
        """Return how the policy's thresholds do on some rows, by the names that `DriftCheck.promised` has."""
        raise NotImplementedError

    def _sentences(self, noun: str, holdout: HoldOut) -> tuple[list[str], list[str]]:
        """Return the guarantees and the shortfalls, in words. `noun` is what the guarantees count."""
        raise NotImplementedError

    def _drift(self, X: Activations, proba: np.ndarray, targets: np.ndarray | None) -> DriftCheck:
        """Compare independent rows with the reference."""
        raise NotImplementedError

    def _class_shares(self, proba: np.ndarray, targets: np.ndarray | None) -> ClassShares:
        """Return how often each class or label is predicted, and how often the targets have it, if there are any."""
        raise NotImplementedError

    def _mean_confidence(self, proba: np.ndarray) -> float:
        """Return the accuracy that the probabilities expect."""
        raise NotImplementedError

    def _accuracy(self, proba: np.ndarray, targets: np.ndarray) -> float:
        """Return the share of the predictions that are right."""
        raise NotImplementedError

    def _fit_thresholds(self, holdout: HoldOut) -> list[str]:
        """Set the thresholds, the reference and the sentences that state the guarantees. Return what to warn of."""
        policy = self.policy
        X, targets, observations, split, *_ = holdout
        units = observations.units
        inputs, _ = self._inputs_and_groups(as_activations(policy.calibrator_, X), units)

        # The split has one row of each group that it sets aside. Here that row stands for all the rows of its group.
        rows = np.flatnonzero(np.isin(units, units[split.traffic]))
        is_distinct = np.isin(units[rows], units[split.thresholds])
        proba, is_trained_on = probabilities_and_overlap(
            policy.calibrator_, take_rows(X, rows), must_be_unseen=np.flatnonzero(is_distinct)
        )
        traffic = GroupedRows(proba, targets[rows], inputs[rows], units[rows])
        # A word may recur anywhere, so an input counts as seen only if the probes were trained on all its rows.
        is_new = np.isin(traffic.inputs, traffic.inputs[~is_trained_on])
        unseen = traffic.take(is_distinct & is_new)
        policy.n_threshold_rows_ = len(np.unique(unseen.groups))
        self._set_thresholds([unseen, traffic], holdout)

        one_of_each = traffic.take(rows.searchsorted(split.traffic))
        self._fit_reference(LabelledRows(take_rows(X, split.traffic), one_of_each.proba, one_of_each.targets), holdout)
        n_inputs = int(inputs.max()) + 1
        policy.reference_["has_groups"] = observations.n_units < n_inputs
        policy.reference_["class_shares"] = self._class_shares(traffic.proba, traffic.targets)
        policy.reference_["n_supporting"] = {
            name: np.array([items.n_groups for items in self._bounded_together(promise.items)])
            for name, promise in self._promises(unseen).items()
        }

        noun = self._group_noun(inputs, units)
        policy.guarantees_, policy.shortfalls_ = self._sentences(noun, holdout)
        if policy.guarantees_:
            policy.guarantees_.append(self._condition(noun, observations))
        return [*idle_options(policy), *policy.shortfalls_]

    @property
    def _input_noun(self) -> str:
        """What a sentence calls one input, such as "text" or "image"."""
        traits = row_traits(self.task)
        return traits.input or traits.row

    def _group_noun(self, inputs: np.ndarray, groups: np.ndarray) -> str:
        """Return what to call the independent things: groups, unless each of them is one input."""
        return "group" if groups.max() < inputs.max() else self._input_noun

    def _bounded_together(self, items: Items) -> list[Items]:
        """Return the sets of items that have a bound each: one for every class with `by_class`, or else all in one."""
        if not self.policy.by_class:
            return [items]
        return [items.of_class(column) for column in range(len(self.policy.calibrator_.classes_))]

    @property
    def _n_recall_bounds(self) -> int:
        """The number of recalls that must hold at once, and so share the allowed chance of failing."""
        assert self.policy.positive_columns_ is not None
        return len(self.policy.positive_columns_) if self.policy.by_class else 1

    def _condition(self, noun: str, observations: Observations) -> str:
        """Say when the guarantees hold, and how groups and repeats were counted."""
        inputs = f"{self._input_noun}s"
        text = f"This holds while new {inputs} are like the hold-out set's."
        if noun == "group":
            text += f" Each group counts once, with the mean of its {inputs}."
        n_merged = observations.n_units - observations.n_clusters
        if n_merged:
            text += (
                f" {n_merged:,} of the {counted(observations.n_units, noun)} repeat another. Repeats may be copies or "
                "real traffic, so each threshold holds both with them and without."
            )
        return text

    def _why_all_are_flagged(self, columns: np.ndarray, noun: str, holdout: HoldOut) -> str:
        """Say why the recall of some classes, which have a threshold of zero, needs every row to be flagged."""
        policy = self.policy
        assert policy.min_recall is not None
        counts = policy.reference_["n_supporting"]["recall"]
        what = "a positive"
        if policy.by_class:
            counts = counts[columns]
            what = named(policy, columns[[counts.argmin()]])
        n_needed = rows_for_recall(policy.min_recall, policy.confidence, self._n_recall_bounds)
        recall = f"A recall of {percent(policy.min_recall)}"
        if counts.min() >= n_needed:
            return f"{recall} needs positives that get no probability of being so. Check their labels, or ask for less."
        n_in_all = math.ceil(n_needed * holdout.observations.n_clusters / max(policy.n_threshold_rows_, 1))
        return (
            f"{recall} needs {counted(n_needed, noun)} with {what} among those set aside for the thresholds, and there "
            f"are {counts.min():,}. Use a hold-out set with about {n_in_all:,} or more such {noun}s, or ask for less "
            "recall."
        )

    def _test_promises(self, result: DriftCheck, rows: GroupedRows, clusters: np.ndarray) -> None:
        """Add each guarantee to the result. It must fail both with and without the groups that are copies.

        A loss between 0 and 1 varies no more than one of 0 or 1 with the same mean, so the test for those is valid.
        """
        _, first_groups = np.unique(clusters, return_index=True)
        without_copies = self._promises(rows.take(np.isin(rows.groups, first_groups)))
        for name, promise in self._promises(rows).items():
            if not len(promise.is_missed):
                continue
            result.measured[name] = 1 - float(promise.items.losses(promise.is_missed).mean())
            result.promised[name] = round(1 - promise.max_risk, 12)
            result.p_values[name] = max(self._p_value(name, promise), self._p_value(name, without_copies[name]))

    def _p_value(self, name: str, promise: Promise) -> float:
        """Return the p-value of the hypothesis that the guarantee called `name` holds on these items."""
        items, is_missed, max_risk = promise
        if not len(is_missed):
            return 1.0
        # With `by_class`, each class has a bound of its own. Otherwise all items share the bound number 0.
        bounds = items.classes if self.policy.by_class else np.zeros_like(items.classes)
        present = np.unique(bounds)
        of_each = [items.take(bounds == bound).losses(is_missed[bounds == bound]) for bound in present]
        losses = np.concatenate(of_each)
        classes = np.repeat(present, [len(each) for each in of_each])
        n_supporting = self.policy.reference_["n_supporting"][name]
        trial = Trial(np.ones(len(losses), bool), losses, classes, max_risk, n_supporting)
        everything = np.arange(len(losses))
        return trial.p_value(everything, Sample(everything, len(everything)))


def copied_groups(X: Activations, groups: np.ndarray) -> np.ndarray:
    """Return a number for each group, which is the same for groups that have equal rows and no others."""
    _, row_keys = content_keys(X)
    keys = np.zeros(groups.max() + 1, row_keys.dtype)
    np.add.at(keys, groups, row_keys)
    _, clusters = np.unique(keys, return_inverse=True)
    return clusters
