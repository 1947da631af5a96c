"""Check the X and y of an estimator whose rows have many labels each."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skprobe.activations import Activations
from skprobe.common.arrays import as_numpy
from skprobe.labels.label_sets import MISSING, read_label_sets
from skprobe.labels.order import Label, check_class_names
from skprobe.labels.targets import in_header_order
from skprobe.messages import listing, option, warn
from skprobe.tasks import ROW_OF


def has_many_labels(X: object, y: object) -> bool:
    """Return whether the rows are of the task "multilabel". If X does not record its task, the form of y decides.

    y must then have several columns, or a list or set for each row. One column is always one class a row.
    """
    if isinstance(X, Activations) and X.schema.provenance.known_task is not None:
        return X.schema.task == "multilabel"
    if isinstance(y, Mapping):  # It has a column for each label.
        return len(y) > 1
    shape: tuple[int, ...] = getattr(y, "shape", ())
    if len(shape) == 2:
        return bool(shape[1] > 1)
    is_array_of_objects = len(shape) == 1 and getattr(y, "dtype", None) == np.dtype(object)
    if isinstance(y, list | tuple) or is_array_of_objects:
        return any(_is_label_list(row) for row in y)  # type: ignore[attr-defined]
    return False


def _is_label_list(row: object) -> bool:
    """Tell whether a row of y can only be a list of labels. A list of one entry may also be one class in a column."""
    if isinstance(row, set):
        return True
    return isinstance(row, list | tuple | np.ndarray) and np.size(row) != 1


def as_multilabel(X: Activations) -> Activations:
    """Return the rows with the task "multilabel" recorded. Refuse rows that record another task."""
    task = X.schema.provenance.known_task
    if task is None:
        return X.with_task("multilabel")
    if task != "multilabel":
        raise ValueError(
            f"Each row of X is {ROW_OF[task]}, as its task is {task!r}, so its logits are not independent labels. If "
            f"they are, extract again with {option('task', 'multilabel')}. If not, use ProbeScalingCalibrator."
        )
    return X


def check_label_matrix(
    y: object, X: Activations, classes: ArrayLike | None, unknown: Label | None = None, *, warn_of_order: bool = False
) -> tuple[np.ndarray, NDArray[np.int8]]:
    """Return the name or number of each logit column, and y as a matrix of 0, 1 and -1 in the order of those columns.

    `classes` is the estimator's option, which names the columns. `unknown` is a label that marks the rows to which none
    applies. By default it is the one that extraction recorded. `warn_of_order` is for a fit whose predictions may be
    compared with y.
    """
    if y is None:
        # scikit-learn's estimator checks look for the words of the first sentence.
        raise ValueError("This requires y to be passed, but the target y is None. Extract from labelled data.")
    schema = X.schema
    names = schema.class_names
    if classes is not None:
        names = in_header_order(as_numpy(classes), schema.provenance.logit_header).tolist()
        check_class_names(names, schema.n_logits or len(names), "classes")
    elif names is not None and schema.n_logits == 1:
        names = names[-1:]  # A single logit may have two class names. It is the logit of the second.
    if unknown is None:
        unknown = schema.provenance.unknown
    sets = read_label_sets(y, schema.n_logits, names, unknown=unknown)
    if len(sets.matrix) != len(X):
        raise ValueError(
            f"X and y have inconsistent lengths: X has {len(X)} rows and y has {len(sets.matrix)} rows. Give the "
            "labels of each row."
        )
    if (sets.matrix == MISSING).all():
        raise ValueError("Every label in y is missing. Give 1 where a label applies, and 0 where it does not.")
    if warn_of_order and sets.is_reordered:
        warn(
            "The columns of y are matched by name, but predictions keep the order of the logits, which is "
            f"{listing(sets.names or ())}. scikit-learn's metrics and scorers compare columns by position, so put y in "
            "that order."
        )
    labels = np.arange(sets.matrix.shape[1]) if sets.names is None else np.asarray(sets.names)
    return labels, sets.matrix


def without_unlabelled(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weights, with zero for each row whose labels are all missing."""
    weights = weights * (labels != MISSING).any(axis=1)
    if not weights.any():
        raise ValueError("Every row that has a known label has a sample_weight of zero. Give some of them weight.")
    return weights


def number_label_sets(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a number for each row that is equal for equal labels, and sorts the rows by their rarest label.

    Folds are dealt in the order of these numbers, so the few rows of a rare label are spread over the folds.
    """
    is_present = labels == 1
    label_counts = np.einsum("n,nl->l", weights, is_present)
    rarest_first = np.argsort(label_counts, kind="stable")
    bits = np.packbits(np.hstack([is_present[:, rarest_first], labels < 0]), axis=1)
    # Each row becomes one string of bytes, which is much faster to sort than a row of numbers.
    as_bytes = np.ascontiguousarray(bits).view(np.dtype((np.void, bits.shape[1])))
    return np.unique(as_bytes.ravel(), return_inverse=True)[1]
