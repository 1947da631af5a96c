"""Train on fewer rows than features through the Gram matrix, which holds the dot product of each pair of rows.

A linear probe's weights, and the principal directions, are then weighted sums of the rows. So they can be found as one
coefficient for each row, which is called the dual form. The Gram matrix uses no labels, so one serves the models of all
folds, and every kind of probe.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from skprobe.common.arrays import row_chunks
from skprobe.common.reuse import reused
from skprobe.probes.training.geometry import Spectrum, Standardiser, standardise
from skprobe.probes.training.loader import FeatureLoader
from skprobe.probes.training.objective import LinearObjective, WeightsAndBiases

_MAX_ROWS = 2048  # With more rows, the Gram matrix costs more than it saves.
# A block with more values is streamed. If all blocks together have more, they are not kept for other kinds of probe.
_MAX_VALUES = 2**25
_RANK = 256
_BAND_ROWS = 256  # The Gram matrix is computed in bands of this many rows, so as to skip most of one triangle.

# Without noise from batches, steps can be long. These were chosen so that the default twelve steps lower the objective
# as far as the thirty of `preconditioned_sgd` do, on features of images and texts, with clean and with noisy labels.
_STEPS_PER_EPOCH = 2
_RATE = 4.0
_MOMENTUM = 0.4
_DAMPING = 0.3
_DAMPING_PER_ALPHA = 5
_WARM_UP_STEPS = 3
_COOL_DOWN_STEPS = 4


def has_few_rows(n_rows: int, width: int) -> bool:
    """Tell whether features of this shape are quicker to train on through their Gram matrix."""
    return n_rows <= min(width, _MAX_ROWS) and n_rows * width <= _MAX_VALUES


@dataclass(frozen=True)
class Gram:
    """Some centred features, their Gram matrix, and their principal components."""

    features: Tensor  # (n_rows, n_features)
    matrix: Tensor  # (n_rows, n_rows)
    spectrum: Spectrum
    dual_spectrum: Spectrum  # The same variances, with the eigenvectors of `matrix` as the directions.

    @classmethod
    def of(cls, features: Tensor, seed: int, rank: int = _RANK) -> Self:
        """Compute the Gram matrix, and estimate up to `rank` components as `Spectrum.from_sample` does."""
        n_rows = len(features)
        matrix = features.new_empty(n_rows, n_rows)
        for band in row_chunks(n_rows, 1, _BAND_ROWS):
            products = features[band] @ features[: band.stop].T
            matrix[band, : band.stop] = products
            matrix[: band.start, band] = products[:, : band.start].T

        rank = max(1, min(rank, n_rows // 2))
        generator = torch.Generator().manual_seed(seed)
        basis = torch.randn(n_rows, rank, dtype=features.dtype, generator=generator).to(features.device)
        for _ in range(2):
            basis = torch.linalg.qr(matrix @ basis).Q
        variances, rotation = torch.linalg.eigh(basis.T @ matrix @ basis / n_rows)
        variances = variances.flip(0).clamp(min=0)
        eigenvectors = rotation.flip(1).T @ basis.T
        residual_variance = (matrix.trace() / n_rows - variances.sum()).clamp(min=0)

        # A direction without variance is only rounding error, which the floor keeps from being scaled up.
        lengths = (n_rows * variances.clamp(min=1e-6 * variances[0] + 1e-30)).sqrt()
        directions = (eigenvectors / lengths[:, None]) @ features
        return cls(
            features,
            matrix,
            spectrum=Spectrum(directions, variances, residual_variance),
            dual_spectrum=Spectrum(eigenvectors, variances, residual_variance),
        )


def standardised_gram(loader: FeatureLoader) -> tuple[Standardiser, Gram]:
    """Return the standardiser of a loader that `has_few_rows`, and the `Gram` of all its standardised rows.

    Inside `reusing`, every kind of probe on the same rows and blocks gets the same result.
    """
    data = loader.data

    def compute() -> tuple[Standardiser, Gram]:
        standardiser, features = standardise(loader, torch.float32, keep=False)
        return standardiser, Gram.of(features, data.seed)

    if loader.n_rows * data.X.shape[1] > _MAX_VALUES:
        return compute()
    return reused(compute, (Gram, data.X, data.rows, data.weights[0], data.seed, loader.blocks, str(loader.device)))


def dual_descent(objective: LinearObjective, gram: Gram, epochs: int) -> WeightsAndBiases:
    """Run gradient descent with momentum in the dual form, as if the features were whitened.

    Like `preconditioned_sgd`, it trains all models at once, and stops a little short of the optimum.
    """
    loss = objective.cross_entropy
    n_rows = len(gram.matrix)
    positions = torch.arange(n_rows, device=gram.matrix.device)
    n_steps = epochs * _STEPS_PER_EPOCH
    whiten = gram.dual_spectrum.whitener(_DAMPING + _DAMPING_PER_ALPHA * objective.alpha, torch.float32)

    b = loss.initial_biases()
    coefficients = b.new_zeros(*b.shape, n_rows)  # The weights are `coefficients @ gram.features`.
    velocity = torch.zeros_like(coefficients)
    velocity_b = torch.zeros_like(b)
    for step in range(n_steps):
        slopes, total_weights = loss.slopes(loss.predictions(coefficients @ gram.matrix, b), positions)
        slopes /= total_weights.clamp(min=1e-30)[:, None, None]
        velocity_b.mul_(_MOMENTUM).add_(slopes.sum(dim=2))
        velocity.mul_(_MOMENTUM).add_(whiten(slopes.add_(coefficients, alpha=objective.alpha)))
        rate = _RATE * min(1, (step + 1) / _WARM_UP_STEPS, (n_steps - step) / _COOL_DOWN_STEPS)
        coefficients.sub_(velocity, alpha=rate)
        b.sub_(velocity_b, alpha=rate)
    return coefficients @ gram.features, b
