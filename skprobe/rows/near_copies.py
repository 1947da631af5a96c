"""Find near copies: rows that come from one original, such as the augmented versions of an image.

Rows are compared in a small whitened `Embedding` of their blocks, where a near copy lies much closer than any other
row. There are two searches:

- `with_near_copies` searches within one set, so that the copies of an original can be treated as one group.
- `shared_rows` searches for the rows of one set in another, of which only a compact `Sketch` was kept. It tells the
  same rows after other rounding, which are a leak, from mere near copies.

Words, pixels and responses have no near copies. A word, a patch of sky or a short answer recurs in unrelated inputs, as
it will in live data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks, spread_over
from skprobe.common.reuse import reusable
from skprobe.common.statistics import first_row_per_cluster, mean_and_scale
from skprobe.messages import advice
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys, sampled_features
from skprobe.rows.notes import Note
from skprobe.rows.traits import row_traits
from skprobe.tasks import POSITION_TASKS

# The embedding.
_FEATURES = 512  # This many features are read, evenly spaced over all blocks.
_SAMPLE_ROWS = 4096
_VARIANCE_FLOOR = 0.1  # This is added to each variance, so that whitening does not blow up directions of pure noise.
_MAX_DEVIATIONS = 100.0
_MIN_SQUARED_DISTANCE = 1e-6  # A smaller squared distance is rounding error in float32.

# How close a near copy is. A row's neighbourhood is the ball that holds its nearest reference rows.
_REFERENCE_ROWS = 1024
_NEIGHBOURS = 64  # A neighbourhood holds this many reference rows, so a row may have up to half as many copies.
# On images, slightly changed copies lay within a third of the neighbourhood's radius, and 99% of nearest other rows
# lay farther away.
_MAX_RADIUS_RATIO = 1 / 3
_FALSE_MATCH_RATE = 0.02
_MIN_DIMENSION = 3.5  # In fewer dimensions, a copy cannot be told from a neighbour.
_DIMENSION_DISCOUNT = 1.5  # At short range, real rows are denser than their dimension at long range predicts.

# The search within one set.
_SEARCH_RANK = 96
_LEAF_ROWS = 1024
_TREES = 6  # One tree keeps most pairs of copies in the same leaf, and each further tree finds most of the rest.
# Real data sets hold a few near copies, and so will live data. Only a larger number than both of these distorts a fit.
_TOLERATED_SHARE = 0.02
_TOLERATED_ROWS = 8

# The search in another set.
_SKETCH_RANK = 32
_STEPS_PER_DEVIATION = 32  # A sketch is quantised to 8 bits, with this many steps in a standard deviation.
_QUERY_ROWS = 1000  # Of a larger set, only this many evenly spaced rows are looked up.
# In bfloat16, the rows of image and text networks moved by about 0.01. Noise of 0.01 on the pixels moved them by 0.05.
_ROUNDING_DISTANCE = 0.03
_RECURRING_SHARE = 0.1  # Short texts, such as datelines and greetings, recur. Up to this share of words may be in them.

Sketch = dict[str, np.ndarray]  # The fields of an `Embedding`, and "points", which holds each embedded row in 8 bits.


@dataclass(frozen=True)
class Embedding:
    """A whitened principal component projection of the blocks, which uses no labels.

    The rows that it was fitted on have a mean squared length of one.
    """

    mean: np.ndarray
    scale: np.ndarray
    projection: np.ndarray  # The shape is (n_features, rank).

    @classmethod
    def of(cls, X: Activations, rows: np.ndarray, rank: int) -> Embedding:
        """Fit an embedding on a sample of `rows`, which must be distinct and in a random order."""
        sample = _finite_features(X, rows[spread_over(len(rows), _SAMPLE_ROWS)])
        mean, scale = mean_and_scale(sample)
        standardised = ((sample - mean) / scale).astype(np.float32)
        variances, directions = np.linalg.eigh(standardised.T @ standardised / len(sample))
        rank = max(1, min(rank, len(sample) // 2))  # The sample says little about the variance of later directions.
        variances = np.maximum(variances[-rank:], 0)
        length = np.sqrt(np.sum(variances / (variances + _VARIANCE_FLOOR))) or 1
        return cls(mean, scale, directions[:, -rank:] / np.sqrt(variances + _VARIANCE_FLOOR) / length)

    def __call__(self, X: Activations, rows: np.ndarray) -> np.ndarray:
        """Return the embedded `rows` of X, of shape (n_rows, rank)."""
        points = np.empty((len(rows), self.projection.shape[1]), np.float32)
        file_order = np.argsort(rows)  # A cache is read faster in the order in which it is stored.
        for part in row_chunks(len(rows), _FEATURES, 2**20):
            features = _finite_features(X, rows[file_order[part]])
            features -= self.mean
            features /= self.scale
            features.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS, out=features)
            points[file_order[part]] = features.astype(np.float32) @ self.projection
        return points


def _finite_features(X: Activations, rows: np.ndarray) -> np.ndarray:
    """Return the sampled features, with zero for any that is not finite. The probes refuse those, and name the row."""
    features = sampled_features(X, rows, _FEATURES, np.float64)
    is_usable = (features > -1e100) & (features < 1e100)
    features[~is_usable] = 0
    return features


def squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance from each of `points` to each of `others`."""
    others = others.astype(points.dtype, copy=False)  # A sketch holds 8-bit integers, whose squares would overflow.
    distances = (-2 * points) @ others.T
    distances += np.square(others).sum(axis=1)
    distances += np.square(points).sum(axis=1, keepdims=True)
    return np.maximum(distances, _MIN_SQUARED_DISTANCE, out=distances)


