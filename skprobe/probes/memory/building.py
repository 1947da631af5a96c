"""Fit the parameters of the kernel classifier in `formula`.

1. Each block is projected on its principal directions.
2. The projections of all blocks are concatenated, and projected again. This is the *joint* embedding.
3. The points of the training rows are stored in 8 bits.

Both projections are *half-whitened*: a component is divided by the fourth root of its variance, not the square root.
The constants were chosen by the negative log-likelihood of calibrated hold-out rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.memory.formula import BlockProjection
from skprobe.probes.reading import read_block, to_device
from skprobe.probes.training.geometry import Spectrum, Standardiser, fast_dtype, standardise
from skprobe.probes.training.gram import Gram, has_few_rows, standardised_gram
from skprobe.probes.training.loader import FeatureLoader
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import MultiLabelTrainingSet, TrainingSet

_BLOCK_RANK = 256  # The most principal directions that a block is projected on.
_DEPTH_WEIGHTS = (0.5, 1.5)  # The weights of the first and the last block. Those between are evenly spaced.
_MAX_RUN_LENGTH = 64

# The joint directions are estimated from a sample of at most this many rows and this many values.
_SAMPLE_ROWS = 8192
_SAMPLE_VALUES = 2**26

# With fewer rows, whitening within classes leaks each row's label into its point, and out-of-fold votes look too good.
_MIN_ROWS_FOR_LABELS = 20_000

# A *hub* is a row that is close to many others. Its vote is discounted by a soft maximum of its cosines with a sample.
_HUB_SAMPLE_ROWS = 2048
_HUB_SHARPNESS = 32
_HUB_DISCOUNT = 0.5

# Novelty is measured on the bands of a block's principal directions that lie between these edges.
_BAND_EDGES = (0, 8, 32, 64, 256)
# With fewer training rows for each direction, the training rows have more energy along it than new rows do.
_MIN_ROWS_PER_DIRECTION = 64


def build_memory(
    data: TrainingSet, n_components: int, max_rows: int, device: torch.device
) -> tuple[Parameters, np.ndarray]:
    """Return the parameters of a `Memory`, and the position in the training set of each row that it stores."""
    if isinstance(data, MultiLabelTrainingSet):
        parameters, positions = build_memory(data.without_labels(), n_components, max_rows, device)
        return parameters | _store_labels(data.targets[positions], parameters["votes"]), positions
    names = data.X.block_names
    n_values = len(data.X) * data.X.shape[1]

    def fit_block(name: str, retries: int) -> _BlockEmbedding:
        return _BlockEmbedding.fit(FeatureLoader(data, [name], device, retries))

    blocks = dict(zip(names, for_each_probe(fit_block, names, device, n_values), strict=True))
    block_parameters: Parameters = {}
    for index, block in enumerate(blocks.values()):
        block_parameters |= block.to_numpy(index)
    kept = _stratified_sample(data.targets, max_rows)

    def fit_joint(name: str, retries: int) -> tuple[Parameters, np.ndarray]:
        fitter = _JointFitter(data, blocks, device, retries)
        embedding_parameters, points = fitter.fit_embedding(kept, n_components)
        row_parameters, positions = _store_rows(points, data, kept, fitter.dtype)
        novelty_parameters = fitter.fit_novelty(kept)
        return block_parameters | embedding_parameters | row_parameters | novelty_parameters, positions

    # This is a single job. It goes through `for_each_probe` to be retried if the device runs out of memory.
    return for_each_probe(fit_joint, ["memory"], device, n_values)[0]


@dataclass(frozen=True)
class _BlockEmbedding:
    """One block's projection during training. Unlike `BlockProjection`, it may compute in bfloat16."""

    standardiser: Standardiser
    directions: Tensor  # (rank, n_features), half-whitened, in the dtype of the matrix products.
    bands: np.ndarray  # (rank, n_bands): one where the direction is in the band, and otherwise zero.

    @classmethod
    def fit(cls, loader: FeatureLoader) -> _BlockEmbedding:
        """Estimate the projection from a sample of the block's training rows."""
        dtype = fast_dtype(loader)
        if has_few_rows(loader.n_rows, loader.width):
            standardiser, gram = standardised_gram(loader)
            spectrum = gram.spectrum
        else:
            standardiser, sample = standardise(loader, dtype, keep=False)
            spectrum = Spectrum.from_sample(sample, loader.data.seed, _BLOCK_RANK)
        gains = (spectrum.variances + 0.1) ** -0.25
        directions = (spectrum.directions * gains[:, None]).half()  # Round them now as they will be stored.

        rank = len(directions)
        last_edge = min(rank, loader.n_rows / _MIN_ROWS_PER_DIRECTION)
        edges = [edge for edge in _BAND_EDGES if edge <= last_edge]
        bands = np.zeros((rank, max(1, len(edges) - 1)), np.float32)
        for band, (start, stop) in enumerate(pairwise(edges)):
            bands[start:stop, band] = 1
        return cls(standardiser, directions.to(dtype), bands)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the rows' components at unit length, in float32."""
        standardised = torch.empty_like(features, dtype=self.directions.dtype)
        self.standardiser.fill(standardised, features)
        return functional.normalize((standardised @ self.directions.T).float(), dim=1)

    def within_bands(self) -> BlockProjection:
        """Return the projection on only the directions that lie in a band, which gives the same energies sooner."""
        n_directions = max(1, np.count_nonzero(self.bands))
        narrowed = replace(self, directions=self.directions[:n_directions], bands=self.bands[:n_directions])
        return BlockProjection(narrowed.to_numpy(0), 0)

    def to_numpy(self, index: int) -> Parameters:
        """Return the parameters, each named with the block's index as `BlockProjection` expects."""
        arrays = self.standardiser.to_numpy()
        arrays["directions"] = self.directions.half().cpu().numpy()
        arrays["bands"] = self.bands
        return {f"{name}{index}": array for name, array in arrays.items()}


