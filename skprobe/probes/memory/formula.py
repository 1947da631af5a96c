"""The kernel classifier of memory probes, as a torch module that prediction, serving and export all run.

A row's features in all blocks are embedded as one *point* of unit length. Each stored row then votes for its class,
with the weight `exp(sharpness * (cosine + bias))`. The cosine is between the two points, and the bias is the stored
row's own.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.devices import cpu_can
from skprobe.network.head import Constants
from skprobe.probes.applying import LEAST_ENERGY, Parameters, log_novelty

SHARPNESSES = (8, 16, 32, 64)  # Each is twice the one before, so squaring one kernel gives the next.
_SMOOTHING = 0.01  # This fraction of the vote is spread evenly over the classes.
# Subtracting this from every cosine keeps the sharpest kernel within float32, with no pass to find its maximum.
_COSINE_OFFSET = 0.5
_MIN_EXPONENT = -10.0  # Squaring a smaller kernel three times would give denormal numbers, which are slow.
_TILE_VALUES = 2**20  # A tile of the kernel of this size stays in a CPU's cache while it is squared.

# torch has no public 8-bit matrix product. If its private one goes away, the float32 product takes over.
_USE_INT8_PRODUCTS = hasattr(torch, "_int_mm") and cpu_can("avx512_vnni", "avx_vnni", "amx_int8")


class BlockProjection(Constants):
    """The projection of one block on its partly whitened principal directions. `index` says which block it is."""

    def __init__(self, parameters: Parameters, index: int) -> None:
        super().__init__({name: parameters[f"{name}{index}"] for name in ("mean", "scale", "directions", "bands")})

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the components at unit length, and the log-energies of the whole block and of each band.

        An *energy* is a sum of squares, and a *band* is a range of consecutive principal directions.
        """
        mean, scale, directions, bands = self.tensors().values()
        standardised = ((features - mean) / scale).float()
        components = functional.linear(standardised, directions)
        total_energy = standardised.square().sum(dim=1, keepdim=True)
        band_energies = components.square() @ bands
        energies = torch.cat([total_energy, band_energies], dim=1)
        return functional.normalize(components, dim=1), (energies + LEAST_ENERGY).log()


