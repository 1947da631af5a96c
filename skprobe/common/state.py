"""The fitted state of an estimator: named field by field, and migrated when an older one is read."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from sklearn.base import BaseEstimator

import skprobe

State = dict[str, Any]  # Options and fitted attributes, by name.
Migration = Callable[[State], None]

_VERSIONS = "_state_versions"


class StoredEstimator(BaseEstimator):
    """An estimator that `skprobe.save` and joblib both restore through `__setstate__`.

    Each class lists only what it adds, so a subclass and its parents change their state independently.
    An option that an older state lacks takes its default.

    Attributes
    ----------
    stored : tuple of str
        The fitted attributes that are saved.
    migrations : tuple of functions
        Each changes a dict of options and fitted attributes, in place, from one version to the next. The first
        takes version 1. Only ever append to it. joblib also stores estimators that were never fitted.
    """

    stored: ClassVar[tuple[str, ...]] = ("schema_", "n_features_in_", "feature_names_in_", "column_labels_", "classes_")
    migrations: ClassVar[tuple[Migration, ...]] = ()

    def __getstate__(self) -> State:
        return {**super().__getstate__(), _VERSIONS: state_versions(type(self))}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        versions = state.pop(_VERSIONS, {})
        current = state_versions(type(self))
        for name, version in versions.items():
            if version > current.get(name, 1):
                raise ValueError(f"This {type(self).__name__} was stored by a newer version of its code. Upgrade it.")
        for owner in reversed(type(self).__mro__):
            for migrate in vars(owner).get("migrations", ())[versions.get(owner.__name__, 1) - 1 :]:
                migrate(state)
        super().__setstate__(default_options(type(self)) | state)


def stored_names(kind: type) -> list[str]:
    return [name for owner in reversed(kind.__mro__) for name in vars(owner).get("stored", ())]


def state_versions(kind: type) -> dict[str, int]:
    """The version of each class's part of the state, where that is past 1."""
    return {owner.__name__: len(steps) + 1 for owner in kind.__mro__ if (steps := vars(owner).get("migrations"))}


def default_options(kind: type) -> State:
    parameters = inspect.signature(kind).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def restored(kind: type[StoredEstimator], state: State, versions: dict[str, int]) -> StoredEstimator:
    estimator = kind.__new__(kind)
    estimator.__setstate__({**state, _VERSIONS: versions})
    return estimator


def defining_class(value: Any, method: str) -> type:
    """The class whose version of a method this object runs."""
    return next(owner for owner in type(value).__mro__ if method in vars(owner))


_registered: dict[str, type[StoredEstimator]] = {}

Kind = TypeVar("Kind", bound=type[StoredEstimator])


def register(kind: Kind) -> Kind:
    """A class decorator that lets `save` and `load` take a subclass of `BaseCalibrator` or `BaseProbes`.

    A file holds only the name of the class, so the program that loads it must have registered it too.
    """
    if not (isinstance(kind, type) and issubclass(kind, StoredEstimator)):
        raise TypeError(f"register takes a subclass of BaseCalibrator or BaseProbes, not {kind!r}.")
    if kind.__name__ in dir(skprobe):
        raise ValueError(f"skprobe has its own {kind.__name__}, and a file could not tell them apart. Rename yours.")
    _registered[kind.__name__] = kind
    return kind


def known_class(name: str) -> type[StoredEstimator] | None:
    own = getattr(skprobe, name) if name in dir(skprobe) else None
    return own if isinstance(own, type) and issubclass(own, StoredEstimator) else _registered.get(name)
