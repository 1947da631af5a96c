"""The risk-coverage plot: the error rate that remains when a model abstains on its least confident rows."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.reporting.plots.drawing import Display, add_legend, matching_arrays, short_name
from skprobe.scoring.predictions import LabelledPredictions
from skprobe.scoring.ranking import area_under

# Below this coverage, a single early error makes a spike, so that part of the curve does not set the y axis.
_MIN_COVERAGE_FOR_SCALE = 0.05


@dataclass(eq=False, repr=False)
class RiskCoverageDisplay(Display):
    """A plot of the error rate among the most confident rows (risk), against their share of all rows (coverage).

    To compare methods, draw several of these on the same `ax`.

    Parameters
    ----------
    coverage, risk : arrays of shape (n_thresholds,)
        The first two results of `skprobe.metrics.risk_coverage_curve`.
    name : str, optional
        The name in the legend, where it is followed by the area under the curve (AURC).

    Attributes
    ----------
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    line_ : matplotlib Line2D
        The curve.
    """

    coverage: ArrayLike
    risk: ArrayLike
    name: str | None = field(default=None, kw_only=True)

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: Activations | ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot a fitted classifier on rows that it was not fitted on."""
        coverage, risk, _ = LabelledPredictions.from_estimator(estimator, X, y, sample_weight).risk_coverage()
        if name is None:
            name = type(estimator).__name__
        return cls(coverage, risk, name=name).plot(ax, **line_options)

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_proba: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line_options: Any,
    ) -> Self:
        """Plot probabilities, which are given as for the functions of `skprobe.metrics`."""
        coverage, risk, _ = LabelledPredictions.from_proba(y_true, y_proba, labels, sample_weight).risk_coverage()
        return cls(coverage, risk, name=name).plot(ax, **line_options)

    def plot(self, ax: Axes | None = None, *, name: str | None = None, **line_options: Any) -> Self:
        """Draw on `ax`, or on a new figure. `line_options` are passed to matplotlib's `plot`."""
        coverage, risk = matching_arrays(coverage=self.coverage, risk=self.risk)
        ax = self._use_axes(ax)
        name = self.name if name is None else name
        area = f"AURC {area_under(coverage, risk):.4f}"
        label = area if name is None else f"{short_name(name)} ({area})"
        style: dict[str, Any] = {"drawstyle": "steps-pre", "linewidth": 1.2, "label": label}
        style |= normalize_kwargs(line_options, Line2D)
        top = 1.1 * risk[coverage >= _MIN_COVERAGE_FOR_SCALE].max(initial=0)
        if ax.lines:  # The curves that are already there must stay in view.
            top = max(top, ax.get_ylim()[1])
        if top == 0:
            top = 0.01
        (self.line_,) = ax.plot(np.r_[0, coverage], np.r_[risk[0], risk], **style)
        ax.set(xlim=(0, 1), ylim=(-0.02 * top, top))
        ax.set(xlabel="coverage: share of rows answered", ylabel="risk: error rate of those rows")
        add_legend(ax, loc="upper left")
        return self
