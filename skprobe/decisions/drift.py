"""Drift detection: whether a batch of new rows differs from the hold-out set, and in what way.

`check_drift` runs up to four tests. Each gives a p-value that allows for the sampling noise of the reference too.

- "inputs": the inputs have changed by more than a change of class frequencies explains.
- "class mix": the class frequencies have changed, which is called label shift.
- "coverage" and "error": a guarantee of the policy fails. These two tests need labels.
"""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, stats
from scipy.sparse.linalg import splu
from sklearn.base import BaseEstimator

from skprobe import messages
from skprobe.activations import Activations
from skprobe.common.arrays import spread_over
from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.acceptance import accepted
from skprobe.decisions.guarantees import FittedThresholds
from skprobe.decisions.reference import (
    MIN_FREQUENCY,
    Reference,
    as_activations,
    drift_features,
    features_of_new_rows,
    rescaled_confidence,
    weights_for_prior,
)
from skprobe.decisions.sets import prediction_sets
from skprobe.decisions.threshold_rows import label_columns, take_rows
from skprobe.messages import counted, warn
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.validation import check_groups, check_labels

# The significance level of each test. They add up to a false alarm rate of 4%. The rest of the promised 5% is a
# margin for the t test of the inputs, which is approximate.
_LEVELS = {"inputs": 0.015, "class mix": 0.015, "coverage": 0.005, "error": 0.005}
# What it means when each test fails.
_FINDINGS = {
    "inputs": "The inputs differ from those of the hold-out set",
    "class mix": "The class frequencies differ from those that the calibrator expects",
    "coverage": "The prediction sets miss the true class more often than is guaranteed",
    "error": "The accepted rows are wrong more often than is guaranteed",
}
_MAX_ROWS = 20_000  # More new rows would add little, since the noise of the reference then dominates.
_FEW_ROWS = 50  # Below this, the user is warned that the tests have little power.
_MIN_ROWS_FOR_T_TEST = 10
_N_PERMUTATIONS = 999
_RIDGE = 0.1  # Its unit is rows. It matters only for classes that the classifier cannot tell apart.
_MAX_EM_STEPS = 1000
_EM_TOLERANCE = 1e-6


