"""Keep only some of a network's logit columns."""

from typing import Any

import torch
from torch import nn

from skprobe.provenance import Provenance


class KeptColumns(nn.Module):
    """A tapped network that gives only the logits `columns`, of the `n_classes` that it has."""

    columns: torch.Tensor

    def __init__(self, network: nn.Module, columns: list[int], n_classes: int) -> None:
        super().__init__()
        self.network = network
        self.n_classes = n_classes
        device = next((tensor.device for tensor in network.parameters()), None)
        self.register_buffer("columns", torch.tensor(columns, device=device))

    def forward(self, *args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], torch.Tensor]:
        features, logits = self.network(*args, **kwargs)
        if logits.shape[1] != self.n_classes:
            raise ValueError(
                f"The model gives {logits.shape[1]} logits, but the classes were kept from {self.n_classes}. "
                "Use the model that was calibrated."
            )
        return features, logits.index_select(1, self.columns.to(logits.device))


def with_kept_columns(network: nn.Module, provenance: Provenance) -> nn.Module:
    kept = provenance.kept_classes
    return network if kept is None else KeptColumns(network, kept["columns"], kept["of"])
