"""What a method does in practice: its accuracy, the rows that need no review, and the truth of its confidence.

The keys of the typed dicts here are keys of the entry "in_practice" of `Comparison.to_dict()`.
"""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from skprobe.evaluation.breakdown import MAX_ERRORS
from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.significance import share_interval
from skprobe.scoring.calibration_error import binned_error, chance_limit

_N_BINS = 15  # The table's ECE has the same bins.
_RARE_SHARE = 1 / 3
_BOUND_OVER_ERROR_RATE = 0.8


class Estimate(TypedDict):
    """A figure and its interval. The value is NaN if it was not measured, and the ends are if there is none."""

    value: float
    interval: list[float]


class Reliability(TypedDict):
    """How well the probabilities of an event match how often it happens."""

    probability: float  # The mean probability.
    frequency: float
    gap: float  # The expected calibration error.
    gap_by_chance: float  # With perfect calibration, the gap stays below this about 95% of the time.


class PositiveFigures(TypedDict):
    """One method's figures for the positive one of two classes."""

    recall: Estimate
    precision: Estimate
    reliability: Reliability


class AllRowsFigures(TypedDict):
    """One method's figures if the rows of no class are counted too. Every prediction for such a row is wrong."""

    accuracy: Estimate
    confidence: Reliability


class MethodInPractice(TypedDict):
    """One method's figures on one set. Only `without_review` and `all_rows` count the rows of no class."""

    accuracy: Estimate
    without_review: Estimate
    confidence: Reliability
    positive: PositiveFigures | None
    all_rows: AllRowsFigures | None  # It is None if every row has a class.
    figure: Estimate | None  # The figure that the task's field reports, if there is one.


class InPractice(TypedDict):
    """The recommended method beside another, on one set. The changes are the former's figures minus the latter's."""

    beside: str | None
    max_error: float
    n_policy_rows: int | None
    methods: dict[str, MethodInPractice]
    accuracy_change: Estimate | None
    without_review_change: Estimate | None
    figure_change: Estimate | None


def in_practice(
    outcomes: Mapping[str, Outcome], recommended: str, positive: int | None, max_error: float | None
) -> dict[str, InPractice]:
    """Return the figures that a report leads with, for each scored set.

    `positive` is the positive class's column. `max_error` is the user's bound on errors, or None to have one chosen.
    """
    first = next(iter(outcomes.values()))
    beside: str | None = first.traits.baseline
    if recommended == beside:
        beside = "uncalibrated" if "uncalibrated" in first.methods else None
    bound = max_error or _telling_bound(first, [recommended, beside or recommended])
    return {name: _on_one_set(outcome, recommended, beside, bound, positive) for name, outcome in outcomes.items()}


def positive_column(columns: np.ndarray, class_names: list[object]) -> int | None:
    """Return the column of the positive class, or None unless there are two classes.

    As for a policy, it is 1 or True. Of other classes it is the second, unless the first is clearly the rarer.
    """
    if len(class_names) != 2:
        return None
    names = [str(name) for name in class_names]
    if set(names) in ({"0", "1"}, {"False", "True"}):
        return names.index(max(names))
    return 0 if np.mean(columns == 0) < _RARE_SHARE else 1


