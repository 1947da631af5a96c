"""Work on a light copy of the user's model, so that its mode, device, hooks and statistics never change."""

import copy
import functools
import types
from typing import Any

import torch
from torch import nn

from skprobe.network.keras_network import KerasNetwork, is_keras
from skprobe.network.last_token import find_last_token_by_mask

# Values that may refer to a submodule, and so must follow it into the copy. All others are shared.
_COPIED = (nn.Module, dict, list, tuple, set, types.MethodType, functools.partial)


def unwrapped(module: nn.Module) -> nn.Module:
    """What a `torch.compile` or data-parallel wrapper holds. They hide hooks and change names."""
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def working_copy(model: nn.Module) -> nn.Module:
    """An unwrapped copy in eval mode. Its parameters share the original's memory until it is moved."""
    if is_keras(model):
        return KerasNetwork(model).eval()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model cannot be tapped. Pass the nn.Module that it was made from.")
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError("The model has lazy layers with no weights yet. Load its weights first.")
        memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.Tensor):
                memo.setdefault(id(value), value.detach())
            elif not isinstance(value, _COPIED):
                memo.setdefault(id(value), value)
        # A hook may be a method of anything, and what it records belongs to the user.
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not isinstance(getattr(hook, "__self__", None), nn.Module):
                memo[id(hook)] = hook
    twin = copy.deepcopy(model, memo)
    for module in list(twin.modules()):
        module._compiled_call_impl = None
        find_last_token_by_mask(module)
        for name, child in module._modules.items():
            if child is not None and unwrapped(child) is not child:
                module._modules[name] = unwrapped(child)
    return twin.eval()
