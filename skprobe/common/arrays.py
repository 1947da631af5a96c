"""Small operations on arrays of rows."""

from collections.abc import Iterator

import numpy as np


def row_chunks(n_rows: int, width: int, values: int = 2**22) -> Iterator[slice]:
    """Cut rows of `width` values each into slices of about `values` values."""
    step = max(1, values // max(width, 1))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def raw_bytes(values: np.ndarray) -> memoryview:
    """An array's bytes in C order, copied only if they are not laid out so."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def decoded(values: np.ndarray) -> np.ndarray:
    """A stored column with its text, if it holds any, as str."""
    return np.char.decode(values, "utf-8", "surrogateescape") if values.dtype.kind == "S" else values


def row_max(values: np.ndarray) -> np.ndarray:
    """The maximum of each row, as a column. numpy is slow along a short last axis, and quick across it."""
    if values.shape[1] <= 32:
        return np.ascontiguousarray(values.T).max(axis=0)[:, None]
    return values.max(axis=1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - row_max(logits)
    shifted -= np.log(np.exp(shifted) @ np.ones(logits.shape[1]))[:, None]
    return shifted


def spread_over(n_rows: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced row numbers."""
    count = min(n_rows, most)
    return np.arange(count) * n_rows // max(count, 1)
