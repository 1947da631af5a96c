"""ProbeLogits, which probes hand to a calibrator. Together with the network's logits, they are the paper's R(x)."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from skprobe.activations import LOG_OF_ZERO, MASKED, Activations, RowKey, Rows, select_rows
from skprobe.common.atomic import writing
from skprobe.common.reuse import distinct
from skprobe.messages import counted
from skprobe.rows.near_copies import Sketch
from skprobe.rows.validation import DerivedRows

_MEMORY_BYTES = 2**29  # If the tables of one kind of probe are larger than this together, they go to temporary files.


class LogitTable:
    """One probe's logits, of shape (n_rows, n_classes), in memory or in a temporary file.

    `n_tables` says how many tables of this size will exist together, which decides where they are kept.
    """

    def __init__(self, n_rows: int, n_classes: int, dtype: DTypeLike, n_tables: int = 1) -> None:
        self.shape = (n_rows, n_classes)
        self.dtype = np.dtype(dtype)
        self._values: np.ndarray | None = None
        if n_tables * n_rows * n_classes * self.dtype.itemsize <= _MEMORY_BYTES:
            self._values = np.empty(self.shape, dtype)
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            # Closing the raw file skips the flush, which would fail again after a failed write.
            weakref.finalize(self, self._file.raw.close)

    def write(self, rows: slice, values: np.ndarray) -> None:
        """Store the logits of some consecutive rows."""
        if self._values is not None:
            self._values[rows] = values
            return
        with writing(f"the probes' logits to a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
            self._file.seek(rows.start * self.shape[1] * self.dtype.itemsize)
            self._file.write(np.ascontiguousarray(values, self.dtype).data)
            self._file.flush()

    def read(self, rows: Rows) -> np.ndarray:
        """Return the logits of some rows."""
        if self._values is not None:
            return self._values[rows]
        # Each read maps the file anew, so its pages are released together with the result.
        return np.memmap(self._file, self.dtype, "r", shape=self.shape)[rows]

    def __getstate__(self) -> dict[str, object]:
        """Pickle the values themselves, because a temporary file cannot be pickled."""
        return {"shape": self.shape, "dtype": self.dtype, "_values": np.array(self.read(slice(None)))}


@dataclass(frozen=True, eq=False)
class ProbeLogits(DerivedRows):
    """Each probe's log-probabilities for the rows of `source`, in the network's column order.

    If the rows have many labels each, the tables hold each label's log-odds instead.
    """

    source: Activations
    names: list[str]  # The name of each probe.
    blocks: list[str]  # The deepest block that each probe reads.
    tables: list[LogitTable]  # The log-probabilities of each probe.
    column_labels: np.ndarray  # The class of each column.
    fit_id: str  # A hash that tells one fit of the probes from another.
    trained_on: np.ndarray  # For each row, whether the models that gave its logits were trained on it.
    keys: np.ndarray  # The hash of each row's content.
    groups: np.ndarray | None = None
    # (n_probes, n_rows): how unusual each probe finds each row. It is None unless every probe measures that.
    novelty: np.ndarray | None = None
    is_joint: Sequence[bool] = ()  # For each probe, whether its novelty is measured on all blocks together.
    class_shares: Sequence[np.ndarray | None] = ()  # The class frequencies in each probe's training rows, if known.
    # Sketches of the probes' training rows, for finding near copies of them. Out-of-fold logits have none.
    sketches: Sequence[Sketch] = ()
    rows: np.ndarray | None = None  # If this is a subset, the index of each of its rows in the tables.
    n_train: int = 0  # How many rows of `train=` were in the fit that gave these out-of-fold logits.

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.depth * len(self.column_labels)

    @property
    def depth(self) -> int:
        """The number of probes, plus one for the network if it has logits. The paper calls it d."""
        if self.source.schema.n_logits is None:
            return len(self.tables)
        return len(self.tables) + 1

    def stack(self, rows: Rows) -> np.ndarray:
        """Return R(x) for some rows in float64, of shape (depth, n_rows, n_classes). The network comes last."""
        table_rows = rows if self.rows is None else self.rows[rows]
        n_rows = len(range(len(self))[rows]) if isinstance(rows, slice) else len(rows)
        stack = np.empty((self.depth, n_rows, len(self.column_labels)))
        for index, table in enumerate(self.tables):
            stack[index] = table.read(table_rows)
        if self.depth > len(self.tables):
            stack[-1] = network_scores(self.source, rows)
        return stack

    def agreed_classes(self, classes: ArrayLike | None) -> ArrayLike | None:
        """Return the `classes` that a calibrator of these logits should use, given its own option of that name.

        A calibrator without the option takes any names that the probes were given. An option that contradicts the
        probes is refused.
        """
        probe_labels = self.column_labels.tolist()
        is_numbered = probe_labels == list(range(len(probe_labels))) and self.column_labels.dtype != bool
        if classes is None:
            is_named_by_probes = not is_numbered and probe_labels != self.source.class_names
            return self.column_labels if is_named_by_probes else None

        given_labels = np.ravel(classes).tolist()
        # Columns that the probes only numbered may be given names, but not the same numbers in another order.
        names_numbered_columns = is_numbered and set(given_labels) != set(probe_labels)
        if given_labels != probe_labels and not names_numbered_columns:
            raise ValueError(
                f"The probes took the columns to be {probe_labels}, which is not what the calibrator's classes= says. "
                "Give the probes the same classes=."
            )
        return classes

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, key: RowKey) -> ProbeLogits:
        """Return a subset of the rows, which shares the tables."""
        rows = select_rows(key, len(self))
        return replace(
            self,
            source=self.source[rows],
            trained_on=self.trained_on[rows],
            keys=self.keys[rows],
            groups=None if self.groups is None else self.groups[rows],
            novelty=None if self.novelty is None else self.novelty[:, rows],
            rows=rows if self.rows is None else self.rows[rows],
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Return all logits as one row of features for each row, for a Pipeline whose next step is not skprobe's."""
        stack = self.stack(slice(None))
        stack[stack < MASKED / 2] = LOG_OF_ZERO
        return np.asarray(stack.transpose(1, 0, 2).reshape(self.shape), dtype)

    def __repr__(self) -> str:
        return f"ProbeLogits({counted(len(self))}, probes={self.names})"


