"""Risk against coverage: the error rate that remains when the least confident rows are set aside."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from skprobe.reporting.plots.drawing import Display, add_legend, matching_arrays, short_name
from skprobe.scoring.predictions import Predictions
from skprobe.scoring.ranking import area_under

_SETTLED = 0.05  # Below this coverage one early error gives a spike, which must not set the scale.


@dataclass(eq=False, repr=False)
class RiskCoverageDisplay(Display):
    """The error rate among the most confident rows, against their share. Pass one `ax` to compare methods.

    Parameters
    ----------
    coverage, risk : arrays of shape (n_thresholds,)
        As `skprobe.metrics.risk_coverage_curve` gives them.
    name : str, optional
        Shown in the legend, with the area under the curve.

    Attributes
    ----------
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    line_ : the curve
    """

    coverage: ArrayLike
    risk: ArrayLike
    name: str | None = field(default=None, kw_only=True)

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot a fitted classifier on rows that it was not fitted on."""
        coverage, risk, _ = Predictions.from_estimator(estimator, X, y, sample_weight).risk_coverage()
        return cls(coverage, risk, name=type(estimator).__name__ if name is None else name).plot(ax, **line_options)

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_proba: Any,
        *,
        labels: Any = None,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot probabilities, given as to the functions of `skprobe.metrics`."""
        coverage, risk, _ = Predictions.from_proba(y_true, y_proba, labels, sample_weight).risk_coverage()
        return cls(coverage, risk, name=name).plot(ax, **line_options)

    def plot(self, ax: Axes | None = None, *, name: str | None = None, **line_options: Any) -> Self:
        """Draw on `ax`, or on a new figure. `line_options` go to matplotlib's `plot`."""
        coverage, risk = matching_arrays(coverage=self.coverage, risk=self.risk)
        ax = self._use_axes(ax)
        name = self.name if name is None else name
        area = f"AURC {area_under(coverage, risk):.4f}"
        label = area if name is None else f"{short_name(name)} ({area})"
        style: dict[str, Any] = {"drawstyle": "steps-pre", "linewidth": 1.2, "label": label}
        style |= normalize_kwargs(line_options, Line2D)
        top = max(1.1 * risk[coverage >= _SETTLED].max(initial=0), ax.get_ylim()[1] if ax.lines else 0) or 0.01
        (self.line_,) = ax.plot(np.r_[0, coverage], np.r_[risk[0], risk], **style)
        ax.set(xlim=(0, 1), ylim=(-0.02 * top, top))
        ax.set(xlabel="coverage: share of rows answered", ylabel="risk: their error rate")
        add_legend(ax, loc="upper left")
        return self
