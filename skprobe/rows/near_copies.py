"""Find near copies within one set of rows, such as augmented images, so that they can count as one."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skprobe.activations import Activations
from skprobe.rows.embedding import Embedding, copy_radii, squared_distances
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys
from skprobe.rows.notes import Note

_RANK = 96
_LEAF_ROWS = 1024
_TREES = 6  # One tree keeps most pairs of copies in a leaf, and each further tree mends most of the rest.
# Real data sets hold a few near copies, and so will the rows to come. Only more than this distort a fit.
_STRAY_SHARE = 0.02
_STRAY_ROWS = 8


def with_near_copies(
    X: Activations, weights: np.ndarray, groups: np.ndarray | None, title: str = "hold-out set"
) -> tuple[np.ndarray | None, Note | None]:
    """The groups, merged wherever they hold near copies of each other's rows; and a note, if that changed them."""
    if not X.block_names:
        return groups, None
    keys = content_keys(X)[0]
    used = np.flatnonzero(weights)
    distinct = used[np.unique(keys[used], return_index=True)[1]]  # In order of key, which is a random order.
    families = np.arange(len(X))
    families[distinct] = len(X) + _families(Embedding.of(X, distinct, _RANK)(X, distinct))
    known = find_clusters(keys, groups)
    merged = find_clusters(known, families)
    n_known = len(np.unique(known[used]))
    n_merged = len(np.unique(merged[used]))
    if n_known - n_merged <= max(_STRAY_ROWS, _STRAY_SHARE * n_known):
        return groups, None
    return merged, Note(
        "near copies",
        f"The {title} holds near copies of its own rows, as augmentation makes: {len(used):,} rows count as only "
        f"{n_merged:,}. Those found are kept together, but stronger changes go unseen, and flatter the probes. "
        "Use each original once, or name its copies with groups= (--group-column in extraction).",
    )


def _families(points: np.ndarray) -> np.ndarray:
    """Number the sets of points that are linked by being near copies."""
    limits = copy_radii(points, points) ** 2
    pairs = []
    for leaf in _leaves(points):
        is_near = squared_distances(points[leaf], points[leaf]) < np.minimum.outer(limits[leaf], limits[leaf])
        np.fill_diagonal(is_near, True)
        pairs.append([leaf, leaf[is_near.argmax(axis=1)]])  # A link to the first of its copies ties them all.
    links = np.hstack(pairs)
    graph = sparse.coo_array((np.ones(links.shape[1]), tuple(links)), shape=(len(points), len(points)))
    return connected_components(graph, directed=False)[1]


def _leaves(points: np.ndarray) -> Iterator[np.ndarray]:
    """Small sets of rows to compare in full: the leaves of trees that halve the rows along random directions."""
    if len(points) <= 3 * _LEAF_ROWS:
        yield np.arange(len(points))
        return
    random = np.random.default_rng(0)
    waiting = [np.arange(len(points))] * _TREES
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _LEAF_ROWS:
            yield rows
        else:
            first, second = points[random.choice(rows, 2, replace=False)]
            waiting += np.array_split(rows[np.argsort(points[rows] @ (first - second))], 2)