@dataclass(frozen=True, repr=False)
class DriftCheck:
    """The result of `DecisionPolicy.check`. Printing it explains the result in sentences.

    Attributes
    ----------
    drifted : bool
        Whether any test found drift. On rows like the hold-out set's, this happens in at most 5% of checks.
    cause : "inputs", "class mix", "guarantees" or None
        The first of these that was found. "class mix" is label shift: a change in the class frequencies.
    class_prior : array of shape (n_classes,)
        The class frequencies of the new rows, in the order of `classes`. Without labels they are estimated.
    expected_accuracy : float
        The accuracy, estimated without labels. It cannot be trusted if the inputs have changed.
    p_values : dict of str to float
        The p-value of each test: "inputs" and "class mix", and with labels "coverage" and "error".
    measured : dict of str to float
        What the labels show, if there are any: the "accuracy", the "coverage" of the prediction sets, and the
        "error" rate of the accepted rows. The last two are present only if the policy guarantees them.
    advice : str
        What to do about the result.
    classes : list
    n_rows : int
        How many rows were examined.
    n_independent : int
        How many of those the tests used. A group, or a row with its copies, counts once.
    """

    drifted: bool
    cause: str | None
    class_prior: np.ndarray
    expected_accuracy: float
    p_values: dict[str, float]
    measured: dict[str, float]
    advice: str
    classes: list[object]
    n_rows: int
    n_independent: int

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as plain values that JSON can hold."""
        return asdict(self) | {"class_prior": self.class_prior.tolist()}

    def __repr__(self) -> str:
        lines = [f"Drift: {self.cause or 'none found'}, in {counted(self.n_rows)}."]
        if self.n_independent < self.n_rows:
            lines.append(
                f"The tests used {self.n_independent:,} of them, since a group or a row with its copies counts once."
            )
        for name in _failed_tests(self.p_values):
            lines.append(f"{_FINDINGS[name]} ({_p_value_text(self.p_values[name])}).")
        lines.append(self._performance_text())
        lines.append(self.advice)
        return "\n".join(textwrap.fill(line, 110, break_on_hyphens=False) for line in lines)

    def _performance_text(self) -> str:
        """Say what the labels show, or without labels what accuracy is estimated."""
        if not self.measured:
            caveat = ", but that may be far too high, since the inputs have changed" if self.cause == "inputs" else ""
            return f"Without labels, the accuracy is estimated at {self.expected_accuracy:.1%}{caveat}."
        sentences = [f"The accuracy is {self.measured['accuracy']:.1%}."]
        if "coverage" in self.measured:
            sentences.append(f"The prediction set contains the true class for {self.measured['coverage']:.1%} of rows.")
        if "error" in self.measured:
            sentences.append(f"Of the accepted rows, {self.measured['error']:.1%} are wrong.")
        return " ".join(sentences)


class CheckedPolicy(FittedThresholds, Protocol):
    """What a drift check uses of a fitted `DecisionPolicy`."""

    calibrator_: BaseEstimator
    reference_: Reference

    def predict_proba(self, X: Activations | ArrayLike) -> np.ndarray: ...


class _Sample(NamedTuple):
    """Independent rows, as the tests of the inputs and of label shift see them."""

    features: np.ndarray  # Its shape is (n_rows, n_features).
    classes: np.ndarray  # Each row's label if the new rows have labels, and otherwise each row's prediction.


def check_drift(
    policy: CheckedPolicy, X: Activations | ArrayLike, y: ArrayLike | None, groups: ArrayLike | None
) -> DriftCheck:
    """Compare new rows with the policy's reference. The arguments are those of `DecisionPolicy.check`."""
    reference = policy.reference_
    if not hasattr(X, "shape"):
        X = np.asarray(X)
    activations = as_activations(policy.calibrator_, X)

    # Keep evenly spaced rows, if there are too many.
    examined = spread_over(len(activations), _MAX_ROWS)
    group_numbers = check_groups(groups, activations)
    if group_numbers is not None:
        group_numbers = group_numbers[examined]
    targets = None
    if y is not None:
        targets = label_columns(check_labels(y, len(activations)), policy.classes_, "policy")[examined]
    activations = activations[examined]
    proba = policy.predict_proba(take_rows(X, examined))

    # The estimates use all of those rows, and the tests use only the independent ones.
    prior, factors = _estimate_class_prior(proba, reference["to_uniform"])
    expected_accuracy = np.mean(rescaled_confidence(proba, factors)) - reference["overconfidence"]
    rows = _independent_rows(reference, activations, group_numbers)
    _warn_of_few_rows(n_new=len(rows), n_reference=len(reference["targets"]))
    features = drift_features(reference["scorer"], features_of_new_rows(reference, activations[rows], proba[rows]))
    measured: dict[str, float] = {}
    if targets is None:
        p_values = _shift_tests_without_labels(reference, features, proba[rows])
    else:
        prior = np.bincount(targets, minlength=len(prior)) / len(targets)
        measured, guarantee_p_values = _guarantee_tests(policy, proba[rows], targets[rows])
        p_values = _shift_tests_with_labels(reference, features, proba[rows], targets[rows]) | guarantee_p_values

    cause = _cause(p_values)
    return DriftCheck(
        drifted=cause is not None,
        cause=cause,
        class_prior=prior,
        expected_accuracy=float(np.clip(expected_accuracy, 0, 1)),
        p_values=p_values,
        measured=measured,
        advice=_advice(cause, has_labels=targets is not None),
        classes=policy.classes_.tolist(),
        n_rows=len(examined),
        n_independent=len(rows),
    )


