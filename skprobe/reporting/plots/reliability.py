"""The reliability diagram: accuracy against confidence, bin by bin."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.reporting.plots.drawing import PLAIN_TEXT, Display, add_legend, matching_arrays, short_name
from skprobe.scoring.calibration_error import assign_bins, wilson_interval
from skprobe.scoring.predictions import LabelledPredictions

_COUNTS_HEIGHT = 0.19  # The histogram takes this share of the axes' height.


@dataclass(eq=False, repr=False)
class ReliabilityDisplay(Display):
    """A reliability diagram: accuracy against confidence in each bin, with 95% Wilson intervals and a histogram.

    Parameters
    ----------
    edges : array of shape (n_bins + 1,)
        The edges of the bins.
    confidence, accuracy : arrays of shape (n_bins,)
        The means in each bin. Those of an empty bin are not drawn.
    counts : array of shape (n_bins,)
        The number of rows in each bin, or the sum of their weights.
    name : str, optional
        The title.

    Attributes
    ----------
    ax_, count_ax_ : matplotlib Axes
        The axes of the diagram, and of the histogram.
    figure_ : matplotlib Figure
    line_ : matplotlib Line2D
        The accuracies, with a gap at each empty bin.
    bands_ : matplotlib BarContainer
        The interval of each bin that has rows.
    """

    edges: ArrayLike
    confidence: ArrayLike
    accuracy: ArrayLike
    counts: ArrayLike
    name: str | None = field(default=None, kw_only=True)

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: Activations | ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        n_bins: int = 15,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot a fitted classifier on rows that it was not fitted on. The options are those of `from_predictions`."""
        predictions = LabelledPredictions.from_estimator(estimator, X, y, sample_weight)
        bins = reliability_bins(predictions.confidence, predictions.hits, predictions.weights, n_bins, strategy)
        if name is None:
            name = type(estimator).__name__
        return cls(*bins, name=name).plot(ax, **line_options)

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_proba: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        n_bins: int = 15,
        strategy: str = "uniform",
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot probabilities, in the bins of `expected_calibration_error`. A weight counts as that many rows."""
        predictions = LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight)
        bins = reliability_bins(predictions.confidence, predictions.hits, predictions.weights, n_bins, strategy)
        return cls(*bins, name=name).plot(ax, **line_options)

    def plot(self, ax: Axes | None = None, *, name: str | None = None, **line_options: Any) -> Self:
        """Draw on `ax`, or on a new figure. `line_options` are passed to matplotlib's `plot`."""
        confidence, accuracy, counts = matching_arrays(
            confidence=self.confidence, accuracy=self.accuracy, counts=self.counts
        )
        edges = np.asarray(self.edges, np.float64)
        if edges.shape != (len(counts) + 1,):
            raise ValueError(f"{len(counts)} bins need {len(counts) + 1} edges, but edges has shape {edges.shape}.")
        has_rows = counts > 0
        lefts = edges[:-1][has_rows]
        widths = np.diff(edges)[has_rows]

        ax = self._use_axes(ax)
        ax.plot([0, 1], [0, 1], color="0.45", linestyle=":", linewidth=1, label="ideal")
        style: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linewidth": 1.2}
        style |= normalize_kwargs(line_options, Line2D)
        (self.line_,) = ax.plot(confidence, np.where(has_rows, accuracy, np.nan), **style)
        low, high = wilson_interval(accuracy[has_rows], counts[has_rows])
        colour = self.line_.get_color()
        self.bands_ = ax.bar(lefts, high - low, widths, low, align="edge", color=colour, alpha=0.25, label="95% band")

        # The y axis goes below zero to make room for the counts.
        ax.set(xlim=(0, 1), ylim=(-0.32, 1.02), yticks=np.linspace(0, 1, 6), xlabel="confidence")
        ax.set_ylabel("accuracy", y=0.61)
        self.count_ax_ = _draw_counts(ax, lefts, widths, counts[has_rows])
        add_legend(ax, loc="lower right", bbox_to_anchor=(1, _COUNTS_HEIGHT), handlelength=1.2)
        title = self.name if name is None else name
        if title is not None:
            ax.set_title(short_name(title), **PLAIN_TEXT)
        return self


def reliability_bins(
    confidence: np.ndarray, hits: np.ndarray, weights: np.ndarray, n_bins: int = 15, strategy: str = "uniform"
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges, confidence, accuracy and counts of a ReliabilityDisplay. An empty bin's means are NaN."""
    bins, edges = assign_bins(confidence, weights, n_bins, strategy)
    counts = np.bincount(bins, weights, n_bins)
    divisors = np.where(counts > 0, counts, np.nan)
    mean_confidence = np.bincount(bins, weights * confidence, n_bins) / divisors
    accuracy = np.bincount(bins, weights * hits, n_bins) / divisors
    return edges, mean_confidence, accuracy, counts


def _draw_counts(ax: Axes, lefts: np.ndarray, widths: np.ndarray, counts: np.ndarray) -> Axes:
    """Draw a histogram on a log scale along the bottom of `ax`, and return its axes.

    The histogram is inside `ax`, so that it fits whatever layout the figure has.
    """
    strip = ax.inset_axes((0, 0, 1, _COUNTS_HEIGHT))
    strip.bar(lefts, counts, widths, align="edge", color="0.65", edgecolor="white", linewidth=0.3, log=True)
    strip.set(xlim=(0, 1), xticks=[], ylabel="rows")
    strip.set_ylim(0.5 * counts.min(initial=1), 2 * counts.max(initial=1))
    strip.yaxis.set(major_locator=LogLocator(numticks=3), minor_locator=NullLocator())
    strip.yaxis.set_major_formatter(EngFormatter(sep=""))
    return strip
