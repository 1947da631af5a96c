"""A comparison as one self-contained HTML page."""

from __future__ import annotations

import base64
import io
import os
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skprobe import __version__
from skprobe.common.atomic import publish
from skprobe.reporting import tables as table
from skprobe.reporting.plots import ProbeContributionDisplay, ReliabilityDisplay, RiskCoverageDisplay
from skprobe.reporting.plots.reliability import bin_means
from skprobe.scoring.ranking import risk_coverage

if TYPE_CHECKING:
    from skprobe.evaluation.comparison import Comparison, Outcome

_MOST_UNFOLDED = 12
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The browser sets the plots' text, since it has more scripts than matplotlib's font. The salt fixes the ids.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "skprobe"}
_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 62rem;
  margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; } h2 { margin-top: 2.2rem; border-bottom: 1px solid #d0d7de; }
.verdict { padding: .8rem 1rem; border-left: 6px solid #6e7781; background: #f3f5f7; }
.verdict b { display: block; font-size: 1.25rem; }
.better { border-color: #1a7f37; background: #e9f7ec; } .worse { border-color: #cf222e; background: #fdeeee; }
.scroll { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; width: 100%; font-size: .9rem; font-variant-numeric: tabular-nums; }
caption { text-align: left; color: #57606a; } caption span { display: block; max-width: calc(100vw - 3rem); }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e4e8ec; }
th:first-child { text-align: left; position: sticky; left: 0; background: #fff; white-space: normal;
  min-width: 6.5rem; }
.plots { display: grid; gap: .5rem; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)); }
img { display: block; width: 100%; max-width: 36rem; }
dt { font-weight: 600; } dd { margin: 0 0 .5rem; } summary { cursor: pointer; } small { color: #57606a; }
code { background: #f3f5f7; padding: 0 .2rem; }
"""
_GUIDE = """
<h2>How to read this</h2>
<ul>
<li>The verdict compares probe scaling with temperature scaling on the first set's negative log-likelihood
(NLL), row by row. The other methods and metrics only describe.</li>
<li>In "vs temperature", a negative difference is a gain, and an interval that spans zero may be chance. It
covers the sampling of the scored rows only, and is approximate under cross-validation.</li>
<li>Lower is better, except for accuracy and AUC. Rank methods by NLL or Brier: an ECE near its floor is noise.</li>
<li>In a reliability diagram, points below the diagonal are overconfident. Bins with few rows have wide bands.</li>
<li>Risk against coverage shows the error rate left after abstaining on the least confident rows. AURC is the
area under it.</li>
</ul>
"""


def write_report(comparison: Comparison, path: str | os.PathLike[str], title: str) -> None:
    """A reader sees the old page or all of the new one. Missing folders are made."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"{path} is not a plain file. Give the report a file name, such as report.html.")
    target = target.resolve()
    page = _page(comparison, str(title)).encode(errors="replace")  # A file's name need not be valid Unicode.
    temporary = target.with_name(f".report-{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(page)
            publish(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise type(error)(f"Cannot write the report to {path}: {error.strerror}. Choose another place.") from error


def _page(comparison: Comparison, title: str) -> str:
    mood = comparison.verdict if comparison.verdict in ("better", "worse") else "unclear"
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_CSS}</style></head><body><h1>{escape(title)}</h1>",
            f'<p class="verdict {mood}"><b>Verdict: {comparison.verdict}</b> {escape(comparison.advice)}</p>',
            *(_test_section(comparison, name) for name in comparison.scores),
            _probe_section(comparison),
            _setup_section(comparison._setup),
            _GUIDE,
            f"<p><small>Made by skprobe {__version__}.</small></p></body></html>\n",
        ]
    )


def _test_section(comparison: Comparison, name: str) -> str:
    outcome = comparison._outcomes[name]
    diagrams = "".join(
        _image(partial(_draw_reliability, outcome, method), f"Reliability diagram of {method} on {name}", 3.2, 3.5)
        for method in outcome.hits
    )
    return "\n".join(
        [
            f"<h2>Results: {escape(name)}</h2>",
            f'<div class="scroll" tabindex="0">{table.html_table(comparison, name)}</div>',
            f"<p><small>{table.LEGEND}</small></p>",
            f'<div class="scroll" tabindex="0">{table.further_html_table(comparison, name)}</div>',
            f'<h3>Reliability</h3><div class="plots">{diagrams}</div>',
            "<h3>Risk against coverage</h3>",
            _image(partial(_draw_risks, outcome), f"Risk against coverage of each method on {name}", 5.2, 3.6),
        ]
    )


def _colour(outcome: Outcome, method: str) -> str:
    return f"C{list(outcome.hits).index(method)}"


def _draw_reliability(outcome: Outcome, method: str, ax: Axes) -> None:
    bins = bin_means(outcome.confidence[method], outcome.hits[method], np.ones(outcome.n_rows))
    ReliabilityDisplay(*bins, name=method).plot(ax, color=_colour(outcome, method))


def _draw_risks(outcome: Outcome, ax: Axes) -> None:
    for method, hits in outcome.hits.items():
        coverage, risk, _ = risk_coverage(outcome.confidence[method], hits, np.ones(outcome.n_rows))
        RiskCoverageDisplay(coverage, risk, name=method).plot(ax, color=_colour(outcome, method))


def _probe_section(comparison: Comparison) -> str:
    if (found := comparison._contributions) is None:
        return ""
    display = ProbeContributionDisplay(found.names, found.depths, found.contributions, found.accuracies)
    rows = "the first fold" if comparison._setup["n_folds"] else escape(next(iter(comparison.scores)))
    return (
        "<h2>Probes</h2><p>A contribution is a probe's share of the spread in the calibrated logits. Its accuracy "
        f"is that of the probe alone. Both are measured on {rows}.</p>"
        + _image(display.plot, "Each probe's contribution and accuracy against relative depth", 5.2, 4.2)
        + f'<details><summary>As a table</summary><div class="scroll">{table.probe_html_table(found)}</div></details>'
    )


def _setup_section(setup: dict[str, Any]) -> str:
    entries = {
        "Model": escape(str(setup["model"] or "not recorded")),
        "Hold-out rows": f"{setup['n_holdout']:,}",
        "Training rows for the probes": f"{setup['n_train']:,}" if setup["n_train"] else "none",
        "Blocks": _names(setup["blocks"]) or "none",
        "Classes": _names(setup["class_names"] or ()) or f"{setup['n_classes']:,}, unnamed",
    }
    return f"<h2>Set-up</h2><dl>{''.join(f'<dt>{term}</dt><dd>{text}</dd>' for term, text in entries.items())}</dl>"


def _names(names: Sequence[Any]) -> str:
    listed = ", ".join(f"<code>{escape(str(name))}</code>" for name in names)
    if len(names) <= _MOST_UNFOLDED:
        return listed
    return f"<details><summary>{len(names):,} names</summary>{listed}</details>"


def _image(draw: Callable[[Axes], object], description: str, width: float, height: float) -> str:
    """An SVG inside an <img>, where it can neither run nor fetch anything. The user's style plays no part."""
    svg = io.BytesIO()
    with style.context(["default", _SVG]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'
