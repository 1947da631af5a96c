"""Activations: rows by named blocks, plus the network's logits, in memory or read lazily from a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn, Protocol

import numpy as np
from numpy.typing import ArrayLike

from skprobe.common.arrays import as_numpy, row_max
from skprobe.labels.headers import counts_from, header_classes, header_of, header_order
from skprobe.messages import check_choice, counted, listing
from skprobe.schema import Schema
from skprobe.tasks import Task

Rows = slice | np.ndarray
RowKey = int | Rows | Sequence[Any]

# The logit that a probability of exactly zero gets. It is finite, so that one confident mistake cannot ruin a fit.
LOG_OF_ZERO = float(np.log(1e-12))
# A logit of -inf becomes this. It is finite, exact in float32, and so low that no temperature brings its class back.
MASKED = -(2.0**100)
NOT_AN_ARRAY = "Activations do not convert to an array implicitly"


class Store(Protocol):
    """The storage behind `Activations`: arrays in memory, or a cache on disk."""

    schema: Schema
    n_rows: int

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        """Return rows of a block, or of the logits if `block` is None, in the stored dtype and the given columns."""

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        """Return rows of "row_ids", "groups", "positions" or "responses", or None if that was not recorded."""


@dataclass
class ArrayStore:
    """A `Store` in memory. `arrays` holds each block under its name, and the logits under None."""

    schema: Schema
    n_rows: int
    arrays: dict[str | None, np.ndarray]
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def read(self, block: str | None, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        if columns is None:
            return self.arrays[block][rows]
        if isinstance(rows, slice):
            return self.arrays[block][rows, columns]
        return self.arrays[block][np.ix_(rows, columns)]

    def column(self, name: str, rows: Rows) -> np.ndarray | None:
        return self.columns[name][rows] if name in self.columns else None


class Activations:
    """The X of every estimator: each row's block features and the network's logits.

    Indexing by rows gives a view, and reads nothing.

    Parameters
    ----------
    blocks : dict of name to array of shape (n_rows, n_features), optional
        The features of each hidden layer or block of the network, in order of depth.
    logits : array or DataFrame of shape (n_rows, n_classes), optional
        A single column z stands for the two logits (0, z). For probabilities, see `from_probabilities`. The columns
        of a DataFrame name the classes, as "cat" and "logit_cat" do.
    class_names : sequence of length n_classes, optional
        The name of each logit column. If a DataFrame names the same classes, its columns are put in this order.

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
        arrays, sizes = _block_arrays(blocks or {})
        n_logits = None
        if logits is not None:
            arrays[None] = _as_matrix(logits, "logits")
            n_logits = arrays[None].shape[1]
        if not arrays:
            raise ValueError("Activations are empty: pass blocks, logits or both.")
        lengths = {len(values) for values in arrays.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"{_in_words(name)} has {len(values)}" for name, values in arrays.items())
            raise ValueError(f"Blocks and logits must have the same number of rows, but {counts}.")
        names = None if class_names is None else np.asarray(class_names).tolist()
        schema = Schema(sizes, n_logits, names)
        if names is not None and schema.n_classes not in (None, len(names)):
            raise ValueError(
                f"class_names has {len(names)} names for {schema.n_classes} classes; give one for each column."
            )
        self._store: Store = _with_header(ArrayStore(schema, lengths.pop(), arrays), header_of(logits))
        self._rows: np.ndarray | None = None

    @classmethod
    def from_probabilities(
        cls,
        probabilities: ArrayLike,
        class_names: Sequence[Any] | np.ndarray | None = None,
        *,
        task: Literal["classes", "multilabel"] = "classes",
    ) -> Activations:
        """Return Activations with no blocks, whose logits are the logarithms of `probabilities`.

        The shape is (n_rows, n_classes). A single column is the probability of the second of two classes. A zero
        counts as 1e-12, or as less where its row holds smaller values. The columns of a DataFrame name the classes.

        With `task="multilabel"`, each column is an independent label's probability, and the logits are its log-odds.
        """
        check_choice("task", task, ("classes", "multilabel"))
        given = as_numpy(probabilities)
        if given.ndim == 1:
            given = given[:, None]
        if task == "multilabel":
            logits = log_odds_of(_as_matrix(given, "probabilities"))
            return cls(logits=logits, class_names=class_names).with_header(header_of(probabilities)).with_task(task)
        distributions = as_distributions(_as_matrix(given, "probabilities"))
        return cls(logits=_finite_logarithms(distributions), class_names=class_names).with_header(
            header_of(probabilities)
        )

    @classmethod
    def from_store(cls, store: Store, rows: np.ndarray | None = None) -> Activations:
        """Return a view of some rows of a store, or of all its rows."""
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
        """The shape of `to_numpy()`: the number of rows, and the number of features and logits together."""
        return len(self), sum(self.block_sizes) + (self.schema.n_logits or 0)

    @property
    def logits(self) -> np.ndarray | None:
        """The network's logits, of shape (n_rows, n_classes), or None."""
        return None if self.schema.n_logits is None else _at_least_float32(self.stored(None))

    @property
    def row_ids(self) -> np.ndarray:
        """Where each row came from: its file or id if extraction recorded one, else its row number."""
        rows = self._store_rows(slice(None))
        ids = self._store.column("row_ids", rows)
        if ids is None:
            return np.arange(self._store.n_rows)[rows]
        return ids

    @property
    def groups(self) -> np.ndarray | None:
        """Each row's group, if extraction recorded one."""
        return self._store.column("groups", self._store_rows(slice(None)))

    @property
    def positions(self) -> np.ndarray | None:
        """Where each row lies in its input, which `row_ids` names. It is None unless the rows are words or pixels.

        A word has its index in its text, in the shape (n_rows, 1). A pixel has its row and column, in (n_rows, 2).
        """
        return self._store.column("positions", self._store_rows(slice(None)))

    @property
    def responses(self) -> np.ndarray | None:
        """Each row's response as a text, if the model wrote them during the extraction. Otherwise it is None."""
        return self._store.column("responses", self._store_rows(slice(None)))

    def block(self, name: str) -> np.ndarray:
        """Return one block's features, of shape (n_rows, n_features), in float32 or wider."""
        if name not in self.schema.block_sizes:
            raise KeyError(f"There is no block {name!r}; the blocks are {listing(self.block_names, 30)}.")
        return _at_least_float32(self.stored(name))

    def to_numpy(self) -> np.ndarray:
        """Read everything into one array: the blocks in order, then the logits."""
        parts = [self.block(name) for name in self.block_names]
        logits = self.logits
        if logits is not None:
            parts.append(logits)
        return np.hstack(parts)

    def __len__(self) -> int:
        return self._store.n_rows if self._rows is None else len(self._rows)

    def __getitem__(self, key: RowKey) -> Activations:
        rows = select_rows(key, len(self))
        if self._rows is not None:
            rows = self._rows[rows]
        return self.from_store(self._store, rows)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"{NOT_AN_ARRAY}, as that would lose the blocks. Wrap a "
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
        """Return rows of a block as stored, or of the logits if `block` is None.

        The result may be the user's own array, so never write to it.
        """
        return self._store.read(block, self._store_rows(rows), columns)

    def shifted_logits(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return the logits in float64, shifted so that the largest of each row is zero.

        The result is finite and has at least two columns: -inf becomes MASKED, and a single logit z becomes (0, z).
        """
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
        """Return the same rows with other features, and record what made them so that nothing mixes them up."""
        arrays, sizes = _block_arrays(blocks)
        provenance = replace(self.schema.provenance, pooling=None, transformed_by=made_by)
        schema = replace(self.schema, block_sizes=sizes, provenance=provenance)
        store = ArrayStore(schema, len(self), arrays, {"row_ids": self.row_ids})
        if (logits := self.logits) is not None:
            store.arrays[None] = logits
        if (groups := self.groups) is not None:
            store.columns["groups"] = groups
        if (positions := self.positions) is not None:
            store.columns["positions"] = positions
        if (responses := self.responses) is not None:
            store.columns["responses"] = responses
        return self.from_store(store)

    def with_task(self, task: Task) -> Activations:
        """Return the same rows, with a record of the task that they did not state themselves."""
        store = copy(self._store)
        store.schema = replace(self.schema, provenance=replace(self.schema.provenance, task=task))
        return self.from_store(store, self._rows)

    def with_header(self, header: list[str] | None) -> Activations:
        """Return these rows, which are in memory, as if their logits had come in a DataFrame with this header."""
        assert isinstance(self._store, ArrayStore)
        return self.from_store(_with_header(self._store, header), self._rows)

    def without_header(self) -> Activations:
        """Return these rows with no record of a DataFrame's header, so that every numeric label is a column number."""
        if not isinstance(self._store, ArrayStore) or self.schema.provenance.logit_header is None:
            return self
        schema = replace(self.schema, provenance=replace(self.schema.provenance, logit_header=None))
        return self.from_store(replace(self._store, schema=schema), self._rows)

    def refuse_non_finite(self, block: str | None, values: np.ndarray, rows: Rows) -> None:
        """Raise an error that names the first NaN or infinity in `values`, which are these `rows` of `block`."""
        bad = np.argwhere(~np.isfinite(values))
        if len(bad):
            row, column = bad[0]
            value = "NaN" if np.isnan(values[row, column]) else f"{values[row, column]:+}"
            raise ValueError(
                f"X contains {value} in row {np.arange(len(self))[rows][row]}, column {column} of "
                f"{_in_words(block)}. Remove that row, or find why the network gave it."
            )

    def _store_rows(self, rows: Rows) -> Rows:
        """Turn row numbers of this view into row numbers of the store."""
        return rows if self._rows is None else self._rows[rows]


def select_rows(key: RowKey, n_rows: int) -> np.ndarray:
    """Return the row numbers that an index selects. scikit-learn passes `(rows, Ellipsis)`."""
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


def log_odds_of(probabilities: np.ndarray) -> np.ndarray:
    """Return the log-odds of independent probabilities. Those of 0 and 1 are finite, as if they were 1e-12 away."""
    p = _in_unit_range(probabilities).clip(max=1)
    with np.errstate(divide="ignore"):
        return (np.log(p) - np.log1p(-p)).clip(LOG_OF_ZERO, -LOG_OF_ZERO)


def _in_unit_range(values: np.ndarray) -> np.ndarray:
    """Return probabilities in float64, and refuse any value outside the range from 0 to 1."""
    p = values.astype(np.float64, copy=False)
    bad = np.argwhere(~((p >= 0) & (p <= 1.001)))
    if len(bad):
        raise ValueError(
            f"Probabilities must lie in [0, 1], but row {bad[0][0]} holds {p[tuple(bad[0])]}. "
            "If these are logits, pass them as logits, or apply a softmax first."
        )
    return p


def as_distributions(values: np.ndarray) -> np.ndarray:
    """Check rows of probabilities, and return them in float64. A single column p becomes (1 - p, p)."""
    p = _in_unit_range(values)
    if p.shape[1] == 1:
        return np.hstack([np.maximum(1 - p, 0), p])
    totals = p.sum(axis=1)
    off = np.flatnonzero(np.abs(totals - 1) > 0.05)  # This leaves room for numbers that were rounded.
    if len(off):
        raise ValueError(
            f"Each row of probabilities must sum to 1, but row {off[0]} sums to {totals[off[0]]:.4g}. "
            "Give one column for every class, and more digits if they were rounded. For independent sigmoid outputs, "
            "use Activations.from_probabilities with task='multilabel', and a MultiLabelCalibrator."
        )
    return p


def _with_header(store: ArrayStore, header: list[str] | None) -> ArrayStore:
    """Return the store with the header of its logits recorded, or else used to put them in the order of given names."""
    if header is None:
        return store
    schema = store.schema
    if schema.class_names is not None:
        order = header_order(schema.class_names, header)
        if order == sorted(order):
            return store
        logits = store.arrays[None]
        reordered = -logits if schema.n_logits == 1 else logits[:, np.argsort(order)]
        return replace(store, arrays=store.arrays | {None: reordered})
    names = header_classes(header)
    if names is not None and (len(names) == 1 or counts_from(names, 1)):
        names = None  # Only the labels can show what such a header means.
    provenance = replace(schema.provenance, logit_header=header)
    return replace(store, schema=replace(schema, class_names=names, provenance=provenance))


def _finite_logarithms(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithms. That of a zero is at most LOG_OF_ZERO, and below all others in its row."""
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities)
    if logits.size == 0 or logits.min() > -np.inf:
        return logits
    lowest = np.where(np.isneginf(logits), 0, logits).min(axis=1, keepdims=True)
    return np.maximum(logits, np.minimum(lowest - 1, LOG_OF_ZERO))


def _block_arrays(blocks: Mapping[str, ArrayLike]) -> tuple[dict[str | None, np.ndarray], dict[str, int]]:
    """Return each block as a checked array, and each block's number of features."""
    arrays: dict[str | None, np.ndarray] = {}
    sizes = {}
    for name, values in blocks.items():
        arrays[name] = _as_matrix(values, _in_words(name))
        sizes[name] = arrays[name].shape[1]
    return arrays, sizes


def _in_words(block: str | None) -> str:
    """Return the words for a block, or for the logits, in a message."""
    return "logits" if block is None else f"block {block!r}"


def _at_least_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _as_matrix(values: ArrayLike, name: str) -> np.ndarray:
    """Return a 2-D array of floats, or raise an error that calls the values by `name`."""
    array = as_numpy(values)
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"{name} must be 2-D with at least one column, but its shape is {array.shape}. "
            "Reshape it with .reshape(n_rows, -1)."
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.dtype in (np.float16, np.float32, np.float64):
        return array
    return array.astype(np.float64)
