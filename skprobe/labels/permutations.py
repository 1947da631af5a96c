"""Notice labels that are in another order than the logit columns, from what the network predicts for their rows.

In this module `classes` and `predicted` hold one column number for each row: the label's, and the largest logit's.
"""

import numpy as np
from numpy.typing import NDArray

ColumnNumbers = NDArray[np.integer]


def commonest_predictions(classes: ColumnNumbers, predicted: ColumnNumbers) -> dict[int, int]:
    """Return the column that is predicted most often for the rows of each class.

    The classes are in the order in which they first occur. Of tied columns, the one that is predicted first wins.
    """
    width = int(predicted.max(initial=0)) + 1
    pairs = classes.astype(np.int64) * width + predicted
    distinct, first_rows, counts = np.unique(pairs, return_index=True, return_counts=True)
    commonest: dict[int, int] = {}
    largest_counts: dict[int, int] = {}
    in_order = np.argsort(first_rows)
    for pair, count in zip(distinct[in_order].tolist(), counts[in_order].tolist(), strict=True):
        label, column = divmod(pair, width)
        if count > largest_counts.get(label, 0):
            largest_counts[label] = count
            commonest[label] = column
    return commonest


def permuted_classes(classes: ColumnNumbers, predicted: ColumnNumbers, *, closed: bool = True) -> dict[int, int]:
    """Return the classes whose rows mostly get another column, each with that column, if they form a permutation.

    With `closed`, those classes must exchange columns among themselves. Without it they may also get the columns of
    classes that have no rows, so long as no two classes get the same column. Otherwise the result is empty.
    """
    commonest = commonest_predictions(classes, predicted)
    moves = {label: column for label, column in commonest.items() if label != column}
    if closed and set(moves) != set(moves.values()):
        return {}
    if not closed and len(set(commonest.values())) < len(commonest):
        return {}
    return moves


def with_moves(classes: ColumnNumbers, moves: dict[int, int]) -> ColumnNumbers:
    """Return the class of each row after the `moves` that `permuted_classes` found."""
    distinct, inverse = np.unique(classes, return_inverse=True)
    moved = np.array([moves.get(label, label) for label in distinct.tolist()], np.intp)
    return moved[inverse]


def clear_permutation(classes: ColumnNumbers, predicted: ColumnNumbers) -> dict[int, int]:
    """Return the result of `permuted_classes` if it raises the accuracy by much more than chance could, or else {}.

    No network is wrong as regularly as one whose columns are taken for the wrong classes.
    """
    moves = permuted_classes(classes, predicted)
    n_rows = len(classes)
    if not moves or n_rows < 10 * len(moves):
        return {}
    gain = np.mean(with_moves(classes, moves) == predicted) - np.mean(classes == predicted)
    return moves if gain > 0.1 + 3 / np.sqrt(n_rows) else {}


def misnumbered_class(classes: ColumnNumbers, predicted: ColumnNumbers) -> tuple[int, int] | None:
    """Return the first class whose rows the network regularly puts in another column, with that column, or None.

    This needs no whole permutation, so it also works where most classes have few rows or none.
    """
    counts = np.bincount(classes)
    is_right = classes == predicted
    is_hardly_ever_right = np.bincount(classes, is_right) <= 0.05 * counts
    suspects = np.flatnonzero((counts >= 10) & is_hardly_ever_right).tolist()
    if not suspects:
        return None
    commonest = commonest_predictions(classes, predicted)
    for label in suspects:
        column = commonest[label]
        is_regular = np.count_nonzero(predicted[classes == label] == column) >= 0.6 * counts[label]
        # A network confuses a hard class with one that it does know. So if it knows that one, the labels are right.
        if is_regular and (column >= len(counts) or is_hardly_ever_right[column]):
            return label, column
    return None
