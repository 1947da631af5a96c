"""The preprocessor of a scikit-learn model: the steps of its Pipeline that come before the classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, get_tags, indexable  # `_safe_indexing` is in scikit-learn's public API.
from sklearn.utils.validation import validate_data

from skprobe.common.estimator_digest import estimator_digest
from skprobe.preprocessing import Arguments, Preprocessor

Features: TypeAlias = np.ndarray | sparse.csr_array  # What the classifier takes: (n_rows, n_features).


@dataclass(frozen=True)
class RowOf:
    """One row of some inputs. A DataFrame's row cannot be taken out on its own, as it would lose its columns' types."""

    inputs: Any
    index: int

    def as_batch(self) -> Any:
        """Return a copy of the inputs with only this row."""
        return take_rows(self.inputs, [self.index])


class FeaturePreprocessor(Preprocessor):
    """Applies the fitted `steps`, which may be none, to get the features that `classifier` takes.

    Its rows are whatever the model's `predict_proba` takes: an array, a sparse matrix, a DataFrame or a list.
    `prepare` also takes a list of `RowOf` the same inputs.

    Attributes
    ----------
    columns : list of str, or None
        The names of the columns that the model was fitted on, if they had names.
    n_columns : int or None
        How many columns it was fitted on. It is None if its rows are not those of a table, as texts are not.
    """

    def __init__(self, steps: Sequence[Any], classifier: Any) -> None:
        self._steps = list(steps)
        # This stands for the classifier in scikit-learn's check of its inputs, and holds none of its weights.
        self._expected = BaseEstimator.__new__(type(classifier))
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(classifier, name):
                setattr(self._expected, name, getattr(classifier, name))

        first = steps[0] if steps else classifier
        names = getattr(first, "feature_names_in_", None)
        self.columns: list[str] | None = None if names is None else list(names)
        self.n_columns: int | None = getattr(first, "n_features_in_", None)
        self.takes_texts = isinstance(first, BaseEstimator) and _takes_texts(first)
        self.record = {
            "kind": "scikit-learn",
            "steps": [type(step).__name__ for step in steps],
            "digest": estimator_digest([self.columns, steps]),
        }

    def prepare(self, rows: Sequence[Any]) -> Arguments:
        if isinstance(rows, list) and rows and isinstance(rows[0], RowOf):
            rows = take_rows(rows[0].inputs, [row.index for row in rows])
        return as_arguments(self.features(rows))

    def features(self, rows: Any) -> Features:
        """Return what the steps make of these rows. A sparse result stays sparse."""
        # The rows are copied, because a step with copy=False writes over its input.
        values = take_rows(self.own_columns(rows), np.arange(count_rows(rows)))
        for step in self._steps:
            values = step.transform(values)
        values = validate_data(self._expected, values, reset=False, accept_sparse="csr", dtype=[np.float64, np.float32])
        if values.shape[0] != count_rows(rows):
            raise ValueError(
                f"The Pipeline's steps turned {count_rows(rows):,} rows into {values.shape[0]:,}. Give the inputs in "
                "the form that it was fitted on, and use no step that adds or drops rows."
            )
        return sparse.csr_array(values) if sparse.issparse(values) else values

    def own_columns(self, rows: Any) -> Any:
        """Return a DataFrame with just the columns that the model was fitted on, in that order.

        A missing column is left for the steps to refuse, because a ColumnTransformer does not need those that it drops.
        """
        if self.columns is None or not hasattr(rows, "columns"):
            return rows
        present = [name for name in self.columns if name in rows.columns]
        return rows[present] if present else rows


def as_arguments(features: Features) -> Arguments:
    """Return some rows of features as the one dense argument of the network."""
    dense = features if isinstance(features, np.ndarray) else features.toarray()
    return Arguments((torch.tensor(np.ascontiguousarray(dense)),), {})


def count_rows(rows: Any) -> int:
    """Return the number of rows. A sparse matrix has no `len`."""
    return rows.shape[0] if sparse.issparse(rows) else len(rows)


def take_rows(rows: Any, indices: Sequence[int] | np.ndarray) -> Any:
    """Return a copy of the rows at these positions, in a container of the same kind."""
    return _safe_indexing(indexable(rows)[0], np.asarray(indices))


def _takes_texts(step: BaseEstimator) -> bool:
    tags = get_tags(step).input_tags
    return tags.string and not tags.two_d_array
