"""Write a comparison as one self-contained HTML page. The page's text and layout are in templates/report.html."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skprobe import __version__
from skprobe.common.atomic import writing, written_whole
from skprobe.reporting.plots.contribution import ProbeContributionDisplay
from skprobe.reporting.plots.reliability import ReliabilityDisplay, reliability_bins
from skprobe.reporting.plots.risk_coverage import RiskCoverageDisplay
from skprobe.reporting.tables import Summary, as_html
from skprobe.scoring.contributions import Contributions
from skprobe.scoring.ranking import risk_coverage

# This maps each method to two arrays: each row's confidence, and 1 where the row is predicted rightly.
PlotData = Mapping[str, tuple[np.ndarray, np.ndarray]]

# Text stays text in the SVG, because a browser can draw more writing systems than matplotlib's font. A fixed salt
# gives the same element ids in every run.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "skprobe"}


def write_report(summary: Summary, plot_data: Mapping[str, PlotData], path: str | os.PathLike[str], title: str) -> None:
    """Write the page atomically, and create any missing folders. `plot_data` has an entry for each scored set."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"{path} is not a regular file. Give the report a file name, such as report.html.")
    target = target.resolve()
    probes = summary["recommended_probes"] or summary["probes"]
    page = as_html(
        summary,
        "report.html",
        title=str(title),
        version=__version__,
        probes=probes,
        probe_plot=None if probes is None else _probe_plot(Contributions(**probes)),
        reliability_plots={name: _reliability_plots(data) for name, data in plot_data.items()},
        risk_plots={name: _risk_plot(data) for name, data in plot_data.items()},
    )
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(target) as temporary:
        temporary.write_text(page, "utf-8", errors="replace")  # The page may quote a file name that is not Unicode.


def _reliability_plots(data: PlotData) -> dict[str, str]:
    """Return a reliability diagram for each method, in the colour that the method has in the risk plot."""
    plots = {}
    for index, (method, (confidence, hits)) in enumerate(data.items()):
        display = ReliabilityDisplay(*reliability_bins(confidence, hits, np.ones(len(hits))), name=method)
        plots[method] = _base64_svg(partial(display.plot, color=f"C{index}"), width=3.2, height=3.5)
    return plots


def _risk_plot(data: PlotData) -> str:
    """Return one plot with the risk-coverage curves of all methods."""

    def draw(ax: Axes) -> None:
        for index, (method, (confidence, hits)) in enumerate(data.items()):
            coverage, risk, _ = risk_coverage(confidence, hits, np.ones(len(hits)))
            RiskCoverageDisplay(coverage, risk, name=method).plot(ax, color=f"C{index}")

    return _base64_svg(draw, width=5.2, height=3.6)


def _probe_plot(probes: Contributions) -> str:
    display = ProbeContributionDisplay(probes.names, probes.depths, probes.contributions, probes.accuracies)
    return _base64_svg(display.plot, width=5.2, height=4.2)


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
