"""The calibration head: the modules that turn a network's pooled features and logits into calibrated logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from skprobe.activations import MASKED

Features = Mapping[str, Tensor]  # The pooled features of each block, by the block's name.


class Constants(nn.Module):
    """Named arrays that move to the model's device with it, but keep their precision when the model is cast.

    Arrays of floats are stored in `precision`. Other arrays keep their type.
    """

    def __init__(self, arrays: Mapping[str, ArrayLike], precision: type[np.floating] = np.float32) -> None:
        super().__init__()
        self.names = list(arrays)
        for index, name in enumerate(self.names):
            values = np.asarray(arrays[name])
            if values.dtype.kind == "f":
                values = values.astype(precision)
            # The buffers are numbered, because torch refuses some names, such as one with a dot in it.
            self.register_buffer(f"array{index}", torch.tensor(values.copy()))

    def tensors(self) -> dict[str, Tensor]:
        """Return the arrays as tensors, by their names."""
        return cast(dict[str, Tensor], dict(zip(self.names, self._buffers.values(), strict=True)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device, and ignore a change of type. torch calls this for `.to()`, `.half()` and so on."""

        def move_without_casting(tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64:
                new_device = fn(tensor.new_empty(0, dtype=torch.float32)).device
                if new_device.type == "mps":  # Apple's MPS has no float64, so this tensor stays on the CPU.
                    return tensor
            changed = fn(tensor)
            if changed.dtype == tensor.dtype:
                return changed
            return tensor.to(changed.device)

        return super()._apply(move_without_casting, recurse)


def shifted(logits: Tensor) -> Tensor:
    """Return the logits less each row's largest, with -inf made finite, as `Activations.shifted_logits` does."""
    return (logits - logits.amax(dim=1, keepdim=True)).clamp(min=MASKED)


def normalised(logits: Tensor) -> Tensor:
    """Return the log-probabilities, with -inf made finite.

    This takes one operation fewer than `shifted`, and suits a formula whose result does not depend on a row's offset.
    It may round two close logits to a tie.
    """
    return logits.log_softmax(dim=1).clamp(min=MASKED)


def shifted_exactly(logits: Tensor) -> Tensor:
    """Return `shifted` in float64, as numpy computes it, so that the subtraction rounds nothing."""
    if logits.device.type == "mps":  # Apple's MPS has no float64.
        return shifted(logits)
    return shifted(logits.double())


class Head(nn.Module):
    """Compute calibrated logits as `formula(centre(logits), constants, *outputs)`.

    Parameters
    ----------
    formula : function
        The calibrator's prediction in torch. It is given one output for each of the `readers`.
    constants : Constants
        The fitted arrays, which `formula` is given as a dict of tensors.
    readers : sequence of modules
        The modules that read the features, such as probes. Each takes the features and the centred logits, and has
        an attribute `blocks` with the names of the blocks that it reads.
    centre : function
        It removes each row's arbitrary offset from the logits: `shifted`, `shifted_exactly` or `normalised`.
    make_map_head : function, optional
        It returns what `for_maps` does.
    """

    _make_map_head: Callable[[], nn.Module | None] | None = None  # A head that an earlier version pickled has none.

    def __init__(
        self,
        formula: Callable[..., Tensor],
        constants: Constants,
        readers: Sequence[nn.Module] = (),
        centre: Callable[[Tensor], Tensor] = shifted,
        make_map_head: Callable[[], nn.Module | None] | None = None,
    ) -> None:
        super().__init__()
        self.formula = formula
        self.constants = constants
        self.readers = nn.ModuleList(readers)
        self.centre = centre
        self._make_map_head = make_map_head
        self.blocks: set[str] = set()
        for reader in readers:
            self.blocks.update(cast(set[str], reader.blocks))

    def forward(self, features: Features, logits: Tensor) -> Tensor:
        logits = self.centre(logits)
        outputs = [reader.forward(features, logits) for reader in self.readers]
        return self.formula(logits, self.constants.tensors(), *outputs)

    def for_maps(self) -> nn.Module | None:
        """Return a faster form of this head for all the pixels of images, or None if it has none.

        That module takes the blocks as maps at their own sizes, the network's logits at the size of the result, and
        the size that those logits had at first. `skprobe.network.maps` defines the rows that it must agree with.
        """
        return None if self._make_map_head is None else self._make_map_head()


def row_dots(a: Tensor, b: Tensor, offset: Tensor) -> Tensor:
    """Return `(a * b).sum(-1) + offset` as one column, computed in a single operation."""
    width = a.shape[-1]
    return torch.baddbmm(offset, a.reshape(-1, 1, width), b.reshape(-1, width, 1)).view(-1, 1)
