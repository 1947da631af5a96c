"""Each probe's contribution and accuracy against its depth in the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from skprobe.reporting.plots.drawing import LITERAL, Display, add_legend, matching_arrays, short_name
from skprobe.scoring.contributions import measure_contributions

_MOST_NAMES = 18  # More would overlap along the top of a small figure.
_HEADROOM = 1.25  # For the legend.


@dataclass(eq=False, repr=False)
class ProbeContributionDisplay(Display):
    """Bars for each probe's contribution, and lines for its own accuracy, against relative depth.

    A contribution is the spread of a probe's weighted logits as a share of all such spreads, so the scale of
    its logits does not change it. Probes of one depth, named "block:kind", are stacked and coloured by kind.

    Parameters
    ----------
    names : sequence of str
    depths, contributions, accuracies : arrays of shape (len(names),)
        Depths are above 0 and up to 1, which is the network's own logits.

    Attributes
    ----------
    ax_, accuracy_ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    bars_, lines_ : dicts of kind to its bars and its line
    """

    names: Sequence[str]
    depths: ArrayLike
    contributions: ArrayLike
    accuracies: ArrayLike

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Self:
        """Plot a fitted ProbeScalingCalibrator, or a Pipeline that ends in one, on rows it was not fitted on."""
        found = measure_contributions(estimator, X, y)
        return cls(found.names, found.depths, found.contributions, found.accuracies).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        depths, shares, accuracies = matching_arrays(
            depths=self.depths, contributions=self.contributions, accuracies=self.accuracies
        )
        if len(self.names) != len(depths):
            raise ValueError(f"There are {len(self.names)} names for {len(depths)} depths. Give a name for each.")
        ax = self._use_axes(ax)
        self.accuracy_ax_ = ax.twinx()
        self.bars_ = {}
        self.lines_ = {}
        places, levels = np.unique(depths, return_inverse=True)
        blocks, kinds = _blocks_and_kinds(self.names, depths)
        width = 0.75 * np.diff(places).min(initial=0.2)
        totals = np.zeros(len(places))
        bottoms = []
        for level, share in zip(levels, shares, strict=True):
            bottoms.append(totals[level])
            totals[level] += share
        for number, kind in enumerate(dict.fromkeys(kinds.tolist())):
            own = np.flatnonzero(kinds == kind)
            own = own[np.argsort(depths[own])]
            colour = "0.3" if kind == "network" else f"C{number}"
            self.bars_[kind] = ax.bar(
                depths[own], shares[own], width, np.take(bottoms, own), color=colour, alpha=0.5, label=short_name(kind)
            )
            (self.lines_[kind],) = self.accuracy_ax_.plot(
                depths[own], accuracies[own], color=colour, marker="o", markersize=3.5, linewidth=1.2
            )
        ax.set(xlim=(0, 1 + 0.75 * width), ylim=(0, _HEADROOM * (totals.max() or 1)))
        ax.set(xlabel="relative depth", ylabel="contribution (bars)")
        self.accuracy_ax_.set(ylim=(0, _HEADROOM), yticks=np.linspace(0, 1, 6), ylabel="accuracy (dots)")
        add_legend(ax, loc="upper left", ncols=3, columnspacing=1, handlelength=1)
        # The first name at each depth, since a memory's probes share the last block's and are not named after it.
        name_at = dict(zip(depths[::-1], blocks[::-1], strict=True))
        named = places[:: -int(np.ceil(len(places) / _MOST_NAMES))][::-1]  # Counted from the logits.
        labels = [short_name(name_at[depth], 22) for depth in named]
        ax.secondary_xaxis("top").set_ticks(named, labels, rotation=90, fontsize="small", **LITERAL)
        return self


def _blocks_and_kinds(names: Sequence[str], depths: np.ndarray) -> tuple[list[str], np.ndarray]:
    """A colon marks a kind only where probes share a depth, since a block's own name may hold one."""
    has_kinds = len(set(depths)) < len(depths)
    blocks = []
    kinds = []
    for name, depth in zip(map(str, names), depths, strict=True):
        block, kind = name.rsplit(":", 1) if has_kinds and ":" in name else (name, "probes")
        blocks.append(block)
        kinds.append("network" if depth == 1 else kind)
    return blocks, np.array(kinds)
