"""Recognise the rows of one set in another, also after other rounding, and tell them from mere near copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks, spread_over
from skprobe.common.reuse import reusable
from skprobe.rows.embedding import Embedding, copy_radii, squared_distances
from skprobe.rows.notes import Note

Sketch = dict[str, np.ndarray]  # An embedding, and each row's point in it, in 8 bits.

_RANK = 32
_STEPS_PER_DEVIATION = 32
_QUERY_ROWS = 1000  # These stand for a larger set.
# In bfloat16, rows of image and text networks moved by about 0.01. Noise of 0.01 on the pixels moved them by 0.05.
_ROUNDING = 0.03
_NOTABLE_SHARE = 0.02


class Overlap(NamedTuple):
    """Shares of a set's rows."""

    same: float
    near: float  # This includes the same ones.


@reusable
def sketch_of(X: Activations, rows: np.ndarray, n_distinct: int) -> Sketch | None:
    """`rows` have distinct features, and a random order. `n_distinct` counts those that logits tell apart too."""
    if not X.block_names or 2 * len(rows) < n_distinct:
        return None  # The features take few values, so different rows share them.
    embedding = Embedding.of(X, rows, _RANK)
    points = np.rint(_in_steps(embedding(X, rows))).astype(np.int8)
    return {**vars(embedding), "points": points}


def shared_rows(is_identical: np.ndarray, sketches: Sequence[Sketch | None], X: Activations) -> tuple[int, Overlap]:
    """About how many rows of X are among the sketched ones; and the overlap of those not known to be by their hash."""
    others = np.flatnonzero(~is_identical)
    overlaps = [_overlap(sketch, X, others) for sketch in sketches if sketch is not None and len(others)]
    found = max(overlaps, default=Overlap(0.0, 0.0))
    return int(is_identical.sum()) + round(found.same * len(others)), found


def _overlap(sketch: Sketch, X: Activations, rows: np.ndarray) -> Overlap:
    embedding = Embedding(sketch["mean"], sketch["scale"], sketch["projection"])
    queries = _in_steps(embedding(X, rows[spread_over(len(rows), _QUERY_ROWS)]))
    nearest = np.full(len(queries), np.inf)
    for part in row_chunks(len(sketch["points"]), len(queries), 2**20):
        distances = squared_distances(queries, sketch["points"][part].astype(np.float32))
        nearest = np.minimum(nearest, np.sqrt(distances.min(axis=1)))
    # A distance below the error of the 8 bits is not known to be that small.
    is_near = np.maximum(nearest, np.sqrt(queries.shape[1] / 12)) < copy_radii(queries, sketch["points"])
    rounding = _ROUNDING * _steps_per_unit(queries)
    same = np.mean(is_near & (nearest < rounding))
    # Rounding moves every row a little. An augmentation that moves some by as little moves as many by a little more.
    is_rounding = same > 2 * np.mean((rounding <= nearest) & (nearest < 2 * rounding))
    return Overlap(float(same) if is_rounding else 0.0, float(is_near.mean()))


def overlap_note(found: Overlap, title: str, other_title: str) -> Note | None:
    if found.near <= _NOTABLE_SHARE:
        return None
    return Note(
        "near copies",
        f"About {found.near:.0%} of the rows of the {title} have a near copy in the {other_title}, which flatters "
        "the methods that memorise. Unless new rows will have such copies too, split the data by original.",
    )


def _steps_per_unit(points: np.ndarray) -> float:
    return _STEPS_PER_DEVIATION * float(np.sqrt(points.shape[1]))


def _in_steps(points: np.ndarray) -> np.ndarray:
    return np.clip(points * _steps_per_unit(points), -127, 127)
