"""The shape of a block's features: their scale, and a preconditioner. No labels are used."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from skprobe.activations import row_chunks
from skprobe.probes.training import Feed

_SAMPLE_ROWS = 4096
_SAMPLE_VALUES = 2**26
_DENSE_WIDTH = 2048  # No features-by-features matrix is built for a wider block.
_RANK = 256


def sample_positions(feed: Feed) -> np.ndarray:
    """Evenly spaced training rows. They are in order of their hash, so this is a random sample."""
    count = min(feed.n_rows, _SAMPLE_ROWS, max(256, _SAMPLE_VALUES // feed.width))
    return np.arange(count) * feed.n_rows // count


def standardisation(feed: Feed, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each feature's weighted mean and scale, from the sample.

    The scale is the standard deviation plus a tenth of the block's mean deviation, so that a unit that is
    nearly always silent is not blown up.
    """
    positions = sample_positions(feed)
    sample, weights = feed.take(positions), feed.data.weights[0, positions]
    share = feed.on_device(weights / weights.sum())
    mean, deviation = share.new_empty(feed.width), share.new_empty(feed.width)
    for columns in row_chunks(feed.width, len(sample), 2**20):
        x = sample[:, columns].to(torch.float64, copy=True)
        first = x[0].clone()  # Centred on a row, a constant feature is exactly zero.
        centre = share @ x.sub_(first)
        mean[columns], deviation[columns] = first + centre, (share @ x.sub_(centre).square_()).sqrt()
    scale = deviation + 0.1 * deviation.mean()
    return mean.to(dtype), torch.where(scale > 0, scale, 1.0).to(dtype)


def preconditioner(sample: torch.Tensor, damping: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """Multiply rows by about the inverse of (the standardised sample's covariance + damping)."""
    n_rows, width = sample.shape
    if width <= _DENSE_WIDTH and 2 * n_rows >= width:
        covariance = sample.T @ sample / n_rows
        covariance.diagonal().add_(damping)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        return lambda rows: rows @ inverse
    # The leading directions get their own step size, and all others that of the last leading one.
    values, vectors = torch.linalg.eigh((sample @ sample.T).double() / n_rows)
    values, vectors = values[-_RANK:].clamp(min=1e-12), vectors[:, -_RANK:]
    basis = (vectors / (values * n_rows).sqrt()).T.to(sample.dtype) @ sample
    rest = 1 / (values[0] + damping)
    gains = (1 / (values + damping) - rest).to(sample.dtype)
    return lambda rows: rows * rest.to(rows.dtype) + (rows @ basis.T * gains) @ basis
