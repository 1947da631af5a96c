"""ProbeLogits: what probes give a calibrator. With the network's logits, it is the paper's R(x)."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skprobe.activations import LOG_OF_ZERO, MASKED, Activations, Rows, select_rows
from skprobe.common.atomic import writing
from skprobe.common.reuse import distinct
from skprobe.messages import counted
from skprobe.rows.sketches import Sketch
from skprobe.rows.validation import DerivedRows

_MEMORY_BYTES = 2**29  # For the tables of all blocks together.


class LogitTable:
    """One probe's logits, of shape (n_rows, n_classes). A large table lies in a temporary file."""

    def __init__(self, n_rows: int, n_classes: int, dtype: DTypeLike, n_tables: int = 1) -> None:
        self.shape, self.dtype = (n_rows, n_classes), np.dtype(dtype)
        self._values: np.ndarray | None = None
        if n_tables * n_rows * n_classes * self.dtype.itemsize <= _MEMORY_BYTES:
            self._values = np.empty(self.shape, dtype)
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)  # With no flush, which could fail again.

    def write(self, rows: slice, values: np.ndarray) -> None:
        if self._values is not None:
            self._values[rows] = values
        else:
            with writing(f"the probes' logits to a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
                self._file.seek(rows.start * self.shape[1] * self.dtype.itemsize)
                self._file.write(np.ascontiguousarray(values, self.dtype).data)
                self._file.flush()

    def read(self, rows: Rows) -> np.ndarray:
        if self._values is not None:
            return self._values[rows]
        return np.memmap(self._file, self.dtype, "r", shape=self.shape)[rows]  # Unmapped with the result.

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "_values": np.array(self.read(slice(None)))}


@dataclass(frozen=True, eq=False)
class ProbeLogits(DerivedRows):
    """Each probe's log-probabilities for the rows of `source`, in the network's column order."""

    source: Activations
    names: list[str]
    blocks: list[str]  # The deepest that each probe reads.
    tables: list[LogitTable]
    column_labels: np.ndarray
    fit_id: str  # Tells one fit of the probes from another.
    trained_on: np.ndarray  # Whether the probes that gave a row's logits were trained on it.
    keys: np.ndarray  # Of the rows' content.
    groups: np.ndarray | None = None
    novelty: np.ndarray | None = None  # (n_probes, n_rows): how unusual each probe finds a row, if all can tell.
    is_joint: Sequence[bool] = ()  # Whether each probe's novelty is that of all blocks together.
    class_shares: Sequence[np.ndarray | None] = ()  # Of each probe's training rows, where they are known.
    sketches: Sequence[Sketch] = ()  # Of the rows that these probes were trained on, unless they are out of fold.
    rows: np.ndarray | None = None  # The rows of the tables, if not all.

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.depth * len(self.column_labels)

    @property
    def depth(self) -> int:
        """The paper's d: the probes, and the network if it has logits."""
        return len(self.tables) + (self.source.schema.n_logits is not None)

    def stack(self, rows: Rows) -> np.ndarray:
        """R(x) for some rows, in float64, of shape (d, n_rows, n_classes), with the network last."""
        located = rows if self.rows is None else self.rows[rows]
        count = len(range(len(self))[rows]) if isinstance(rows, slice) else len(rows)
        stack = np.empty((self.depth, count, len(self.column_labels)))
        for index, table in enumerate(self.tables):
            stack[index] = table.read(located)
        if self.depth > len(self.tables):
            stack[-1] = self.source.shifted_logits(rows)
        return stack

    def agreed_classes(self, classes: Any) -> Any:
        """The `classes` that a calibrator of these logits goes by. Probes that named the columns are believed."""
        theirs = self.column_labels.tolist()
        ours = theirs if classes is None else np.ravel(classes).tolist()
        is_numbered = theirs == list(range(len(theirs))) and self.column_labels.dtype != bool
        # Numbered columns may be given names, but not each other's numbers.
        if ours != theirs and (not is_numbered or set(ours) == set(theirs)):
            raise ValueError(
                f"The probes took the columns to be {theirs}, which is not what classes= says. "
                "Give the probes the same classes=."
            )
        is_named_by_probes = not is_numbered and theirs != self.source.class_names
        return self.column_labels if classes is None and is_named_by_probes else classes

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, key: Any) -> ProbeLogits:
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
        """The logits side by side, for a final step that is not one of skprobe's."""
        stack = self.stack(slice(None))
        stack[stack < MASKED / 2] = LOG_OF_ZERO
        return np.asarray(stack.transpose(1, 0, 2).reshape(self.shape), dtype)

    def __repr__(self) -> str:
        return f"ProbeLogits({counted(len(self))}, probes={self.names})"


def concatenated(parts: list[ProbeLogits], kinds: list[str]) -> ProbeLogits:
    """The logits of several kinds of probe for the same rows, named as in "block3:mlp"."""
    if any(part.column_labels.tolist() != parts[0].column_labels.tolist() for part in parts):
        raise ValueError("The probes in the list name the logit columns differently. Give them the same classes=.")
    novelties = [part.novelty for part in parts if part.novelty is not None]
    return replace(
        parts[0],
        names=[f"{name}:{kind}" for part, kind in zip(parts, kinds, strict=True) for name in part.names],
        blocks=[block for part in parts for block in part.blocks],
        tables=[table for part in parts for table in part.tables],
        is_joint=[flag for part in parts for flag in part.is_joint],
        class_shares=[shares for part in parts for shares in part.class_shares],
        sketches=distinct(sketch for part in parts for sketch in part.sketches),
        fit_id="+".join(part.fit_id for part in parts),
        trained_on=np.any([part.trained_on for part in parts], axis=0),
        novelty=np.vstack(novelties) if len(novelties) == len(parts) else None,
    )
