"""Which label each logit column stands for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from skprobe.messages import listing, warn

_RENUMBERED = (
    "cross_val_predict and VotingClassifier renumber y as 0, 1, ... in sorted order; with those, "
    "pass y as column numbers, with every class present."
)


def resolve_classes(
    y: np.ndarray,
    n_classes: int | None,
    class_names: Sequence[Any] | None = None,
    classes: Sequence[Any] | np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The label of each column, and the column of each row. `n_classes` is None when there are no logits."""
    if classes is not None:
        labels = np.asarray(classes)
        if labels.ndim != 1 or len(np.unique(labels)) != len(labels) or n_classes not in (None, len(labels)):
            raise ValueError(
                f"classes must name each of the {n_classes} logit columns once; got {listing(labels.ravel())}."
            )
        hint = _RENUMBERED if _is_numeric(y) and not _is_numeric(labels) else "Correct it, or classes=."
        return labels, columns_of(y, labels, "classes", hint)
    if n_classes is None:
        return np.unique(y, return_inverse=True)
    if _is_numeric(y):
        numbers = y.astype(np.float64) if y.dtype == object else y
        outside = np.flatnonzero(~((numbers >= 0) & (numbers < n_classes) & (numbers % 1 == 0)))
        if len(outside):
            raise _not_a_column(y, int(outside[0]), n_classes)
        kind = y.dtype if y.dtype.kind == "f" else np.int64
        return np.arange(n_classes, dtype=kind), numbers.astype(np.intp)
    if class_names is not None and y.dtype != bool:
        labels = np.asarray(class_names)
        if len(np.unique(labels)) != len(labels):
            raise ValueError("Two columns share a class name, so labels cannot be matched. Pass column numbers.")
        return labels, columns_of(y, labels, "class names", "Correct it, or name the columns with classes=.")
    labels, columns = np.unique(y, return_inverse=True)
    if y.dtype == bool and n_classes == 2:
        return np.array([False, True]), y.astype(np.intp)
    if len(labels) != n_classes:
        raise ValueError(
            f"y has {len(labels)} distinct labels ({listing(labels)}) for {n_classes} logit columns, so they "
            "cannot be matched. Name every column, in the network's order, with classes=[...]."
        )
    return labels, columns


def columns_of(y: np.ndarray, labels: np.ndarray, title: str, hint: str) -> np.ndarray:
    """The place of each of `y` in `labels`."""
    places = {label: place for place, label in enumerate(labels.tolist())}
    distinct, inverse = np.unique(y, return_inverse=True)
    columns = np.array([places.get(label, -1) for label in distinct.tolist()], np.intp)[inverse]
    if (columns < 0).any():
        row = int(np.argmax(columns < 0))
        raise ValueError(
            f"The label {listing([y[row]])} in row {row} is not among the {title} {listing(labels)}. {hint}"
        )
    return columns


def check_numbering(
    y: np.ndarray, columns: np.ndarray, predicted: np.ndarray, class_names: Sequence[Any] | None
) -> None:
    """Notice labels that name other columns than the ones that the network gives those rows."""
    right = predicted == columns
    if class_names is not None and _is_numeric(y):
        by_name = np.argsort(np.asarray(class_names), kind="stable")[columns] == predicted
        gained, lost = (by_name & ~right).sum(), (right & ~by_name).sum()
        if gained - lost > max(0.1 * len(y), 3 * np.sqrt(gained + lost)):
            raise ValueError(
                f"y seems to number the classes in sorted order, not in the network's ({listing(class_names)}): "
                f"accuracy is {right.mean():.2f} as it stands and {by_name.mean():.2f} if so. {_RENUMBERED}"
            )
    counts = np.bincount(columns)
    for column in np.flatnonzero((counts >= 10) & (np.bincount(columns, right) <= 0.05 * counts)):
        taken_for = np.bincount(predicted[columns == column])
        other = int(taken_for.argmax())
        # A weak class is confused with one that the network does know. A misnumbered one is not.
        if taken_for[other] >= 0.6 * counts[column] and not right[columns == other].any():
            warn(
                f"The network puts {taken_for[other] / counts[column]:.0%} of the rows labelled "
                f"{listing([y[np.argmax(columns == column)]])} in column {other}, not {column}. If the labels are "
                f"in another order than the columns, name the columns with classes=. {_RENUMBERED}"
            )
            return


def _not_a_column(y: np.ndarray, row: int, n_classes: int) -> ValueError:
    distinct = np.unique(y)
    cause = f"The label {y[row]} in row {row} is not one of the logit columns 0 to {n_classes - 1}."
    # A list of the labels as they sort would shift them all, if one of them only marks unlabelled rows.
    if y[row] < 0 or y[row] == 255 or len(distinct) != n_classes:
        return ValueError(
            f"{cause} If it marks unlabelled rows, drop those rows. If your labels are not column numbers, name "
            "every column, in the network's order, with classes=."
        )
    return ValueError(
        f"{cause} Integer labels are column numbers; if yours are not, name the columns in the network's order, "
        f"as in classes=[{listing(distinct)}]."
    )


def _is_numeric(y: np.ndarray) -> bool:
    if y.dtype == object:
        return all(isinstance(v, int | float | np.number) and not isinstance(v, bool) for v in y.tolist())
    return y.dtype.kind in "iuf"