def _copy_radii(points: np.ndarray, population: np.ndarray) -> np.ndarray:
    """Return, for each point, the distance within which a row of `population` is a near copy and not a neighbour.

    This is a fraction of the radius of the point's neighbourhood. If the rows fill few dimensions, or are very many,
    some come close by chance, so the fraction shrinks until hardly any does. Zero means that copies cannot be found.
    """
    references = population[spread_over(len(population), _REFERENCE_ROWS)]
    n_neighbours = min(_NEIGHBOURS, len(references) // 4)
    if n_neighbours < 4:
        return np.zeros(len(points))
    inner_radii = np.empty(len(points))  # These hold half of the neighbours.
    radii = np.empty(len(points))
    for part in row_chunks(len(points), len(references), 2**20):
        distances = np.sort(squared_distances(points[part], references), axis=1)
        inner_radii[part] = np.sqrt(distances[:, n_neighbours // 2])
        radii[part] = np.sqrt(distances[:, n_neighbours])
    # In d dimensions, a ball holds twice as many rows when its radius grows by a factor of 2 ** (1 / d).
    inverse_dimension = np.mean(np.log2(radii / inner_radii).clip(max=1))
    if inverse_dimension > 1 / _MIN_DIMENSION:
        return np.zeros(len(points))
    rows_in_neighbourhood = n_neighbours * len(population) / len(references)
    safe_ratio = (_FALSE_MATCH_RATE / rows_in_neighbourhood) ** (_DIMENSION_DISCOUNT * inverse_dimension)
    return min(_MAX_RADIUS_RATIO, safe_ratio) * radii


def with_near_copies(
    X: Activations, weights: np.ndarray, groups: np.ndarray | None, set_name: str = "hold-out set"
) -> tuple[np.ndarray | None, Note | None]:
    """Return groups in which near copies are joined, and a note about them.

    If there are only a few near copies, return `groups` unchanged, and no note.
    """
    if not X.block_names or row_traits(X.schema.task).rows_recur:
        return groups, None
    keys, _ = content_keys(X)
    used = np.flatnonzero(weights)
    distinct = first_row_per_cluster(keys, used)  # These are in the order of their keys, which is a random order.
    embedding = Embedding.of(X, distinct, _SEARCH_RANK)
    originals = np.arange(len(X))  # A row that is not searched is its own original.
    originals[distinct] = len(X) + _find_originals(embedding(X, distinct))

    known = find_clusters(keys, groups)
    joined = find_clusters(known, originals)
    n_known = len(np.unique(known[used]))
    n_joined = len(np.unique(joined[used]))
    if n_known - n_joined <= max(_TOLERATED_ROWS, _TOLERATED_SHARE * n_known):
        return groups, None
    groups_option = advice(shell="--group-column when you extract", python="groups=")
    return joined, Note(
        "near copies",
        f"The {set_name} holds near copies of its own rows, such as augmented images or reworded texts, so its "
        f"{len(used):,} rows count as only {n_joined:,}. The copies that were found are kept together, but any that "
        "differ more are missed, and make the probes look too good. Use each original once, or give its copies one "
        f"group with {groups_option}. If new rows will recur in the same way, leave them as they are.",
    )


def _find_originals(points: np.ndarray) -> np.ndarray:
    """Return a number for each point, which is the same for points that a chain of near copies links."""
    squared_radii = _copy_radii(points, points) ** 2
    pairs = []
    for leaf in _leaves(points):
        limits = np.minimum.outer(squared_radii[leaf], squared_radii[leaf])
        is_near = squared_distances(points[leaf], points[leaf]) < limits
        np.fill_diagonal(is_near, True)
        first_copies = leaf[is_near.argmax(axis=1)]  # A link from each point to its first copy connects them all.
        pairs.append([leaf, first_copies])
    starts, ends = np.hstack(pairs)
    graph = sparse.coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(points), len(points)))
    _, components = connected_components(graph, directed=False)
    return components


def _leaves(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield sets of row indices that are small enough to compare in full: the leaves of random projection trees."""
    if len(points) <= 3 * _LEAF_ROWS:
        yield np.arange(len(points))
        return
    random = np.random.default_rng(0)
    nodes = [np.arange(len(points))] * _TREES
    while nodes:
        rows = nodes.pop()
        if len(rows) <= _LEAF_ROWS:
            yield rows
            continue
        first, second = points[random.choice(rows, 2, replace=False)]
        order = np.argsort(points[rows] @ (first - second))
        nodes += np.array_split(rows[order], 2)


class Overlap(NamedTuple):
    """The shares of one set's rows that were found in another set."""

    same: float  # These differ only by rounding.
    near: float  # These have a near copy, which includes the rows that are the same.


def tolerated_overlap(n_rows: float) -> float:
    """Return how many rows two sets may have in common. Real data sets repeat a few rows, but more are a leak."""
    return min(max(3, 0.01 * n_rows), n_rows / 2)


@reusable
def sketch_of(X: Activations, rows: np.ndarray, n_distinct: int) -> Sketch | None:
    """Return a sketch of `rows`, or None if the features of X cannot identify a row.

    `rows` must have distinct features, and a random order. `n_distinct` is the number of rows that are distinct in
    their features or their logits.
    """
    if not X.block_names or 2 * len(rows) < n_distinct:
        return None
    embedding = Embedding.of(X, rows, _SKETCH_RANK)
    points = np.rint(_in_steps(embedding(X, rows))).astype(np.int8)
    return {**vars(embedding), "points": points}


def shared_rows(is_identical: np.ndarray, sketches: Sequence[Sketch | None], X: Activations) -> tuple[int, Overlap]:
    """Estimate how many rows of X are among the sketched rows.

    `is_identical` marks the rows that are known to be, from their keys. Also return the overlap of the other rows.
    """
    if X.schema.task in POSITION_TASKS:
        return _rows_of_shared_inputs(is_identical, X), Overlap(0.0, 0.0)
    others = np.flatnonzero(~is_identical)
    largest = Overlap(0.0, 0.0)
    for sketch in sketches:
        if sketch is not None and len(others):
            largest = max(largest, _overlap(sketch, X, others))
    if row_traits(X.schema.task).rows_recur:
        largest = largest._replace(near=0.0)
    return int(is_identical.sum()) + round(largest.same * len(others)), largest


def _rows_of_shared_inputs(is_identical: np.ndarray, X: Activations) -> int:
    """Count the rows of the inputs that have only identical rows. Return zero if they are as few as recur anywhere."""
    _, inputs = np.unique(X.row_ids, return_inverse=True)
    has_new_row = np.bincount(inputs, ~is_identical) > 0
    n_rows = int(np.count_nonzero(~has_new_row[inputs]))
    return n_rows if n_rows > _RECURRING_SHARE * len(X) else 0


def _overlap(sketch: Sketch, X: Activations, rows: np.ndarray) -> Overlap:
    """Look up a sample of `rows` in one sketch."""
    embedding = Embedding(sketch["mean"], sketch["scale"], sketch["projection"])
    queries = _in_steps(embedding(X, rows[spread_over(len(rows), _QUERY_ROWS)]))
    nearest = np.full(len(queries), np.inf)
    for part in row_chunks(len(sketch["points"]), len(queries), 2**20):
        distances = squared_distances(queries, sketch["points"][part])
        nearest = np.minimum(nearest, np.sqrt(distances.min(axis=1)))

    # A distance below the sketch's quantisation error cannot be trusted to be that small.
    quantisation_error = np.sqrt(queries.shape[1] / 12)
    is_near = np.maximum(nearest, quantisation_error) < _copy_radii(queries, sketch["points"])
    rounding = _ROUNDING_DISTANCE * _steps_per_unit(queries)
    same = float(np.mean(is_near & (nearest < rounding)))
    # Rounding moves every row very little. An augmentation that moves some rows that little moves about as many rows
    # a little farther, and those rows are near copies and not a leak.
    slightly_farther = np.mean((rounding <= nearest) & (nearest < 2 * rounding))
    if same <= 2 * slightly_farther:
        same = 0.0
    return Overlap(same, float(is_near.mean()))


def overlap_note(overlap: Overlap, set_name: str, other_set_name: str) -> Note | None:
    """Return a note if more than a few rows of one set have a near copy in the other."""
    if overlap.near <= _TOLERATED_SHARE:
        return None
    return Note(
        "near copies",
        f"About {overlap.near:.0%} of the rows of the {set_name} have a near copy in the {other_set_name}, so methods "
        "that memorise rows look too good. Unless live data will have such copies too, split the data so that all "
        "copies of an original are in the same set.",
    )


def _steps_per_unit(points: np.ndarray) -> float:
    """Return the quantisation steps in a distance of one. Each coordinate has a variance of about 1 / rank."""
    return _STEPS_PER_DEVIATION * float(np.sqrt(points.shape[1]))


def _in_steps(points: np.ndarray) -> np.ndarray:
    """Return the points in units of quantisation steps, clipped to the range of 8 bits."""
    return np.clip(points * _steps_per_unit(points), -127, 127)
