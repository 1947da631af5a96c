"""The option `device` of the pipelines that do not derive from those of transformers."""

import torch
from torch import nn

from skprobe.network.placement import device_of


def move_to(model: nn.Module, device: torch.device | str | int | None) -> None:
    """Move a model to a device that is named as for a pipeline of transformers. With None, it stays where it is."""
    if device is None:
        return
    device = torch.device("cpu" if device == -1 else device)  # To transformers, -1 means the CPU.
    if device != device_of(model):
        model.to(device)
