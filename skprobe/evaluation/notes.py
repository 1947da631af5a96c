"""The reasons to doubt a comparison's table."""

import numpy as np

from skprobe.calibrators.review import Review
from skprobe.evaluation.outcome import BASELINE, Outcome
from skprobe.evaluation.splits import Split, Splits
from skprobe.rows.notes import Note

_COSTLY_DOUBT = 0.03  # Of the NLL.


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
    """A method looks much better than the recommended one, and the rows cannot confirm it."""
    best = min(candidates, key=outcome.nll)
    gain = outcome.gain(best, recommended)
    if not gain > _COSTLY_DOUBT:
        return None
    return Note(
        "few rows",
        f"The NLL of {best!r} is {gain:.0%} below that of {recommended!r}, but {outcome.n_units:,} separate rows "
        "cannot tell that from chance. Label more rows, and compare again.",
    )


def _review(split: Split) -> Review:
    return Review(split.X.shifted_logits(), split.columns, np.ones(len(split.X)), split.groups)
