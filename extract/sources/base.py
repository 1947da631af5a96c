"""What the run loop needs from any kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skprobe.network.inputs import Inputs


@dataclass
class Batch:
    """Consecutive rows of a source."""

    inputs: Inputs | None  # Of the rows that could be read; None if there are none.
    labels: np.ndarray | None = None  # Only from a source that does not know its labels ahead.
    skipped: dict[int, str] = field(default_factory=dict)  # Why each other row, by place in the batch, could not.
    # "row_ids" and "groups" as they are stored, from a source that has them but does not know them ahead.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    # Where the rows are regrouped into several forward passes: `inputs` is the first, and these are the others.
    later: list[Inputs] = field(default_factory=list)
    order: np.ndarray | None = None  # The place in the batch of each row of those passes.

    def __len__(self) -> int:
        if self.order is not None:
            return len(self.order)
        return (0 if self.inputs is None else len(self.inputs)) + len(self.skipped)

    @property
    def passes(self) -> list[Inputs]:
        return [] if self.inputs is None else [self.inputs, *self.later]

    @property
    def places(self) -> np.ndarray:
        """The place in the batch of each row that goes through the network."""
        if self.order is not None:
            return self.order[: sum(map(len, self.passes))]
        return np.array([place for place in range(len(self)) if place not in self.skipped], np.int64)


class Source(ABC):
    """Rows in a fixed order."""

    n_rows: int | None = None  # None when only reading them all would tell.
    labels: np.ndarray | None = None  # As the user wrote them.
    from_files: bool = False  # Whether the labels are the names of folders, or the cells of a table.
    label_names: Sequence[Any] | None = None  # What the label 0, 1, ... of a Dataset is called.
    may_ignore_label_names: bool = False  # Whether the numbers stand for columns, if no name is a class.
    row_ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    batch_size: int | None = None  # The size that the user's own loader has.
    preprocessing: dict[str, Any] | None = None  # As JSON: what this source does to make the model's inputs.
    # A digest that changes whenever an input does. Without one, resuming reads the done rows again to compare.
    identity: str | None = None
    may_skip: bool = False  # Whether batches may report skipped rows. It needs `row_ids` and `labels` known ahead.
    rows_per_input: int = 1  # Augmented copies follow their original, in its batch.
    passes_per_batch: int = 1  # A source that regroups rows takes those of several passes at once.

    @property
    def has_identity(self) -> bool:
        """Without the cost of working it out."""
        return self.identity is not None

    def paths_of(self, row_ids: list[str]) -> list[str]:
        """What to call the inputs of these rows in a message."""
        return row_ids

    @abstractmethod
    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Rows `start` up to `stop`. A source of known length gives them `size` at a time."""
