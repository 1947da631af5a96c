"""Build a memory from training rows: the embedding of each block, the joint one, and the rows in 8 bits.

The constants were chosen by the NLL of calibrated hold-out rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.memory.formula import BLOCK_PARAMETERS, BlockProjection
from skprobe.probes.training.feed import Feed, read_block, to_device
from skprobe.probes.training.geometry import Spectrum, Standardiser, fast_dtype, standardise
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import TrainingSet

_BLOCK_RANK = 256
_DEPTH_WEIGHTS = (0.5, 1.5)  # Of the first block and the last.
_SAMPLE_ROWS = 8192  # For the joint directions.
_SAMPLE_VALUES = 2**26
# With fewer rows, whitening within classes shows each row its own label, and its left-out vote looks too good.
_ROWS_FOR_LABELS = 20_000
_HUB_ROWS = 2048
_HUB_SHARPNESS = 32
_HUB_DISCOUNT = 0.5
_LONGEST_RUN = 64
_BAND_EDGES = (0, 8, 32, 64, 256)  # Among a block's principal directions.
_ROWS_PER_DIRECTION = 64  # With fewer, the rows that found a direction have more energy along it than new rows do.


@dataclass(frozen=True)
class _Block:
    standardiser: Standardiser
    directions: Tensor  # (rank, n_features), half-whitened, in the precision of the products.
    bands: np.ndarray  # (rank, n_bands): whether each direction is in each band.

    @classmethod
    def of(cls, feed: Feed) -> _Block:
        dtype = fast_dtype(feed)
        standardiser, sample = standardise(feed, dtype, keep=False)
        spectrum = Spectrum.of(sample, feed.data.seed, _BLOCK_RANK)
        gains = (spectrum.variances + 0.1) ** -0.25
        edges = [edge for edge in _BAND_EDGES if edge <= min(len(gains), feed.n_rows / _ROWS_PER_DIRECTION)]
        bands = np.zeros((len(gains), max(1, len(edges) - 1)), np.float32)
        for band, (start, stop) in enumerate(pairwise(edges)):
            bands[start:stop, band] = 1
        return cls(standardiser, (spectrum.directions * gains[:, None]).half().to(dtype), bands)

    def __call__(self, features: Tensor) -> Tensor:
        standardised = torch.empty_like(features, dtype=self.directions.dtype)
        for rows in row_chunks(
            len(features), features.shape[1], 2**17 if features.is_cpu else 2**24
        ):  # Within a CPU's cache.
            self.standardiser.fill(standardised[rows], features[rows])
        return functional.normalize((standardised @ self.directions.T).float(), dim=1)

    def to_numpy(self, place: int) -> Parameters:
        mean, scale = self.standardiser.to_numpy().values()
        arrays = mean, scale, self.directions.half().cpu().numpy(), self.bands
        return {f"{name}{place}": array for name, array in zip(BLOCK_PARAMETERS, arrays, strict=True)}


def build_memory(
    data: TrainingSet, n_components: int, max_rows: int, device: torch.device
) -> tuple[Parameters, np.ndarray]:
    """The parameters, and the position in the training set of each remembered row."""
    names = data.X.block_names
    n_values = len(data.X) * data.X.shape[1]

    def fit_block(name: str, retries: int) -> _Block:
        return _Block.of(Feed(data, [name], device, retries))

    blocks = dict(zip(names, for_each_probe(fit_block, names, device, n_values), strict=True))
    of_blocks = {key: array for place, name in enumerate(names) for key, array in blocks[name].to_numpy(place).items()}
    kept = _kept_positions(data.targets, max_rows)

    def fit_rest(name: str, retries: int) -> tuple[Parameters, np.ndarray]:
        joint = _Joint(data, blocks, device, retries)
        embedding, points = joint.fit(kept, n_components)
        rows, positions = _remembered(points, data, kept, joint.dtype)
        return of_blocks | embedding | rows | joint.fit_novelty(kept, of_blocks), positions

    return for_each_probe(fit_rest, ["memory"], device, n_values)[0]


class _Joint:
    """Fits the embedding of all blocks side by side."""

    def __init__(self, data: TrainingSet, blocks: dict[str, _Block], device: torch.device, retries: int) -> None:
        self.data = data
        self.blocks = blocks
        self.device = device
        self.widths = [len(block.directions) for block in blocks.values()]
        self.dtype = min((block.directions.dtype for block in blocks.values()), key=lambda dtype: dtype.itemsize)
        self.step = max(1, 2**21 // max(*data.X.block_sizes, sum(self.widths)) >> retries)

    def fit(self, kept: np.ndarray, n_components: int) -> tuple[Parameters, Tensor]:
        """The embedding's parameters, and the points of the `kept` positions."""
        rows = self.data.rows[kept]
        depths = np.linspace(*_DEPTH_WEIGHTS, len(self.blocks))
        weights = to_device(np.repeat(depths, self.widths).astype(np.float32), self.device)
        sample = self._mapped(rows[: min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(weights))], self._side_by_side)
        mean = sample.mean(dim=0)
        spectrum = Spectrum.of(((sample - mean) * weights).to(self.dtype), self.data.seed, n_components)
        directions = spectrum.directions * weights
        quick = directions.T.to(self.dtype)

        def projected(joined: Tensor) -> Tensor:
            return ((joined - mean).to(self.dtype) @ quick).float()

        points = projected(sample)
        if len(rows) > len(sample):
            points = torch.cat([points, self._mapped(rows[len(sample) :], lambda x: projected(self._side_by_side(x)))])
        whitener = _half_whitener(points, to_device(self.data.targets[kept], self.device))
        joint = (whitener @ directions).half()
        parameters = {"joint": joint.cpu().numpy(), "joint_bias": -(joint.float() @ mean).cpu().numpy()}
        return parameters, functional.normalize(points @ whitener, dim=1)

    def fit_novelty(self, kept: np.ndarray, of_blocks: Parameters) -> Parameters:
        """The map that whitens the log-energies of all blocks."""
        projections = [BlockProjection(of_blocks, place).to(self.device) for place in range(len(self.blocks))]

        def energies(features: list[Tensor]) -> Tensor:
            return torch.cat([projection(x)[1] for projection, x in zip(projections, features, strict=True)], dim=1)

        sample = self._mapped(self.data.rows[kept[: _SAMPLE_ROWS // 2]], energies).cpu().double().numpy()
        mean = sample.mean(axis=0)
        covariance = (sample - mean).T @ (sample - mean) / len(sample)
        # The fewer the rows, the less their correlations say. The floor is for a band that never varies.
        covariance += np.diag(np.diag(covariance) * len(mean) / len(sample) + 1e-4)
        whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        return {"novelty": whitener, "novelty_bias": -whitener @ mean}

    def _side_by_side(self, features: list[Tensor]) -> Tensor:
        return torch.cat([block(x) for block, x in zip(self.blocks.values(), features, strict=True)], dim=1)

    def _mapped(self, rows: np.ndarray, function: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """`function` of every block's features. Rows are read in the file's order, and the ranks share the chunks."""

        def of_rows(some: np.ndarray) -> Tensor:
            return function([read_block(self.data.X, name, some, self.device) for name in self.blocks])

        ranks = current_ranks()
        result = torch.zeros(len(rows), of_rows(rows[:1]).shape[1], dtype=torch.float32, device=self.device)
        order = np.argsort(rows)
        for chunk in list(row_chunks(len(rows), 1, self.step))[ranks.rank :: ranks.size]:
            places = np.sort(order[chunk])  # Rounding depends on a row's place in a product.
            result[to_device(places, self.device)] = of_rows(rows[places])
        ranks.add_up([result])
        return result


def _kept_positions(targets: np.ndarray, max_rows: int) -> np.ndarray:
    """The same share of each class, starting with one row of each. Positions are in order of hash, so at random."""
    by_class = np.argsort(targets, kind="stable")
    counts = np.bincount(targets)
    share_before = np.empty(len(targets))
    place_in_class = np.arange(len(targets)) - np.repeat(counts.cumsum() - counts, counts)
    share_before[by_class] = place_in_class / np.repeat(counts, counts)
    return np.argsort(share_before, kind="stable")[:max_rows]


def _half_whitener(points: Tensor, targets: Tensor) -> Tensor:
    """Of the covariance within classes, given enough rows, and else of the whole."""
    spread = points[: 4 * _SAMPLE_ROWS]
    if len(points) >= _ROWS_FOR_LABELS:
        sums = points.new_zeros(int(targets.max()) + 1, points.shape[1]).index_add_(0, targets, points)
        spread = spread - (sums / targets.bincount()[:, None])[targets[: len(spread)]]
    variances, directions = torch.linalg.eigh((spread.T @ spread).cpu().double())
    gains = (variances.clamp(min=0) / variances.mean().clamp(min=1e-30) + 0.05) ** -0.25
    return ((directions * gains) @ directions.T).float().to(points.device)


def _hubness(points: Tensor, dtype: torch.dtype) -> Tensor:
    """How close each row's neighbours are. A row that is near everything says little by being near a new one."""
    others = points[:_HUB_ROWS].to(dtype)
    closeness = points.new_empty(len(points))
    for rows in row_chunks(len(points), len(others), 2**20):
        cosines = (points[rows].to(dtype) @ others.T).float()
        cosines.masked_fill_(cosines > 0.98, 0)  # The row itself.
        closeness[rows] = cosines.mul_(_HUB_SHARPNESS).logsumexp(dim=1) / _HUB_SHARPNESS
    return (closeness - closeness.mean()).clamp(-0.5, 0.5)


def _remembered(
    points: Tensor, data: TrainingSet, kept: np.ndarray, dtype: torch.dtype
) -> tuple[Parameters, np.ndarray]:
    """The rows as `Memory` lays them out, and the position of each in the training set."""
    targets = data.targets[kept]
    length = int(np.clip(len(kept) // (4 * data.seen.shape[1]), 1, _LONGEST_RUN))
    members = np.split(np.argsort(targets, kind="stable"), np.bincount(targets).cumsum()[:-1])
    layout = np.concatenate([np.pad(rows, (0, -len(rows) % length), constant_values=-1) for rows in members])
    is_real = layout >= 0
    steps = points.abs().amax(dim=1).clamp(min=1e-30) / 127
    parameters = {
        "rows": (points / steps[:, None]).round_().to(torch.int8).cpu().numpy()[layout] * is_real[:, None],
        "row_scales": steps.cpu().numpy()[layout],
        "row_biases": -_HUB_DISCOUNT * _hubness(points, dtype).cpu().numpy()[layout],
        "votes": (data.weights[0, kept][layout] * is_real).astype(np.float32).reshape(-1, 1, length),
        "run_classes": targets[layout[::length]],
    }
    return parameters, kept[layout]
