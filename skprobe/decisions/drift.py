"""Whether new rows have drifted from the hold-out set's, and whether in their class mix or in the inputs themselves."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.common.arrays import spread_over
from skprobe.decisions.acceptance import accepted
from skprobe.decisions.class_mix import class_weights, estimate_prior
from skprobe.decisions.reference import Reference, as_activations, signals, signs_of
from skprobe.decisions.sets import prediction_sets
from skprobe.decisions.shift_tests import excess_p_value, inputs_p_value, mix_p_value
from skprobe.messages import counted, warn
from skprobe.rows.classes import columns_of
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.validation import check_groups, check_labels

# They add up to 4% of false alarms. The rest of the promised 5% is for the t test, which is approximate.
_LEVELS = {"inputs": 0.015, "class mix": 0.015, "coverage": 0.005, "error": 0.005}
_MOST_ROWS = 20_000  # More would add little, as the reference's own noise then decides.
_FEW_ROWS = 50
_ADVICE = {
    None: "No drift was found. The calibrator needs no change.",
    "inputs": (
        "The inputs have changed, beyond what any mix of classes explains. The guarantees no longer apply, and "
        "estimates made without labels cannot be trusted. Label some new rows, and fit on those."
    ),
    "class mix": (
        "The class frequencies have changed, and the inputs of each class look as before. Fit again with these "
        "frequencies as the class prior, which mends the probabilities and needs no new labels. Of the guarantees, "
        "only coverage by class still applies."
    ),
    "guarantees": "A guarantee fails on these rows by more than chance explains. Fit again on rows like them.",
}
# With labels, the test of the inputs also asks which rows are predicted rightly, so it cannot tell the two apart.
_LABELLED_ADVICE = _ADVICE | {
    "inputs": (
        "The inputs or their labels have changed, beyond what any mix of classes explains. The guarantees no longer "
        "apply. Check that the labels are right and in the rows' order, then fit on rows like these."
    ),
}


@dataclass(frozen=True, repr=False)
class DriftCheck:
    """What `DecisionPolicy.check` found.

    Attributes
    ----------
    drifted : bool
        True in at most 5% of checks on rows like the hold-out set's.
    cause : "inputs", "class mix", "guarantees" or None
        The first of these that was found.
    class_prior : array of shape (n_classes,)
        The class frequencies now, in the order of `classes`: estimated, or counted if there were labels.
    expected_accuracy : float
        Estimated without labels. It cannot be trusted if the inputs changed.
    p_values : dict of test to float
    measured : dict of name to float
        With labels: "accuracy", and where they are promised, "coverage" and the "error" of accepted rows.
    advice : str
    classes : list
    n_rows, n_independent : int
        The rows that were looked at, and how many of them the tests count.
    """

    drifted: bool
    cause: str | None
    class_prior: np.ndarray
    expected_accuracy: float
    p_values: dict[str, float]
    measured: dict[str, float]
    advice: str
    classes: list[Any]
    n_rows: int
    n_independent: int

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain values that JSON can hold."""
        return asdict(self) | {"class_prior": self.class_prior.tolist()}

    def __repr__(self) -> str:
        tests = ", ".join(f"{name} {value:.2g}" for name, value in self.p_values.items())
        return "\n".join(
            [
                f"Drift: {self.cause or 'none found'}, in {counted(self.n_rows)} that count{'s' * (self.n_rows == 1)} "
                f"as {self.n_independent:,}.",
                f"p-values: {tests}",
                f"Expected accuracy: {self.expected_accuracy:.3f}",
                *(f"Measured {name}: {value:.3f}" for name, value in self.measured.items()),
                textwrap.fill(self.advice, 110),
            ]
        )


def check_rows(policy: Any, X: Any, y: Any, groups: Any) -> DriftCheck:
    reference = policy.reference_
    X = X if hasattr(X, "shape") else np.asarray(X)
    source = as_activations(policy.calibrator_, X)
    looked_at = spread_over(len(source), _MOST_ROWS)
    groups = check_groups(groups, source)
    targets = None if y is None else _targets(policy, check_labels(y, len(source)))[looked_at]
    source = source[looked_at]
    proba = policy.predict_proba(X.iloc[looked_at] if hasattr(X, "iloc") else X[looked_at])
    predicted = proba.argmax(axis=1)
    rows = _independent_rows(reference, source, None if groups is None else groups[looked_at])
    if len(rows) < _FEW_ROWS:
        warn(f"The new rows count as only {len(rows)}, so a check can find little. Use a few hundred.")
    n_known = len(reference["targets"])
    if n_known < _FEW_ROWS:
        warn(f"The rows to compare with number only {n_known}, so a check can miss much drift. Fit on a few hundred.")

    prior, factors = estimate_prior(proba, reference["to_uniform"])
    confidence = np.mean(proba.max(axis=1) * factors[predicted] / (proba @ factors))
    new_signals = signals(reference["scorer"], signs_of(reference, source[rows], proba[rows]))
    measured: dict[str, float] = {}
    if targets is None:
        p_values = _unlabelled_tests(reference, new_signals, proba[rows])
    else:
        prior = np.bincount(targets, minlength=len(prior)) / len(targets)
        measured, of_guarantees = _guarantee_tests(policy, proba[rows], targets[rows])
        p_values = _labelled_tests(reference, new_signals, predicted[rows], targets[rows]) | of_guarantees
    failed = [name for name, value in p_values.items() if value <= _LEVELS[name]]
    cause = next((name if name in _ADVICE else "guarantees" for name in failed), None)
    advice = _ADVICE if targets is None else _LABELLED_ADVICE
    return DriftCheck(
        drifted=bool(failed),
        cause=cause,
        class_prior=prior,
        expected_accuracy=float(np.clip(confidence - reference["overconfidence"], 0, 1)),
        p_values=p_values,
        measured=measured,
        advice=advice[cause],
        classes=policy.classes_.tolist(),
        n_rows=len(looked_at),
        n_independent=len(rows),
    )


