"""Make the working copy of a user's model. Running, moving or hooking that copy never acts on the original.

One rule covers all wrappers and quantizers: the copy gets its own duplicate of everything that the model holds, and
whatever referred to a part of the original refers to that part's duplicate.

Three kinds of thing stay shared: services such as loggers and datasets, the user's own hooks with whatever they record
into, and the memory of a large model's weights. `Snapshot` tells whether the original changed through one of those.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from skprobe.common.modules import modules_of
from skprobe.messages import listing, warn
from skprobe.network.duplicating import Weights, as_plain, duplicate_model, has_plain_memory, unwrapped
from skprobe.network.keras_network import KerasNetwork, is_keras
from skprobe.network.padding import find_last_token_by_mask
from skprobe.network.placement import check_has_weights

__all__ = ["Snapshot", "Weights", "share_unchanged_weights", "unwrapped", "working_copy"]

_N_SAMPLES = 64  # A snapshot keeps about this many values of each tensor.


def working_copy(model: nn.Module, weights: Weights = "by size") -> nn.Module:
    """Return an unwrapped copy in eval mode. Shared `weights` use the original's memory until the copy is moved."""
    if is_keras(model):
        model = KerasNetwork(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "skprobe cannot read the hidden layers of a TorchScript model. Pass the nn.Module that it was made from."
        )
    check_has_weights(model)
    duplicate = duplicate_model(model, weights)
    for module in modules_of(duplicate):
        if isinstance(module, torch.fx.GraphModule):  # torch.export replaces these two by methods that only refuse.
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
        find_last_token_by_mask(module)
    duplicate.eval()
    return duplicate


def share_unchanged_weights(duplicate: nn.Module, model: nn.Module) -> None:
    """Point a working copy that has run at the original's memory, for each weight that running it did not change."""
    for own, original in zip(duplicate.parameters(), model.parameters(), strict=False):
        if type(own) is not nn.Parameter or not has_plain_memory(own) or not has_plain_memory(original):
            continue
        if (own.device, own.dtype) == (original.device, original.dtype) and torch.equal(own, original):
            own.data = original.detach()


class Snapshot:
    """A cheap record of a model's state: its modules' settings and hooks, and some values of each tensor."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state = dict(_state_of(model))

    def warn_if_changed(self) -> None:
        """Warn if the model is no longer as it was when the snapshot was taken."""
        state = dict(_state_of(self._model))
        changed = [name for name in self._state | state if self._state.get(name) != state.get(name)]
        if changed:
            warn(
                f"Running a copy of the model changed the model itself, in {listing(changed, 4)}. Its code reaches "
                "the original through a global or a hook, or writes to weights that are too large to copy. Load the "
                "model again before you use it. To prevent this, give skprobe a model that you loaded for it alone."
            )


def _state_of(model: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield the name of each attribute of each module, with a value that changes when the attribute does."""
    for path, module in model.named_modules():
        attributes = dict(vars(module))
        attributes.update(module.named_parameters(recurse=False))
        attributes.update(module.named_buffers(recurse=False))
        for name, value in attributes.items():
            yield f"{path}.{name}".removeprefix("."), _summary(value)


def _summary(value: object) -> object:
    if isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, dict | list | set):
        return len(value)
    if not isinstance(value, Tensor) or not has_plain_memory(value):
        return id(value)
    tensor = as_plain(value)
    # The values are read in the order of their memory, as flattening a tensor that is not contiguous would copy it.
    step = max(1, tensor.numel() // _N_SAMPLES) | 1
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    samples = tensor.as_strided([min(span, tensor.numel()) // step], [step])
    return tensor.device, tensor.dtype, tensor.shape, repr(samples.tolist())
