"""The shape of a block's features, from a sample of its rows: their scale and main directions. No labels are used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from skprobe.common.arrays import row_chunks, spread_over
from skprobe.common.devices import cpu_can
from skprobe.probes.training.feed import Feed

_SAMPLE_ROWS = 4096
_SAMPLE_VALUES = 2**25
_EXACT_RANK = 16
_NOVELTY_RANK = 32
_LOW_PRECISION_VALUES = 2**23  # A smaller block takes no time in float32 either.


def fast_dtype(feed: Feed) -> torch.dtype:
    """For the products of a stochastic solver. Where a CPU has bfloat16 units, they are four times as quick."""
    if feed.device.type != "cpu" or feed.n_rows * feed.width < _LOW_PRECISION_VALUES:
        return torch.float32
    return torch.bfloat16 if cpu_can("avx512_bf16", "amx_bf16") else torch.float32


@dataclass(frozen=True)
class Standardiser:
    mean: torch.Tensor
    scale: torch.Tensor

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return features.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.scale)

    def fill(self, target: torch.Tensor, features: torch.Tensor) -> None:
        if target.dtype == self.mean.dtype:
            target.copy_(features).sub_(self.mean).div_(self.scale)
        else:
            target.copy_(self(features))

    def to_numpy(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean.cpu().numpy(), "scale": self.scale.cpu().numpy()}


def sample_positions(feed: Feed) -> np.ndarray:
    """Evenly spaced training rows. They are in order of their hash, so this is a random sample."""
    return spread_over(feed.n_rows, min(_SAMPLE_ROWS, max(256, _SAMPLE_VALUES // feed.width)))


def standardise(feed: Feed, dtype: torch.dtype, keep: bool = True) -> tuple[Standardiser, torch.Tensor]:
    """Open the feed with standardised rows of `dtype`, and give the standardised sample.

    The scale is the standard deviation plus a tenth of the block's mean deviation, so that a unit that is
    nearly always silent is not blown up.
    """
    positions = sample_positions(feed)
    stored, weights = feed.take(positions), feed.data.weights[0, positions]
    exact = torch.promote_types(torch.promote_types(stored.dtype, dtype), torch.float32)
    shares, first = feed.on_device(weights / weights.sum()), stored[0].double()
    moments = shares.new_zeros(2, feed.width)
    for rows in row_chunks(len(stored), feed.width, 2**16 if feed.device.type == "cpu" else 2**22):
        x = stored[rows].to(torch.float64, copy=True).sub_(first)  # Centred on a row, a constant is exactly zero.
        moments[0] += shares[rows] @ x
        moments[1] += shares[rows] @ x.square_()
    deviation = (moments[1] - moments[0] ** 2).clamp_(min=0).sqrt_()
    scale = deviation + 0.1 * deviation.mean()
    standardiser = Standardiser((first + moments[0]).to(exact), torch.where(scale > 0, scale, 1.0).to(exact))
    feed.open(standardiser.fill, dtype, keep)
    sample = torch.empty_like(stored, dtype=dtype)
    for rows in row_chunks(len(stored), feed.width, 2**17 if feed.device.type == "cpu" else 2**22):
        standardiser.fill(sample[rows], stored[rows])
    return standardiser, sample


@dataclass(frozen=True)
class Spectrum:
    """The leading principal directions of a sample. No features-by-features matrix is ever built."""

    directions: torch.Tensor  # (rank, n_features), orthonormal, the largest first.
    variances: torch.Tensor
    rest: torch.Tensor  # The total variance in all other directions.

    @classmethod
    def of(cls, sample: torch.Tensor, seed: int, rank: int = 256) -> Self:
        """By two rounds of subspace iteration from a seeded start, which is the same on every device."""
        n_rows, width = sample.shape
        rank = max(1, min(rank, width, n_rows // 2))  # Past half the rows, a sample says little of variance.
        exact = torch.promote_types(sample.dtype, torch.float32)
        start = torch.randn(width, rank, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))
        basis = start.T.contiguous().T.to(sample.device, exact)  # By columns, as QR gives it: that product is quicker.
        for _ in range(2):
            basis = torch.linalg.qr((sample.T @ (sample @ basis.to(sample.dtype))).to(exact)).Q
        scores = (sample @ basis.to(sample.dtype)).to(exact)
        variances, rotation = torch.linalg.eigh((scores.T @ scores).double() / n_rows)
        variances, rotation = variances.flip(0).clamp(min=0).to(exact), rotation.flip(1).to(exact)
        total = torch.linalg.vector_norm(sample, dim=1).to(exact).square().mean()
        return cls(rotation.T @ basis.T, variances, (total - variances.sum()).clamp(min=0))

    def whitener(self, damping: float, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
        """Multiplies in place by about the inverse of (covariance + damping), mostly with products in `dtype`.

        All directions past the leading ones count as the last of those.
        """
        gains = 1 / (self.variances + damping)
        # The largest directions are nearly cancelled, which takes full precision.
        exact = len(gains) if dtype == gains.dtype else _EXACT_RANK
        head, tail = self.directions[:exact], self.directions[exact:].to(dtype)

        def whiten(rows: torch.Tensor) -> torch.Tensor:
            flat = rows.view(-1, rows.shape[-1])
            along = flat @ head.T
            if not len(tail):
                return flat.addmm_(along.mul_(gains / gains[-1] - 1), head).mul_(gains[-1]).view(rows.shape)
            rest = flat.addmm_(along, head, alpha=-1).to(dtype) @ tail.T
            flat += (rest.mul_(gains[exact:] / gains[-1] - 1) @ tail).to(flat.dtype)
            return flat.mul_(gains[-1]).addmm_(along.mul_(gains[:exact]), head).view(rows.shape)

        return whiten

    def novelty_directions(self) -> np.ndarray:
        """Whitened directions of middling variance, whose energy says how unusual a row is.

        The leading ones mostly tell classes apart. The next are quiet on ordinary rows, and loud on others.
        """
        stop = min(2 * _NOVELTY_RANK, len(self.variances))
        whitened = (self.directions / (self.variances[:, None] + 0.1).sqrt())[stop // 2 : stop]
        return np.pad(whitened.cpu().numpy(), ((0, _NOVELTY_RANK - len(whitened)), (0, 0)))

    def whitened_variance(self, damping: float) -> float:
        """The total variance of the whitened features, which sets how noisy a batch's gradient is."""
        return float((self.variances / (self.variances + damping)).sum() + self.rest / (self.variances[-1] + damping))
