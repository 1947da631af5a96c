"""Turn the `y` of an estimator into column numbers.

As in scikit-learn, labels are compared exactly: "Cat" is not "cat", and the text "1" is a name and not a number.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skprobe.labels.order import ClassOrder, Evidence, Label, OrderSource, check_class_names, find_class_order
from skprobe.labels.permutations import misnumbered_class
from skprobe.messages import advice, listing, option, warn

_IGNORE_LABEL = 255  # Segmentation data sets mark unlabelled rows with this number.


def resolve_classes(
    y: np.ndarray,
    n_classes: int | None,
    class_names: Sequence[Label] | None = None,
    classes: ArrayLike | None = None,
) -> tuple[np.ndarray, NDArray[np.intp]]:
    """Return the label of each logit column, and the column of each label in y.

    For the columns ["dog", "cat"] and y = ["cat", "cat"], these are ["dog", "cat"] and [1, 1].
    `n_classes` is None if there are no logits. `class_names` are those of the activations, and `classes` is the
    estimator's option.
    """
    order = class_order_of(y, n_classes, class_names, classes)
    if order.source is OrderSource.OPTION:
        labels = np.asarray(classes)
        fix = f"Correct the label, or {option('classes')}."
        if _is_numeric(y) and not _is_numeric(labels):
            fix += _renumbering_advice()
        return labels, columns_of(y, labels, "classes", fix)
    if order.source is OrderSource.EARLIER_ROWS:
        labels = np.asarray(class_names)
        if len(np.unique(labels)) != len(labels):
            raise ValueError("Two columns share a class name, so labels cannot be matched. Pass column numbers.")
        fix = f"Correct the label, or name the columns with {option('classes')}."
        return labels, columns_of(y, labels, "class names", fix)
    if order.source is OrderSource.SORTED_LABELS:
        return np.unique(y, return_inverse=True)
    assert n_classes is not None  # Without logits, the labels are always sorted.
    return _as_column_numbers(y, n_classes)


def class_order_of(
    y: np.ndarray,
    n_classes: int | None,
    class_names: Sequence[Label] | None = None,
    classes: ArrayLike | None = None,
) -> ClassOrder:
    """Return the order of the classes that `resolve_classes` uses for the same arguments, and where it came from."""
    if classes is not None:
        given = np.asarray(classes)
        if given.ndim != 1:
            raise ValueError(f"classes must name each of the logit columns once, in a flat list; got {classes!r}.")
        n_classes = len(given) if n_classes is None else n_classes
        check_class_names(given.tolist(), n_classes)
        return find_class_order(Evidence(n_classes, option=given.tolist()))
    if n_classes is None:
        return ClassOrder(np.unique(y).tolist(), OrderSource.SORTED_LABELS)
    is_boolean = y.dtype == bool
    if _is_numeric(y) or (is_boolean and n_classes == 2):
        return find_class_order(Evidence(n_classes))  # The labels are column numbers, whatever the classes are called.
    if class_names is not None and not is_boolean:
        return find_class_order(Evidence(n_classes, earlier_rows=list(class_names)))
    return find_class_order(Evidence(n_classes, labels=np.unique(y).tolist(), labels_are_exact=True, owner="y"))


def columns_of(y: np.ndarray, labels: np.ndarray, description: str, fix: str) -> NDArray[np.intp]:
    """Return the index in `labels` of each label in `y`.

    The error for a label that is missing calls `labels` "the `description`", and ends with the sentence `fix`.
    """
    indices = {label: index for index, label in enumerate(labels.tolist())}
    distinct, inverse = np.unique(y, return_inverse=True)
    columns = np.array([indices.get(label, -1) for label in distinct.tolist()], np.intp)[inverse]
    if (columns < 0).any():
        row = int(np.argmax(columns < 0))
        raise ValueError(
            f"The label {listing([y[row]])} in row {row} is not among the {description} {listing(labels)}. {fix}"
        )
    return columns


def check_numbering(
    y: np.ndarray, columns: NDArray[np.intp], predicted: NDArray[np.intp], class_names: Sequence[Label] | None
) -> None:
    """Refuse or warn of labels that seem to number the classes in another order than the network does."""
    if class_names is not None and _is_numeric(y):
        _refuse_sorted_numbering(columns, predicted, class_names)
    misnumbered = misnumbered_class(columns, predicted)
    if misnumbered is None:
        return
    column, predicted_column = misnumbered
    rows = np.flatnonzero(columns == column)
    fraction = np.mean(predicted[rows] == predicted_column)
    warn(
        f"The network puts {fraction:.0%} of the rows labelled {listing([y[rows[0]]])} in column {predicted_column}, "
        f"not {column}. If the labels are in another order than the columns, name the columns with "
        f"{option('classes')}.{_renumbering_advice()}"
    )


def _refuse_sorted_numbering(
    columns: NDArray[np.intp], predicted: NDArray[np.intp], class_names: Sequence[Label]
) -> None:
    """Refuse numeric labels that are much more accurate when they are read as indices into the sorted class names."""
    is_right = columns == predicted
    is_right_if_sorted = np.argsort(np.asarray(class_names), kind="stable")[columns] == predicted
    gained = np.count_nonzero(is_right_if_sorted & ~is_right)
    lost = np.count_nonzero(is_right & ~is_right_if_sorted)
    by_chance = 3 * np.sqrt(gained + lost)  # This is three standard deviations of a sign test.
    if gained - lost > max(0.1 * len(columns), by_chance):
        raise ValueError(
            f"The labels seem to number the classes in sorted order, not in the network's ({listing(class_names)}): "
            f"the accuracy is {is_right.mean():.2f} as they stand, and {is_right_if_sorted.mean():.2f} in sorted "
            f"order. Give the labels as class names, or number them as the network does.{_renumbering_advice()}"
        )


def _as_column_numbers(y: np.ndarray, n_classes: int) -> tuple[np.ndarray, NDArray[np.intp]]:
    """Return the labels 0 to `n_classes` - 1 in the type of `y`, and `y` as column numbers."""
    if y.dtype == bool:
        return np.array([False, True]), y.astype(np.intp)
    numbers = y.astype(np.float64) if y.dtype == object else y
    is_column = (numbers >= 0) & (numbers < n_classes) & (numbers % 1 == 0)
    if not is_column.all():
        raise _not_a_column(y, int(np.argmin(is_column)), n_classes)
    dtype = y.dtype if y.dtype.kind == "f" else np.int64
    return np.arange(n_classes, dtype=dtype), numbers.astype(np.intp)


def _not_a_column(y: np.ndarray, row: int, n_classes: int) -> ValueError:
    distinct = np.unique(y)
    cause = f"The label {y[row]} in row {row} is not one of the logit columns 0 to {n_classes - 1}."
    # If one label only marks unlabelled rows, then a list of the sorted labels would shift all the others.
    if y[row] < 0 or y[row] == _IGNORE_LABEL or len(distinct) != n_classes:
        return ValueError(
            f"{cause} If it marks unlabelled rows, drop those rows. If your labels are not column numbers, name "
            f"every column, in the network's order, with {option('classes')}."
        )
    return ValueError(
        f"{cause} Integer labels are column numbers; if yours are not, name the columns in the network's order, "
        f"as in classes=[{listing(distinct)}]."
    )


def _renumbering_advice() -> str:
    """Return a sentence, after a space, on what usually renumbers labels in Python. In a shell it is empty."""
    return advice(
        shell="",
        python=(
            " cross_val_predict and VotingClassifier renumber y as 0, 1, ... in sorted order; with those, pass y as "
            "column numbers, with every class present."
        ),
    )


def _is_numeric(y: np.ndarray) -> bool:
    """Tell whether all labels are numbers. True and False do not count."""
    if y.dtype != object:
        return y.dtype.kind in "iuf"
    return all(isinstance(label, int | float | np.number) and not isinstance(label, bool) for label in y.tolist())