class _JointFitter:
    """Fits the two maps that read all blocks together: the joint embedding, and the measure of novelty."""

    def __init__(
        self, data: TrainingSet, blocks: dict[str, _BlockEmbedding], device: torch.device, retries: int
    ) -> None:
        self.data = data
        self.blocks = blocks
        self.device = device
        self.widths = [len(block.directions) for block in blocks.values()]
        dtypes = [block.directions.dtype for block in blocks.values()]
        self.dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        widest = max(*data.X.block_sizes, sum(self.widths))
        self.chunk_rows = max(1, (2**21 // widest) >> retries)

    def fit_embedding(self, positions: np.ndarray, n_components: int) -> tuple[Parameters, Tensor]:
        """Return the parameters of the joint embedding, and the points of the rows at `positions`."""
        rows = self.data.rows[positions]
        block_weights = np.linspace(*_DEPTH_WEIGHTS, len(self.blocks))
        weights = to_device(np.repeat(block_weights, self.widths).astype(np.float32), self.device)

        n_sampled = min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(weights))
        sample = self._map_rows(self._concatenate, rows[:n_sampled])
        mean = sample.mean(dim=0)
        centred = (sample - mean) * weights
        if has_few_rows(*centred.shape):
            # The estimate depends on the order of the rows, and that of `positions` depends on their labels.
            label_free_order = to_device(np.argsort(positions[:n_sampled]), self.device)
            spectrum = Gram.of(centred[label_free_order], self.data.seed, n_components).spectrum
        else:
            spectrum = Spectrum.from_sample(centred.to(self.dtype), self.data.seed, n_components)
        directions = spectrum.directions * weights
        projection = directions.T.to(self.dtype)

        def project(components: Tensor) -> Tensor:
            return ((components - mean).to(self.dtype) @ projection).float()

        points = project(sample)
        if len(rows) > n_sampled:
            other_points = self._map_rows(lambda features: project(self._concatenate(features)), rows[n_sampled:])
            points = torch.cat([points, other_points])

        whitener = _half_whitener(points, to_device(self.data.targets[positions], self.device))
        joint = (whitener @ directions).half()
        joint_bias = -(joint.float() @ mean)
        parameters = {"joint": joint.cpu().numpy(), "joint_bias": joint_bias.cpu().numpy()}
        return parameters, functional.normalize(points @ whitener, dim=1)

    def fit_novelty(self, positions: np.ndarray) -> Parameters:
        """Return the parameters of the affine map that centres and whitens the log-energies of all blocks."""
        projections = [block.within_bands().to(self.device) for block in self.blocks.values()]

        def log_energies(features: list[Tensor]) -> Tensor:
            outputs = [projection(x) for projection, x in zip(projections, features, strict=True)]
            return torch.cat([energies for _, energies in outputs], dim=1)

        rows = self.data.rows[positions[: _SAMPLE_ROWS // 2]]
        sample = self._map_rows(log_energies, rows).cpu().double().numpy()
        n_rows, n_energies = sample.shape
        mean = sample.mean(axis=0)
        covariance = (sample - mean).T @ (sample - mean) / n_rows
        # Shrink the correlations, the more so the fewer rows there are. The floor is for a band that never varies.
        covariance += np.diag(np.diag(covariance) * n_energies / n_rows + 1e-4)
        whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        return {"novelty": whitener, "novelty_bias": -whitener @ mean}

    def _concatenate(self, features: list[Tensor]) -> Tensor:
        """Return the components of all blocks, concatenated."""
        return torch.cat([block(x) for block, x in zip(self.blocks.values(), features, strict=True)], dim=1)

    def _map_rows(self, function: Callable[[list[Tensor]], Tensor], rows: np.ndarray) -> Tensor:
        """Return a function of every block's features, for these rows of X.

        The rows are read in chunks that follow the order of the file, and the ranks divide the chunks among them.
        """

        def apply(chunk_rows: np.ndarray) -> Tensor:
            return function([read_block(self.data.X, name, chunk_rows, self.device) for name in self.blocks])

        width = apply(rows[:1]).shape[1]
        result = torch.zeros(len(rows), width, dtype=torch.float32, device=self.device)
        file_order = np.argsort(rows)
        chunks = list(row_chunks(len(rows), 1, self.chunk_rows))
        ranks = current_ranks()
        for chunk in chunks[ranks.rank :: ranks.size]:
            # Rounding depends on a row's index in a matrix product, so undo the file's order within the chunk.
            indices = np.sort(file_order[chunk])
            result[to_device(indices, self.device)] = apply(rows[indices])
        ranks.add_up([result])
        return result


def _stratified_sample(targets: np.ndarray, max_rows: int) -> np.ndarray:
    """Return up to `max_rows` positions, with the same fraction of each class. One row of every class comes first.

    The earliest positions of each class are taken. Positions follow the rows' hashes, so this choice is random.
    """
    by_class = np.argsort(targets, kind="stable")
    counts = np.bincount(targets)
    class_starts = counts.cumsum() - counts
    index_in_class = np.arange(len(targets)) - np.repeat(class_starts, counts)
    quantile_in_class = np.empty(len(targets))
    quantile_in_class[by_class] = index_in_class / np.repeat(counts, counts)
    return np.argsort(quantile_in_class, kind="stable")[:max_rows]


def _half_whitener(points: Tensor, targets: Tensor) -> Tensor:
    """Return the symmetric matrix that half-whitens the points.

    It uses the covariance within classes if there are enough rows, and otherwise the total covariance.
    """
    residuals = points[: 4 * _SAMPLE_ROWS]
    if len(points) >= _MIN_ROWS_FOR_LABELS:
        class_sums = points.new_zeros(int(targets.max()) + 1, points.shape[1]).index_add_(0, targets, points)
        class_means = class_sums / targets.bincount()[:, None]
        residuals = residuals - class_means[targets[: len(residuals)]]
    variances, directions = torch.linalg.eigh((residuals.T @ residuals).cpu().double())
    relative_variances = variances.clamp(min=0) / variances.mean().clamp(min=1e-30)
    gains = (relative_variances + 0.05) ** -0.25
    return ((directions * gains) @ directions.T).float().to(points.device)


def _hubness(points: Tensor, dtype: torch.dtype) -> Tensor:
    """Return how much closer each point is to its neighbours than the average point is.

    A point that is close to everything says little about a new row by being close to it.
    """
    sample = points[:_HUB_SAMPLE_ROWS].to(dtype)
    closeness = points.new_empty(len(points))
    for rows in row_chunks(len(points), len(sample), 2**20):
        cosines = (points[rows].to(dtype) @ sample.T).float()
        cosines.masked_fill_(cosines > 0.98, 0)  # Ignore the cosine of a point with itself.
        closeness[rows] = cosines.mul_(_HUB_SHARPNESS).logsumexp(dim=1) / _HUB_SHARPNESS
    return (closeness - closeness.mean()).clamp(-0.5, 0.5)


def in_runs(targets: np.ndarray) -> tuple[np.ndarray, int]:
    """Lay out rows of these classes in the runs that `Memory` expects.

    Return the index of the row in each place, which is -1 for padding, and the length of a run.
    """
    counts = np.bincount(targets)
    # A run is at most a quarter of an average class, which limits the padding.
    run_length = int(np.clip(len(targets) // (4 * len(counts)), 1, _MAX_RUN_LENGTH))
    paddings = -counts % run_length
    places = np.arange(len(targets)) + np.repeat(paddings.cumsum() - paddings, counts)
    order = np.full(len(targets) + paddings.sum(), -1)
    order[places] = np.argsort(targets, kind="stable")
    return order, run_length


def _store_rows(
    points: Tensor, data: TrainingSet, positions: np.ndarray, dtype: torch.dtype
) -> tuple[Parameters, np.ndarray]:
    """Quantise the points of the rows at `positions` to 8 bits, and lay them out in runs.

    Return their parameters, and the position in the training set of each stored row.
    """
    targets = data.targets[positions]
    order, run_length = in_runs(targets)
    is_real = order >= 0

    scales = points.abs().amax(dim=1).clamp(min=1e-30) / 127
    quantised = (points / scales[:, None]).round_().to(torch.int8).cpu().numpy()
    weights = data.weights[0, positions][order] * is_real
    parameters = {
        "rows": quantised[order] * is_real[:, None],
        "row_scales": scales.cpu().numpy()[order],
        "row_biases": -_HUB_DISCOUNT * _hubness(points, dtype).cpu().numpy()[order],
        "votes": weights.astype(np.float32).reshape(-1, 1, run_length),
        "run_classes": targets[order[::run_length]],
    }
    return parameters, positions[order]


def _store_labels(labels: np.ndarray, votes: np.ndarray) -> Parameters:
    """Return what a `MultiLabelMemory` adds to the parameters: the stored rows' labels, and each label's frequency."""
    n_runs, _, run_length = votes.shape
    n_present = np.einsum("n,nl->l", votes.ravel(), labels == 1)
    n_known = np.einsum("n,nl->l", votes.ravel(), labels >= 0)
    return {"labels": labels.reshape(n_runs, run_length, -1), "frequencies": (n_present + 0.5) / (n_known + 1)}
