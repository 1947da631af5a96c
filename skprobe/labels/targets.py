"""Turn the `y` of an estimator into column numbers.

As in scikit-learn, labels are compared exactly: "Cat" is not "cat", and the text "1" is a name and not a number.
Only the header of a DataFrame may spell a class otherwise than `y` does, as that of a score file may.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skprobe.common.arrays import as_numpy
from skprobe.labels.headers import are_numbers, header_classes, header_order, without_shared_words
from skprobe.labels.matching import ClassIndex, how_to_mark_unknown, how_to_name_classes, label_text, whole_number
from skprobe.labels.order import ClassOrder, Evidence, Label, OrderSource, check_class_names, find_class_order
from skprobe.labels.permutations import misnumbered_class
from skprobe.messages import advice, listing, option, warn

_IGNORE_LABEL = 255  # Segmentation data sets mark unlabelled rows with this number.


class ArgumentNames(NamedTuple):
    """What messages call the arguments that hold the scores, the labels and the label of each column."""

    X: str = "X"
    y: str = "y"
    classes: str = "classes"


OF_ESTIMATOR = ArgumentNames()


def resolve_classes(
    y: np.ndarray,
    n_classes: int | None,
    class_names: Sequence[Label] | None = None,
    classes: ArrayLike | None = None,
    header: Sequence[str] | None = None,
    arguments: ArgumentNames = OF_ESTIMATOR,
) -> tuple[np.ndarray, NDArray[np.intp]]:
    """Return the label of each logit column, and the column of each label in y.

    For the columns ["dog", "cat"] and y = ["cat", "cat"], these are ["dog", "cat"] and [1, 1].
    `n_classes` is None if there are no logits. `class_names` are those of the activations, and `classes` is the
    estimator's option. `header` holds the column names, if the logits came as a DataFrame.
    """
    if header is not None and classes is None and n_classes is not None:
        labels = _labels_by_header(y, n_classes, header, arguments)
        return labels, columns_of(y, labels, "classes", "Correct the label.")
    order = class_order_of(y, n_classes, class_names, classes, arguments)
    if order.source is OrderSource.OPTION:
        labels = in_header_order(as_numpy(classes), header)
        fix = f"Correct the label, or {option(arguments.classes)}."
        if _is_numeric(y) and not _is_numeric(labels):
            fix += _renumbering_advice()
        return labels, columns_of(y, labels, "classes", fix)
    if order.source is OrderSource.EARLIER_ROWS:
        labels = np.asarray(class_names)
        if len(np.unique(labels)) != len(labels):
            raise ValueError("Two columns share a class name, so labels cannot be matched. Pass column numbers.")
        fix = f"Correct the label, or name the columns with {option(arguments.classes)}."
        return labels, columns_of(y, labels, "class names", fix)
    if order.source is OrderSource.SORTED_LABELS:
        return np.unique(y, return_inverse=True)
    assert n_classes is not None  # Without logits, the labels are always sorted.
    return _as_column_numbers(y, n_classes, arguments)


def class_order_of(
    y: np.ndarray,
    n_classes: int | None,
    class_names: Sequence[Label] | None = None,
    classes: ArrayLike | None = None,
    arguments: ArgumentNames = OF_ESTIMATOR,
) -> ClassOrder:
    """Return the order of the classes that `resolve_classes` uses without a header, and where it came from."""
    if classes is not None:
        given = as_numpy(classes)
        if given.ndim != 1:
            raise ValueError(
                f"{arguments.classes} must name each of the logit columns once, in a flat list; got {classes!r}."
            )
        n_classes = len(given) if n_classes is None else n_classes
        check_class_names(given.tolist(), n_classes, arguments.classes)
        return find_class_order(Evidence(n_classes, option=given.tolist()))
    if n_classes is None:
        return ClassOrder(np.unique(y).tolist(), OrderSource.SORTED_LABELS)
    if class_names is not None and _are_numeric_names(y, class_names):
        return find_class_order(Evidence(n_classes, earlier_rows=list(class_names)))
    is_boolean = y.dtype == bool
    if _is_numeric(y) or (is_boolean and n_classes == 2):
        return find_class_order(Evidence(n_classes))  # The labels are column numbers, whatever the classes are called.
    if class_names is not None and not is_boolean:
        return find_class_order(Evidence(n_classes, earlier_rows=list(class_names)))
    labels = np.unique(y).tolist()
    return find_class_order(
        Evidence(n_classes, labels=labels, labels_are_exact=True, owner=arguments.y, option_name=arguments.classes)
    )


def in_header_order(classes: np.ndarray, header: Sequence[str] | None) -> np.ndarray:
    """Return the classes in the order in which the header names them, or as they are if it does not."""
    if header is None or classes.ndim != 1:
        return classes
    return classes[header_order(classes.tolist(), header)]


def _labels_by_header(y: np.ndarray, n_classes: int, header: Sequence[str], arguments: ArgumentNames) -> np.ndarray:
    """Return the label of each column of a DataFrame. If its header does not name the labels, the other rules apply."""
    distinct = np.unique(y)
    names = header_classes(header)
    if len(header) > 1 and y.dtype != bool:
        if _is_numeric(y):
            named = _numbers_in_header(distinct, names, arguments)
        else:
            named = _texts_in_header(distinct, names, header, arguments)
        if named is not None:
            return named
    labels, _ = resolve_classes(y, n_classes, arguments=arguments)
    ordered = in_header_order(labels, header)
    if len(header) == 1 and names is not None and whole_number(names[0]) == 0 and ordered[0] != labels[0]:
        warn(f"The one column, {header[0]!r}, is read as the first class's score. If it is not, rename it 'score'.")
    if len(header) > 1 and names is not None and are_numbers(names) and y.dtype != bool and not _is_numeric(y):
        # The header numbers the classes, and the sorted labels name them in the order of those numbers.
        numbers = np.array([whole_number(name) for name in names])
        return labels[numbers.argsort().argsort()]
    return ordered


def _numbers_in_header(distinct: np.ndarray, names: list[str] | None, arguments: ArgumentNames) -> np.ndarray | None:
    """Return the header's numbers if they are the classes of these numeric labels, as 1 to 5 stars are, or None."""
    if names is None or not are_numbers(names):
        return None
    numbers = np.array([whole_number(name) for name in names], distinct.dtype if distinct.dtype.kind == "f" else None)
    if len(np.unique(numbers)) < len(numbers) or not np.isin(distinct, numbers).all():
        return None
    columns = np.arange(len(numbers))
    if np.array_equal(np.sort(numbers), columns) or not np.isin(distinct, columns).all():
        return numbers
    if not np.array_equal(numbers[distinct.astype(np.intp)], distinct):
        warn(
            f"The labels {listing(distinct)} are read as column numbers, counted from 0, but they are also among the "
            f"names of the columns. If they are names, pass {option(arguments.classes, numbers.tolist())}."
        )
    return None


