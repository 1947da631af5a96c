"""`Source` and `Batch`, which are all that an extraction needs to know of any kind of data.

For the tasks "tokens" and "pixels", one input gives any number of rows. A source of those tasks still counts inputs:
`n_rows`, `row_ids`, `groups`, `Batch.skipped`, `Batch.groups`, `Batch.columns` and the arguments of `batches` all refer
to texts or images. It sets `has_positions`, and gives every batch `Positions`, which lists that batch's rows. The
extraction repeats each input's id and group for its rows, and shares and resumes the work by whole batches of inputs.
So an input's rows must depend only on that input, its number and the options, and never on what was read before it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from skprobe.messages import option
from skprobe.network.inputs import Inputs
from skprobe.preprocessing import JSON
from skprobe.provenance import MasksRecord
from skprobe.reading import Parts


class KnownClasses(Protocol):
    """What a source may ask about the model's classes. `extract.labels.LabelMap` has and describes these."""

    n_classes: int

    def find(self, names: Sequence[Any]) -> list[int]: ...

    def unknown_rows(self, labels: np.ndarray) -> NDArray[np.bool_]: ...

    def describe_classes(self) -> str: ...


@dataclass(frozen=True)
class Positions:
    """The words or pixels of one batch that become rows. Each array has one entry for each of those rows.

    The rows are in the order of their inputs. A position that is ignored is simply not listed, and an input may have no
    rows at all. It may then be left out of the forward passes too.
    """

    n_inputs: int  # The number of inputs in the batch, with those that have no rows and those that were skipped.
    input_indices: NDArray[np.int64]  # Each row's input, counted from the batch's first. These never decrease.
    # What `Activations.positions` holds: a word's index in its text, of shape (n_rows, 1), or a pixel's row and column
    # in the prepared image, of shape (n_rows, 2).
    in_input: NDArray[np.integer[Any]]
    # Which sequence or image of the forward passes holds each row, counted through `Batch.passes` in their order. A
    # long text has a sequence for each of its windows, and the passes may be sorted by length and differ in shape.
    pass_indices: NDArray[np.int64]
    # Where the row is in that sequence or image, in the shape of `in_input`: the index of a token, with special tokens
    # and padding counted, or again the pixel's row and column in the prepared image.
    in_pass: NDArray[np.integer[Any]]
    # The height and width of each row's mask, of shape (n_rows, 2). A mask covers just what the model's input does, at
    # any resolution. For tokens this is the length of the padded sequence, of shape (n_rows, 1).
    sizes: NDArray[np.integer[Any]]

    def __len__(self) -> int:
        return len(self.input_indices)


@dataclass
class Batch:
    """Consecutive rows of a source. An index counts from the batch's first row."""

    inputs: Inputs | None  # The inputs of the rows that could be read, or None if no row could.
    labels: NDArray[Any] | None = None  # Only a source that does not know its labels in advance sets this.
    skipped: dict[int, str] = field(default_factory=dict)  # Why each other row could not be read, by its index.
    # "row_ids" and "groups" as they are stored, from a source that has them but does not know them in advance.
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    # A source may regroup the rows into several forward passes. `inputs` is then the first pass, `later` holds the
    # others, and `order` has the index of each row of all those passes.
    later: list[Inputs] = field(default_factory=list)
    order: NDArray[np.int64] | None = None
    groups: NDArray[Any] | None = None  # Groups that only reading the rows shows, as they are stored.
    # The words or pixels that become rows. With these, `order` is not used, and `labels` has one label for each
    # position, as the user wrote it, even if the source knows its labels in advance. It is None for unlabelled data.
    positions: Positions | None = None
    unsampled_labels: NDArray[Any] | None = None  # Labels that the inputs have at positions which may give no row.

    @property
    def all_labels(self) -> NDArray[Any] | None:
        """The labels that show which classes the inputs have."""
        if self.labels is None or self.unsampled_labels is None:
            return self.labels
        return np.concatenate([self.labels, self.unsampled_labels])

    def __len__(self) -> int:
        if self.positions is not None:
            return self.positions.n_inputs
        if self.order is not None:
            return len(self.order)
        n_read = 0 if self.inputs is None else len(self.inputs)
        return n_read + len(self.skipped)

    @property
    def passes(self) -> list[Inputs]:
        """The inputs of each forward pass."""
        return [] if self.inputs is None else [self.inputs, *self.later]

    @property
    def indices(self) -> NDArray[np.int64]:
        """The index of each row that goes through the network, in the order of the passes."""
        if self.order is not None:
            return self.order[: sum(map(len, self.passes))]
        return np.array([index for index in range(len(self)) if index not in self.skipped], np.int64)


