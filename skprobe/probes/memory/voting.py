"""Tally the stored rows' votes for many points, within bounded memory and, for out-of-fold votes, bounded time.

The out-of-fold votes of n rows compare n * n pairs. With many rows, the points are therefore cut into *cells* of
similar ones, and each cell hears a sample of the stored rows. The rows nearest to the cell all vote. A farther one
votes with a chance that falls with its rank, and its weight is divided by that chance, so the expected tally is exact.
Only `fit_transform` gives such votes. `transform` always hears every stored row.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.probes.applying import Parameters
from skprobe.probes.memory.building import in_runs
from skprobe.probes.memory.formula import SHARPNESSES, Memory
from skprobe.probes.reading import to_device

# The most points that are compared with the stored rows at once, and the most pairs of a point and a stored row.
_MAX_POINTS = 256
_MAX_PAIRS = 2**25

_MAX_EXACT_ROWS = 8192  # With no more points, or no more stored rows, a sample would save little.
_CELL_POINTS = 256  # The mean size of a cell.
_NEAR_CELLS = 4  # As many of the nearest stored rows as would fill this many cells are sure to vote.
_K_MEANS_ROUNDS = 3


def tally(
    memory: Memory, points: Tensor, retries: int, clusters: Tensor | None = None, stored_clusters: Tensor | None = None
) -> Tensor:
    """Return `memory.tally(points)`, computed in chunks that are halved `retries` times.

    If the clusters of the points and of the stored rows are given, no point gets a vote from its own cluster.
    """
    max_points = min(_MAX_POINTS, _MAX_PAIRS // len(memory.constants.tensors()["rows"]))
    tallies = []
    for chunk in row_chunks(len(points), 1, max(1, max_points >> retries)):
        is_excluded = None
        if clusters is not None and stored_clusters is not None:
            is_excluded = stored_clusters[:, None] == clusters[chunk]
        tallies.append(memory.tally(points[chunk], is_excluded))
    return torch.cat(tallies, dim=1)


def out_of_fold_tally(
    memory: Memory, parameters: Parameters, points: Tensor, retries: int, clusters: Tensor, stored_clusters: Tensor
) -> Tensor:
    """Return the `tally` without each point's own cluster, or an estimate of it if there are many rows.

    `parameters` are those that the memory was made from.
    """
    n_stored = len(parameters["rows"])
    if min(len(points), n_stored) <= _MAX_EXACT_ROWS:
        return tally(memory, points, retries, clusters, stored_clusters)

    device = points.device
    n_near = _NEAR_CELLS * _CELL_POINTS * max(1, n_stored / len(points))
    chance_by_rank = np.minimum(1, n_near / np.arange(1, n_stored + 1))
    is_real = parameters["votes"].ravel() > 0
    sure_voters = _sure_voters(parameters, stored_clusters.cpu().numpy())
    stored_points = to_device(parameters["rows"], device) * to_device(parameters["row_scales"], device)[:, None]
    centres, cells = _k_means(points, max(1, len(points) // _CELL_POINTS))
    closeness = (centres @ stored_points.T).cpu().numpy() + parameters["row_biases"]
    random = np.random.default_rng(0)

    members_by_cell = []
    tallies = []
    for cell in cells.unique().tolist():
        chances = np.empty(n_stored)
        chances[np.argsort(-closeness[cell])] = chance_by_rank
        chances[sure_voters] = 1
        voters = np.flatnonzero(is_real & (random.random(n_stored) < chances))
        sample, sampled_rows = _only(parameters, voters, 1 / chances)
        sample_memory = type(memory)(sample, n_blocks=0, n_classes=memory.n_classes).to(device)
        sample_clusters = stored_clusters[to_device(sampled_rows, device)]
        members = (cells == cell).nonzero()[:, 0]
        tallies.append(tally(sample_memory, points[members], retries, clusters[members], sample_clusters))
        members_by_cell.append(members)
    result = points.new_empty(len(SHARPNESSES), len(points), tallies[0].shape[2])
    for members, cell_tally in zip(members_by_cell, tallies, strict=True):
        result[:, members] = cell_tally
    return result


def _k_means(points: Tensor, n_cells: int) -> tuple[Tensor, Tensor]:
    """Return the cells' centres, at unit length like the points, and the cell of each point."""
    # The start is chosen by the points' values, so that their order does not matter.
    centres = points[points[:, -1].argsort()[:: len(points) // n_cells]]
    for _ in range(_K_MEANS_ROUNDS):
        cells = (points @ centres.T).argmax(dim=1)
        centres = functional.normalize(torch.zeros_like(centres).index_add_(0, cells, points), dim=1)
    return centres, cells


def _sure_voters(parameters: Parameters, clusters: np.ndarray) -> list[int]:
    """Return stored rows of two clusters for each class, or for each side of each label.

    A probe abstains on a class without voters. With these rows in a sample, it does so only where it would anyway.
    """
    chosen: list[int] = []
    for is_voter in _voters_by_outcome(parameters):
        rows = np.flatnonzero(is_voter)
        if len(rows):
            of_other_cluster = np.argmax(clusters[rows] != clusters[rows[0]])
            chosen += [int(rows[0]), int(rows[of_other_cluster])]
    return chosen


def _voters_by_outcome(parameters: Parameters) -> Iterator[np.ndarray]:
    """Yield a mask of the stored rows that vote for each class, or for each side of each label."""
    is_real = parameters["votes"].ravel() > 0
    if "labels" in parameters:
        for labels in parameters["labels"].reshape(len(is_real), -1).T:
            yield is_real & (labels == 1)
            yield is_real & (labels == 0)
    else:
        classes = _row_classes(parameters)
        for each in np.unique(classes):
            yield is_real & (classes == each)


def _row_classes(parameters: Parameters) -> np.ndarray:
    return np.repeat(parameters["run_classes"], parameters["votes"].shape[2])


def _only(parameters: Parameters, voters: np.ndarray, factors: np.ndarray) -> tuple[Parameters, np.ndarray]:
    """Return the parameters of a memory that stores only the rows `voters`, and which row lies in each of its places.

    `factors` multiply the weights of all stored rows.
    """
    classes = _row_classes(parameters)
    order, run_length = in_runs(classes[voters])
    rows = voters[order]
    sample = parameters | {name: parameters[name][rows] for name in ("rows", "row_scales", "row_biases")}
    weights = parameters["votes"].ravel()[rows] * factors[rows] * (order >= 0)
    sample["votes"] = weights.reshape(-1, 1, run_length)
    sample["run_classes"] = classes[rows[::run_length]]
    if "labels" in parameters:
        labels = parameters["labels"].reshape(len(classes), -1)
        sample["labels"] = labels[rows].reshape(len(sample["votes"]), run_length, -1)
    return sample, rows
