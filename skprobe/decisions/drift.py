"""Drift detection: whether a batch of new rows differs from the hold-out set, in what way, and by how much.

`shift_tests` compares the rows with the policy's reference, and `guarantee_tests` tests the guarantees if there are
labels. `drift_samples` chooses the rows for both, and `drift_result` explains the result. Version 0.2's joblib files
look for `DriftCheck` in this module.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step
from skprobe.common.arrays import spread_over
from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.class_frequencies import class_shares, estimate_frequencies, expected_frequencies, shrunk
from skprobe.decisions.drift_result import DriftCheck, advice_for, cause_of, failed_tests_of
from skprobe.decisions.drift_samples import Sample, one_row_per_group, samples_of
from skprobe.decisions.familiarity import conformal_p_values, nonconformity_scores
from skprobe.decisions.guarantee_tests import Trial
from skprobe.decisions.guarantees import FittedThresholds
from skprobe.decisions.reference import (
    Reference,
    as_activations,
    drift_feature_names,
    drift_features,
    features_of_new_rows,
    input_clusters,
    rescaled_confidence,
)
from skprobe.decisions.shift_tests import Shift, TestedRows, has_unknown_labels, shift_between
from skprobe.decisions.threshold_rows import take_rows
from skprobe.labels.unknown import NO_CLASS
from skprobe.messages import advice, counted, warn
from skprobe.reading import Reading
from skprobe.rows.traits import row_traits
from skprobe.rows.validation import check_groups
from skprobe.tasks import Task

_UNFAMILIAR = 0.01  # A row with at most this familiarity is called unfamiliar.
MAX_ROWS = 20_000  # More new rows would add little, since the noise of the reference then dominates.
_FEW_ROWS = 50  # Below this, the user is warned that the tests have little power.
_NOTABLE_REPEATS = 0.05  # A smaller share of repeated rows is mentioned only if it decides the result.
_N_STRANGEST = 5


class CheckedPolicy(FittedThresholds, Protocol):
    """What a drift check uses of a fitted `DecisionPolicy`."""

    reference_: Reference
    flagged_share_: float | None

    def predict_proba(self, X: Activations | ArrayLike) -> np.ndarray: ...

    def decisions(self, X: Activations | ArrayLike, proba: np.ndarray) -> dict[str, np.ndarray]: ...


def check_rows(
    policy: CheckedPolicy, X: Activations | ArrayLike, targets: np.ndarray | None, groups: ArrayLike | None, task: Task
) -> DriftCheck:
    """Do `DecisionPolicy.check`, given the index of each label in the policy's classes, or -1 for a row of no class."""
    reference = policy.reference_
    activations = as_activations(policy.calibrator_, X)

    # Keep evenly spaced rows, if there are too many.
    examined = spread_over(len(activations), MAX_ROWS)
    group_numbers = check_groups(groups, activations)
    if group_numbers is not None:
        group_numbers = group_numbers[examined]
    elif reference.get("has_groups"):
        warn_of_no_groups()
    if targets is not None:
        targets = targets[examined]
    activations = activations[examined]
    X = take_rows(X, examined)

    proba = policy.predict_proba(X)
    decisions = policy.decisions(X, proba)
    trials = {} if targets is None else _trials(policy, decisions, proba.argmax(axis=1), targets)
    groups_text = _groups_text(activations, group_numbers, is_given=groups is not None)
    result = compare_with_reference(policy, activations, proba, targets, task, group_numbers, groups_text, trials)
    return with_decision_shares(result, policy, decisions)