def network_scores(X: Activations, rows: Rows = slice(None)) -> np.ndarray:
    """Return the network's column of R(x) in float64: its shifted logits, or each independent label's log-odds."""
    if X.schema.task != "multilabel":
        return X.shifted_logits(rows)
    logits = X.stored(None, rows).astype(np.float64)
    X.refuse_non_finite(None, logits, rows)
    return logits


def concatenated(parts: list[ProbeLogits], kinds: list[str]) -> ProbeLogits:
    """Join the logits that several kinds of probe gave for the same rows. Each name gains its kind: "block3:mlp"."""
    first = parts[0]
    if any(part.column_labels.tolist() != first.column_labels.tolist() for part in parts):
        raise ValueError("The probes in the list name the logit columns differently. Give them the same classes=.")
    novelties = [part.novelty for part in parts if part.novelty is not None]
    return replace(
        first,
        names=[f"{name}:{kind}" for part, kind in zip(parts, kinds, strict=True) for name in part.names],
        blocks=[block for part in parts for block in part.blocks],
        tables=[table for part in parts for table in part.tables],
        is_joint=[flag for part in parts for flag in part.is_joint],
        class_shares=[frequencies for part in parts for frequencies in part.class_shares],
        sketches=distinct(sketch for part in parts for sketch in part.sketches),
        fit_id="+".join(part.fit_id for part in parts),
        trained_on=np.any([part.trained_on for part in parts], axis=0),
        novelty=np.vstack(novelties) if len(novelties) == len(parts) else None,
    )
