"""What the displays share: their axes, their checks, and names that stay text."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class Display:
    def _use_axes(self, ax: Axes | None) -> Axes:
        """Keep the axes to draw on, which are a new figure's if none are given."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        if not isinstance(ax, Axes):
            raise TypeError(f"ax must be one matplotlib Axes, or None for a new figure; got {type(ax).__name__}.")
        self.ax_ = ax
        self.figure_ = ax.figure
        return ax


def matching_arrays(**values: Any) -> list[np.ndarray]:
    arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or any(array.ndim != 1 or not array.size for array in arrays.values()):
        found = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"Give 1-D arrays of one length, not empty: {found}.")
    return list(arrays.values())


def short_name(name: object, most: int = 32) -> str:
    """On one line, and without its middle if it is long."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    text = text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 - most + 1 :]}"
    return f" {text}" if text.startswith("_") else text  # A legend would leave it out.


def add_legend(ax: Axes, **options: Any) -> None:
    for text in ax.legend(frameon=False, fontsize="small", **options).get_texts():
        text.set(**LITERAL)
