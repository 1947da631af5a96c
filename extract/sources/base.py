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

    def __len__(self) -> int:
        return (0 if self.inputs is None else len(self.inputs)) + len(self.skipped)


class Source(ABC):
    """Rows in a fixed order."""

    n_rows: int | None = None  # None when only reading them all would tell.
    labels: np.ndarray | None = None  # As the user wrote them.
    from_files: bool = False  # Whether the labels are the names of folders, or the cells of a table.
    label_names: Sequence[Any] | None = None  # What the label 0, 1, ... of a Dataset is called.
    row_ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    batch_size: int | None = None  # The size that the user's own loader has.
    preprocessing: dict[str, Any] | None = None  # As JSON: what this source does to make the model's inputs.
    # A digest that changes whenever an input does. Without one, resuming reads the done rows again to compare.
    identity: str | None = None
    may_skip: bool = False  # Whether batches may report skipped rows. It needs `row_ids` and `labels` known ahead.
    rows_per_input: int = 1  # Augmented copies follow their original, in its batch.

    @abstractmethod
    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Rows `start` up to `stop`. A source of known length gives them `size` at a time."""
