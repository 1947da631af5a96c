"""The plot of each probe's contribution and accuracy against its depth in the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.reporting.plots.drawing import PLAIN_TEXT, Display, add_legend, matching_arrays, short_name
from skprobe.scoring.contributions import measure_contributions

_MAX_NAMES = 18  # More names would overlap along the top of a small figure.
_HEADROOM = 1.25  # The y axes reach this much higher than the data, to leave room for the legend.


@dataclass(eq=False, repr=False)
class ProbeContributionDisplay(Display):
    """A plot with a bar for each probe's contribution and a dot for its accuracy, against its relative depth.

    A probe's contribution is the spread of its weighted logits, as a share of the sum of all such spreads. It does
    not depend on the scale of the probe's logits. Probes at the same depth, which are named "block:kind", are stacked
    and coloured by kind.

    Parameters
    ----------
    names : sequence of str
    depths, contributions, accuracies : arrays of shape (len(names),)
        Depths are above 0 and at most 1. The depth 1 stands for the network's own logits.

    Attributes
    ----------
    ax_, accuracy_ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    bars_, lines_ : dict
        The bars and the line of each kind of probe.
    """

    names: Sequence[str]
    depths: ArrayLike
    contributions: ArrayLike
    accuracies: ArrayLike

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, X: Activations | ArrayLike, y: ArrayLike, *, ax: Axes | None = None
    ) -> Self:
        """Plot a fitted ProbeScalingCalibrator, or a Pipeline that ends in one, on rows it was not fitted on."""
        measured = measure_contributions(estimator, X, y)
        return cls(measured.names, measured.depths, measured.contributions, measured.accuracies).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        depths, contributions, accuracies = matching_arrays(
            depths=self.depths, contributions=self.contributions, accuracies=self.accuracies
        )
        if len(self.names) != len(depths):
            raise ValueError(f"There are {len(self.names)} names for {len(depths)} depths. Give a name for each.")
        blocks, kinds = _blocks_and_kinds(self.names, depths)
        bottoms = _bar_bottoms(depths, contributions)
        width = 0.75 * np.diff(np.unique(depths)).min(initial=0.2)

        ax = self._use_axes(ax)
        self.accuracy_ax_ = ax.twinx()
        self.bars_ = {}
        self.lines_ = {}
        for number, kind in enumerate(dict.fromkeys(kinds.tolist())):
            probes = np.flatnonzero(kinds == kind)
            probes = probes[np.argsort(depths[probes])]
            colour = "0.3" if kind == "network" else f"C{number}"
            self.bars_[kind] = ax.bar(
                depths[probes],
                contributions[probes],
                width,
                bottoms[probes],
                color=colour,
                alpha=0.5,
                label=short_name(kind),
            )
            (self.lines_[kind],) = self.accuracy_ax_.plot(
                depths[probes], accuracies[probes], color=colour, marker="o", markersize=3.5, linewidth=1.2
            )

        tallest = (bottoms + contributions).max() or 1
        ax.set(xlim=(0, 1 + 0.75 * width), ylim=(0, _HEADROOM * tallest))
        ax.set(xlabel="relative depth", ylabel="contribution (bars)")
        self.accuracy_ax_.set(ylim=(0, _HEADROOM), yticks=np.linspace(0, 1, 6), ylabel="accuracy (dots)")
        add_legend(ax, loc="upper left", ncols=3, columnspacing=1, handlelength=1)
        _name_blocks(ax, depths, blocks)
        return self


def _blocks_and_kinds(names: Sequence[str], depths: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Split each name of the form "block:kind", and return all the blocks and all the kinds.

    A block's own name may contain a colon, so names are split only if some probes share a depth.
    """
    has_several_kinds = len(set(depths)) < len(depths)
    blocks = []
    kinds = []
    for name, depth in zip(map(str, names), depths, strict=True):
        block = name
        kind = "probes"
        if has_several_kinds and ":" in name:
            block, kind = name.rsplit(":", 1)
        blocks.append(block)
        kinds.append("network" if depth == 1 else kind)
    return blocks, np.array(kinds)


def _bar_bottoms(depths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return where each bar starts, so that it stands on the earlier bars of the same depth."""
    stacked: dict[float, float] = {}
    bottoms = []
    for depth, height in zip(depths, heights, strict=True):
        bottom = stacked.get(depth, 0.0)
        bottoms.append(bottom)
        stacked[depth] = bottom + height
    return np.array(bottoms)


def _name_blocks(ax: Axes, depths: np.ndarray, blocks: list[str]) -> None:
    """Write the blocks' names along the top. If they are many, write evenly spaced ones, which end with the logits."""
    # Each depth takes its first name, because memory probes have the last block's depth but not its name.
    distinct_depths, first_probes = np.unique(depths, return_index=True)
    step = math.ceil(len(distinct_depths) / _MAX_NAMES)
    shown = slice((len(distinct_depths) - 1) % step, None, step)
    labels = [short_name(blocks[probe], max_length=22) for probe in first_probes[shown]]
    ax.secondary_xaxis("top").set_ticks(distinct_depths[shown], labels, rotation=90, fontsize="small", **PLAIN_TEXT)
