"""Write a comparison as one self-contained HTML page. The page's text and layout are in templates/report.html."""

import base64
import io
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skprobe import __version__
from skprobe.common.atomic import writing, written_whole
from skprobe.reporting.lead import Summary, traits_in
from skprobe.reporting.plots.contribution import ProbeContributionDisplay
from skprobe.reporting.plots.drawing import PLAIN_TEXT, add_legend, short_name
from skprobe.reporting.plots.reliability import ReliabilityDisplay, reliability_bins
from skprobe.reporting.plots.risk_coverage import RiskCoverageDisplay
from skprobe.reporting.tables import as_html
from skprobe.scoring.contributions import Contributions
from skprobe.scoring.ranking import risk_coverage

# This maps each method to two arrays: each row's confidence, and 1 where the row is predicted rightly.
PlotData = Mapping[str, tuple[np.ndarray, np.ndarray]]

# Text stays text in the SVG, because a browser can draw more writing systems than matplotlib's font. A fixed salt
# gives the same element ids in every run.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "skprobe"}
_RECOMMENDED_COLOUR = "#0b62c4"  # The page's own blue. No other method is drawn in blue.
_PLAIN_COLOUR = "#6e7781"
_OTHER_COLOURS = ("C1", "C2", "C3", "C4", "C5", "C6", "C7", "C8")
_TOP_AXES = ("confidence", "accuracy")
_POSITIVE_AXES = ("probability of the positive class", "share that is positive")


def write_report(
    summary: Summary,
    plot_data: Mapping[str, PlotData],
    positive_data: PlotData,
    path: str | os.PathLike[str],
    title: str,
) -> None:
    """Write the page atomically, and create any missing folders.

    `plot_data` has an entry for each scored set. With two classes, `positive_data` has each row's probability of the
    positive class, and 1 where that is its label, on the first set.
    """
    probes = summary["recommended_probes"] or summary["probes"]
    recommended = summary["recommended"]
    probes_method = recommended if summary["recommended_probes"] else summary["setup"]["judged"]
    # Bands treat the rows as independent. They would mislead for words and pixels, and where nothing has an interval.
    is_one_row_an_input = traits_in(summary).input is None
    has_bands = {
        name: is_one_row_an_input and math.isfinite(practice["methods"][recommended]["confidence"]["gap_by_chance"])
        for name, practice in summary["in_practice"].items()
    }
    first_has_bands = next(iter(has_bands.values()))
    page = as_html(
        summary,
        "report.html",
        title=str(title),
        version=__version__,
        probes=probes,
        probes_method=probes_method,
        probe_plot=None if probes is None else _probe_plot(Contributions(**probes), probes_method, recommended),
        positive_plots=reliability_plots(positive_data, recommended, first_has_bands, _POSITIVE_AXES, n_bins=10),
        reliability_plots={
            name: reliability_plots(data, recommended, has_bands[name], _TOP_AXES) for name, data in plot_data.items()
        },
        risk_plots={name: _risk_plot(data, recommended) for name, data in plot_data.items()},
    )
    write_page(page, path)


def write_page(page: str, path: str | os.PathLike[str]) -> None:
    """Write an HTML page atomically, and create any missing folders."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"{path} is not a regular file. Give the report a file name, such as report.html.")
    target = target.resolve()
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(target) as temporary:
        temporary.write_text(page, "utf-8", errors="replace")  # The page may quote a file name that is not Unicode.


def _marked(method: str, recommended: str) -> str:
    """Return a method's name for a title or a legend, where a star marks the recommended one."""
    return f"★ {method}" if method == recommended else method


def reliability_plots(
    data: PlotData, recommended: str, has_bands: bool, axis_labels: tuple[str, str], n_bins: int = 15
) -> dict[str, str]:
    """Return a reliability diagram for each method, with the recommended one first."""

    def draw(method: str, ax: Axes) -> None:
        scores, hits = data[method]
        display = ReliabilityDisplay(*reliability_bins(scores, hits, np.ones(len(hits)), n_bins))
        colour = _RECOMMENDED_COLOUR if method == recommended else _PLAIN_COLOUR
        display.plot(ax, name=_marked(method, recommended), color=colour)
        ax.xaxis.label.set_text(axis_labels[0])
        ax.yaxis.label.set_text(axis_labels[1])
        if not has_bands:
            display.bands_.remove()
        add_legend(ax, loc="upper left", handlelength=1.2)

    methods = sorted(data, key=lambda method: method != recommended)
    return {method: _base64_svg(partial(draw, method), width=3.2, height=3.3) for method in methods}


def _risk_plot(data: PlotData, recommended: str) -> str:
    """Return one plot with the risk-coverage curves of all methods, in which the recommended one is thick."""

    def draw(ax: Axes) -> None:
        styles = itertools.cycle(itertools.product(("solid", "dashed"), _OTHER_COLOURS))
        for method, (confidence, hits) in data.items():
            coverage, risk, _ = risk_coverage(confidence, hits, np.ones(len(hits)))
            line: dict[str, Any] = {"color": _RECOMMENDED_COLOUR, "linewidth": 2.4, "zorder": 3}
            if method != recommended:
                style, colour = next(styles)
                line = {"color": colour, "linestyle": style, "linewidth": 0.9}
            RiskCoverageDisplay(coverage, risk).plot(ax, label=short_name(_marked(method, recommended)), **line)

    return _base64_svg(draw, width=4.0, height=3.4)


def _probe_plot(probes: Contributions, method: str, recommended: str) -> str:
    def draw(ax: Axes) -> None:
        ProbeContributionDisplay(probes.names, probes.depths, probes.contributions, probes.accuracies).plot(ax)
        ax.set_title(short_name(_marked(method, recommended)), **PLAIN_TEXT)

    return _base64_svg(draw, width=4.0, height=4.0)


def _base64_svg(draw: Callable[[Axes], object], width: float, height: float) -> str:
    """Draw a figure of this size in inches, ignoring the user's matplotlib style, and return its SVG in base64."""
    svg = io.BytesIO()
    with style.context(["default", _SVG_STYLE]), warnings.catch_warnings():
        # The browser draws the text, so it does not matter which characters matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
