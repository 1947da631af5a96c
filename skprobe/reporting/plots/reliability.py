"""The reliability diagram: accuracy against confidence, bin by bin."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator
from numpy.typing import ArrayLike

from skprobe.reporting.plots.drawing import LITERAL, Display, add_legend, matching_arrays, short_name
from skprobe.scoring.calibration_error import assign_bins
from skprobe.scoring.predictions import Predictions

_Z = 1.959964  # For 95% bands.


@dataclass(eq=False, repr=False)
class ReliabilityDisplay(Display):
    """The top label's accuracy against its confidence, with 95% Wilson bands, above each bin's count of rows.

    Parameters
    ----------
    edges : array of shape (n_bins + 1,)
    confidence, accuracy : arrays of shape (n_bins,)
        The means in each bin. Those of an empty bin are not drawn.
    counts : array of shape (n_bins,)
        The rows in each bin, or the sum of their weights.
    name : str, optional
        The title.

    Attributes
    ----------
    ax_, count_ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    line_ : the accuracies, with a gap at each empty bin
    bands_ : a bar for each bin that has rows
    """

    edges: ArrayLike
    confidence: ArrayLike
    accuracy: ArrayLike
    counts: ArrayLike
    name: str | None = field(default=None, kw_only=True)

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        n_bins: int = 15,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot a fitted classifier on rows that it was not fitted on. The options are `from_predictions`'."""
        p = Predictions.from_estimator(estimator, X, y, sample_weight)
        name = type(estimator).__name__ if name is None else name
        return cls(*bin_means(p.confidence, p.hits, p.weights, n_bins, strategy), name=name).plot(ax, **line_options)

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_proba: Any,
        *,
        labels: Any = None,
        sample_weight: Any = None,
        n_bins: int = 15,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot probabilities, in the bins of `expected_calibration_error`. A weight counts as that many rows."""
        p = Predictions.from_proba(y_true, y_proba, labels, sample_weight)
        return cls(*bin_means(p.confidence, p.hits, p.weights, n_bins, strategy), name=name).plot(ax, **line_options)

    def plot(self, ax: Axes | None = None, *, name: str | None = None, **line_options: Any) -> Self:
        """Draw on `ax`, or on a new figure. `line_options` go to matplotlib's `plot`."""
        confidence, accuracy, counts = matching_arrays(
            confidence=self.confidence, accuracy=self.accuracy, counts=self.counts
        )
        edges = np.asarray(self.edges, np.float64)
        filled = counts > 0
        if edges.shape != (len(counts) + 1,):
            raise ValueError(f"{len(counts)} bins need {len(counts) + 1} edges; edges has shape {edges.shape}.")
        ax = self._use_axes(ax)
        ax.plot([0, 1], [0, 1], color="0.45", linestyle=":", linewidth=1, label="ideal")
        style: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linewidth": 1.2}
        style |= normalize_kwargs(line_options, Line2D)
        (self.line_,) = ax.plot(confidence, np.where(filled, accuracy, np.nan), **style)
        low, high = _wilson_band(accuracy[filled], counts[filled])
        bars: dict[str, Any] = {"x": edges[:-1][filled], "width": np.diff(edges)[filled], "align": "edge"}
        self.bands_ = ax.bar(
            **bars, height=high - low, bottom=low, color=self.line_.get_color(), alpha=0.25, label="95% band"
        )
        # The counts take a strip inside the axes, so that they fit whatever layout the figure has.
        ax.set(xlim=(0, 1), ylim=(-0.32, 1.02), yticks=np.linspace(0, 1, 6), xlabel="confidence")
        ax.set_ylabel("accuracy", y=0.61)
        strip = ax.inset_axes((0, 0, 1, 0.19))
        strip.bar(**bars, height=counts[filled], color="0.65", edgecolor="white", linewidth=0.3, log=True)
        strip.set(xlim=(0, 1), xticks=[], ylabel="rows")
        strip.set_ylim(0.5 * counts[filled].min(initial=1), 2 * counts.max(initial=1))
        strip.yaxis.set(major_locator=LogLocator(numticks=3), minor_locator=NullLocator())
        strip.yaxis.set_major_formatter(EngFormatter(sep=""))
        self.count_ax_ = strip
        add_legend(ax, loc="lower right", bbox_to_anchor=(1, 0.19), handlelength=1.2)
        if (name := self.name if name is None else name) is not None:
            ax.set_title(short_name(name), **LITERAL)
        return self


def bin_means(
    confidence: np.ndarray, hits: np.ndarray, weights: np.ndarray, n_bins: int = 15, strategy: str = "uniform"
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of a ReliabilityDisplay. An empty bin's means are NaN."""
    bins, edges = assign_bins(confidence, weights, n_bins, strategy)
    counts = np.bincount(bins, weights, n_bins)
    divisor = np.where(counts > 0, counts, np.nan)
    means = [np.bincount(bins, weights * values, n_bins) / divisor for values in (confidence, hits)]
    return edges, means[0], means[1], counts


def _wilson_band(rate: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unlike the normal interval, it keeps a width where every row is right."""
    centre = (n * rate + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * np.sqrt(n * rate * (1 - rate) + _Z**2 / 4) / (n + _Z**2)
    return centre - margin, centre + margin
