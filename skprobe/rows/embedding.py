"""A small whitened embedding of all blocks, in which a near copy of a row lies much closer than any other row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks, spread_over
from skprobe.rows.identity import sampled_features

_FEATURES = 512  # Evenly spaced over all blocks.
_SAMPLE_ROWS = 4096
_VARIANCE_FLOOR = 0.1  # Of a standardised feature's. Whitening must not blow up the directions that hold only noise.
_MOST_DEVIATIONS = 100.0
_ROUNDING = 1e-6  # Of a squared distance in float32.

_REFERENCE_ROWS = 1024
_NEIGHBOURS = 64  # A row's surroundings reach this far among the references, so it may have half as many copies.
# On images, slightly changed copies lay within a third of that reach, and 99% of nearest other rows beyond it.
_LARGEST_RATIO = 1 / 3
_CHANCE = 0.02
_LEAST_DIMENSION = 3.5  # In fewer, a copy cannot be told from a neighbour.
_DIMENSION_DISCOUNT = 1.5  # Real rows crowd more at short range than their dimension at long range foretells.


@dataclass(frozen=True)
class Embedding:
    """No labels are used. The rows that it was fitted on have a mean squared length of one."""

    mean: np.ndarray
    scale: np.ndarray
    projection: np.ndarray  # (n_features, rank)

    @classmethod
    def of(cls, X: Activations, rows: np.ndarray, rank: int) -> Embedding:
        """`rows` are distinct, and in a random order."""
        sample = _finite_features(X, rows[spread_over(len(rows), _SAMPLE_ROWS)])
        mean = sample.mean(axis=0)
        deviation = sample.std(axis=0)
        scale = deviation + 0.1 * deviation.mean() if deviation.any() else np.ones_like(deviation)
        standardised = ((sample - mean) / scale).astype(np.float32)
        variances, directions = np.linalg.eigh(standardised.T @ standardised / len(sample))
        leading = slice(-max(1, min(rank, len(sample) // 2)), None)  # Past that, a sample says little of variance.
        variances = np.maximum(variances[leading], 0)
        length = np.sqrt(np.sum(variances / (variances + _VARIANCE_FLOOR))) or 1
        return cls(mean, scale, directions[:, leading] / np.sqrt(variances + _VARIANCE_FLOOR) / length)

    def __call__(self, X: Activations, rows: np.ndarray) -> np.ndarray:
        points = np.empty((len(rows), self.projection.shape[1]), np.float32)
        file_order = np.argsort(rows)
        for part in row_chunks(len(rows), _FEATURES, 2**20):
            features = _finite_features(X, rows[file_order[part]])
            features -= self.mean
            features /= self.scale
            features.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=features)
            points[file_order[part]] = features.astype(np.float32) @ self.projection
        return points


def squared_distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    products = (-2 * some) @ others.T
    products += np.square(others).sum(axis=1)
    products += np.square(some).sum(axis=1, keepdims=True)
    return np.maximum(products, _ROUNDING, out=products)


def copy_radii(points: np.ndarray, population: np.ndarray) -> np.ndarray:
    """For each point, the distance within which one of `population` is a near copy of it, and not a neighbour.

    It is a share of the reach of the point's surroundings. Where the rows fill few dimensions, or are very many,
    some come close by chance, and the share shrinks until hardly any does.
    """
    references = population[spread_over(len(population), _REFERENCE_ROWS)]
    count = min(_NEIGHBOURS, len(references) // 4)
    if count < 4:
        return np.zeros(len(points))
    inner, outer = np.empty((2, len(points)))
    for part in row_chunks(len(points), len(references), 2**20):
        distances = np.sort(squared_distances(points[part], references), axis=1)
        inner[part], outer[part] = np.sqrt(distances[:, [count // 2, count]].T)
    # In d dimensions, a ball holds twice the rows when its radius grows by 2 ** (1 / d).
    inverse_dimension = np.mean(np.log2(outer / inner).clip(max=1))
    if inverse_dimension > 1 / _LEAST_DIMENSION:
        return np.zeros(len(points))
    rows_in_reach = count * len(population) / len(references)
    by_chance = (_CHANCE / rows_in_reach) ** (_DIMENSION_DISCOUNT * inverse_dimension)
    return min(_LARGEST_RATIO, by_chance) * outer


def _finite_features(X: Activations, rows: np.ndarray) -> np.ndarray:
    """A value that is not finite is for the probes to refuse, who know its place."""
    features = sampled_features(X, rows, _FEATURES, np.float64)
    is_usable = (features > -1e100) & (features < 1e100)
    features[~is_usable] = 0
    return features
