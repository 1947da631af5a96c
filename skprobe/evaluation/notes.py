"""The reasons to doubt a comparison's table."""

import numpy as np

from skprobe.calibrators.review import Review
from skprobe.evaluation.outcome import BASELINE, Outcome
from skprobe.evaluation.splits import Split, Splits
from skprobe.messages import counted
from skprobe.rows.notes import Note, warn_of

_COSTLY_DOUBT = 0.03  # Of the NLL.


def warn_of_unfit_rows(holdout: Split) -> None:
    """What a single fit would warn of, said of the whole set."""
    review = _review(holdout)
    warn_of(review.too_few_rows(), review.at_chance(holdout.X.schema.provenance))


def notes_on_rows(splits: Splits, outcome: Outcome, has_class_prior: bool) -> list[Note | None]:
    review = _review(splits.holdout)
    first_test = next(iter(splits.tests.values()), None)
    best = min(outcome.answers, key=outcome.nll)
    seen = review.seen_by_network()
    if first_test is not None:
        seen = review.easier_than(_review(first_test)) or (None if review.error_rate else seen)
    return [
        splits.holdout.near_copies,
        *(test.near_copies for test in splits.tests.values()),
        review.class_subset(),
        None if has_class_prior else review.class_mix(outcome.gain(best, BASELINE)),
        seen,
    ]


def few_rows(outcome: Outcome, recommended: str, candidates: list[str]) -> Note | None:
    """The rows cannot rule out that another method is much better than the recommended one."""
    gains = {name: _possible_gain(outcome, name, recommended) for name in candidates}
    rival = max(gains, key=gains.__getitem__)
    if not gains[rival] > _COSTLY_DOUBT:
        return None
    return Note(
        "few rows",
        f"With {counted(outcome.n_units, 'separate row')} to score, {recommended!r} cannot be told from {rival!r}, "
        f"whose NLL may be as much as {gains[rival]:.1%} lower. Label more rows, and compare again.",
    )


def _possible_gain(outcome: Outcome, method: str, other: str) -> float:
    """The share of `other`'s NLL that `method` takes off, at the hopeful end of its 95% interval."""
    if method == other or not outcome.nll(other) or not np.isfinite(outcome.nll(method)):
        return 0.0
    low = outcome.interval("nll", method, other)[1]
    return min(1.0, -low / outcome.nll(other))


def _review(split: Split) -> Review:
    return Review(split.X.shifted_logits(), split.columns, np.ones(len(split.X)), split.groups)
