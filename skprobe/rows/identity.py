"""Recognise rows by a hash of their content, which is called their key.

Keys keep the copies of a row in one fold, and keep the probes' training rows out of the fit of beta.
"""

import itertools

import numpy as np
from numpy.typing import DTypeLike

from skprobe.activations import Activations, Rows
from skprobe.common.arrays import row_chunks
from skprobe.common.reuse import reusable
from skprobe.common.statistics import effective_sample_size
from skprobe.tasks import POSITION_TASKS

# A row's key is the hash of this many evenly spaced features, rounded to float16. The rounding lets the row be
# recognised in another precision, or from another batch.
_SAMPLED_FEATURES = 96
# A sample with fewer distinct values than this could belong to several rows. All features are then hashed, unrounded.
_MIN_DISTINCT_VALUES = 24


@reusable
def content_keys(X: Activations) -> tuple[np.ndarray, np.ndarray]:
    """Return two 64-bit keys for each row: the key of its blocks, and the key of the whole row.

    The two differ only where the blocks have few distinct values, so that the logits are needed to tell rows apart.
    """
    block_keys, ambiguous_rows = _keys(X)
    row_keys = block_keys.copy()
    if X.schema.n_logits is not None:
        for part in row_chunks(len(ambiguous_rows), X.schema.n_logits):
            rows = ambiguous_rows[part]
            row_keys[rows] += _hashed(X.shifted_logits(rows), salt=0)
    return block_keys, row_keys


def keys_of_inputs(X: Activations, keys: np.ndarray) -> np.ndarray:
    """Return, for each row, a key that is equal for the rows of equal inputs. `keys` are the rows' own.

    An input is usually one row. But an equal word or pixel does not make two texts or images copies, and would chain
    them all into one cluster. So such a row gets the sum of the keys of its input's rows.
    """
    if X.schema.task not in POSITION_TASKS:
        return keys
    ids, inputs = np.unique(X.row_ids, return_inverse=True)
    sums = np.zeros(len(ids), np.uint64)
    np.add.at(sums, inputs, _mixed(keys.astype(np.uint64) + np.uint64(1)))  # Plain row numbers could have equal sums.
    return sums[inputs]


def logit_keys(logits: np.ndarray) -> np.ndarray:
    """Return a 64-bit key for each row of logits."""
    return np.concatenate([_hashed(logits[rows], salt=0) for rows in row_chunks(*logits.shape)])


def effective_rows(keys: np.ndarray, weights: np.ndarray) -> float:
    """Return how many rows of evidence there are. Repeating every row, or doubling every weight, adds none.

    The distinct row with the lowest total weight counts as one row.
    """
    _, key_numbers = np.unique(keys, return_inverse=True)
    totals = np.bincount(key_numbers, weights)
    return float(min(weights.sum() / totals[totals > 0].min(), counted_rows(weights)))


def effective_labelled_rows(keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Return `effective_rows`, where rows with equal keys are copies only if their labels are equal too."""
    return effective_rows(keys + targets.astype(np.uint64), weights)


def counted_rows(weights: np.ndarray) -> float:
    """Return the sum of the weights, or Kish's effective sample size if they are too small to be counts of rows."""
    return float(max(weights.sum(), effective_sample_size(weights)))


def sampled_features(X: Activations, rows: Rows, count: int, dtype: DTypeLike) -> np.ndarray:
    """Return up to `count` features of `rows`, evenly spaced over all blocks in the order of their names."""
    names = sorted(X.block_names)
    edges = np.cumsum([0, *(X.schema.block_sizes[name] for name in names)])
    chosen = np.unique(np.linspace(0, edges[-1] - 1, count).astype(int))
    parts = []
    for name, (start, stop) in zip(names, itertools.pairwise(edges), strict=True):
        columns = chosen[(start <= chosen) & (chosen < stop)] - start
        if len(columns):
            parts.append(X.stored(name, rows, columns))
    with np.errstate(over="ignore"):
        return np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")


def _keys(X: Activations) -> tuple[np.ndarray, np.ndarray]:
    """Return the key of each row's blocks, and the indices of the rows whose sample has too few distinct values."""
    keys = np.zeros(len(X), np.uint64)
    is_ambiguous = np.ones(len(X), bool)
    if sum(X.block_sizes) >= _MIN_DISTINCT_VALUES:
        for rows in row_chunks(len(X), 4 * _SAMPLED_FEATURES):
            sample = sampled_features(X, rows, _SAMPLED_FEATURES, np.float16).astype(np.float32)
            keys[rows] = _hashed(sample, salt=0)
            sample.sort(axis=1)
            n_distinct = 1 + (sample[:, 1:] > sample[:, :-1]).sum(axis=1)
            is_ambiguous[rows] = n_distinct < _MIN_DISTINCT_VALUES

    ambiguous_rows = np.flatnonzero(is_ambiguous)
    keys[ambiguous_rows] = 0
    for salt, name in enumerate(sorted(X.block_names), start=1):
        for part in row_chunks(len(ambiguous_rows), X.schema.block_sizes[name]):
            keys[ambiguous_rows[part]] += _hashed(X.stored(name, ambiguous_rows[part]), salt)
    return keys, ambiguous_rows


def _hashed(values: np.ndarray, salt: int) -> np.ndarray:
    """Return a multilinear hash of each row's float32 bits. Saved probes hold these keys, so it must never change."""
    with np.errstate(over="ignore"):
        bits = np.add(values, 0, dtype=np.float32).view(np.uint32)  # Adding zero turns -0 into 0.
    factors = _mixed(np.arange(1, values.shape[1] + 1, dtype=np.uint64) + np.uint64(salt << 32)) | np.uint64(1)
    return _mixed(np.einsum("ij,j->i", bits, factors, dtype=np.uint64))


def _mixed(x: np.ndarray) -> np.ndarray:
    """Scramble the bits of each value with the finaliser of the SplitMix64 generator."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
