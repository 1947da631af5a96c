"""Make a light copy of the user's model, so that the original's mode, device, hooks and statistics never change.

torch has no public way to list a module's hooks, to list a child under all its names, or to undo `compile`.
tests/network/test_private_apis.py watches the private attributes that are used for those.
"""

import copy
import functools
import types

import torch
from torch import nn

from skprobe.network.keras_network import KerasNetwork, is_keras
from skprobe.network.padding import find_last_token_by_mask

# An attribute of these types may refer to a submodule, so it is copied with the model. All others are shared.
_COPIED_TYPES = (nn.Module, dict, list, tuple, set, types.MethodType, functools.partial)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any `torch.compile` and data-parallel wrappers, which hide hooks and change names."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def working_copy(model: nn.Module) -> nn.Module:
    """Return an unwrapped copy in eval mode. Its weights share the original's memory until the copy is moved."""
    if is_keras(model):
        return KerasNetwork(model).eval()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "skprobe cannot read the hidden layers of a TorchScript model. Pass the nn.Module that it was made from."
        )
    duplicate = copy.deepcopy(model, _shared_parts(model))
    _unwrap_submodules(duplicate)
    for module in duplicate.modules():
        module._compiled_call_impl = None  # `module.compile()` sets this to a function that calls the original.
        find_last_token_by_mask(module)
    return duplicate.eval()


def _unwrap_submodules(model: nn.Module) -> None:
    """Replace every wrapper inside the model by what it wraps."""
    for module in list(model.modules()):
        # Unlike `named_children`, this lists a child under each of its names.
        for name, child in module._modules.items():
            if child is not None and unwrapped(child) is not child:
                module._modules[name] = unwrapped(child)


def _shared_parts(model: nn.Module) -> dict[int, object]:
    """Return a memo for `copy.deepcopy`, which maps the id of each object that is not copied to its replacement."""
    memo: dict[int, object] = {}
    for parameter in model.parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError("The model has lazy layers with no weights yet. Load its weights first.")
        memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.Tensor):
                memo.setdefault(id(value), value.detach())
            elif not isinstance(value, _COPIED_TYPES):
                memo.setdefault(id(value), value)
        # A hook may be a method of any object of the user's, and what it records must reach that object, not a copy.
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not isinstance(getattr(hook, "__self__", None), nn.Module):
                memo[id(hook)] = hook
    return memo
