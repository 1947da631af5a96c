"""What the displays share: getting axes, checking arrays, and drawing the user's names safely."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

# With these options matplotlib draws a text as it is. Otherwise a name with dollar signs would be parsed as TeX.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class Display:
    """The base class of the displays, which keeps their `ax_` and `figure_`."""

    def _use_axes(self, ax: Axes | None) -> Axes:
        """Remember and return the axes to draw on. If `ax` is None, they are those of a new figure."""
        if ax is None:
            from matplotlib import pyplot

            _, ax = pyplot.subplots(layout="constrained")
        if not isinstance(ax, Axes):
            raise TypeError(f"ax must be one matplotlib Axes, or None for a new figure; got {type(ax).__name__}.")
        self.ax_ = ax
        self.figure_ = ax.figure
        return ax


def matching_arrays(**values: ArrayLike) -> list[np.ndarray]:
    """Return the values as float arrays, after checking that they are 1-D, not empty and of the same length."""
    arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or any(array.ndim != 1 or not array.size for array in arrays.values()):
        found = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The arrays must be 1-D, not empty and of the same length, but {found}.")
    return list(arrays.values())


def short_name(name: object, max_length: int = 32) -> str:
    """Return the name on one line, with an ellipsis in place of its middle if it is too long."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > max_length:
        n_start = max_length // 3
        n_end = max_length - n_start - 1
        text = f"{text[:n_start]}…{text[-n_end:]}"
    if text.startswith("_"):  # matplotlib leaves such a label out of the legend.
        text = f" {text}"
    return text


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend whose labels are drawn as plain text. `options` are passed to matplotlib's `legend`."""
    for text in ax.legend(frameon=False, fontsize="small", **options).get_texts():
        text.set(**PLAIN_TEXT)