class Source(ABC):
    """Rows of inputs in a fixed order, with what is known about them before they are read."""

    n_rows: int | None = None  # This is None if only reading all the rows would tell.
    labels: NDArray[Any] | None = None  # The labels as the user wrote them.
    labels_from_files: bool = False  # Whether the labels are the names of folders or the cells of a table.
    label_names: Sequence[Any] | None = None  # What a Dataset calls its labels 0, 1, and so on.
    may_ignore_label_names: bool = False  # Whether the labels may be read as logit columns if no name is a class.
    row_ids: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None
    # The columns, or the parts of an item, that each role is read from, and those that are not read.
    used: Mapping[str, Parts] = MappingProxyType({})
    left_out: Parts | None = None
    text_pairs: bool | None = None  # Whether each row has two texts. This is None unless the rows are raw texts.
    input_header: list[str] | None = None  # The column names, if the inputs are a DataFrame of numbers.
    has_item_groups: bool = False  # Whether each batch brings the groups of its rows, as `Batch.groups`.
    batch_size: int | None = None  # The batch size of the user's own loader.
    preprocessing: JSON | None = None  # The record of the model's preprocessor, or None if the data is tensors.
    # A digest that changes whenever an input does. Without one, a resumed run reads its finished rows again to compare.
    identity: str | None = None
    may_skip: bool = False  # Whether a batch may have skipped rows. `row_ids` and `labels` must be known in advance.
    rows_per_input: int = 1  # Augmented copies follow their original, in the same batch.
    passes_per_batch: int = 1  # A source that regroups rows takes the rows of several forward passes at once.
    # Whether each batch has `positions`. `labels` may then hold the labels of all positions, or be None. They serve
    # only to name and count the classes. `identity` must cover the labels too, and whatever decides the positions.
    has_positions: bool = False
    max_positions: int | None = None  # The most rows that all the inputs give, if that is known. It sizes the cache.
    masks: MasksRecord | None = None  # How the numbers in masks are read, if the data has masks.

    @property
    def has_identity(self) -> bool:
        """Whether `identity` is not None. A source that computes it on demand overrides this, to spare that work."""
        return self.identity is not None

    def use_groups(self, groups: NDArray[Any], parts: Parts) -> None:
        """Give each input a group, in place of any that the data has. `parts` says where the groups came from."""
        self.groups = groups
        self.has_item_groups = False
        if self.n_rows is not None:
            self._check_group_count(self.n_rows)
        replaced = self.used.get("groups")
        self.used = {**self.used, "groups": parts}
        if replaced is not None:
            others = [] if self.left_out is None else self.left_out.names
            self.left_out = Parts(replaced.kind, [*others, *replaced.names])

    def _check_group_count(self, n_inputs: int) -> None:
        if self.groups is not None and len(self.groups) != n_inputs:
            raise ValueError(
                f"{option('groups')} has {len(self.groups):,} entries, but the data has {n_inputs:,} inputs. Give one "
                "group for each input, in the data's order and with no header. Inputs that cannot be read count too."
            )

    def check_labels(self, classes: KnownClasses) -> None:  # noqa: B027
        """Refuse, from now on, an input with a label that is no class. This is for labels that no batch lists."""

    def raw_inputs(self) -> Sequence[Any]:
        """Return the first raw inputs, as the preprocessor takes them: as many as are at hand without reading."""
        return []

    def paths_of(self, row_ids: list[str]) -> list[str]:
        """Return what a message should call the inputs of these rows."""
        return row_ids

    @abstractmethod
    def batches(self, start: int, stop: int | None, size: int) -> Iterator[Batch]:
        """Yield the rows from `start` up to `stop`. A source of known length yields them `size` at a time."""
