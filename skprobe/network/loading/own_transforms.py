"""A user's own transform, from a factory or from transform=."""

import inspect
import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from skprobe.network.loading.factories import call_factory, defined_in_file
from skprobe.network.loading.loaded import LoadedModel

# What differs between processes and machines in a repr: addresses, the module of a class, and paths.
_UNSTABLE = re.compile(r" at 0x[0-9a-fA-F]+|(?<=<)(?:\w+\.)+|(?<=['\"])(?:[A-Za-z]:)?[/\\][^'\"]*")


@dataclass
class UsersFunction:
    """It always pickles: a worker that cannot be sent the function runs the user's file for its own."""

    function: Any
    spec: str
    find: Callable[[str], Any]

    @classmethod
    def of_factory(cls, function: Any, spec: str) -> "UsersFunction":
        return cls(function, _absolute(spec), _second_result)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            importable = b"_factory_" not in pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError):
            importable = False
        if importable:
            return UsersFunction, (self.function, self.spec, self.find)
        return _found_again, (self.spec, self.find)


@dataclass
class OwnTransform:
    own: Any  # A UsersFunction, or the transform itself.

    @property
    def __wrapped__(self) -> Any:
        return self.own.function if isinstance(self.own, UsersFunction) else self.own

    def __call__(self, image: Image.Image) -> torch.Tensor:
        row = self.__wrapped__(image)
        if not isinstance(row, torch.Tensor | np.ndarray):
            raise TypeError(f"it returned {type(row).__name__}")
        return row.as_subclass(torch.Tensor) if isinstance(row, torch.Tensor) else torch.tensor(row.copy())


def given_transform(transform: Any) -> Any:
    """What transform= is or names."""
    if isinstance(transform, str | os.PathLike):
        spec = os.fspath(transform)
        return UsersFunction(_named_transform(spec), _absolute(spec), _named_transform)
    if not callable(transform):
        raise TypeError(
            f"transform must be a function of a PIL image, or FILE.py:NAME; got {type(transform).__name__}."
        )
    return transform


def add_transform(loaded: LoadedModel, own: Any, title: str) -> None:
    transform = OwnTransform(own)
    loaded.prepare_image = transform
    loaded.preprocessing = {"kind": "transform", "transform": title_of(transform.__wrapped__)}
    loaded.preprocessing |= _effect(transform, title)
    loaded.has_own_preprocessing = True


def title_of(function: Any) -> str:
    return " ".join(_UNSTABLE.sub("", getattr(function, "__name__", None) or repr(function)).split())


def _effect(transform: OwnTransform, title: str) -> dict[str, Any]:
    """What it makes of a fixed image, which tells apart two functions of one name."""
    ramp = Image.linear_gradient("L")
    before = torch.get_rng_state()
    try:
        row = transform(Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")])).double()
    except Exception as error:  # It is the user's code.
        raise ValueError(
            f"{title} failed on a 256 x 256 image: {error}. It must take an RGB PIL image and return a tensor."
        ) from error
    if not torch.equal(before, torch.get_rng_state()):
        raise ValueError(f"{title} is random. Give the one for evaluation, without augmentation.")
    return {"shape": list(row.shape), "range": [round(float(value), 2) + 0.0 for value in (row.min(), row.max())]}


def _named_transform(spec: str) -> Any:
    """The name is that of the transform, or of a function that makes it with no arguments."""
    found = defined_in_file(spec)[0]
    if not (inspect.isfunction(found) or inspect.isclass(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError:
        return found
    return found()


def _second_result(spec: str) -> Any:
    return call_factory(spec)[0][1]


def _found_again(spec: str, find: Callable[[str], Any]) -> UsersFunction:
    return UsersFunction(find(spec), spec, find)


def _absolute(spec: str) -> str:
    path, _, name = spec.rpartition(":")
    return f"{Path(path).expanduser().resolve()}:{name}"
