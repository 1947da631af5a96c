"""Load all of a state dict into a model, or none of it."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from skprobe.messages import listing

State = dict[str, torch.Tensor]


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
    if not faults:
        return
    remedy = "Name the architecture that it was trained with, or build that in a FILE.py:FACTORY."
    if any("pos" in key and "embed" in key for key in reshaped):
        remedy += " If only the images' size differs, give that with --image-size (image_size=)."
    raise ValueError(f"The checkpoint {path} does not fit the model. {' '.join(faults)} {remedy}")
