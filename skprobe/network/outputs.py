"""Name the tensors in what a model returns, and fetch one by its name."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from skprobe.network.inputs import main_tensor

Route = tuple[str, ...]  # The key, field or place at each level of what a model returns.


def logits_in(result: Any, route: Route | None) -> torch.Tensor:
    """The tensor at `route`. With None, the one that `main_tensor` takes."""
    found = main_tensor(result) if route is None else result
    for key in route or ():
        found = _members(found).get(key)
    if not isinstance(found, torch.Tensor):
        raise ValueError("The model does not return its logits where it did. Use the model that was calibrated.")
    return found


def routes_in(result: Any, route: Route = ()) -> Iterator[tuple[Route, torch.Tensor]]:
    """Each tensor that may hold scores. A scalar, such as a loss, cannot."""
    if not isinstance(result, torch.Tensor):
        for key, member in _members(result).items():
            yield from routes_in(member, (*route, key))
    elif result.is_floating_point() and result.dim() > 0 and not result.is_nested:
        yield route, result


def find_route(result: Any, name: str) -> Route | None:
    """The route that `name` spells, as in "pred", "1", "-1" or "heads.0". A key may itself hold dots."""
    members = _members(result)
    places = {str(number): key for place, key in enumerate(members) for number in (place, place - len(members))}
    for spelling, key in (places | {key: key for key in members}).items():
        if name == spelling:
            return (key,)
        if name.startswith(f"{spelling}.") and (rest := find_route(members[key], name[len(spelling) + 1 :])):
            return (key, *rest)
    return None


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): member for key, member in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return {str(place): member for place, member in enumerate(value)}
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        return vars(value) if hasattr(value, "__dict__") else _slots(value)
    return {}


def _slots(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
