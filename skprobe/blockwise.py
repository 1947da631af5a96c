"""Blockwise: a scikit-learn transformer, applied to each block."""

from typing import Any, Self

from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.rows.validation import PLAIN_BLOCK, check_activations


class Blockwise(OwnOutputTransformer, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Apply a copy of a transformer to each block, and leave the logits alone.

    The transformer never sees y, which would leak labels past the probes' folds. It is given one whole block
    at a time, and its results stay in memory. A plain array is one block, and comes back as a plain array.

    Parameters
    ----------
    transformer : scikit-learn transformer

    Attributes
    ----------
    transformers_ : dict of block name to fitted transformer
    """

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a copy of the transformer on each block. y is ignored."""
        X = check_activations(self, X, reset=True, plain="block")
        self.transformers_ = {name: clone(self.transformer).fit(X.block(name).copy()) for name in X.block_names}
        return self

    def transform(self, X: Any) -> Any:
        """Activations with each block transformed."""
        check_is_fitted(self, "transformers_")
        given = check_activations(self, X, reset=False, plain="block")
        blocks = {}
        for name, transformer in self.transformers_.items():
            values = transformer.transform(given.block(name).copy())
            blocks[name] = values.toarray() if sparse.issparse(values) else values
        if not isinstance(X, Activations):
            return blocks[PLAIN_BLOCK]
        return given.with_blocks(blocks, made_by=f"Blockwise({type(self.transformer).__name__})")
