"""The base of transformers whose result is not a table."""

from typing import Self

from sklearn.base import TransformerMixin

from skprobe.messages import check_choice


class OwnOutputTransformer(TransformerMixin, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer whose result keeps blocks and logits apart, and so is never turned into a DataFrame."""

    def set_output(self, *, transform: str | None = None) -> Self:
        """Change nothing, so that `Pipeline.set_output` can set the other steps."""
        if transform is not None:
            check_choice("transform", transform, ["default", "pandas", "polars"])
        return self