def compare_with_reference(
    policy: CheckedPolicy,
    activations: Activations,
    proba: np.ndarray,
    targets: np.ndarray | None,
    task: Task,
    group_numbers: np.ndarray | None = None,
    groups_text: str | None = None,
    trials: dict[str, Trial] | None = None,
) -> DriftCheck:
    """Run the tests of drift, and of the guarantees in `trials`. `groups_text` describes any groups of several rows."""
    reference = policy.reference_
    trials = trials or {}
    traits = row_traits(task)
    n_rows = len(activations)
    new = _new_rows(reference, activations, proba, targets)
    old = _reference_rows(reference)
    estimated, factors = estimate_frequencies(proba, reference["to_uniform"])
    frequencies = estimated if targets is None else class_shares(targets, len(estimated))

    # Figures are measured on all of those rows. The tests take one row of each group, and count repeats in two ways.
    clusters = input_clusters(activations)
    tested = one_row_per_group(group_numbers, n_rows)
    candidates = new.of(Sample(tested, len(tested)))
    new_samples = samples_of(clusters[tested], _recurs(candidates, old), candidates.targets)
    old_clusters = reference.get("clusters", np.arange(len(old.scores)))
    old_samples = samples_of(old_clusters, _recurs(old, candidates), old.targets, reference.get("is_repeat"))
    shifts: list[Shift] = []
    for new_sample, old_sample in zip(new_samples, old_samples, strict=True):
        rows = tested[new_sample.rows]
        in_sample = frequencies if len(rows) == n_rows else _frequencies(reference, proba, targets, rows)
        shift = shift_between(reference, candidates.of(new_sample), old.of(old_sample), in_sample)
        shift.p_values.update({name: trial.p_value(tested, new_sample) for name, trial in trials.items()})
        shifts.append(shift)
    by_row, without_copies = shifts
    p_values = {name: max(p_value, without_copies.p_values.get(name, 1)) for name, p_value in by_row.p_values.items()}
    failed = failed_tests_of(p_values)

    n_independent = len(new_samples.without_copies.rows)
    _warn_of_few_rows(n_independent, len(old_samples.without_copies.rows), groups_text, traits.input or traits.row)
    notes = [] if groups_text is None else [f"The rows are in {groups_text}, and the tests used one row of each."]
    is_hidden = bool(failed_tests_of(by_row.p_values)) and not failed
    if n_independent < len(tested) * (1 if is_hidden else 1 - _NOTABLE_REPEATS):
        notes.append(_repeats_note(activations, clusters, len(tested) - n_independent, is_hidden))

    n_effective = n_rows * new_samples.every_row.size / len(tested)
    suggested_prior = shrunk(frequencies, n_effective, towards=expected_frequencies(reference))
    expected_accuracy = np.mean(rescaled_confidence(proba, factors)) - reference["overconfidence"]
    measured, promised = _measurements(new, trials)
    strangest = first_row_per_cluster(clusters, np.arange(len(clusters)))
    strangest = strangest[np.argsort(-new.scores[strangest], kind="stable")[:_N_STRANGEST]]
    feature_names = [*drift_feature_names(reference["scorer"]), "whether the prediction is right"]
    return DriftCheck(
        drifted=bool(failed),
        cause=cause_of(failed),
        class_prior=suggested_prior if targets is None else frequencies,
        expected_accuracy=float(np.clip(expected_accuracy, 0, 1)),
        p_values=p_values,
        measured=measured,
        advice=advice_for(failed, targets is not None, task),
        classes=policy.classes_.tolist(),
        class_names=_names_of_numbered_classes(policy, activations),
        n_rows=n_rows,
        n_independent=n_independent,
        suggested_prior=suggested_prior,
        changed_feature=feature_names[by_row.feature],
        strangest_rows=activations.row_ids[strangest].tolist(),
        sizes=by_row.sizes,
        promised=promised,
        notes=notes,
        task=task,
        **_shares(reference, new, old),
    )


def with_decision_shares(result: DriftCheck, policy: CheckedPolicy, decisions: dict[str, np.ndarray]) -> DriftCheck:
    """Return the result with the shares that the policy accepts and flags, now and in its fit."""
    if "accept" in decisions:
        share = float(decisions["accept"].mean())
        result = replace(result, accepted_share=share, reference_accepted_share=policy.accepted_share_)
    if "flag" in decisions:
        share = float(decisions["flag"].mean())
        result = replace(result, flagged_share=share, reference_flagged_share=policy.flagged_share_)
    return result