def _texts_in_header(
    distinct: np.ndarray, names: list[str] | None, header: Sequence[str], arguments: ArgumentNames
) -> np.ndarray | None:
    """Return the header's classes, spelled as the labels are, or None if the labels must be sorted instead.

    Sorting is refused if it contradicts the part of the header that does name labels.
    """
    if names is None and are_numbers(header):
        return None
    spellings = list(names or header)
    aliases = list(zip(header, without_shared_words(header) if names else header, strict=True))
    index = ClassIndex(spellings, len(header), aliases)
    columns: dict[int, Label] = {}
    unmatched = []
    for label in distinct.tolist():
        text = label_text(label)
        candidates = index.candidates(text) if index.is_name(text) else []
        if len(candidates) == 1 and candidates[0] not in columns:
            columns[candidates[0]] = label
        else:
            unmatched.append(label)
    if not unmatched:
        labels = [columns.get(column, name) for column, name in enumerate(spellings)]
        return np.array(labels, object if distinct.dtype == object else None)
    if names is None or are_numbers(names):
        return None
    cause = f"{arguments.X} has the columns {listing(header)}, and none of them names the labels {listing(unmatched)}."
    fix = f"Name the columns as the labels are named, or {how_to_name_classes(arguments.classes)}."
    if len(distinct) != len(header) or any(distinct[column] != label for column, label in columns.items()):
        raise ValueError(f"{cause} {fix}")
    warn(f"{cause} The columns are taken to be {listing(distinct)}, in sorted order. {fix}")
    return None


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
            f"The label {listing([y[row]])} in row {row} is not among the {description} {listing(labels)}. {fix} "
            f"{how_to_mark_unknown()}"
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
    if_sorted = np.argsort(np.asarray(class_names), kind="stable")[columns]
    is_right_if_sorted = if_sorted == predicted
    gained = np.count_nonzero(is_right_if_sorted & ~is_right)
    lost = np.count_nonzero(is_right & ~is_right_if_sorted)
    by_chance = 3 * np.sqrt(gained + lost)  # This is three standard deviations of a sign test.
    # If one class has most rows, a network that ignores its input can gain too. Cohen's kappa discounts that.
    shares = [np.bincount(each, minlength=len(class_names)) / len(each) for each in (if_sorted, predicted)]
    by_guessing = shares[0] @ shares[1]
    follows_labels = is_right_if_sorted.mean() - by_guessing >= 0.1 * (1 - by_guessing)
    if follows_labels and gained - lost > max(0.1 * len(columns), by_chance):
        raise ValueError(
            f"The labels seem to number the classes in sorted order, not in the network's ({listing(class_names)}): "
            f"the accuracy is {is_right.mean():.2f} as they stand, and {is_right_if_sorted.mean():.2f} in sorted "
            f"order. Give the labels as class names, or number them as the network does.{_renumbering_advice()}"
        )


