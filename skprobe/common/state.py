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
            migrations = vars(owner).get("migrations", ())
            stored_version = versions.get(owner.__name__, 1)
            for migrate in migrations[stored_version - 1 :]:
                migrate(state)
        super().__setstate__(default_options(type(self)) | state)


def stored_names(kind: type) -> list[str]:
    """Return the fitted attributes that a class and its parents save."""
    return [name for owner in reversed(kind.__mro__) for name in vars(owner).get("stored", ())]


def state_versions(kind: type) -> dict[str, int]:
    """Return the version of each parent class's part of the state. Classes that are at version 1 are left out."""
    versions = {}
    for owner in kind.__mro__:
        migrations = vars(owner).get("migrations")
        if migrations:
            versions[owner.__name__] = len(migrations) + 1
    return versions


def default_options(kind: type) -> State:
    """Return the default of each constructor argument that has one."""
    parameters = inspect.signature(kind).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def restored(kind: type[StoredEstimator], state: State, versions: dict[str, int]) -> StoredEstimator:
    """Build an estimator from a state that was stored at these `versions`."""
    estimator = kind.__new__(kind)
    estimator.__setstate__({**state, _VERSIONS: versions})
    return estimator


def defining_class(value: object, method: str) -> type:
    """Return the class whose implementation of a method this object runs."""
    return next(owner for owner in type(value).__mro__ if method in vars(owner))


_registered: dict[str, type[StoredEstimator]] = {}

Kind = TypeVar("Kind", bound=type[StoredEstimator])


def register(kind: Kind) -> Kind:
    """Let `save` and `load` take a subclass of `BaseCalibrator` or `BaseProbes`. Use it as a class decorator.

    A file holds only the name of the class, so the program that loads it must have registered it too.
    """
    if not (isinstance(kind, type) and issubclass(kind, StoredEstimator)):
        raise TypeError(f"register takes a subclass of BaseCalibrator or BaseProbes, not {kind!r}.")
    if kind.__name__ in dir(skprobe):
        raise ValueError(f"skprobe has its own {kind.__name__}, and a file could not tell them apart. Rename yours.")
    _registered[kind.__name__] = kind
    return kind


def known_class(name: str) -> type[StoredEstimator] | None:
    """Return the estimator class of that name, whether it is skprobe's or a registered one, or else None."""
    if name in dir(skprobe):
        own = getattr(skprobe, name)
        if isinstance(own, type) and issubclass(own, StoredEstimator):
            return own
    return _registered.get(name)
