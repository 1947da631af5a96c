"""What a fitted policy promises, and where its rows were too few, in plain words."""

from typing import Any

import numpy as np

from skprobe.decisions.acceptance import rows_for_error
from skprobe.decisions.sets import rows_for_coverage
from skprobe.messages import counted, listing


def guarantees(policy: Any) -> list[str]:
    """A sentence for each promise, and then one for their condition."""
    sentences = []
    if policy.set_thresholds_ is not None:
        rows = "each class's rows" if policy.by_class else "rows"
        sentences.append(
            f"On average, the set holds the true class for at least {_percent(policy.coverage)} of {rows}."
        )
    if policy.accept_thresholds_ is not None:
        where = ", in every predicted class" if policy.by_class else ""
        sentences.append(
            f"With {_percent(policy.confidence)} confidence, at most {_percent(policy.max_error)} of accepted rows "
            f"are wrong{where}."
        )
    if sentences:
        sentences.append(
            "This holds while new rows are like the hold-out set's, where a group or a row with its copies counts once."
        )
    return sentences


def shortfalls(policy: Any) -> list[str]:
    """A sentence for each promise that is kept only by deciding nothing, with its remedy."""
    return [text for text in (_full_sets(policy), _nothing_accepted(policy)) if text]


def _full_sets(policy: Any) -> str | None:
    if policy.set_thresholds_ is None or np.isfinite(policy.set_thresholds_).all():
        return None
    need = f"A coverage of {_percent(policy.coverage)} needs {rows_for_coverage(policy.coverage):,} threshold rows"
    if not policy.by_class:
        return f"{need}, and there are {policy.n_threshold_rows_:,}, so every set holds every class. Use more rows."
    rare = listing(policy.classes_[np.isinf(policy.set_thresholds_)])
    return f"{need} of each class. These classes have fewer, so they are in every set: {rare}. Use more rows of them."


def _nothing_accepted(policy: Any) -> str | None:
    if policy.accept_thresholds_ is None or np.isfinite(policy.accept_thresholds_).all():
        return None
    needed = rows_for_error(policy.max_error, policy.confidence, len(policy.classes_) if policy.by_class else 1)
    subject = "Nothing is accepted"
    if policy.by_class:
        subject += f" as {listing(policy.classes_[np.isinf(policy.accept_thresholds_)])}"
    return (
        f"{subject}: {counted(policy.n_threshold_rows_, 'threshold row')} cannot show an error rate of at most "
        f"{_percent(policy.max_error)}. That needs about {needed:,} confident rows{' a class' * policy.by_class} "
        "if none is wrong, and more if some are. Use more rows, or allow more errors."
    )


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
