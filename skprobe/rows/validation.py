"""Check what estimators are given: X, y, weights and groups."""

from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from skprobe.activations import Activations
from skprobe.messages import warn
from skprobe.schema import Schema

PLAIN_BLOCK = "features"  # The name of the block that a plain array is.


class DerivedRows:
    """Something computed from Activations, row for row, such as the logits of probes."""

    source: Activations


def source_of(X: Any) -> Any:
    return X.source if isinstance(X, DerivedRows) else X


def check_activations(
    estimator: BaseEstimator, X: Any, *, reset: bool, plain: Literal["block", "logits"]
) -> Activations:
    """X as Activations. Fitting (`reset`) records its schema; afterwards X must match that."""
    if isinstance(X, DerivedRows):
        if plain == "block":
            raise TypeError("X is the output of probes. Give it to a calibrator, and give probes the Activations.")
        X = X.source
    if not reset and not isinstance(X, Activations):
        if plain == "block":
            _refuse_logits_alone(X, estimator.schema_)
        X = _unflattened(X, estimator.schema_)
    if isinstance(X, Activations):
        if len(X) == 0:
            raise ValueError("X is empty: it has 0 rows. Pass at least one.")
        if reset:
            estimator.n_features_in_ = X.shape[1]
            vars(estimator).pop("feature_names_in_", None)
    else:
        if plain == "block" and not reset and not estimator.schema_.block_sizes:
            raise ValueError(
                "X is a plain array, which is read as one block, but the fit had only logits. "
                "Pass Activations(logits=X)."
            )
        # A calibrator of logits that was fitted on Activations also takes the bare logits.
        is_bare = plain == "logits" and not reset and bool(estimator.schema_.block_sizes)
        array = validate_data(
            BaseEstimator() if is_bare else estimator,
            X.detach().cpu().double().numpy() if hasattr(X, "detach") else X,
            reset=reset or is_bare,
            dtype=[np.float64, np.float32, np.float16],
            ensure_all_finite=False,
        )
        X = Activations({PLAIN_BLOCK: array}) if plain == "block" else Activations(logits=array)
        if plain == "block":
            X.refuse_non_finite(PLAIN_BLOCK, array, slice(None))
        elif reset and _look_like_probabilities(array):
            warn(
                "The rows of X look like probabilities, but are read as logits. If they are probabilities, "
                "pass Activations.from_probabilities(X)."
            )
    if plain == "logits" and X.schema.n_logits is None:
        raise ValueError(f"{type(estimator).__name__} calibrates logits, and X has none. Pass logits= to Activations.")
    if reset:
        estimator.schema_ = X.schema
    else:
        estimator.schema_.check(X.schema, blocks=plain == "block")
    return X


def _refuse_logits_alone(X: Any, schema: Schema) -> None:
    if schema.block_sizes and schema.n_logits and tuple(getattr(X, "shape", ()))[1:] == (schema.n_logits,):
        raise ValueError(
            f"X has only {schema.n_logits:,} columns, as logits alone do, but the probes need the hidden layers too. "
            "Extract X with --like (like=), or fit a method that takes logits, such as temperature scaling."
        )


def _unflattened(X: Any, schema: Schema) -> Any:
    """Activations from their `to_numpy()`, as tools that go by `n_features_in_` pass them. Any other X as it is."""
    sizes = list(schema.block_sizes.values())
    if not (sizes and schema.n_logits and isinstance(X, np.ndarray) and X.shape[1:] == (sum(sizes) + schema.n_logits,)):
        return X
    *blocks, logits = np.split(X, np.cumsum(sizes), axis=1)
    return Activations(dict(zip(schema.block_sizes, blocks, strict=True)), logits)


def check_labels(y: Any, n_rows: int) -> np.ndarray:
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None. Extract from labelled data.")
    labels = column_or_1d(y.detach().cpu().numpy() if hasattr(y, "detach") else y, warn=True)
    _check_length("y", labels, n_rows)
    if labels.dtype == object:
        values = labels.tolist()
        missing = [row for row, value in enumerate(values) if not isinstance(value, str | Real | np.bool_)]
        missing += [row for row, value in enumerate(values) if isinstance(value, float) and np.isnan(value)]
        if missing:
            raise ValueError(f"y holds {values[min(missing)]!r} in row {min(missing)}. Label that row, or drop it.")
        if all(isinstance(value, str) for value in values):
            return labels
        if all(isinstance(value, Integral | np.bool_) for value in values):
            return np.array(values)
    elif labels.dtype.kind == "f" and not np.isfinite(labels).all():
        row = int(np.argmin(np.isfinite(labels)))
        raise ValueError(
            f"y contains {str(labels[row]).replace('nan', 'NaN')} in row {row}. Label that row, or drop it."
        )
    if labels.dtype.kind not in "biuU" and not (labels.dtype.kind == "f" and (labels % 1 == 0).all()):
        check_classification_targets(labels)
    return labels


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.array(np.asarray(sample_weight), dtype=np.float64)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    _check_length("sample_weight", weights, n_rows)
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        raise ValueError(
            f"sample_weight is {weights[bad[0]]} in row {bad[0]}. Weights must be finite and not negative."
        )
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give at least one row a weight above zero.")
    return weights


def check_groups(groups: Any, X: Activations) -> np.ndarray | None:
    """Each row's group as a number. With None, the groups that extraction recorded, if any."""
    groups = X.groups if groups is None else np.asarray(groups)
    if groups is None:
        return None
    _check_length("groups", groups, len(X))
    return np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1]


def check_penalty(alpha: Any) -> None:
    if alpha != "auto" and not (isinstance(alpha, Real) and float(alpha) >= 0):
        raise ValueError(f"alpha must be 'auto' or a number of at least 0; got {alpha!r}.")


def check_switch(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False; got {value!r}.")


def check_count(name: str, value: Any) -> None:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")


def _check_length(name: str, values: np.ndarray, n_rows: int) -> None:
    if values.shape != (n_rows,):
        found = f"{len(values)} rows" if values.ndim == 1 else f"the shape {values.shape}"
        raise ValueError(
            f"X and {name} have inconsistent lengths: X has {n_rows} rows and {name} has {found}. Give one value a row."
        )


def _look_like_probabilities(values: np.ndarray) -> bool:
    head = values[:1000].astype(np.float64)
    in_range = bool(((head >= 0) & (head <= 1)).all())
    return in_range and (head.shape[1] == 1 or bool(np.allclose(head.sum(axis=1), 1, atol=1e-2)))
