"""Tell where a model runs. Most models go to the device that is asked for, but some place themselves.

Those are models with a device map, and models with offloaded or quantized layers. accelerate keeps what it knows of a
module in the attribute `_hf_hook`, which tests/network/test_private_apis.py watches.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from skprobe.common.devices import resolve_device
from skprobe.common.modules import modules_of
from skprobe.messages import listing, option

_CPU = torch.device("cpu")


def choose_device(model: nn.Module, device: str | torch.device) -> torch.device:
    """Return the device that the option `device` means for this model. "auto" follows a model that places itself."""
    if device == "auto" and places_itself(model):
        return device_of(model)
    chosen = resolve_device(device)
    reason = why_immovable(model)
    if reason is None:
        return chosen
    own = device_of(model)
    if chosen.type != own.type:
        raise ValueError(
            f"The model {reason}, so it runs on {own} and cannot be moved to {chosen}. Drop {option('device')}."
        )
    return own


def move(model: nn.Module, device: torch.device) -> None:
    """Move a working copy to the device that `choose_device` gave, unless it has placed itself there."""
    if not places_itself(model) or device_of(model) != device:
        model.to(device)


def device_of(model: nn.Module) -> torch.device:
    """Return the device where a model takes its inputs."""
    for module in modules_of(model):
        for hook in _accelerate_hooks(module):
            if getattr(hook, "execution_device", None) is not None:
                return torch.empty(0, device=hook.execution_device).device  # This fills in the index of a GPU.
    return next((parameter.device for parameter in model.parameters()), _CPU)


def places_itself(model: nn.Module) -> bool:
    """Tell whether a model was put on its device on purpose: it has a device map, or offloaded or quantized layers."""
    if why_immovable(model) is not None:
        return True
    if any(vars(module).get("hf_device_map") for module in modules_of(model)):
        return True
    return any(map(_is_packed, model.parameters()))


def why_immovable(model: nn.Module) -> str | None:
    """Return the words after "The model" that say why it cannot change its device, or None if it can."""
    for module in modules_of(model):
        if any(getattr(hook, "execution_device", None) is not None for hook in _accelerate_hooks(module)):
            return "is placed by accelerate's hooks"
        is_of_torch_ao = type(module).__module__.startswith("torch.ao.")
        if is_of_torch_ao and any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
            return "has layers that torch.ao quantized"
    return None


def wraps_tensors(tensor: Tensor) -> bool:
    """Tell whether a tensor keeps its values in other tensors, as the quantized weights of torchao and quanto do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def check_has_weights(model: nn.Module) -> None:
    """Refuse a model with weights that have no values, unless it loads them itself when it runs."""
    parameters = dict(model.named_parameters())
    lazy = [name for name, tensor in [*parameters.items(), *model.named_buffers()] if nn.parameter.is_lazy(tensor)]
    if lazy:
        raise ValueError(f"The model has lazy layers with no weights yet: {listing(lazy, 4)}. Load its weights first.")
    empty = [name for name, parameter in parameters.items() if parameter.is_meta and not _offloader_of(model, name)]
    if empty:
        raise ValueError(
            f"The model's weights {listing(empty, 4)} are on the meta device, where they have no values. Load them "
            "first, with load_state_dict(..., assign=True)."
        )


def check_not_offloaded(model: nn.Module) -> None:
    """Refuse to export a model whose weights are not all in memory."""
    offloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if offloaded:
        raise ValueError(
            f"accelerate has offloaded the model's weights {listing(offloaded, 4)}, so it cannot be exported. Load it "
            "without a device map. The calibrator holds for that model too."
        )


def offloaded_weight(model: nn.Module, name: str) -> Tensor | None:
    """Read the weight `name` from where accelerate offloaded it to. Return None if it is not offloaded."""
    found = _offloader_of(model, name)
    if found is None:
        return None
    hook, key = found
    return hook.weights_map[key]


def _offloader_of(model: nn.Module, name: str) -> tuple[Any, str] | None:
    """Return the hook that loads the weight `name`, and its own key for that weight. It is on the nearest module."""
    path = name.split(".")
    for depth in reversed(range(len(path))):
        for hook in _accelerate_hooks(model.get_submodule(".".join(path[:depth]))):
            if getattr(hook, "offload", False):
                return hook, ".".join(path[depth:])
    return None


def _accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    """Yield accelerate's hooks on a module. Several are held as the `hooks` of one."""
    waiting = [vars(module).get("_hf_hook")]
    while waiting:
        hook = waiting.pop()
        if hook is not None:
            yield hook
            waiting.extend(getattr(hook, "hooks", ()))


def _is_packed(parameter: Tensor) -> bool:
    """Tell whether a weight is of a class that a quantizer made: it wraps other tensors, or has a state of its own."""
    if type(parameter) is nn.Parameter:
        return False
    return wraps_tensors(parameter) or not parameter.is_floating_point() or hasattr(parameter, "quant_state")
