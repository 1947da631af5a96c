"""A digest of a fitted scikit-learn estimator, which is the same in every process and after a trip through joblib.

`joblib.hash` is not: it sees which strings are one object, the order of sets, and the addresses that estimators note.
Calibrators record this digest, so the way in which it is computed must never change.
"""

import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import xxhash
from scipy import sparse
from sklearn.base import BaseEstimator

from skprobe.common.arrays import raw_bytes
from skprobe.common.extras import is_instance

_SCALARS = {str, bytes, int, float, complex, bool, type(None)}
# These attributes do not decide what a fitted estimator computes, and may change while it is used. `_tree` is a search
# tree that counts its queries, over rows that the estimator also holds.
_IGNORED_ATTRIBUTES = {"n_jobs", "verbose", "memory", "random_state", "_optimizer", "_stop_words_id", "_tree"}

Part = bytes | memoryview


def estimator_digest(estimator: object) -> str:
    """Return a digest of the classes, the settings and the fitted state of an estimator, or of a list of them.

    A function counts by its name, as it does in a pickle. One that has no name to be found by counts by its code.
    """
    return _digest(estimator, ())


def _digest(value: object, parents: tuple[int, ...]) -> str:
    digest = xxhash.xxh3_128()
    for part in _parts(value, parents):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: object, parents: tuple[int, ...]) -> Iterator[Part]:
    """Yield the bytes that stand for a value. `parents` has the ids of the objects that hold it, to end any cycle."""
    if type(value) in _SCALARS:
        yield f"{value!a},".encode()
        return
    if id(value) in parents:
        return
    parents = (*parents, id(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield f"{value.dtype.name}{value.shape}".encode()
        yield raw_bytes(value)
    elif isinstance(value, list | tuple):
        yield from _sequence_parts(value, parents)
    else:
        yield from _parts(_contents(value, parents), parents)


def _sequence_parts(values: list[object] | tuple[object, ...], parents: tuple[int, ...]) -> Iterator[Part]:
    kinds = set(map(type, values))
    # The first two cases are only quicker. A vocabulary may have a million words, each with its number.
    if kinds <= _SCALARS:
        yield ascii(list(values)).encode()
    elif kinds <= {int, np.int32, np.int64}:
        yield ascii(np.array(values).tolist()).encode()
    else:
        yield b"["
        for value in values:
            yield from _parts(value, parents)
        yield b"]"


def _contents(value: Any, parents: tuple[int, ...]) -> object:
    """Return the simpler values that an object consists of."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return [list(value), list(value.values())]
    if isinstance(value, Set):
        return sorted(_digest(member, parents) for member in value)
    if sparse.issparse(value):
        entries = sparse.coo_array(value, copy=True)
        entries.sum_duplicates()
        return [entries.shape, entries.row.tolist(), entries.col.tolist(), entries.data]
    if isinstance(value, BaseEstimator):
        state = sorted((name, item) for name, item in vars(value).items() if name not in _IGNORED_ATTRIBUTES)
        return [type(value).__name__, state]
    if is_instance(value, "torch.nn", "Module"):  # A step may hold a network, such as a sentence encoder.
        return [type(value).__name__, list(value.state_dict().values())]
    if is_instance(value, "torch", "Tensor"):
        return value.detach().cpu().float().numpy()
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # It is a lambda, or is local.
        return [value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.MethodType):
        return [value.__name__, value.__self__]
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if hasattr(value, "to_numpy"):  # The inner layout of a pandas object changes with what was done to it.
        return [value.to_numpy(), [axis.to_numpy() for axis in getattr(value, "axes", ())]]
    return [type(value).__name__, _pickled_state(value)]


def _pickled_state(value: object) -> object:
    """Return the arguments and the state from which pickle would build an object, or None if it cannot."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # It is a lock, an open file or the like.
        return None
    return reduced[1:3]
