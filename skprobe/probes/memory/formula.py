"""The vote of a memory: embed a row from all its blocks, and attend to the remembered rows.

Prediction, serving and export all run this one module.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.devices import cpu_can
from skprobe.network.head import Constants
from skprobe.probes.applying import Parameters, log_novelty

BLOCK_PARAMETERS = ("mean", "scale", "directions", "bands")
SHARPNESSES = (8, 16, 32, 64)  # Each is twice the last, so squaring one kernel gives the next.
_SMOOTHING = 0.01  # The share of the vote that is spread evenly over the classes.
_CENTRE = 0.5  # Taken off each cosine, so that the sharpest kernel fits float32 with no pass to find its maximum.
_LEAST_EXPONENT = -10.0  # Three squarings of anything less would give denormal numbers, which are slow.
_TILE_VALUES = 2**20
_HAS_INTEGER_UNITS = cpu_can("avx512_vnni", "avx_vnni", "amx_int8")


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
        self._unpacked: Tensor | None = None  # The rows in float32, once a device has needed them so.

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
        n_runs, _, run_length = constants["votes"].shape
        if points.is_cpu and not torch.compiler.is_compiling():  # Several passes are quicker within its cache.
            tiles = list(row_chunks(n_runs, run_length * max(1, len(points)), _TILE_VALUES))
        else:
            tiles = [slice(0, n_runs)]
        by_run = [self._votes_of(runs, points, is_excluded, constants) for runs in tiles]
        totals = (by_run[0] if len(by_run) == 1 else torch.cat(by_run)).permute(1, 2, 0)
        zeros = totals.new_zeros(len(SHARPNESSES), points.shape[0], self.n_classes)
        return zeros.scatter_add(2, constants["run_classes"].expand_as(totals), totals)

    def _votes_of(
        self, runs: slice, points: Tensor, is_excluded: Tensor | None, constants: dict[str, Tensor]
    ) -> Tensor:
        """Of shape (n_runs, n_sharpnesses, n_points)."""
        votes = constants["votes"][runs]
        n_runs, _, run_length = votes.shape
        span = slice(runs.start * run_length, runs.stop * run_length)
        kernel = self._exponents(span, points, constants).clamp_(min=_LEAST_EXPONENT).exp_()
        if is_excluded is not None:
            kernel = kernel.masked_fill_(is_excluded[span], 0)
        kernel = kernel.view(n_runs, run_length, -1)
        by_sharpness = [votes.bmm(kernel)]
        for _ in SHARPNESSES[1:]:
            kernel = kernel * kernel if kernel.requires_grad else kernel.mul_(kernel)
            by_sharpness.append(votes.bmm(kernel))
        return torch.cat(by_sharpness, dim=1)

    def _exponents(self, span: slice, points: Tensor, constants: dict[str, Tensor]) -> Tensor:
        """Of the softest kernel, for a span of the remembered rows: of shape (n_remembered, n_points)."""
        rows, scales, biases = constants["rows"], constants["row_scales"], constants["row_biases"][span]
        is_traced = torch.compiler.is_compiling()
        is_exported = is_traced and not torch.compiler.is_dynamo_compiling()
        if _HAS_INTEGER_UNITS and points.is_cpu and not (points.requires_grad or is_exported):
            return torch.addcmul(biases, _integer_products(rows[span], points), scales[span])
        if is_traced:  # A file keeps the rows in 8 bits.
            return torch.addmm(biases, rows[span].float() * scales[span], points.T)
        unpacked = self._unpacked
        if unpacked is None or unpacked.device != rows.device:
            with torch.inference_mode(False):  # It is kept, and a later caller may want gradients.
                unpacked = self._unpacked = rows.float() * scales
        return torch.addmm(biases, unpacked[span], points.T)


def _integer_products(rows: Tensor, points: Tensor) -> Tensor:
    """rows @ points.T, three times as quickly, with each point as two 8-bit digits. A cosine moves by about 2e-6."""
    steps = points.abs().amax(dim=1).clamp(min=1e-30) / 127
    scaled = points.T / steps
    high = scaled.round()
    low = ((scaled - high) * 254).round()
    digits = torch.cat([high, low], dim=1).to(torch.int8).contiguous()
    of_high, of_low = torch._int_mm(rows, digits).chunk(2, dim=1)
    return torch.add(of_high.float(), of_low, alpha=1 / 254).mul_(steps)


def vote_logits(tally: Tensor) -> Tensor:
    shares = tally / tally.sum(dim=-1, keepdim=True).clamp(min=1e-37)
    return (shares + _SMOOTHING / tally.shape[-1]).log()