def _independent_rows(reference: Reference, X: Activations, groups: np.ndarray | None) -> np.ndarray:
    """One random row of each group, and of each row's copies and near copies."""
    scores = reference["scores"]
    are_coarse = not X.block_names and len(np.unique(scores)) < len(scores)  # Then equal logits make no copy.
    groups, _ = with_near_copies(X, np.ones(len(X)), groups)
    clusters = find_clusters(np.arange(len(X)) if are_coarse else content_keys(X)[1], groups)
    shuffled = np.random.default_rng(0).permutation(len(X))
    return np.sort(shuffled[np.unique(clusters[shuffled], return_index=True)[1]])


def _targets(policy: Any, y: np.ndarray) -> np.ndarray:
    return columns_of(y, policy.classes_, "policy's classes", "Use the labels that it was fitted on.")


def _unlabelled_tests(reference: Reference, new_signals: np.ndarray, proba: np.ndarray) -> dict[str, float]:
    prior, _ = estimate_prior(proba, reference["to_uniform"])
    predicted = proba.argmax(axis=1)
    known = reference["signals"], reference["predicted"], reference["targets"]
    return {
        "inputs": inputs_p_value(new_signals, predicted, *known, prior),
        "class mix": mix_p_value(predicted, reference["predicted"], _weights(reference), len(prior)),
    }


def _labelled_tests(
    reference: Reference, new_signals: np.ndarray, predicted: np.ndarray, targets: np.ndarray
) -> dict[str, float]:
    """The labels stand in for the predictions, and whether a row is predicted rightly is one more signal."""
    prior = np.bincount(targets, minlength=len(reference["prior"])) / len(targets)
    labels = reference["targets"]
    new = np.column_stack([new_signals, predicted == targets])
    known = np.column_stack([reference["signals"], reference["predicted"] == labels])
    return {
        "inputs": inputs_p_value(new, targets, known, labels, labels, prior),
        "class mix": mix_p_value(targets, labels, _weights(reference), len(prior)),
    }


def _weights(reference: Reference) -> np.ndarray:
    targets = reference["targets"]
    if reference["is_prior_given"]:
        return class_weights(targets, reference["prior"])
    return np.full(len(targets), 1 / len(targets))


def _guarantee_tests(policy: Any, proba: np.ndarray, targets: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
    """What was measured, and a p-value for each promise."""
    predicted = proba.argmax(axis=1)
    is_wrong = predicted != targets
    measured = {"accuracy": float(1 - is_wrong.mean())}
    p_values = {}
    if policy.set_thresholds_ is not None:
        is_missed = ~prediction_sets(proba, policy.set_thresholds_, policy.set_score)[np.arange(len(proba)), targets]
        measured["coverage"] = float(1 - is_missed.mean())
        p_values["coverage"] = _promise_p_value(policy, is_missed, targets, 1 - policy.coverage, share=1)
    if policy.accept_thresholds_ is not None and (rows := accepted(proba, policy.accept_thresholds_)).any():
        measured["error"] = float(is_wrong[rows].mean())
        share = policy.accepted_share_
        p_values["error"] = _promise_p_value(policy, is_wrong[rows], predicted[rows], policy.max_error, share)
    return measured, p_values


def _promise_p_value(policy: Any, has_failed: np.ndarray, classes: np.ndarray, promised: float, share: float) -> float:
    """The promise rests on `share` of the threshold rows. By class, the smallest p-value, with Bonferroni's factor."""
    n_rows = share * policy.n_threshold_rows_
    if not policy.by_class:
        return excess_p_value(int(has_failed.sum()), len(has_failed), promised, n_rows)
    reference_shares = np.bincount(policy.reference_["targets"], minlength=len(policy.classes_))
    of_classes = n_rows * reference_shares / reference_shares.sum()
    p_values = [
        excess_p_value(int(has_failed[classes == k].sum()), int(np.sum(classes == k)), promised, of_classes[k])
        for k in np.unique(classes)
    ]
    return min(1.0, len(p_values) * min(p_values))