def positive_probabilities(outcome: Outcome, method: str, positive: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's probability of the positive one of two classes, and 1.0 where that is the row's label."""
    confidence, _ = outcome.answers[method]
    proba = np.where(_is_called_positive(outcome, method, positive), confidence, 1 - confidence).clip(0, 1)
    return proba, np.where(outcome.columns == positive, 1.0, 0.0)


def _telling_bound(outcome: Outcome, methods: list[str]) -> float:
    """Return the one of MAX_ERRORS that says the most about these methods. It favours none of them.

    That is the loosest bound that is well below their error rates, since at a higher one every row is accepted. But if
    the rows are too few for any of the methods to meet it in most trials, it is the next bound that one of them meets.
    """
    n_right = max(outcome.answers[method][1].sum() for method in methods)
    error_rate = 1 - n_right / (outcome.n_rows + outcome.n_unknown)
    loosest = max(int(np.searchsorted(MAX_ERRORS, _BOUND_OVER_ERROR_RATE * error_rate)) - 1, 0)
    for bound in MAX_ERRORS[loosest:]:
        if any(np.median(outcome.accepted_shares(method, bound)) > 0 for method in methods):
            return bound
    return MAX_ERRORS[loosest]


def _on_one_set(
    outcome: Outcome, recommended: str, beside: str | None, bound: float, positive: int | None
) -> InPractice:
    methods = [recommended] if beside is None else [recommended, beside]
    figures = {method: _method_figures(outcome, method, bound, positive) for method in methods}
    accuracy_change = None
    without_review_change = None
    figure_change = None
    if beside is not None:
        mean, low, high = outcome.difference("accuracy", recommended, beside)
        accuracy_change = _estimate(outcome, mean, low, high)
        changes = outcome.accepted_shares(recommended, bound) - outcome.accepted_shares(beside, bound)
        without_review_change = _over_trials(outcome, changes)
        if outcome.figure is not None:
            figure_change = _estimate(outcome, *outcome.difference(outcome.figure, recommended, beside))
    return {
        "beside": beside,
        "max_error": bound,
        "n_policy_rows": outcome.n_policy_rows,
        "methods": figures,
        "accuracy_change": accuracy_change,
        "without_review_change": without_review_change,
        "figure_change": figure_change,
    }


def _method_figures(outcome: Outcome, method: str, bound: float, positive: int | None) -> MethodInPractice:
    confidence, hits = outcome.answers[method]
    weights = np.ones(len(hits)) if outcome.weights is None else outcome.weights
    return {
        "accuracy": _share(outcome, hits, weights),
        "without_review": _over_trials(outcome, outcome.accepted_shares(method, bound)),
        "confidence": _reliability(outcome, confidence, hits, weights, outcome.clusters),
        "positive": None if positive is None else _positive_figures(outcome, method, positive, weights),
        "all_rows": _all_rows_figures(outcome, method, weights) if outcome.n_unknown else None,
        "figure": None if outcome.figure is None else _estimate(outcome, *outcome.figure_interval(method)),
    }


def _all_rows_figures(outcome: Outcome, method: str, known_weights: np.ndarray) -> AllRowsFigures:
    confidence, hits, clusters = outcome.all_answers(method)
    # A class prior shifts weight among the classes, and leaves the rows of no class their share.
    weights = np.concatenate([known_weights / known_weights.mean(), np.ones(outcome.n_unknown)])
    return {
        "accuracy": _estimate(outcome, *share_interval(hits, clusters, weights)),
        "confidence": _reliability(outcome, confidence, hits, weights, clusters),
    }


def _positive_figures(outcome: Outcome, method: str, positive: int, weights: np.ndarray) -> PositiveFigures:
    _, hits = outcome.answers[method]
    proba, is_positive = positive_probabilities(outcome, method, positive)
    return {
        "recall": _share(outcome, hits, weights * is_positive),
        "precision": _share(outcome, hits, weights * _is_called_positive(outcome, method, positive)),
        "reliability": _reliability(outcome, proba, is_positive, weights, outcome.clusters),
    }


def _share(outcome: Outcome, hits: np.ndarray, weights: np.ndarray) -> Estimate:
    return _estimate(outcome, *share_interval(hits, outcome.clusters, weights))


def _reliability(
    outcome: Outcome, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> Reliability:
    gap_by_chance = np.nan
    if outcome.has_intervals:
        gap_by_chance = chance_limit(scores, hits, weights, clusters, _N_BINS)
    return {
        "probability": float(np.average(scores, weights=weights)),
        "frequency": float(np.average(hits, weights=weights)),
        "gap": binned_error(scores, hits, weights, _N_BINS, "uniform", debiased=False),
        "gap_by_chance": gap_by_chance,
    }


def _is_called_positive(outcome: Outcome, method: str, positive: int) -> np.ndarray:
    """Return where the method predicts the positive class. Of two classes, a wrong prediction is the other one."""
    _, hits = outcome.answers[method]
    return (outcome.columns == positive) == (hits == 1)


def _over_trials(outcome: Outcome, values: np.ndarray) -> Estimate:
    """Return the mean of a figure over the trials, and the range of all but the least and the greatest."""
    if len(values) == 1:
        return _estimate(outcome, float(values[0]), np.nan, np.nan)
    ordered = np.sort(values).tolist()
    return _estimate(outcome, float(values.mean()), ordered[1], ordered[-2])


def _estimate(outcome: Outcome, value: float, low: float, high: float) -> Estimate:
    return {"value": value, "interval": [low, high] if outcome.has_intervals else [np.nan, np.nan]}