def _independent_rows(reference: Reference, X: Activations, groups: np.ndarray | None) -> np.ndarray:
    """Return the index of one random row from each cluster: a group, or a row with its copies and near copies."""
    groups, _ = with_near_copies(X, np.ones(len(X)), groups)
    reference_has_ties = len(np.unique(reference["scores"])) < len(reference["scores"])
    if reference_has_ties and not X.block_names:
        keys = np.arange(len(X))  # Different inputs get equal logits here, so equal rows need not be copies.
    else:
        _, keys = content_keys(X)
    shuffled = np.random.default_rng(0).permutation(len(X))
    return np.sort(first_row_per_cluster(find_clusters(keys, groups), shuffled))


def _warn_of_few_rows(n_new: int, n_reference: int) -> None:
    if n_new < _FEW_ROWS:
        warn(
            f"The check has only {counted(n_new, 'independent new row')}, so it can miss much drift. "
            "Check a few hundred rows at a time."
        )
    if n_reference < _FEW_ROWS:
        warn(
            f"The policy has only {counted(n_reference, 'reference row')} to compare with, so the check can miss much "
            "drift. Fit the policy on a few hundred rows."
        )


def _failed_tests(p_values: dict[str, float]) -> list[str]:
    return [name for name, p_value in p_values.items() if p_value <= _LEVELS[name]]


def _cause(p_values: dict[str, float]) -> str | None:
    """Return the `DriftCheck.cause` that the first failed test stands for."""
    failed = _failed_tests(p_values)
    if not failed:
        return None
    return failed[0] if failed[0] in ("inputs", "class mix") else "guarantees"


def _p_value_text(p_value: float) -> str:
    return "p < 0.0001" if p_value < 1e-4 else f"p = {p_value:.2g}"


def _advice(cause: str | None, has_labels: bool) -> str:
    if cause is None:
        return "The calibrator needs no change."
    if cause == "guarantees":
        return "A guarantee fails by more than chance explains. Fit again on rows like these."
    if cause == "class mix":
        setting = messages.advice(
            shell="--class-prior set to the new frequencies", python="class_prior= set to this result's class_prior"
        )
        return (
            "This is label shift: the class frequencies have changed, but the inputs of each class look as before. "
            f"To correct the probabilities, fit again with {setting}, which needs no new labels. Of the guarantees, "
            f"only coverage with {messages.option('by_class', True)} still holds."
        )
    if has_labels:
        # This test also looks at which rows are predicted rightly, so it cannot tell new inputs from wrong labels.
        return (
            "Either the inputs have changed, by more than new class frequencies would explain, or the labels are "
            "wrong. Check that the labels are right and in the same order as the rows. If they are, the guarantees "
            "no longer hold, so fit again on rows like these."
        )
    return (
        "The inputs have changed by more than new class frequencies would explain, so the guarantees no longer hold "
        "and estimates made without labels cannot be trusted. Label some new rows, and fit again on those."
    )


def _shift_tests_without_labels(reference: Reference, features: np.ndarray, proba: np.ndarray) -> dict[str, float]:
    """Test the inputs and the class frequencies, with each row's prediction in place of its label."""
    prior, _ = _estimate_class_prior(proba, reference["to_uniform"])
    new = _Sample(features, classes=proba.argmax(axis=1))
    old = _Sample(reference["signals"], classes=reference["predicted"])
    return _shift_tests(reference, new, old, prior)


def _shift_tests_with_labels(
    reference: Reference, features: np.ndarray, proba: np.ndarray, targets: np.ndarray
) -> dict[str, float]:
    """Test the inputs and the class frequencies. Whether a row is predicted rightly is one more feature."""
    prior = np.bincount(targets, minlength=len(reference["prior"])) / len(targets)
    is_right = proba.argmax(axis=1) == targets
    was_right = reference["predicted"] == reference["targets"]
    new = _Sample(np.column_stack([features, is_right]), classes=targets)
    old = _Sample(np.column_stack([reference["signals"], was_right]), classes=reference["targets"])
    return _shift_tests(reference, new, old, prior)


