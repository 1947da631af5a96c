"""The range of pixels that a Keras model expects, read from what it does to them before its first kernel."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from skprobe.network.keras_network import KerasNetwork

_ANY_SIDE = 32
# The scalings that keras.applications leaves to the caller, by the model's name.
_FAMILIES = {
    r"mobilenet|xception|inception|nasnet|resnet\d+v2": "from -1 to 1",
    r"densenet": "with the mean 0.485,0.456,0.406 and the std 0.229,0.224,0.225",
    r"vgg|resnet\d+$": "as BGR less a mean, which needs a transform",
}


def expected_maximum(network: KerasNetwork, shape: tuple[int | None, ...]) -> int | None:
    """1 or 255, for images of this shape. None if the model does not scale them in a way that tells."""
    ends = _at_first_kernel(network, shape)
    if ends is None:
        return None
    black, white = ends
    moved = black != white  # Padding does not move.
    gain = float((white - black)[moved].mean()) / 255
    if not gain > 0:
        return None
    centre = -float(black[moved].mean()) / gain  # The value that becomes 0.
    if 0.02 < centre < 1:
        return 1
    if 5 < centre < 255 or 1 / 300 < gain < 1 / 30:
        return 255
    return 1 if 200 < gain < 300 else None


def range_doubt(model: Any) -> str:
    """The warning for a model that does not tell."""
    usual = _usual_scaling(model)
    family = "" if usual is None else f" The preprocess_input of this kind of network gives them {usual}."
    return (
        f"The Keras model does not say how its pixels are scaled, so 0 to 1 is assumed.{family} Say what training "
        "used with --mean and --std (mean=, std=): 0 and 1 for 0 to 1; 0.5 and 0.5 for -1 to 1; 0 and 0.003921569 for "
        "0 to 255. Or give the whole preprocessing as --transform (transform=)."
    )


def _usual_scaling(model: Any) -> str | None:
    """How the network of keras.applications that it is, or holds, takes its pixels."""
    for pattern, scaling in _FAMILIES.items():
        if re.match(pattern, model.name.lower()):
            return scaling
    inner = (layer for layer in model.layers if hasattr(layer, "layers"))
    return next(filter(None, map(_usual_scaling, inner)), None)


def _at_first_kernel(network: KerasNetwork, shape: tuple[int | None, ...]) -> torch.Tensor | None:
    """What a black image and one of 255s have become, where they reach the first convolution or dense layer."""
    seen: list[Any] = []

    def watch(twin: nn.Module, args: tuple[Any, ...]) -> None:
        if len(args) > 1 and any(hasattr(args[0], name) for name in ("kernel", "depthwise_kernel")):
            seen.append(args[1])

    black = torch.zeros([side or _ANY_SIDE for side in shape])
    device = next((weight.device for weight in network.parameters()), None)
    handles = [module.register_forward_pre_hook(watch) for module in network.modules()]
    with suppress(Exception), torch.no_grad():  # A later layer may want another size. Any other fault shows in the run.
        network(torch.stack([black, black + 255]).to(device))
    for handle in handles:
        handle.remove()
    return seen[0].float() if seen and len(seen[0]) == 2 else None
