"""Find the rows that repeat one input. Whether they are copies or real traffic cannot be told from the data."""

import numpy as np

from skprobe.activations import Activations
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys, logit_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.notes import warn_of


def repeat_clusters(X: Activations | np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return each row's cluster number. Equal rows, near copies and the rows of a group are in the same cluster."""
    if not isinstance(X, Activations):
        return find_clusters(input_keys(logit_keys(X), X, y), groups)
    _, keys = content_keys(X)
    if not X.block_names:
        return find_clusters(input_keys(keys, X.shifted_logits(), y), groups)
    groups, note = with_near_copies(X, np.ones(len(X)), groups)
    warn_of(note)
    return find_clusters(keys, groups)


def input_keys(keys: np.ndarray, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return keys that are equal for the rows that may be copies, given the keys of their scores."""
    if not labels_tell_rows_apart(keys, scores, y):
        return keys
    # Rows with equal scores and labels can still be copies. If the whole set was repeated, every count shows it.
    labels = _label_numbers(y)
    _, cells, counts = np.unique(keys + labels.astype(np.uint64), return_inverse=True, return_counts=True)
    n_copies = np.gcd.reduce(counts)
    if n_copies == 1:
        return np.arange(len(keys))
    return cells.argsort(kind="stable").argsort() // n_copies


def labels_tell_rows_apart(keys: np.ndarray, scores: np.ndarray, y: np.ndarray) -> bool:
    """Tell whether the labels show that equal scores come from separate observations, as rounded scores and votes do.

    Copies of a wrongly predicted row are all wrong. Separate rows that only share its score are mostly right. So the
    rows are separate if most of the repeated scores that have an error also have a right prediction.
    """
    _, key_numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    if counts.max() == 1:
        return False
    n_wrong = np.bincount(key_numbers, _is_unexpected(scores, y))
    has_error = (counts > 1) & (n_wrong > 0)
    is_mixed = has_error & (n_wrong < counts)
    return bool(2 * is_mixed.sum() > has_error.sum())


def _label_numbers(y: np.ndarray) -> np.ndarray:
    """Return a number for each row's label, or for its set of labels if y has a column for each."""
    _, numbers = np.unique(y, return_inverse=True, axis=0 if y.ndim == 2 else None)
    return numbers.ravel()


def _is_unexpected(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Tell whether each label differs from the commonest one of the rows with the same top column.

    That finds the errors before it is known which label belongs to which column.
    """
    scores = scores.reshape(len(y), -1)
    tops = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1)
    labels = _label_numbers(y)
    is_unexpected = np.empty(len(y), bool)
    for top in np.unique(tops):
        rows = tops == top
        is_unexpected[rows] = labels[rows] != np.bincount(labels[rows]).argmax()
    return is_unexpected