class Memory(nn.Module):
    """The embedding and the stored rows. With `n_blocks=0` there is no embedding, and the memory can only tally.

    The stored rows lie in *runs* of equal length, each of one class, so that one batched product sums their votes.
    The last run of a class is padded with rows of zero weight.
    """

    def __init__(self, parameters: Parameters, n_blocks: int, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        self.blocks = nn.ModuleList(BlockProjection(parameters, index) for index in range(n_blocks))
        of_embedding = ("joint", "joint_bias", "novelty", "novelty_bias") if n_blocks else ()
        arrays = {name: parameters[name] for name in (*of_embedding, "rows", "votes", "run_classes")}
        arrays["row_scales"] = SHARPNESSES[0] * parameters["row_scales"][:, None]
        arrays["row_biases"] = SHARPNESSES[0] * (parameters["row_biases"][:, None] - _COSINE_OFFSET)
        self.constants = Constants(arrays)
        self._unpacked: Tensor | None = None  # The stored rows in float32, made when they are first needed.

    def embed(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's point and its novelty, given its features in every block.

        Novelty says how unlike the training rows a row is. It is the log of the squared Mahalanobis distance of all
        the blocks' log-energies. Noise, blur and changes of contrast move energy between the bands, so they are
        noticed even where they do not raise the total.
        """
        constants = self.constants.tensors()
        outputs = [block.forward(x) for block, x in zip(self.blocks, features, strict=True)]
        components, log_energies = zip(*outputs, strict=True)
        points = functional.linear(torch.cat(components, dim=1), constants["joint"], constants["joint_bias"])
        whitened = functional.linear(torch.cat(log_energies, dim=1), constants["novelty"], constants["novelty_bias"])
        return functional.normalize(points, dim=1), log_novelty(whitened)

    def tally(self, points: Tensor, is_excluded: Tensor | None = None) -> Tensor:
        """Return each class's total vote, of shape (n_sharpnesses, n_points, n_classes).

        `is_excluded` has the shape (n_stored_rows, n_points), and marks the votes that must not count.
        """
        constants = self.constants.tensors()
        n_runs, _, run_length = constants["votes"].shape
        if points.is_cpu and not torch.compiler.is_compiling():
            tiles = list(row_chunks(n_runs, run_length * max(1, len(points)), _TILE_VALUES))
        else:
            tiles = [slice(0, n_runs)]
        by_tile = [self._tally_runs(runs, points, is_excluded, constants) for runs in tiles]
        by_run = by_tile[0] if len(by_tile) == 1 else torch.cat(by_tile)
        return self._add_up(by_run, constants)

    def logits(self, tally: Tensor) -> Tensor:
        """Return the log of each class's smoothed fraction of the vote."""
        fractions = tally / tally.sum(dim=-1, keepdim=True).clamp(min=1e-37)
        return (fractions + _SMOOTHING / tally.shape[-1]).log()

    def has_voters(self, tally: Tensor) -> Tensor:
        """Return whether any stored row voted on each class, of shape (n_points, n_classes)."""
        return tally[0] > 0

    def _ballots(self, runs: slice, constants: dict[str, Tensor]) -> Tensor:
        """Return the weights by which the kernel of these runs is multiplied, of shape (n_runs, 1, run_length)."""
        return constants["votes"][runs]

    def _add_up(self, by_run: Tensor, constants: dict[str, Tensor]) -> Tensor:
        """Return the tally, from the results of `_tally_runs` for all runs."""
        by_run = by_run.permute(1, 2, 0)
        zeros = by_run.new_zeros(len(SHARPNESSES), by_run.shape[1], self.n_classes)
        return zeros.scatter_add(2, constants["run_classes"].expand_as(by_run), by_run)

    def _tally_runs(
        self, runs: slice, points: Tensor, is_excluded: Tensor | None, constants: dict[str, Tensor]
    ) -> Tensor:
        """Return the total vote of each of these runs, of shape (n_runs, n_sharpnesses, n_points)."""
        row_weights = self._ballots(runs, constants)
        run_length = constants["votes"].shape[2]
        span = slice(runs.start * run_length, runs.stop * run_length)
        kernel = self._log_kernel(span, points, constants).clamp_(min=_MIN_EXPONENT).exp_()
        if is_excluded is not None:
            kernel = kernel.masked_fill_(is_excluded[span], 0)
        kernel = kernel.view(row_weights.shape[0], row_weights.shape[2], -1)
        by_sharpness = [row_weights.bmm(kernel)]
        for _ in SHARPNESSES[1:]:
            kernel = kernel * kernel if kernel.requires_grad else kernel.mul_(kernel)
            by_sharpness.append(row_weights.bmm(kernel))
        return torch.cat(by_sharpness, dim=1)

    def _log_kernel(self, span: slice, points: Tensor, constants: dict[str, Tensor]) -> Tensor:
        """Return the log of the least sharp kernel for a span of stored rows, of shape (n_in_span, n_points)."""
        rows = constants["rows"]
        scales = constants["row_scales"]
        biases = constants["row_biases"][span]
        is_traced = torch.compiler.is_compiling()
        is_exported = is_traced and not torch.compiler.is_dynamo_compiling()
        if _USE_INT8_PRODUCTS and points.is_cpu and not points.requires_grad and not is_exported:
            return torch.addcmul(biases, _int8_products(rows[span], points), scales[span])
        if is_traced:  # Convert the rows inside the graph, so that an exported file keeps them in 8 bits.
            return torch.addmm(biases, rows[span].float() * scales[span], points.T)
        float_rows = self._unpacked
        if float_rows is None or float_rows.device != rows.device:
            with torch.inference_mode(False):  # The result is kept, and a later caller may want gradients.
                float_rows = rows.float() * scales
            self._unpacked = float_rows
        return torch.addmm(biases, float_rows[span], points.T)


class MultiLabelMemory(Memory):
    """A memory whose stored rows vote for or against each label that they know.

    A tally has the votes for all labels, and then those against them. The stored rows are all in runs of one class.
    """

    def __init__(self, parameters: Parameters, n_blocks: int, n_classes: int) -> None:
        super().__init__(parameters, n_blocks, n_classes)
        self.labels = Constants({name: parameters[name] for name in ("labels", "frequencies")})

    def logits(self, tally: Tensor) -> Tensor:
        """Return the log-odds of each label's vote, which is smoothed towards the label's frequency."""
        frequencies = self.labels.tensors()["frequencies"]
        in_favour, against = tally.split(self.n_classes, dim=-1)
        total = (in_favour + against).clamp(min=1e-37)
        log_in_favour = (in_favour / total + _SMOOTHING * frequencies).log()
        log_against = (against / total + _SMOOTHING * (1 - frequencies)).log()
        return log_in_favour - log_against

    def has_voters(self, tally: Tensor) -> Tensor:
        """Return whether there were votes both for and against each label, of shape (n_points, n_labels)."""
        in_favour, against = tally[0].split(self.n_classes, dim=-1)
        return (in_favour > 0) & (against > 0)

    def _ballots(self, runs: slice, constants: dict[str, Tensor]) -> Tensor:
        """Return each row's weight for and against each label, as a single run: (1, 2 * n_labels, n_rows)."""
        labels = self.labels.tensors()["labels"][runs].flatten(0, 1).float()
        sides = torch.cat([labels == 1, labels == 0], dim=1)
        return (sides.float() * constants["votes"][runs].reshape(-1, 1)).T[None]

    def _add_up(self, by_run: Tensor, constants: dict[str, Tensor]) -> Tensor:
        return by_run.sum(dim=0).view(len(SHARPNESSES), 2 * self.n_classes, -1).transpose(1, 2)


def _int8_products(rows: Tensor, points: Tensor) -> Tensor:
    """Return `rows @ points.T` by 8-bit arithmetic, which is three times as quick on a CPU that supports it.

    Each coordinate of a point is written as two 8-bit digits, which moves a cosine by about 2e-6.
    """
    scales = points.abs().amax(dim=1).clamp(min=1e-30) / 127
    scaled = points.T / scales
    high_digits = scaled.round()
    low_digits = ((scaled - high_digits) * 254).round()
    digits = torch.cat([high_digits, low_digits], dim=1).to(torch.int8).contiguous()
    high_products, low_products = torch._int_mm(rows, digits).chunk(2, dim=1)
    return torch.add(high_products.float(), low_products, alpha=1 / 254).mul_(scales)
