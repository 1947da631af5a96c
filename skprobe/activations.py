"""Activations: rows by named blocks, plus the network's logits, in memory or read lazily from a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import ArrayLike

from skprobe.common.arrays import row_max
from skprobe.messages import counted, listing
from skprobe.schema import Schema

Rows = slice | np.ndarray

# What a probability of exactly zero stands for. It is finite, so that one sure mistake cannot ruin a fit.
LOG_OF_ZERO = float(np.log(1e-12))
# What a logit of -inf becomes: finite, exact in float32, and so low that no temperature brings its class back.
MASKED = -(2.0**100)


class Store(Protocol):
    """Where the rows of `Activations` live."""

    schema: Schema
    n_rows: int

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        """Rows of a block, or of the logits (None), in the stored dtype; all columns, or just `columns`."""

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        """Rows of "row_ids" or "groups", if they were recorded."""


@dataclass
class ArrayStore:
    schema: Schema
    n_rows: int
    arrays: dict[str | None, np.ndarray]
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        if columns is None:
            return self.arrays[block][rows]
        return self.arrays[block][rows if isinstance(rows, slice) else rows[:, None], columns]

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        return self.columns[name][rows] if name in self.columns else None


class Activations:
    """The X of every estimator: each row's block features and the network's logits.

    Indexing by rows gives a view, and reads nothing.

    Parameters
    ----------
    blocks : dict of name to array of shape (n_rows, n_features), optional
        In order of depth.
    logits : array of shape (n_rows, n_classes), optional
        One column z stands for (0, z). For probabilities, see `from_probabilities`.
    class_names : sequence of length n_classes, optional
        The name of each logit column.

    Examples
    --------
    >>> X = Activations(blocks={"hidden": np.ones((3, 5))}, logits=np.zeros((3, 2)))
    >>> X[1:].shape
    (2, 7)
    """

    ndim = 2

    def __init__(
        self,
        blocks: Mapping[str, ArrayLike] | None = None,
        logits: ArrayLike | None = None,
        class_names: Sequence[Any] | np.ndarray | None = None,
    ) -> None:
        if blocks is not None and not (isinstance(blocks, Mapping) and all(isinstance(name, str) for name in blocks)):
            raise TypeError("blocks must be a dict of names to 2-D arrays; pass logits as logits=.")
        arrays: dict[str | None, np.ndarray] = {
            name: _as_matrix(values, _title(name)) for name, values in (blocks or {}).items()
        }
        sizes = {str(name): values.shape[1] for name, values in arrays.items()}
        if logits is not None:
            arrays[None] = _as_matrix(logits, "logits")
        if not arrays:
            raise ValueError("Activations are empty: pass blocks, logits or both.")
        lengths = {len(values) for values in arrays.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"{_title(name)} has {len(values)}" for name, values in arrays.items())
            raise ValueError(f"Blocks and logits must have the same number of rows, but {counts}.")
        names = None if class_names is None else np.asarray(class_names).tolist()
        schema = Schema(sizes, None if logits is None else arrays[None].shape[1], names)
        if names is not None and schema.n_classes not in (None, len(names)):
            raise ValueError(
                f"class_names has {len(names)} names for {schema.n_classes} classes; give one for each column."
            )
        self._store: Store = ArrayStore(schema, lengths.pop(), arrays)
        self._rows: np.ndarray | None = None

    @classmethod
    def from_probabilities(
        cls, probabilities: ArrayLike, class_names: Sequence[Any] | np.ndarray | None = None
    ) -> Activations:
        """Activations with no blocks, whose logits are the logs of `probabilities`.

        The shape is (n_rows, n_classes); one column is the second of two classes. A zero counts as 1e-12,
        or as less where its row holds smaller values.
        """
        given = np.asarray(probabilities)
        p = as_distributions(_as_matrix(given[:, None] if given.ndim == 1 else given, "probabilities"))
        with np.errstate(divide="ignore"):
            return cls(logits=_lift_minus_infinity(np.log(p)), class_names=class_names)

    @classmethod
    def from_store(cls, store: Store, rows: np.ndarray | None = None) -> Activations:
        """A view of some rows of a store, or of all."""
        view = cls.__new__(cls)
        view._store = store
        view._rows = rows
        return view

    @property
    def block_names(self) -> list[str]:
        """The blocks' names, in order of depth."""
        return list(self.schema.block_sizes)

    @property
    def block_sizes(self) -> list[int]:
        """The number of features of each block, in the order of `block_names`."""
        return list(self.schema.block_sizes.values())

    @property
    def class_names(self) -> list[Any] | None:
        """The name of each logit column, if they are known."""
        names = self.schema.class_names
        return None if names is None else list(names)

    @property
    def shape(self) -> tuple[int, int]:
        """That of `to_numpy()`: (n_rows, all blocks' features + logit columns)."""
        return len(self), sum(self.block_sizes) + (self.schema.n_logits or 0)

    @property
    def logits(self) -> np.ndarray | None:
        """The network's logits, of shape (n_rows, n_classes), or None."""
        return None if self.schema.n_logits is None else _widened(self.stored(None))

    @property
    def row_ids(self) -> np.ndarray:
        """Where each row came from: its file or id if extraction recorded one, else its row number."""
        ids = self._store.column("row_ids", self._locate(slice(None)))
        return np.arange(self._store.n_rows)[self._locate(slice(None))] if ids is None else ids

    @property
    def groups(self) -> np.ndarray | None:
        """Each row's group, if extraction recorded one."""
        return self._store.column("groups", self._locate(slice(None)))

    def block(self, name: str) -> np.ndarray:
        """One block's features, of shape (n_rows, n_features), in float32 or wider."""
        if name not in self.schema.block_sizes:
            raise KeyError(f"There is no block {name!r}; the blocks are {listing(self.block_names, 30)}.")
        return _widened(self.stored(name))

    def to_numpy(self) -> np.ndarray:
        """Read everything into one array: the blocks in order, then the logits."""
        parts = [self.block(name) for name in self.block_names]
        logits = self.logits
        return np.hstack(parts if logits is None else [*parts, logits])

    def __len__(self) -> int:
        return self._store.n_rows if self._rows is None else len(self._rows)

    def __getitem__(self, key: Any) -> Activations:
        rows = select_rows(key, len(self))
        return self.from_store(self._store, rows if self._rows is None else self._rows[rows])

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Activations do not convert to an array implicitly, as that would lose the blocks. Wrap a "
            "transformer in Blockwise(...), or take .logits or .to_numpy()."
        )

    def __repr__(self) -> str:
        schema = self.schema
        return f"Activations({counted(len(self))}, blocks={schema.block_sizes}, logits={schema.n_logits})"

    # The rest is for skprobe's and extract's own code, and is no part of the public interface.

    @property
    def schema(self) -> Schema:
        return self._store.schema

    @property
    def store(self) -> Store:
        return self._store

    def stored(self, block: str | None, rows: Rows = slice(None), columns: np.ndarray | None = None) -> np.ndarray:
        """Rows of a block, or of the logits (None), as stored. They may be the user's own: never write to them."""
        return self._store.read(block, self._locate(rows), columns)

    def shifted_logits(self, rows: Rows = slice(None)) -> np.ndarray:
        """Finite float64 logits of at least two columns, with each row's largest at zero, and MASKED for -inf."""
        given = self.stored(None, rows)
        if given.shape[1] == 1:
            self.refuse_non_finite(None, given, rows)
            given = np.hstack([np.zeros_like(given), given])
        top = row_max(given)
        if not np.isfinite(top).all():
            allowed = np.isneginf(given) & (top != -np.inf)
            self.refuse_non_finite(None, np.where(allowed, 0, given), rows)
        shifted = np.subtract(given, top, dtype=np.float64)
        return np.maximum(shifted, MASKED, out=shifted)

    def with_blocks(self, blocks: Mapping[str, ArrayLike], made_by: str) -> Activations:
        """The same rows with other features, marked so that they are never taken for the network's own."""
        arrays = {name: _as_matrix(values, _title(name)) for name, values in blocks.items()}
        sizes = {name: values.shape[1] for name, values in arrays.items()}
        provenance = replace(self.schema.provenance, pooling=None, transformed_by=made_by)
        schema = replace(self.schema, block_sizes=sizes, provenance=provenance)
        store = ArrayStore(schema, len(self), {}, {"row_ids": self.row_ids})
        store.arrays.update(arrays.items())
        if (logits := self.logits) is not None:
            store.arrays[None] = logits
        if (groups := self.groups) is not None:
            store.columns["groups"] = groups
        return self.from_store(store)

    def refuse_non_finite(self, block: str | None, values: np.ndarray, rows: Rows) -> None:
        """Name the first NaN or infinity in `values`, which are these rows of that block."""
        bad = np.argwhere(~np.isfinite(values))
        if len(bad):
            row, column = bad[0]
            value = "NaN" if np.isnan(values[row, column]) else f"{values[row, column]:+}"
            raise ValueError(
                f"X contains {value} in row {np.arange(len(self))[rows][row]}, column {column} of "
                f"{_title(block)}. Remove that row, or find why the network gave it."
            )

    def _locate(self, rows: Rows) -> Rows:
        return rows if self._rows is None else self._rows[rows]


