"""Recognise rows by their content, to keep copies in one fold and training rows away from beta."""

import itertools

import numpy as np
from numpy.typing import DTypeLike

from skprobe.activations import Activations, Rows
from skprobe.common.arrays import row_chunks
from skprobe.common.reuse import reusable

# A row is known by this many evenly spaced features, rounded to float16. Rounding lets it be recognised in
# another precision or from another batch. Where those features say too little, all of them are used, exactly.
_SAMPLE = 96
_DISTINCT_VALUES = 24


@reusable
def content_keys(X: Activations) -> tuple[np.ndarray, np.ndarray]:
    """Two 64-bit keys for each row: of its blocks, and of the whole row.

    They differ only where the blocks hold few or constant features, and the logits must tell rows apart.
    """
    of_blocks, vague = _keys(X)
    of_rows = of_blocks.copy()
    if X.schema.n_logits is not None:
        for part in row_chunks(len(vague), X.schema.n_logits):
            of_rows[vague[part]] += _hashed(X.shifted_logits(vague[part]), salt=0)
    return of_blocks, of_rows


def logit_keys(logits: np.ndarray) -> np.ndarray:
    return np.concatenate([_hashed(logits[rows], salt=0) for rows in row_chunks(*logits.shape)])


def effective_rows(keys: np.ndarray, weights: np.ndarray) -> float:
    """How many rows' worth of evidence there is. Repeating every row adds none."""
    totals = np.bincount(np.unique(keys, return_inverse=True)[1], weights)
    return float(min(weights.sum() / totals[totals > 0].min(), counted_rows(weights)))


def counted_rows(weights: np.ndarray) -> float:
    """Weights as counts of rows, or Kish's effective number where they are scaled too small to be counts."""
    return float(max(weights.sum(), weights.sum() ** 2 / (weights @ weights)))


def sampled_features(X: Activations, rows: Rows, count: int, dtype: DTypeLike) -> np.ndarray:
    """Up to `count` evenly spaced features of all blocks, taken in order of their names."""
    names = sorted(X.block_names)
    starts = np.cumsum([0, *(X.schema.block_sizes[name] for name in names)])
    chosen = np.unique(np.linspace(0, starts[-1] - 1, count).astype(int))
    columns = [chosen[(a <= chosen) & (chosen < b)] - a for a, b in itertools.pairwise(starts)]
    parts = [X.stored(name, rows, picked) for name, picked in zip(names, columns, strict=True) if len(picked)]
    with np.errstate(over="ignore"):
        return np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")


def _keys(X: Activations) -> tuple[np.ndarray, np.ndarray]:
    keys, vague = np.zeros(len(X), np.uint64), np.ones(len(X), bool)
    names = sorted(X.block_names)
    sizes = [X.schema.block_sizes[name] for name in names]
    if sum(sizes) >= _DISTINCT_VALUES:
        for rows in row_chunks(len(X), 4 * _SAMPLE):
            sample = sampled_features(X, rows, _SAMPLE, np.float16).astype(np.float32)
            keys[rows] = _hashed(sample, salt=0)
            sample.sort(axis=1)
            vague[rows] = (sample[:, 1:] > sample[:, :-1]).sum(axis=1) < _DISTINCT_VALUES - 1
    others = np.flatnonzero(vague)
    keys[others] = 0
    for salt, (name, size) in enumerate(zip(names, sizes, strict=True), start=1):
        for part in row_chunks(len(others), size):
            keys[others[part]] += _hashed(X.stored(name, others[part]), salt)
    return keys, others


def _hashed(values: np.ndarray, salt: int) -> np.ndarray:
    """A multilinear hash of each row's float32 bits. Saved probes hold these keys, so it must never change."""
    with np.errstate(over="ignore"):
        bits = np.add(values, 0, dtype=np.float32).view(np.uint32)  # Adding zero turns -0 into 0.
    factors = _mixed(np.arange(1, values.shape[1] + 1, dtype=np.uint64) + np.uint64(salt << 32)) | np.uint64(1)
    return _mixed(np.einsum("ij,j->i", bits, factors, dtype=np.uint64))


def _mixed(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
