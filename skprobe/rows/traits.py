"""What differs between tasks once their inputs have become rows. Diagnostics, `compare` and its report read this."""

from typing import NamedTuple

from skprobe.messages import option
from skprobe.tasks import Task


class RowTraits(NamedTuple):
    """What the rows of one task are called, what their logits mean, and how their calibration is judged."""

    row: str = "row"  # What a sentence calls one row.
    input: str | None = None  # What it calls one input, if an input gives many rows.
    # Whether the largest logit is the network's prediction. A response's own probability is usually far below one
    # half, even if the response is right. It ranks responses, but it predicts no class and lacks their base rate.
    predicts_class: bool = True
    baseline: str = "temperature"  # The method that every other is measured against.
    figure: str | None = None  # The key of the figure that the task's own field reports.
    # Whether blocks may be coarser than the rows. Only a linear probe can then run at its block's own size.
    has_coarse_blocks: bool = False
    # Whether unrelated inputs give similar rows, as one word in two texts does, or one answer to two questions.
    rows_recur: bool = False
    # Whether the option `fade` applies. It is a gate for whole inputs, and its constants were chosen on whole images.
    can_fade: bool = True

    @property
    def rows(self) -> str:
        return f"{self.row}s"

    @property
    def can_bound_errors(self) -> bool:
        """Whether a policy has `max_error` for such rows. Its test needs independent rows, which positions are not."""
        return self.input is None

    @property
    def inputs(self) -> str:
        """The plural of what a user labels: texts, images, or the rows themselves."""
        return f"{self.input or self.row}s"


_TRAITS: dict[Task, RowTraits] = {
    "responses": RowTraits("response", predicts_class=False, baseline="platt", figure="auroc", rows_recur=True),
    "tokens": RowTraits("word", "text", figure="entity_f1", rows_recur=True),
    "pixels": RowTraits("pixel", "image", figure="mean_iou", has_coarse_blocks=True, rows_recur=True, can_fade=False),
    "multilabel": RowTraits(baseline="platt"),
}


def row_traits(task: Task) -> RowTraits:
    """Return the traits of a task's rows.

    >>> row_traits("classes").rows, row_traits("pixels").rows, row_traits("responses").baseline
    ('rows', 'pixels', 'platt')
    """
    return _TRAITS.get(task, RowTraits())


def check_class_options(task: Task, **options: object) -> None:
    """Refuse any of these options, which are about exclusive classes, if it is set for rows with many labels."""
    for name, value in options.items():
        if task == "multilabel" and value is not None and value is not False:
            raise ValueError(
                f"{option(name)} is for rows with one class each, but the task of these rows is 'multilabel'. Leave "
                "it out."
            )


def check_keep_top(keep_top: bool, task: Task) -> None:
    """Refuse the option `keep_top` for rows whose logits predict no class."""
    traits = row_traits(task)
    if keep_top and not traits.predicts_class:
        raise ValueError(
            f"{option('keep_top', True)} keeps the network's predicted class, but for {traits.rows} it predicts none. "
            f"Every {traits.row} whose own probability is below one half would count as wrong. Leave the option out."
        )