def _shift_tests(reference: Reference, new: _Sample, old: _Sample, new_prior: np.ndarray) -> dict[str, float]:
    """Return the p-values of "inputs" and "class mix". `old` holds the reference rows."""
    old_targets = reference["targets"]
    if reference["is_prior_given"]:
        old_weights = weights_for_prior(old_targets, reference["prior"])
    else:
        old_weights = np.full(len(old_targets), 1 / len(old_targets))
    return {
        "inputs": _input_shift_p_value(new, old, old_targets, new_prior),
        "class mix": _label_shift_p_value(new.classes, old.classes, old_weights, n_classes=len(new_prior)),
    }


def _estimate_class_prior(proba: np.ndarray, to_uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most likely class frequencies of unlabelled rows, and the factors that adapt `proba` to them.

    This is the expectation-maximisation (EM) of Saerens et al. `to_uniform` holds the factors that adapt `proba` to
    equally common classes.
    """
    n_rows, n_classes = proba.shape
    prior = np.full(n_classes, 1 / n_classes)
    for _ in range(_MAX_EM_STEPS):
        previous = prior
        factors = np.maximum(prior, MIN_FREQUENCY) * to_uniform
        row_totals = proba @ factors
        prior = factors * ((1 / row_totals) @ proba) / n_rows  # The mean of the adapted probabilities.
        if np.abs(prior - previous).max() < _EM_TOLERANCE:
            break
    return prior, factors


def _label_shift_p_value(
    new_classes: np.ndarray, old_classes: np.ndarray, old_weights: np.ndarray, n_classes: int
) -> float:
    """Test whether two samples have the same class frequencies, by permutations of the chi-square statistic.

    `old_weights` sum to one, so dividing by the sum of their squares scales them to Kish's effective sample size.
    """
    new_counts = np.bincount(new_classes, minlength=n_classes)
    old_counts = np.bincount(old_classes, old_weights, n_classes) / (old_weights @ old_weights)
    totals = new_counts + np.rint(old_counts).astype(int)
    occurs = totals > 0
    permuted = np.random.default_rng(0).multivariate_hypergeometric(totals[occurs], len(new_classes), _N_PERMUTATIONS)
    counts = np.vstack([new_counts[occurs], permuted])  # The first row is the observed one.
    expected = totals[occurs] * len(new_classes) / totals.sum()
    chi_squares = (np.square(counts - expected) / expected).sum(axis=1)
    return float(np.mean(chi_squares >= chi_squares[0] * (1 - 1e-9)))  # The margin lets ties count despite rounding.


def _input_shift_p_value(new: _Sample, old: _Sample, old_targets: np.ndarray, new_prior: np.ndarray) -> float:
    """Test whether the mean rank of any feature differs from the old rows', once those are reweighted to `new_prior`.

    Each feature gets a two-sided t test, with Bonferroni's correction. First, an offset for each row's entry in
    `classes` is subtracted from its ranks, so that every true class has a mean of about zero. Any mixture of classes
    then has that mean too, so an error in `new_prior` hardly matters.
    """
    n_new, n_features = new.features.shape
    n_old = len(old.features)
    if min(n_new, n_old) < _MIN_ROWS_FOR_T_TEST:
        return 1.0
    ranks = stats.rankdata(np.vstack([old.features, new.features]), axis=0) / (n_old + n_new)
    ranks = ranks - ranks[:n_old].mean(axis=0)
    class_counts = np.bincount(old_targets, minlength=len(new_prior))
    offsets = _class_offsets(ranks[:n_old], old.classes, old_targets, class_counts)
    old_ranks = ranks[:n_old] - offsets[old.classes]
    new_ranks = ranks[n_old:] - offsets[new.classes]

    old_weights = new_prior[old_targets] / class_counts[old_targets]
    differences = new_ranks.mean(axis=0) - old_weights @ old_ranks

    # Each variance is estimated in two ways, and the larger is kept. A class with no old rows counts as having one.
    inverse_old_size = np.sum(new_prior**2 / np.maximum(class_counts, 1))
    row_variances = np.maximum(new_ranks.var(axis=0, ddof=1), old_weights @ old_ranks**2)
    old_mean_variances = np.maximum(row_variances * inverse_old_size, old_weights**2 @ old_ranks**2)
    standard_errors = np.sqrt(row_variances / n_new + old_mean_variances)

    largest_t = np.max(np.abs(differences) / np.maximum(standard_errors, 1e-9))
    degrees_of_freedom = max(min(n_new, 1 / inverse_old_size) - 1, 1)
    return float(min(1, 2 * n_features * stats.t.sf(largest_t, degrees_of_freedom)))


def _class_offsets(
    values: np.ndarray, classes: np.ndarray, targets: np.ndarray, class_counts: np.ndarray
) -> np.ndarray:
    """Return offsets such that, within each true class, `offsets[classes]` has about the same mean as `values`.

    This is ridge regression on the confusion matrix of `targets` and `classes`.
    """
    rows = np.arange(len(targets))
    shape = (len(class_counts), len(targets))
    sum_by_target = sparse.csr_array((1 / np.sqrt(class_counts[targets]), (targets, rows)), shape)
    class_indicators = sparse.csr_array((np.ones(len(targets)), (classes, rows)), shape)
    confusion = sum_by_target @ class_indicators.T
    normal_matrix = confusion.T @ confusion + _RIDGE * sparse.eye_array(len(class_counts))
    return splu(normal_matrix.tocsc()).solve(confusion.T @ (sum_by_target @ values))


def _guarantee_tests(
    policy: CheckedPolicy, proba: np.ndarray, targets: np.ndarray
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the figures for `DriftCheck.measured`, and a p-value for each guarantee of the policy."""
    predicted = proba.argmax(axis=1)
    is_wrong = predicted != targets
    measured = {"accuracy": float(1 - is_wrong.mean())}
    p_values = {}
    if policy.coverage is not None and policy.set_thresholds_ is not None:
        sets = prediction_sets(proba, policy.set_thresholds_, policy.set_score)
        is_missed = ~sets[np.arange(len(proba)), targets]
        measured["coverage"] = float(1 - is_missed.mean())
        p_values["coverage"] = _guarantee_p_value(
            policy, is_missed, targets, max_rate=1 - policy.coverage, n_supporting=policy.n_threshold_rows_
        )
    if policy.max_error is not None and policy.accept_thresholds_ is not None:
        rows = accepted(proba, policy.accept_thresholds_)
        if rows.any():
            n_accepted_in_fit = (policy.accepted_share_ or 0.0) * policy.n_threshold_rows_
            measured["error"] = float(is_wrong[rows].mean())
            p_values["error"] = _guarantee_p_value(
                policy, is_wrong[rows], predicted[rows], max_rate=policy.max_error, n_supporting=n_accepted_in_fit
            )
    return measured, p_values


def _guarantee_p_value(
    policy: CheckedPolicy, has_failed: np.ndarray, classes: np.ndarray, max_rate: float, n_supporting: float
) -> float:
    """Test whether rows fail at more than `max_rate`, which was guaranteed on the evidence of `n_supporting` rows.

    If the policy's guarantees are by class, each class is tested, with Bonferroni's correction.
    """
    if not policy.by_class:
        return _excess_failures_p_value(has_failed, max_rate, n_supporting)
    reference_counts = np.bincount(policy.reference_["targets"], minlength=len(policy.classes_))
    n_supporting_by_class = n_supporting * reference_counts / reference_counts.sum()
    p_values = [
        _excess_failures_p_value(has_failed[classes == column], max_rate, n_supporting_by_class[column])
        for column in np.unique(classes)
    ]
    return min(1.0, len(p_values) * min(p_values))


def _excess_failures_p_value(has_failed: np.ndarray, max_rate: float, n_supporting: float) -> float:
    """Return the chance of at least this many failures if the guarantee holds.

    A threshold from finitely many rows has a true failure rate that is only close to `max_rate`. That rate is given
    a beta distribution, so the number of failures is beta-binomial.
    """
    alpha = max_rate * n_supporting + 1
    beta = (1 - max_rate) * n_supporting + 1
    return float(stats.betabinom.sf(int(has_failed.sum()) - 1, len(has_failed), alpha, beta))
