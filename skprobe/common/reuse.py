"""Do the same work on the same rows only once, within a block of code during which those rows cannot change."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import xxhash
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")


@dataclass(frozen=True)
class _Identity:
    """A key that is equal only for the very same object."""

    address: int
    value: object = field(compare=False)  # Holding the object keeps any other from taking its address.


class _Call(NamedTuple):
    result: Any
    seconds: float


class Reuse:
    """The results of the `reusable` calls so far."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Hashable, ...], _Call] = {}
        self._saved_seconds = 0.0

    def clock(self) -> float:
        """Return the time in seconds as it would be if nothing had been reused, so that timings stay fair."""
        return time.perf_counter() + self._saved_seconds

    def call(self, compute: Callable[[], Value], inputs: tuple[object, ...]) -> Value:
        """Return `compute()`, or the result of an earlier call with equal inputs."""
        key = tuple(map(key_of, inputs))
        if key in self._calls:
            self._saved_seconds += self._calls[key].seconds / _n_threads.get()
        else:
            started = self.clock()
            result = compute()
            self._calls[key] = _Call(result, self.clock() - started)
        return self._calls[key].result

    def forget(self, keys: set[Hashable]) -> None:
        """Free the result of each call that had an argument with one of these keys."""
        self._calls = {key: call for key, call in self._calls.items() if keys.isdisjoint(key)}


_current: ContextVar[Reuse | None] = ContextVar("reuse", default=None)
_n_threads: ContextVar[int] = ContextVar("n_threads", default=1)  # How many threads work, and save time, at once.


@contextmanager
def reusing() -> Iterator[Reuse]:
    """Keep the results of `reusable` functions until the outermost such block ends."""
    reuse = _current.get() or Reuse()
    token = _current.set(reuse)
    try:
        yield reuse
    finally:
        _current.reset(token)


def reused(compute: Callable[[], Value], inputs: tuple[object, ...]) -> Value:
    """Return `compute()`. Inside `reusing`, calls with equal `inputs` share one result, which no caller may change.

    `inputs` must say what is computed, and hold everything that the result depends on.
    """
    reuse = _current.get()
    if reuse is None:
        return compute()
    return reuse.call(compute, inputs)


def reusable(function: Function) -> Function:
    """Decorate a function so that, inside `reusing`, calls with equal positional arguments share one result.

    No caller may change that result.
    """

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        return reused(partial(function, *arguments), (function, *arguments))

    return cast(Function, wrapper)


def reusing_in_threads(function: Function, n_threads: int) -> Function:
    """Wrap a function for a pool of new threads, so that it shares the results that the calling thread reuses."""
    reuse = _current.get()

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        _current.set(reuse)
        _n_threads.set(n_threads)
        return function(*arguments)

    return cast(Function, wrapper)


def key_of(value: object) -> Any:
    """Return a key that is equal for arguments that give equal results.

    Plain data is compared by its content, an estimator with a seed by its parameters, and anything else by identity.
    """
    if isinstance(value, str | int | float | np.generic | None):
        return type(value), value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.dtype, value.shape, key_of(value.tolist())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, xxhash.xxh3_128_digest(value.tobytes())
    if isinstance(value, dict):
        return type(value), *map(key_of, value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(key_of, value)
    if isinstance(value, FrozenEstimator):
        return _Identity(id(value.estimator), value.estimator)
    if isinstance(value, BaseEstimator) and isinstance(value.get_params(deep=False).get("random_state"), int):
        return type(value), key_of(value.get_params(deep=False))
    return _Identity(id(value), value)


def distinct(values: Iterable[Value]) -> list[Value]:
    """Return the values without those whose `key_of` repeats an earlier one's."""
    return list({key_of(value): value for value in values}.values())