def select_rows(key: Any, n_rows: int) -> np.ndarray:
    """The row numbers that `key` picks. scikit-learn passes `(rows, Ellipsis)`."""
    if isinstance(key, tuple):
        rest = key[1] if len(key) == 2 else None
        if not (rest is Ellipsis or (isinstance(rest, slice) and rest == slice(None))):
            raise IndexError("Only rows can be indexed; for columns use .block(name) or .logits.")
        key = key[0]
    if isinstance(key, str):
        raise IndexError(f"Only rows can be indexed; for a block use .block({key!r}).")
    if isinstance(key, slice):
        return np.arange(*key.indices(n_rows))
    rows = np.atleast_1d(np.arange(n_rows)[key])
    if rows.ndim != 1:
        raise IndexError(f"Row numbers must be one-dimensional; got the shape {rows.shape}.")
    return rows


def as_distributions(values: np.ndarray) -> np.ndarray:
    """Check rows of probabilities, and give them as float64. One column is the second of two classes."""
    p = values.astype(np.float64, copy=False)
    bad = np.argwhere(~((p >= 0) & (p <= 1.001)))
    if len(bad):
        raise ValueError(
            f"Probabilities must lie in [0, 1], but row {bad[0][0]} holds {p[tuple(bad[0])]}. "
            "If these are logits, pass them as logits, or apply a softmax first."
        )
    if p.shape[1] == 1:
        return np.hstack([np.maximum(1 - p, 0), p])
    totals = p.sum(axis=1)
    off = np.flatnonzero(np.abs(totals - 1) > 0.05)  # Room for rounded decimals, and no more.
    if len(off):
        raise ValueError(
            f"Each row of probabilities must sum to 1, but row {off[0]} sums to {totals[off[0]]:.4g}. "
            "Give one column for every class; independent sigmoid outputs are not supported."
        )
    return p


def _lift_minus_infinity(logits: np.ndarray) -> np.ndarray:
    if logits.size == 0 or logits.min() > -np.inf:
        return logits
    lowest = np.where(np.isneginf(logits), 0, logits).min(axis=1, keepdims=True)
    return np.maximum(logits, np.minimum(lowest - 1, LOG_OF_ZERO))


def _title(block: str | None) -> str:
    return "logits" if block is None else f"block {block!r}"


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _as_matrix(values: Any, title: str) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor, on any device; bfloat16 has no numpy form.
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
        values = values.numpy()
    array = np.asarray(values)
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"{title} must be 2-D with at least one column, but its shape is {array.shape}. "
            "Reshape it with .reshape(n_rows, -1)."
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{title} must hold real numbers, not {array.dtype}.")
    return array if array.dtype in (np.float16, np.float32, np.float64) else array.astype(np.float64)