def _names_of_numbered_classes(policy: CheckedPolicy, X: Activations) -> list[object] | None:
    """Return the names of the columns, if the policy's classes are column numbers and the fit or X has names."""
    numbers = list(range(len(policy.classes_)))
    if last_step(policy.calibrator_).column_labels_.tolist() != numbers:
        return None
    names = last_step(policy.calibrator_).schema_.class_names or X.class_names
    return list(names) if names else None


def _new_rows(reference: Reference, X: Activations, proba: np.ndarray, targets: np.ndarray | None) -> TestedRows:
    """Return the few numbers for each new row that the reference holds for its own rows."""
    model = reference["scorer"]
    features = features_of_new_rows(reference, X, proba)
    scores = nonconformity_scores(model, features)
    return TestedRows(drift_features(model, features), scores, proba.argmax(axis=1), targets, len(X))


def _reference_rows(reference: Reference) -> TestedRows:
    scores = reference.get("all_scores", reference["scores"])
    return TestedRows(reference["signals"], scores, reference["predicted"], reference["targets"], len(scores))


def _frequencies(reference: Reference, proba: np.ndarray, targets: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """Return the class frequencies of some rows. Without labels they are estimated."""
    if targets is None:
        return estimate_frequencies(proba[rows], reference["to_uniform"])[0]
    return class_shares(targets[rows], proba.shape[1])


def _recurs(rows: TestedRows, others: TestedRows) -> np.ndarray:
    """Return whether each row's input is also among the `others`."""
    return np.isin(_fingerprints(rows), _fingerprints(others))


def _fingerprints(rows: TestedRows) -> np.ndarray:
    """Return a number for each row by which its input is recognised, since the reference keeps no activations."""
    summaries = rows.features[:, 2:]  # These come from the blocks alone, so the batch size cannot change them.
    if summaries.size:
        return summaries.sum(axis=1, dtype=np.float64) * np.pi + summaries[:, 0]
    return rows.scores.round(9)


def _trials(
    policy: CheckedPolicy, decisions: dict[str, np.ndarray], predicted: np.ndarray, targets: np.ndarray
) -> dict[str, Trial]:
    """Return how each guarantee of the policy did, if any of the rows is one that it is about."""
    old_targets = policy.reference_["targets"]
    n_rows = policy.n_threshold_rows_
    n_known = n_rows * np.mean(old_targets != NO_CLASS)
    if policy.by_class:
        true_classes, predicted_classes = targets, predicted
        shares = class_shares(old_targets, len(policy.classes_))
    else:
        true_classes = predicted_classes = np.zeros_like(targets)
        shares = np.ones(1)
    trials = {}
    if policy.coverage is not None and "prediction_set" in decisions:
        is_missed = ~decisions["prediction_set"][np.arange(len(targets)), targets]
        trials["coverage"] = Trial(targets != NO_CLASS, is_missed, true_classes, 1 - policy.coverage, n_known * shares)
    if policy.max_error is not None and "accept" in decisions:
        n_supporting = n_rows * (policy.accepted_share_ or 0.0) * shares
        is_wrong = predicted != targets
        trials["error"] = Trial(decisions["accept"], is_wrong, predicted_classes, policy.max_error, n_supporting)
    if policy.min_recall is not None and policy.positive_columns_ is not None:
        is_positive = np.isin(targets, policy.positive_columns_)
        if policy.by_class:
            n_supporting = n_known * shares
        else:
            n_supporting = n_rows * np.isin(old_targets, policy.positive_columns_).mean(keepdims=True)
        trials["recall"] = Trial(is_positive, ~decisions["flag"], true_classes, 1 - policy.min_recall, n_supporting)
    return {name: trial for name, trial in trials.items() if trial.applies.any()}


def _measurements(new: TestedRows, trials: dict[str, Trial]) -> tuple[dict[str, float], dict[str, float]]:
    """Return `DriftCheck.measured` and `DriftCheck.promised`."""
    if new.targets is None:
        return {}, {}
    measured = {"accuracy": float(np.mean(new.predicted == new.targets))}
    if new.unknown_share:
        measured["unknown"] = new.unknown_share
    promised = {}
    for name, trial in trials.items():
        if name == "error":
            measured[name], promised[name] = trial.rate, trial.max_rate
        else:
            measured[name], promised[name] = 1 - trial.rate, round(1 - trial.max_rate, 12)
    return measured, promised


def _shares(reference: Reference, new: TestedRows, old: TestedRows) -> dict[str, Any]:
    """Return the fields of `DriftCheck` that show a share of the new rows beside the reference's."""
    assert old.targets is not None
    ranked_among = reference["scores"]
    limit = max(_UNFAMILIAR, 1 / (len(ranked_among) + 1))
    # A row of the reference is already among those that it is ranked with, so it must not count itself again.
    old_familiarity = conformal_p_values(old.scores, ranked_among) - (old.targets != NO_CLASS) / (len(ranked_among) + 1)
    new_classes, old_classes = new.predicted, old.predicted
    if new.targets is not None:
        new_classes, old_classes = new.targets, old.targets
    n_bins = len(reference["prior"]) + 1  # The first bin is for rows of no class.
    shares = {
        "unfamiliar_share": float(np.mean(conformal_p_values(new.scores, ranked_among) <= limit)),
        "reference_unfamiliar_share": float(np.mean(old_familiarity <= limit + 1e-12)),
        "class_shares": np.bincount(new_classes + 1, minlength=n_bins)[1:] / len(new_classes),
        "reference_class_shares": np.bincount(old_classes + 1, minlength=n_bins)[1:] / len(old_classes),
    }
    if has_unknown_labels(new, old):
        shares["unknown_share"] = new.unknown_share
        shares["reference_unknown_share"] = old.unknown_share
    return shares


def _groups_text(X: Activations, group_numbers: np.ndarray | None, is_given: bool) -> str | None:
    """Count the groups, and name the column that they are from if that was recorded. None if no group has two rows."""
    n_groups = len(X) if group_numbers is None else len(np.unique(group_numbers))
    if n_groups == len(X):
        return None
    text = counted(n_groups, "group")
    reading = Reading.from_provenance(X.schema.provenance)
    source = None if reading is None or is_given else reading.used.get("groups")
    return text if source is None else f"{text} (from {source})"


def _repeats_note(X: Activations, clusters: np.ndarray, n_repeats: int, is_hidden: bool) -> str:
    """Say how many rows repeat another. `is_hidden` says that only counting them all gives an alarm."""
    counts = np.bincount(clusters)
    example = X.row_ids[clusters == counts.argmax()].tolist()[0]
    text = (
        f"Some rows repeat: the commonest input, row {example!r}, comes {counts.max():,} times. An alarm must hold "
        f"both with and without the {counted(n_repeats)} that may be copies."
    )
    if is_hidden:
        text += " With them there would be one, so if the repeats are real traffic, treat this as drift."
    return text


def warn_of_no_groups() -> None:
    remedy = advice(
        shell="Give the new rows their groups, as the hold-out set was given them.",
        python="Pass groups= to check. If each row is a group of its own, pass groups=np.arange(len(X)).",
    )
    warn(
        "The policy was fitted with groups, but these rows have none, so each counts as independent. If several are "
        f"of one group, that causes false alarms. {remedy}"
    )


def _warn_of_few_rows(n_new: int, n_reference: int, groups_text: str | None, noun: str) -> None:
    if n_new < _FEW_ROWS and groups_text is not None:
        warn(
            f"The new rows are in only {groups_text}, and a group counts as one row, so the check can miss much "
            "drift. Check rows of a few hundred groups. If the rows of a group do not depend on each other, give no "
            "groups."
        )
    elif n_new < _FEW_ROWS:
        warn(
            f"The check has only {counted(n_new, f'independent new {noun}')}, so it can miss much drift. "
            f"Check a few hundred {noun}s at a time."
        )
    if n_reference < _FEW_ROWS:
        warn(
            f"The policy has only {counted(n_reference, f'reference {noun}')} to compare with, so the check can miss "
            f"much drift. Fit the policy on a few hundred {noun}s, or on that many groups if the {noun}s have groups."
        )