def _as_column_numbers(y: np.ndarray, n_classes: int, arguments: ArgumentNames) -> tuple[np.ndarray, NDArray[np.intp]]:
    """Return the labels 0 to `n_classes` - 1 in the type of `y`, and `y` as column numbers."""
    if y.dtype == bool:
        return np.array([False, True]), y.astype(np.intp)
    numbers = y.astype(np.float64) if y.dtype == object else y
    is_column = (numbers >= 0) & (numbers < n_classes) & (numbers % 1 == 0)
    if not is_column.all():
        raise _not_a_column(y, int(np.argmin(is_column)), n_classes, arguments.classes)
    dtype = y.dtype if y.dtype.kind == "f" else np.int64
    return np.arange(n_classes, dtype=dtype), numbers.astype(np.intp)


def _not_a_column(y: np.ndarray, row: int, n_classes: int, option_name: str) -> ValueError:
    distinct = np.unique(y)
    cause = f"The label {y[row]} in row {row} is not one of the logit columns 0 to {n_classes - 1}."
    # If one label only marks unlabelled rows, then a list of the sorted labels would shift all the others.
    if y[row] < 0 or y[row] == _IGNORE_LABEL or len(distinct) != n_classes:
        return ValueError(
            f"{cause} If it marks unlabelled rows, drop those rows. If your labels are not column numbers, name "
            f"every column, in the network's order, with {option(option_name)}. {how_to_mark_unknown()}"
        )
    return ValueError(
        f"{cause} Integer labels are column numbers; if yours are not, name the columns in the network's order, "
        f"as in {option_name}=[{listing(distinct)}]."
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


def _are_numeric_names(y: np.ndarray, class_names: Sequence[Label]) -> bool:
    """Tell whether the classes are numbers, as -1 and 1 are, and the labels are among them but cannot be columns."""
    if not _is_numeric(y) or any(isinstance(name, str) for name in class_names):
        return False
    labels = set(np.unique(y).tolist())
    return labels <= set(class_names) and not labels <= set(range(len(class_names)))


def _is_numeric(y: np.ndarray) -> bool:
    """Tell whether all labels are numbers. True and False do not count."""
    if y.dtype != object:
        return y.dtype.kind in "iuf"
    return all(isinstance(label, int | float | np.number) and not isinstance(label, bool) for label in y.tolist())
