"""Check what estimators are given: X, y, weights, groups and options."""

from numbers import Integral, Real
from typing import Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from skprobe.activations import Activations
from skprobe.common.arrays import as_numpy
from skprobe.labels.headers import header_of
from skprobe.labels.targets import OF_ESTIMATOR, ArgumentNames
from skprobe.labels.unknown import unknown_rows
from skprobe.messages import advice, option, warn
from skprobe.rows.label_matrix import has_many_labels
from skprobe.schema import Schema

PLAIN_BLOCK = "features"  # A plain array of features becomes one block with this name.

_FLOAT_TYPES = [np.float64, np.float32, np.float16]
_Input = TypeVar("_Input")


class DerivedRows:
    """Values that were computed from Activations, row for row, such as the logits of probes."""

    source: Activations


@overload
def source_of(X: Activations | DerivedRows) -> Activations: ...
@overload
def source_of(X: _Input) -> _Input | Activations: ...
def source_of(X: object) -> object:
    """Return the Activations that X was computed from, or X itself if it was not computed from any."""
    return X.source if isinstance(X, DerivedRows) else X


def check_activations(
    estimator: BaseEstimator, X: object, *, reset: bool, plain: Literal["block", "logits"]
) -> Activations:
    """Return X as Activations.

    A fit passes `reset=True`, which records the schema of X in the estimator. Otherwise X must match that schema.
    `plain` says whether the estimator works on blocks or on logits, and so what a plain array is taken to be.
    """
    if isinstance(X, DerivedRows):
        if plain == "block":
            raise TypeError("X is the output of probes. Give it to a calibrator, and give probes the Activations.")
        X = X.source
    if not reset and isinstance(X, np.ndarray) and _is_flattened(X, estimator.schema_):
        X = _unflattened(X, estimator.schema_)

    if isinstance(X, Activations):
        if len(X) == 0:
            raise ValueError("X is empty: it has 0 rows. Pass at least one.")
        if reset:
            estimator.n_features_in_ = X.shape[1]
            vars(estimator).pop("feature_names_in_", None)
    elif plain == "block":
        X = _array_as_block(estimator, X, reset)
    else:
        X = _array_as_logits(estimator, X, reset)

    if isinstance(estimator, ClassifierMixin):
        refuse_many_labels(estimator, X.schema)
    if plain == "logits" and X.schema.n_logits is None:
        raise ValueError(f"{type(estimator).__name__} calibrates logits, but X has none. Pass logits= to Activations.")
    if reset:
        estimator.schema_ = X.schema
    else:
        estimator.schema_.check(X.schema, blocks=plain == "block", labels=getattr(estimator, "column_labels_", None))
    return X


def refuse_many_labels(classifier: BaseEstimator, schema: Schema) -> None:
    """Refuse rows of the task "multilabel", unless the classifier's tags say that it takes them."""
    if schema.task == "multilabel" and not get_tags(classifier).classifier_tags.multi_label:
        raise ValueError(
            f"{type(classifier).__name__} calibrates one class a row, but the task of these rows is 'multilabel', so "
            "each label has an independent logit. Use MultiLabelCalibrator."
        )


def _is_flattened(X: np.ndarray, schema: Schema) -> bool:
    """Return whether X has the shape of `Activations.to_numpy()`. Tools that go by `n_features_in_` pass that form."""
    if not schema.block_sizes or not schema.n_logits:
        return False
    return X.shape[1:] == (sum(schema.block_sizes.values()) + schema.n_logits,)


def _unflattened(X: np.ndarray, schema: Schema) -> Activations:
    """Split the result of `Activations.to_numpy()` into its blocks and logits again."""
    *blocks, logits = np.split(X, np.cumsum(list(schema.block_sizes.values())), axis=1)
    return Activations(dict(zip(schema.block_sizes, blocks, strict=True)), logits)


def _array_as_block(estimator: BaseEstimator, X: object, reset: bool) -> Activations:
    """Return a plain array as one block of features."""
    if not reset:
        schema = estimator.schema_
        if not schema.block_sizes:
            raise ValueError(
                "X is a plain array, which is read as one block, but the fit had only logits. "
                "Pass Activations(logits=X)."
            )
        if tuple(getattr(X, "shape", ()))[1:] == (schema.n_logits,):
            raise ValueError(
                f"X has only {schema.n_logits:,} columns, so it seems to hold just the logits, but the probes need the "
                f"hidden layers too. Extract X with {option('like')} set to this calibrator, or fit a method that "
                "takes logits, such as temperature scaling."
            )
    array = _float_array(estimator, X, reset)
    activations = Activations({PLAIN_BLOCK: array})
    activations.refuse_non_finite(PLAIN_BLOCK, array, slice(None))
    return activations


def _array_as_logits(estimator: BaseEstimator, X: object, reset: bool) -> Activations:
    """Return a plain array as logits."""
    if not reset and estimator.schema_.block_sizes:
        # The estimator's `n_features_in_` counts the blocks of its fit too, so a blank estimator checks the array.
        return Activations(logits=_float_array(BaseEstimator(), X, reset=True)).with_header(header_of(X))
    array = _float_array(estimator, X, reset)
    if reset and look_like_probabilities(array):
        remedy = advice(shell="use --probabilities", python="pass Activations.from_probabilities(X)")
        warn(f"The rows of X look like probabilities, but are read as logits. If they are probabilities, {remedy}.")
    return Activations(logits=array).with_header(header_of(X))


