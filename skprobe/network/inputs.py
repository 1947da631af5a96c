"""A batch of a model's arguments, and ways to reach the tensors inside nested arguments and results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_MAIN_KEYS = ("logits", "last_hidden_state", "out")  # The names that transformers and torchvision use.


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a model. They may be of any type. Every tensor has the rows on its first axis."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(self.tensors()))

    def tensors(self) -> Iterator[Tensor]:
        """Yield every tensor in the arguments, the positional ones first."""
        return tensors_in((self.args, self.kwargs))

    def has_same_tensors(self, other: "Inputs") -> bool:
        """Tell whether the tensors of both are equal, one by one. Both must hold the same number of tensors."""
        return all(torch.equal(own, theirs) for own, theirs in zip(self.tensors(), other.tensors(), strict=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        """Return the same arguments with `change` applied to each tensor."""
        return Inputs(mapped(self.args, change), mapped(self.kwargs, change))

    def take(self, rows: list[int] | slice) -> "Inputs":
        """Return the given rows. A scalar tensor belongs to the whole batch, and is kept as it is."""
        return self.map(lambda tensor: tensor[rows] if tensor.ndim else tensor)

    def in_precision_of(self, model: nn.Module) -> "Inputs":
        """Return the arguments with their floating-point tensors in the precision of the model's weights."""
        dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        dtype = next(dtypes, torch.float32)
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def suited_to(self, model: nn.Module, device: torch.device) -> "Inputs":
        """Return the arguments in the model's precision and on `device`."""
        # The precision changes first, because Apple's MPS device has no float64.
        return self.in_precision_of(model).map(lambda tensor: tensor.to(device))


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield every tensor in a nest of mappings, tuples and lists."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of a nest of mappings, tuples and lists, with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    if isinstance(value, tuple):
        return tuple(mapped(item, change) for item in value)
    return value


def main_tensor(output: object) -> Tensor | None:
    """Return the features or logits in what a module returned, or None if it holds no tensor that could be them.

    That is the entry with a usual name, such as "logits", or else the first floating-point tensor. Scalars are skipped,
    because a transformers model that is given labels returns its loss first.
    """
    if isinstance(output, PackedSequence):
        return None
    if isinstance(output, Mapping):
        for key in _MAIN_KEYS:
            if isinstance(output.get(key), Tensor):
                return output[key]
    candidates = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.dim() > 0]
    return candidates[0] if candidates else None
