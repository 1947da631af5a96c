"""A comparison as one self-contained HTML page. Its text and layout are in templates/report.html."""

import base64
import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skprobe import __version__
from skprobe.common.atomic import writing, written_whole
from skprobe.reporting.plots.contribution import ProbeContributionDisplay
from skprobe.reporting.plots.reliability import ReliabilityDisplay, bin_means
from skprobe.reporting.plots.risk_coverage import RiskCoverageDisplay
from skprobe.reporting.tables import as_html
from skprobe.scoring.ranking import risk_coverage

Answers = dict[str, tuple[np.ndarray, np.ndarray]]  # By method: each row's confidence, and whether it was a hit.

# The browser sets the plots' text, since it has more scripts than matplotlib's font. The salt fixes the ids.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "skprobe"}


def write_report(
    summary: dict[str, Any], answers: dict[str, Answers], path: str | os.PathLike[str], title: str
) -> None:
    """A reader sees the old page or all of the new one. Missing folders are made."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"{path} is not a plain file. Give the report a file name, such as report.html.")
    target = target.resolve()
    probes = summary["recommended_probes"] or summary["probes"]
    plots = {
        "reliability_plots": {name: _reliability_plots(given) for name, given in answers.items()},
        "risk_plots": {name: _svg(partial(_draw_risks, given), 5.2, 3.6) for name, given in answers.items()},
        "probe_plot": probes and _probe_plot(probes),
    }
    page = as_html(summary, "report.html", title=str(title), version=__version__, probes=probes, **plots)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(target) as temporary:
        temporary.write_text(page, "utf-8", errors="replace")  # A file's name need not be valid Unicode.


def _reliability_plots(answers: Answers) -> dict[str, str]:
    plots = {}
    for place, (method, (confidence, hits)) in enumerate(answers.items()):
        display = ReliabilityDisplay(*bin_means(confidence, hits, np.ones(len(hits))), name=method)
        plots[method] = _svg(partial(display.plot, color=f"C{place}"), 3.2, 3.5)
    return plots


def _draw_risks(answers: Answers, ax: Axes) -> None:
    for place, (method, (confidence, hits)) in enumerate(answers.items()):
        coverage, risk, _ = risk_coverage(confidence, hits, np.ones(len(hits)))
        RiskCoverageDisplay(coverage, risk, name=method).plot(ax, color=f"C{place}")


def _probe_plot(probes: dict[str, Any]) -> str:
    display = ProbeContributionDisplay(probes["names"], probes["depths"], probes["contributions"], probes["accuracies"])
    return _svg(display.plot, 5.2, 4.2)


def _svg(draw: Callable[[Axes], object], width: float, height: float) -> str:
    """A drawing, in base64. The user's style plays no part."""
    svg = io.BytesIO()
    with style.context(["default", _SVG]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
