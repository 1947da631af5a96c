"""A batch of a model's arguments, and the tensors inside what modules take and give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a model. Every tensor has the rows on its first axis."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(self.tensors()))

    def tensors(self) -> Iterator[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Inputs":
        return Inputs(mapped(self.args, change), mapped(self.kwargs, change))

    def take(self, rows: list[int] | slice) -> "Inputs":
        return self.map(lambda tensor: tensor[rows] if tensor.ndim else tensor)

    def in_precision_of(self, model: torch.nn.Module) -> "Inputs":
        """With floating-point tensors in the precision of the model's weights."""
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def suited_to(self, model: torch.nn.Module, device: torch.device) -> "Inputs":
        """In the model's precision, and only then on the device, as MPS has no float64."""
        return self.in_precision_of(model).map(lambda tensor: tensor.to(device))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def main_tensor(output: Any) -> torch.Tensor | None:
    """The features or logits in what a module returned: a tensor, a tuple or a dict."""
    if isinstance(output, torch.Tensor):
        return output if output.is_floating_point() and output.dim() > 0 else None
    if isinstance(output, torch.nn.utils.rnn.PackedSequence):
        return None
    if isinstance(output, Mapping):
        for key in ("logits", "last_hidden_state", "out"):
            if isinstance(output.get(key), torch.Tensor):
                return output[key]
    # A loss comes first when a transformers model is given labels. It is a scalar.
    candidates = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.dim() > 0]
    return candidates[0] if candidates else None


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(mapped(item, change) for item in value)
    return value
