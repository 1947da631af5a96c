"""The vote of a memory: embed a row from all its blocks, and attend to the remembered rows.

Prediction, serving and export all run this one module.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.head import Constants
from skprobe.probes.applying import Parameters, log_novelty

BLOCK_PARAMETERS = ("mean", "scale", "directions", "bands")
SHARPNESSES = (8, 16, 32, 64)  # Each is twice the last, so squaring one kernel gives the next.
_SMOOTHING = 0.01  # The share of the vote that is spread evenly over the classes.
_CENTRE = 0.5  # Taken off each cosine, so that the sharpest kernel fits float32 with no pass to find its maximum.
_LEAST_EXPONENT = -10.0  # Three squarings of anything less would give denormal numbers, which are slow.


class BlockProjection(Constants):
    """A block's half-whitened principal components at unit length, and its log-energy: in all, and in each band."""

    def __init__(self, parameters: Parameters, place: int) -> None:
        super().__init__({name: parameters[f"{name}{place}"] for name in BLOCK_PARAMETERS})

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, scale, directions, bands = self.tensors().values()
        standardised = ((features - mean) / scale).float()
        components = functional.linear(standardised, directions)
        energies = torch.cat([standardised.square().sum(dim=1, keepdim=True), components.square() @ bands], dim=1)
        return functional.normalize(components, dim=1), (energies + 1e-2).log()


class Memory(nn.Module):
    """The remembered rows lie in runs of equal length and of one class each, padded with rows that have no vote."""

    def __init__(self, parameters: Parameters, n_blocks: int, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        self.blocks = nn.ModuleList(BlockProjection(parameters, place) for place in range(n_blocks))
        names = ("joint", "joint_bias", "novelty", "novelty_bias", "rows", "votes", "run_classes")
        arrays = {name: parameters[name] for name in names}
        arrays["row_scales"] = SHARPNESSES[0] * parameters["row_scales"][:, None]
        arrays["row_biases"] = SHARPNESSES[0] * (parameters["row_biases"][:, None] - _CENTRE)
        self.constants = Constants(arrays)
        self._unpacked = self._unpack()

    def embed(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Points of unit length, and each row's novelty, from the features of every block.

        Novelty is the log of the squared Mahalanobis distance of all the blocks' log-energies. Noise, blur and
        changes of contrast move energy between the bands, even where they do not raise it.
        """
        constants = self.constants.tensors()
        parts, energies = zip(*(block.forward(x) for block, x in zip(self.blocks, features, strict=True)), strict=True)
        points = functional.linear(torch.cat(parts, dim=1), constants["joint"], constants["joint_bias"])
        surprises = functional.linear(torch.cat(energies, dim=1), constants["novelty"], constants["novelty_bias"])
        return functional.normalize(points, dim=1), log_novelty(surprises)

    def tally(self, points: Tensor, is_excluded: Tensor | None = None) -> Tensor:
        """Each class's votes, of shape (n_sharpnesses, n_points, n_classes).

        `is_excluded` has a row for each remembered row, and a column for each point.
        """
        constants = self.constants.tensors()
        rows = self._unpack() if torch.compiler.is_compiling() else self._unpacked  # A file keeps them in 8 bits.
        kernel = torch.addmm(constants["row_biases"], rows, points.T).clamp_(min=_LEAST_EXPONENT).exp_()
        if is_excluded is not None:
            kernel = kernel.masked_fill_(is_excluded, 0)
        votes = constants["votes"]
        kernel = kernel.view(votes.shape[0], votes.shape[2], -1)
        by_run = [votes.bmm(kernel)]
        for _ in SHARPNESSES[1:]:
            kernel = kernel * kernel if kernel.requires_grad else kernel.mul_(kernel)
            by_run.append(votes.bmm(kernel))
        totals = torch.cat(by_run, dim=1).permute(1, 2, 0)
        zeros = totals.new_zeros(len(SHARPNESSES), points.shape[0], self.n_classes)
        return zeros.scatter_add(2, constants["run_classes"].expand_as(totals), totals)

    def _unpack(self) -> Tensor:
        constants = self.constants.tensors()
        return constants["rows"].float() * constants["row_scales"]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._unpacked = self._unpacked.to(self.constants.tensors()["rows"].device)
        return self


def vote_logits(tally: Tensor) -> Tensor:
    shares = tally / tally.sum(dim=-1, keepdim=True).clamp(min=1e-37)
    return (shares + _SMOOTHING / tally.shape[-1]).log()