def _float_array(estimator: BaseEstimator, X: object, reset: bool) -> np.ndarray:
    """Return X as a 2-D array of floats, with scikit-learn's checks of its width and its column names."""
    if hasattr(X, "detach"):  # X is a tensor.
        X = X.detach().cpu().double().numpy()
    return validate_data(estimator, X, reset=reset, dtype=_FLOAT_TYPES, ensure_all_finite=False)


def look_like_probabilities(values: np.ndarray) -> bool:
    """Return whether the first rows lie between 0 and 1 and, if they have several columns, sum to one."""
    first_rows = values[:1000].astype(np.float64)
    if not ((first_rows >= 0) & (first_rows <= 1)).all():
        return False
    return first_rows.shape[1] == 1 or bool(np.allclose(first_rows.sum(axis=1), 1, atol=1e-2))


def check_labels(y: object, n_rows: int, arguments: ArgumentNames = OF_ESTIMATOR) -> np.ndarray:
    """Return y as an array with one class label for each row. Refuse missing labels and continuous values."""
    if y is None:
        # scikit-learn's estimator checks look for the words of the first sentence.
        raise ValueError("This requires y to be passed, but the target y is None. Extract from labelled data.")
    if hasattr(y, "detach"):  # y is a tensor.
        y = as_numpy(y)
    if has_many_labels(None, y):
        raise ValueError(
            f"{arguments.y} should be a 1d array with one class for each row, but it has several entries in a row. For "
            "many labels a row, use MultiLabelCalibrator. If the rows are one-hot, take argmax(axis=1)."
        )
    labels = column_or_1d(y, warn=True)
    _check_length(arguments.y, labels, n_rows, arguments.X)
    if labels.dtype.kind in "biuU":
        return labels
    if labels.dtype == object:
        values = labels.tolist()
        _refuse_missing_labels(values)
        if all(isinstance(value, str) for value in values):
            return labels
        if all(isinstance(value, Integral | np.bool_) for value in values):
            return np.array(values)
    elif labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            row = int(np.argmin(np.isfinite(labels)))
            value = str(labels[row]).replace("nan", "NaN")
            raise ValueError(f"y contains {value} in row {row}. Label that row, or drop it.")
        if (labels % 1 == 0).all():
            return labels
    check_classification_targets(labels)
    return labels


def _refuse_missing_labels(values: list[object]) -> None:
    """Raise an error that names the first value that is NaN, or is neither text nor a number."""
    for row, value in enumerate(values):
        is_nan = isinstance(value, float) and np.isnan(value)
        if is_nan or not isinstance(value, (str, Real, np.bool_)):
            raise ValueError(f"y holds {value!r} in row {row}. Label that row, or drop it.")


def check_weights(sample_weight: ArrayLike | None, n_rows: int, arguments: ArgumentNames = OF_ESTIMATOR) -> np.ndarray:
    """Return a new float64 array with a weight for each row. None gives every row a weight of one."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = as_numpy(sample_weight).astype(np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    _check_length("sample_weight", weights, n_rows, arguments.X)
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise ValueError(f"sample_weight is {weights[row]} in row {row}. Weights must be finite and not negative.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give at least one row a weight above zero.")
    return weights


def leave_out_unknown(
    y: np.ndarray, weights: np.ndarray, schema: Schema | None, unknown: object = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and weights with which the rows of no class count for nothing.

    Those rows get a weight of zero, and borrow the label of another row, so that their own is never taken for a class.
    They are not removed, because splits, groups and results refer to rows by their numbers.
    """
    is_unknown = unknown_rows(y, schema, unknown)
    if not is_unknown.any():
        return y, weights
    if not weights[~is_unknown].any():
        raise ValueError(
            f"All {np.count_nonzero(weights):,} rows are of no class, as {option('unknown')} marks them. Add rows of "
            "the network's classes."
        )
    labels = y.copy()
    labels[is_unknown] = y[np.argmin(is_unknown)]
    return labels, weights * ~is_unknown


def check_groups(groups: ArrayLike | None, X: Activations) -> np.ndarray | None:
    """Return each row's group as a number from zero. If `groups` is None, use any groups that extraction recorded."""
    names = X.groups if groups is None else as_numpy(groups)
    if names is None:
        return None
    _check_length("groups", names, len(X))
    if names.dtype == object:  # Values of mixed types cannot be sorted.
        names = names.astype(str)
    _, numbers = np.unique(names, return_inverse=True)
    return numbers


def check_penalty(alpha: object) -> None:
    """Refuse an `alpha` that is neither "auto" nor a number of at least zero."""
    if alpha != "auto" and not (isinstance(alpha, Real) and float(alpha) >= 0):
        raise ValueError(f"alpha must be 'auto' or a number of at least 0; got {alpha!r}.")


def check_switch(name: str, value: object) -> None:
    """Refuse a value of the option `name` that is not True or False."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False; got {value!r}.")


def check_count(name: str, value: object) -> None:
    """Refuse a value of the option `name` that is not a whole number above zero."""
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")


def _check_length(name: str, values: np.ndarray, n_rows: int, rows_name: str = "X") -> None:
    """Refuse the argument `name` unless it has exactly one value for each row."""
    if values.shape == (n_rows,):
        return
    found = f"{len(values)} rows" if values.ndim == 1 else f"the shape {values.shape}"
    raise ValueError(
        f"{rows_name} and {name} have inconsistent lengths: {rows_name} has {n_rows} rows and {name} has {found}. "
        "Give one value for each row."
    )
