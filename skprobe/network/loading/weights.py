"""Read a checkpoint without running code from it, and load all of it or none."""

import argparse
import pickle
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from skprobe.messages import listing

State = dict[str, torch.Tensor]

_NESTS = ("state_dict", "model", "model_state_dict")
_PREFIXES = ("module.", "model.")  # From data-parallel wrappers, and from Lightning.
_SAVE = "Save the weights alone, with torch.save(model.state_dict(), PATH) or as safetensors."


def read_state(path: Path) -> State:
    content = _read(path)
    while isinstance(content, Mapping) and (nests := [k for k in _NESTS if isinstance(content.get(k), Mapping)]):
        content = content[nests[0]]
    if not isinstance(content, Mapping) or not any(isinstance(value, torch.Tensor) for value in content.values()):
        found = f"the keys {listing(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise ValueError(f"{path} holds {found}, and no state dict at the top or under {listing(_NESTS)}. {_SAVE}")
    return {str(key).replace("_orig_mod.", ""): value for key, value in content.items()}


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # A length, then a JSON header.
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        # Training scripts often store their parsed arguments beside the weights.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in many ways.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "holds a pickled model or other Python objects, and loading those could run any code"
        elif "TorchScript" in str(error):
            cause = "is a TorchScript archive, which cannot be tapped"
        else:
            cause = "is damaged, or is neither safetensors nor a torch checkpoint"
        raise ValueError(f"{path} {cause}. {_SAVE}") from error


def without_prefixes(state: State, model: nn.Module) -> State:
    """The state under the model's own keys. A prefix stays if the model has it too."""
    wanted = model.state_dict().keys()
    versions = [state]
    while prefix := next((p for p in _PREFIXES if all(key.startswith(p) for key in versions[-1])), None):
        versions.append({key.removeprefix(prefix): value for key, value in versions[-1].items()})
    return max(versions, key=lambda version: len(wanted & version.keys()))


def resize_heads(model: nn.Module, state: State, n_classes: int) -> int:
    """Give the layers that have `n_classes` outputs as many as they have in `state`, and return that number."""
    resized = n_classes
    for name, layer in model.named_modules():
        weight = state.get(f"{name}.weight")
        if weight is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        if len(layer.weight) == n_classes != len(weight) and weight.shape[1:] == layer.weight.shape[1:]:
            resized = len(weight)
            layer.weight = nn.Parameter(layer.weight.new_empty(weight.shape))
            layer.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_empty(resized))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", resized)
    return resized


def load_state(model: nn.Module, state: State, path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    supplied = {id(own[key]) for key in own.keys() & state.keys()}  # Tied weights may be stored once.
    derived = dict(model.named_buffers()).keys() - own.keys()  # The model computes these itself.
    check_fit(
        path,
        missing=[k for k, v in own.items() if id(v) not in supplied and not k.endswith("num_batches_tracked")],
        unexpected=[key for key in state if key not in own and key not in derived],
        reshaped=[
            f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
            for key, value in own.items()
            if key in state and torch.is_tensor(value) and not nn.parameter.is_lazy(value)
            if state[key].shape != value.shape
        ],
    )
    # Without its metadata a state dict is taken for an old version, which some models refuse or convert.
    whole = model.state_dict()
    whole.update({key: value for key, value in state.items() if key in own})
    for key in own.keys() - state.keys():
        del whole[key]
    model.load_state_dict(whole, strict=False)


def check_fit(path: Path, missing: Collection[str], unexpected: Collection[str], reshaped: Collection[str]) -> None:
    kinds = {"It lacks": missing, "The model has no place for": unexpected, "Shapes differ:": reshaped}
    faults = [f"{title} {listing(sorted(keys), most=4)}." for title, keys in kinds.items() if keys]
    if faults:
        raise ValueError(
            f"The checkpoint {path} does not fit the model. {' '.join(faults)} Name the architecture that it was "
            "trained with, or build that in a FILE.py:FACTORY."
        )
