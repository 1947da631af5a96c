"""Small operations on arrays of rows."""

from collections.abc import Iterator

import numpy as np


def as_numpy(values: object) -> np.ndarray:
    """Return a numpy array of the values, which may also be a torch tensor on any device."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        if "bfloat16" in str(tensor.dtype):  # numpy has no such type.
            tensor = tensor.float()
        return tensor.numpy()
    return np.asarray(values)


def row_chunks(n_rows: int, width: int, values: int = 2**22) -> Iterator[slice]:
    """Cut rows of `width` values each into slices of about `values` values."""
    step = max(1, values // max(width, 1))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def raw_bytes(values: np.ndarray) -> memoryview:
    """Return an array's bytes in C order. They are copied only if they are in another order."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def decoded(values: np.ndarray) -> np.ndarray:
    """Return a stored column of bytes as text, and any other column as it is."""
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "surrogateescape")
    return values


def row_max(values: np.ndarray) -> np.ndarray:
    """Return the maximum of each row, as a column."""
    if values.shape[1] <= 32:  # numpy reduces a short last axis slowly, so it pays to transpose first.
        return np.ascontiguousarray(values.T).max(axis=0)[:, None]
    return values.max(axis=1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of each row of logits."""
    shifted = logits - row_max(logits)
    shifted -= np.log(np.exp(shifted) @ np.ones(logits.shape[1]))[:, None]
    return shifted


def spread_over(n_rows: int, most: int) -> np.ndarray:
    """Return up to `most` evenly spaced row numbers."""
    count = min(n_rows, most)
    return np.arange(count) * n_rows // max(count, 1)
