"""Sentences that state a fitted policy's guarantees, and say where it had too few rows to be useful."""

from typing import Protocol

import numpy as np

from skprobe.decisions.acceptance import rows_for_error
from skprobe.decisions.sets import rows_for_coverage
from skprobe.messages import counted, listing


class FittedThresholds(Protocol):
    """The attributes of a fitted `DecisionPolicy` that define its guarantees. That class documents them."""

    coverage: float | None
    max_error: float | None
    confidence: float
    by_class: bool
    set_score: str
    classes_: np.ndarray
    set_thresholds_: np.ndarray | None
    accept_thresholds_: np.ndarray | None
    accepted_share_: float | None
    n_threshold_rows_: int


def guarantees(policy: FittedThresholds) -> list[str]:
    """Return a sentence for each guarantee, followed by the condition under which they hold."""
    sentences = []
    if policy.coverage is not None:
        rows = "the rows of each class" if policy.by_class else "rows"
        sentences.append(
            f"On average, the prediction set contains the true class for at least {_percent(policy.coverage)} "
            f"of {rows}."
        )
    if policy.max_error is not None:
        scope = ", within every predicted class" if policy.by_class else ""
        sentences.append(
            f"With {_percent(policy.confidence)} confidence, at most {_percent(policy.max_error)} of accepted rows "
            f"are wrong{scope}."
        )
    if sentences:
        sentences.append(
            "This holds while new rows are like the hold-out set's. A group of rows, or a row with its copies, "
            "counts as one row."
        )
    return sentences


def shortfalls(policy: FittedThresholds) -> list[str]:
    """Return a message, with the fix, for each guarantee that is met only by full sets or by accepting nothing."""
    messages = [_full_sets_message(policy), _nothing_accepted_message(policy)]
    return [message for message in messages if message is not None]


def _full_sets_message(policy: FittedThresholds) -> str | None:
    thresholds = policy.set_thresholds_
    if policy.coverage is None or thresholds is None or np.isfinite(thresholds).all():
        return None
    needed = counted(rows_for_coverage(policy.coverage))
    if policy.by_class:
        rare_classes = listing(policy.classes_[np.isinf(thresholds)])
        return (
            f"These classes are in every prediction set: {rare_classes}. A coverage of {_percent(policy.coverage)} "
            f"needs {needed} of each class to set its threshold, and they have fewer. Add rows of these classes."
        )
    return (
        f"Every prediction set contains every class. A coverage of {_percent(policy.coverage)} needs {needed} to set "
        f"the threshold, and it was set on {policy.n_threshold_rows_:,}. Add rows, or ask for less coverage."
    )


def _nothing_accepted_message(policy: FittedThresholds) -> str | None:
    thresholds = policy.accept_thresholds_
    if policy.max_error is None or thresholds is None or np.isfinite(thresholds).all():
        return None
    if policy.by_class:
        problem = f"Nothing is accepted for the predicted classes {listing(policy.classes_[np.isinf(thresholds)])}"
        n_needed = rows_for_error(policy.max_error, policy.confidence, n_bounds=len(policy.classes_))
        needed = f"{n_needed:,} confident rows of each class"
    else:
        problem = "Nothing is accepted"
        needed = f"{rows_for_error(policy.max_error, policy.confidence):,} confident rows"
    return (
        f"{problem}, because the {counted(policy.n_threshold_rows_)} set aside for the thresholds cannot show that "
        f"the error rate is at most {_percent(policy.max_error)}. That takes about {needed} if none of them is wrong, "
        f"and more otherwise. Add rows, or allow a higher error rate."
    )


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
