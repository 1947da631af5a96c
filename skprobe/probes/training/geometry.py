"""The scale and the principal components of a probe's features, estimated from a sample of rows without labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from skprobe.common.arrays import row_chunks, spread_over
from skprobe.common.devices import cpu_can
from skprobe.common.statistics import standardising_scale
from skprobe.probes.training.loader import FeatureLoader

# The sample has _SAMPLE_ROWS rows. A wide block gets fewer, to stay within _SAMPLE_VALUES, but at least the minimum.
_SAMPLE_ROWS = 4096
_SAMPLE_VALUES = 2**25
_MIN_SAMPLE_ROWS = 256
_FULL_PRECISION_RANK = 16  # Whitening nearly cancels this many leading directions, so they need full precision.
_NOVELTY_RANK = 32  # The number of directions along which novelty is measured.
_MIN_BFLOAT16_VALUES = 2**23  # A smaller block trains quickly enough in float32.


def fast_dtype(loader: FeatureLoader) -> torch.dtype:
    """Return the dtype for the matrix products of a stochastic solver.

    It is bfloat16 for a large block on a CPU with bfloat16 instructions, which are four times as quick as float32.
    """
    is_large = loader.n_rows * loader.width >= _MIN_BFLOAT16_VALUES
    if loader.device.type == "cpu" and is_large and cpu_can("avx512_bf16", "amx_bf16"):
        return torch.bfloat16
    return torch.float32


@dataclass(frozen=True)
class Standardiser:
    """The map from features to `(features - mean) / scale`."""

    mean: Tensor
    scale: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Return a standardised copy of the features."""
        return features.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.scale)

    def fill(self, target: Tensor, features: Tensor) -> None:
        """Write the standardised features into `target`. If its precision is lower, only the result is rounded."""
        if target.dtype == self.mean.dtype:
            target.copy_(features).sub_(self.mean).div_(self.scale)
        else:
            target.copy_(self(features))

    def to_numpy(self) -> dict[str, np.ndarray]:
        """Return the mean and the scale under the names that they have among a probe's parameters."""
        return {"mean": self.mean.cpu().numpy(), "scale": self.scale.cpu().numpy()}


