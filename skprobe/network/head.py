"""The modules that follow a tapped network, and turn its features and logits into calibrated logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.activations import MASKED

Features = Mapping[str, Tensor]  # By the name of their block.


class Constants(nn.Module):
    """Named arrays that follow the model's device, but keep their precision."""

    def __init__(self, arrays: Mapping[str, Any], precision: type[np.floating] = np.float32) -> None:
        super().__init__()
        self.names = list(arrays)
        for place, array in enumerate(map(np.asarray, arrays.values())):
            values = array.astype(precision) if array.dtype.kind == "f" else array
            self.register_buffer(f"array{place}", torch.tensor(values.copy()))  # Any name would not do for a buffer.

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self.names, self._buffers.values(), strict=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64 and fn(tensor.new_empty(0, dtype=torch.float32)).device.type == "mps":
                return tensor  # Apple's MPS has no float64, so it stays on the CPU.
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(moved, recurse)


def shifted(logits: Tensor) -> Tensor:
    """As `Activations.shifted_logits`."""
    return (logits - logits.amax(dim=1, keepdim=True)).clamp(min=MASKED)


def normalised(logits: Tensor) -> Tensor:
    """One operation fewer than `shifted`, for a formula that no row's offset can change. It may round two to a tie."""
    return logits.log_softmax(dim=1).clamp(min=MASKED)


class Head(nn.Module):
    """Computes `formula(centre(logits), constants, *outputs)`, with one output for each of the `readers` of features.

    A reader is a module of the features and the logits, whose `blocks` names the features that it needs.
    """

    def __init__(
        self,
        formula: Callable[..., Tensor],
        constants: Constants,
        readers: Sequence[Any] = (),
        centre: Callable[[Tensor], Tensor] = shifted,
    ) -> None:
        super().__init__()
        self.formula = formula
        self.constants = constants
        self.readers = nn.ModuleList(readers)
        self.centre = centre
        self.blocks = {block for reader in readers for block in reader.blocks}

    def forward(self, features: Features, logits: Tensor) -> Tensor:
        logits = self.centre(logits)
        outputs = [reader.forward(features, logits) for reader in self.readers]
        return self.formula(logits, self.constants.tensors(), *outputs)


def row_dots(a: Tensor, b: Tensor, offset: Tensor) -> Tensor:
    """(a * b).sum(-1) + offset, as a column, in one operation."""
    width = a.shape[-1]
    return torch.baddbmm(offset, a.reshape(-1, 1, width), b.reshape(-1, width, 1)).view(-1, 1)
