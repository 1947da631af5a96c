"""Find which item each row of a batch came from, since the user's `collate_fn` may sort, drop or repeat items.

Each item is collated alone. A row came from the item whose tensors it holds, apart from padding at one end.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extract.sources.base import Batch
from skprobe.labels.label_sets import MISSING, is_list

_SAMPLED_POSITIONS = 8  # Rows are first compared at about this many positions of each axis, which rules out most.
_TOLERANCE = 1e-4  # A collate function that computes features may round otherwise in a batch.


def items_of_rows(batch: Batch, alone: Sequence[Batch | None]) -> NDArray[np.int64] | None:
    """Return the index of each row's item, or None if some row holds no item's first tensor.

    `alone` has the batch that each item gives by itself, or None if it gives none.
    """
    scores = np.stack([_match_sizes(batch, single) for single in alone], axis=1)
    if not scores.any(axis=1).all():
        return None
    n_uses = np.zeros(len(alone), np.int64)
    items = []
    for row_scores in scores:
        # A text may be the start of a longer one, so the largest match counts. Equal items are taken in turn.
        best = np.flatnonzero(row_scores == row_scores.max())
        item = best[n_uses[best].argmin()]
        n_uses[item] += 1
        items.append(item)
    return np.array(items, np.int64)


def labels_in_order(alone: Sequence[Batch | None]) -> NDArray[np.generic] | None:
    """Return the labels that a batch has if it keeps its items in order, or None if they are not all known."""
    labels = [single.labels for single in alone if single is not None and single.labels is not None]
    if len(labels) < len(alone) or any(each.dtype == object and is_list(each[0]) for each in labels):
        return None
    return np.nan_to_num(np.concatenate(labels), nan=MISSING)


def _match_sizes(batch: Batch, single: Batch | None) -> NDArray[np.int64]:
    """Return how many of one item's values each row of the batch holds, or 0 if it lacks the item's first tensor."""
    sizes = np.zeros(len(batch), np.int64)
    if single is None or single.inputs is None or batch.inputs is None:
        return sizes
    pairs = [
        (rows, own)
        for rows, own in zip(batch.inputs.tensors(), single.inputs.tensors(), strict=False)
        if rows.shape[:1] == (len(batch),) and own.shape[:1] == (len(single),)
    ]
    for own_row in range(len(single)):
        matches = [_rows_that_hold(rows, own[own_row]) for rows, own in pairs]
        found = np.zeros(len(batch), np.int64)
        for is_match, (_, own) in zip(matches, pairs, strict=True):
            found += is_match * own.shape[1:].numel()
        if batch.labels is not None and single.labels is not None:
            found += _have_labels(batch.labels, single.labels[own_row])
        sizes = np.maximum(sizes, np.where(matches[0], found, 0))
    return sizes


def _have_labels(labels: np.ndarray, wanted: np.ndarray) -> NDArray[np.bool_]:
    """Tell for each row whether it has this label, or this vector or list of labels."""
    return np.array([np.array_equal(row, wanted) for row in labels])


def _rows_that_hold(rows: Tensor, values: Tensor) -> NDArray[np.bool_]:
    """Tell for each of `rows` whether it starts or ends with `values`."""
    holds = np.zeros(len(rows), bool)
    if rows.ndim != values.ndim + 1 or rows.layout != torch.strided:
        return holds
    if any(size > width for size, width in zip(values.shape, rows.shape[1:], strict=True)):
        return holds
    values = values.to(rows.dtype)
    at_start = tuple(slice(size) for size in values.shape)
    at_end = tuple(slice(width - size, None) for size, width in zip(values.shape, rows.shape[1:], strict=True))
    sample = tuple(slice(None, None, max(1, size // _SAMPLED_POSITIONS)) for size in values.shape)
    for corner in [at_start] if values.shape == rows.shape[1:] else [at_start, at_end]:
        parts = rows[(slice(None), *corner)]
        candidates = _are_close(parts[(slice(None), *sample)], values[sample]).nonzero().flatten()
        holds[candidates[_are_close(parts[candidates], values)].tolist()] = True
    return holds


def _are_close(rows: Tensor, values: Tensor) -> Tensor:
    """Tell for each of `rows` whether it equals `values`, apart from the rounding of floats."""
    if rows.is_floating_point() and values.numel():
        scale = float(values.nan_to_num(0, 0, 0).abs().mean())
        is_close = torch.isclose(rows, values, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True)
    else:
        is_close = rows == values
    return is_close[..., None].flatten(1).all(dim=1)