def standardise(loader: FeatureLoader, dtype: torch.dtype, keep: bool = True) -> tuple[Standardiser, Tensor]:
    """Fit a standardiser to a sample of rows, and start the loader with it.

    Return the standardiser and the standardised sample. `dtype` and `keep` are as for `FeatureLoader.start`.
    """
    n_sampled = min(_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // loader.width))
    positions = spread_over(loader.n_rows, n_sampled)  # Positions follow the rows' hashes, so the sample is random.
    stored = loader.read(positions)
    weights = loader.data.weights[0, positions]
    mean, deviation = _mean_and_deviation(stored, loader.on_device(weights / weights.sum()))

    full_dtype = torch.promote_types(torch.promote_types(stored.dtype, dtype), torch.float32)
    standardiser = Standardiser(mean.to(full_dtype), standardising_scale(deviation).to(full_dtype))
    loader.start(standardiser.fill, dtype, keep)

    sample = torch.empty_like(stored, dtype=dtype)
    for rows in row_chunks(len(stored), loader.width):
        standardiser.fill(sample[rows], stored[rows])
    return standardiser, sample


def _mean_and_deviation(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and standard deviation in float64, under row weights that sum to one."""
    n_rows, width = features.shape
    # Subtracting the first row makes the deviation of a constant feature exactly zero.
    first_row = features[0].double()
    mean = weights.new_zeros(width)
    mean_square = weights.new_zeros(width)
    for rows in row_chunks(n_rows, width, 2**16 if features.is_cpu else 2**22):
        shifted = features[rows].to(torch.float64, copy=True).sub_(first_row)
        mean += weights[rows] @ shifted
        mean_square += weights[rows] @ shifted.square_()
    variance = (mean_square - mean**2).clamp_(min=0)
    return first_row + mean, variance.sqrt_()


@dataclass(frozen=True)
class Spectrum:
    """The leading principal directions of a sample, with their variances."""

    directions: Tensor  # (rank, n_features), orthonormal, in order of decreasing variance.
    variances: Tensor  # (rank,)
    residual_variance: Tensor  # The total variance in all other directions.

    @classmethod
    def from_sample(cls, sample: Tensor, seed: int, rank: int = 256) -> Self:
        """Estimate up to `rank` directions of a centred sample, by two rounds of subspace iteration.

        No features-by-features matrix is built. The random start is drawn on the CPU, so all devices share it.
        """
        n_rows, width = sample.shape
        rank = max(1, min(rank, width, n_rows // 2))  # A sample says little about more directions than half its rows.
        full_dtype = torch.promote_types(sample.dtype, torch.float32)
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(width, rank, dtype=torch.float32, generator=generator)
        # Lay the start out by columns, as QR lays out every later basis. The layout affects speed and rounding.
        basis = start.T.contiguous().T.to(sample.device, full_dtype)
        for _ in range(2):
            scores = sample @ basis.to(sample.dtype)
            basis = torch.linalg.qr((sample.T @ scores).to(full_dtype)).Q

        scores = (sample @ basis.to(sample.dtype)).to(full_dtype)
        variances, rotation = torch.linalg.eigh((scores.T @ scores).double() / n_rows)
        variances = variances.flip(0).clamp(min=0).to(full_dtype)
        rotation = rotation.flip(1).to(full_dtype)
        total_variance = torch.linalg.vector_norm(sample, dim=1).to(full_dtype).square().mean()
        residual_variance = (total_variance - variances.sum()).clamp(min=0)
        return cls(rotation.T @ basis.T, variances, residual_variance)

    def whitener(self, damping: float, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies vectors, in place, by about the inverse of (covariance + damping).

        Every direction outside the spectrum is taken to have the variance of the last direction in it. The leading
        directions are handled in full precision, and the trailing ones in `dtype`.
        """
        gains = 1 / (self.variances + damping)
        n_leading = len(gains) if dtype == gains.dtype else _FULL_PRECISION_RANK
        leading = self.directions[:n_leading]
        trailing = self.directions[n_leading:].to(dtype)

        def whiten(vectors: Tensor) -> Tensor:
            flat = vectors.view(-1, vectors.shape[-1])
            along_leading = flat @ leading.T
            # Everything is multiplied by the last gain, so each direction is first corrected by its ratio to that.
            if len(trailing) == 0:
                flat.addmm_(along_leading.mul_(gains / gains[-1] - 1), leading)
                flat.mul_(gains[-1])
                return vectors
            # Take the leading components out while the rest goes through the lower precision, and then put them back.
            flat.addmm_(along_leading, leading, alpha=-1)
            along_trailing = flat.to(dtype) @ trailing.T
            along_trailing.mul_(gains[n_leading:] / gains[-1] - 1)
            flat += (along_trailing @ trailing).to(flat.dtype)
            flat.mul_(gains[-1])
            flat.addmm_(along_leading.mul_(gains[:n_leading]), leading)
            return vectors

        return whiten

    def whitened_variance(self, damping: float) -> float:
        """Return the total variance of the whitened features, which sets how noisy a batch's gradient is."""
        inside = (self.variances / (self.variances + damping)).sum()
        outside = self.residual_variance / (self.variances[-1] + damping)
        return float(inside + outside)

    def novelty_directions(self) -> np.ndarray:
        """Return whitened directions on which a row's squared length says how unusual the row is.

        The leading directions are skipped, because they mostly tell the classes apart. Along the next ones, ordinary
        rows are small and out-of-distribution rows are large. Zeros pad the result to `_NOVELTY_RANK` directions.
        """
        whitened = self.directions / (self.variances[:, None] + 0.1).sqrt()
        stop = min(2 * _NOVELTY_RANK, len(whitened))
        chosen = whitened[stop // 2 : stop].cpu().numpy()
        return np.pad(chosen, ((0, _NOVELTY_RANK - len(chosen)), (0, 0)))
