"""Apply a scikit-learn transformer to each block of some activations."""

from typing import Self

from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.rows.validation import PLAIN_BLOCK, check_activations


class Blockwise(OwnOutputTransformer, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Apply a copy of a transformer to each block, and leave the logits alone.

    The transformer never sees y, because that would leak labels across the probes' folds. It gets one whole block at a
    time, and its results stay in memory. A plain array counts as one block, and is returned as a plain array.

    Parameters
    ----------
    transformer : scikit-learn transformer

    Attributes
    ----------
    transformers_ : dict of block name to fitted transformer
    """

    def __init__(self, transformer: BaseEstimator) -> None:
        self.transformer = transformer

    def fit(self, X: Activations | ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit a copy of the transformer on each block. y is ignored."""
        X = check_activations(self, X, reset=True, plain="block")
        self.transformers_ = {name: clone(self.transformer).fit(X.block(name).copy()) for name in X.block_names}
        return self

    def transform(self, X: Activations | ArrayLike) -> Activations | ArrayLike:
        """Return the same rows with each block transformed."""
        check_is_fitted(self, "transformers_")
        given = check_activations(self, X, reset=False, plain="block")
        blocks = {}
        for name, transformer in self.transformers_.items():
            values = transformer.transform(given.block(name).copy())
            blocks[name] = values.toarray() if sparse.issparse(values) else values
        if not isinstance(X, Activations):
            return blocks[PLAIN_BLOCK]
        return given.with_blocks(blocks, made_by=f"Blockwise({type(self.transformer).__name__})")
