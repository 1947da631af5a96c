"""Show a comparison as text for a terminal, or as HTML for a notebook and the report."""

import math
import textwrap
from typing import Any, TypedDict

import jinja2

from skprobe.common.text_table import text_table
from skprobe.messages import counted, escaped

# These two are JSON objects, which docs/evaluation.md describes. A Summary is `Comparison.to_dict()`, except that it
# may hold figures that are not finite. Figures are one method's scores on one set.
Summary = dict[str, Any]
Figures = dict[str, Any]


class Setup(TypedDict):
    """What a comparison was run on. This is the entry "setup" of a summary."""

    n_holdout: int
    n_train: int  # The number of training rows that the probes were trained on, or zero.
    n_folds: int  # It is zero if there is a test set.
    n_classes: int | None
    class_names: list[Any] | None
    blocks: list[str]
    model: str | None
    judged: str | None  # The name of the probe scaling method that the verdict is about.
    class_prior: list[float] | None
    keep_top: bool


HEADINGS = ("method", "NLL", "vs temperature [95% CI]", "Brier", "ECE (floor)", "accuracy", "fixed/broken", "seconds")
LEGEND = (
    "NLL is the negative log-likelihood, and ECE the expected calibration error. Lower is better, as for Brier.",
    "'vs temperature' is the NLL minus that of temperature scaling, with its 95% confidence interval.",
    "'floor' is the ECE that perfect calibration would show on this many rows.",
    "'fixed/broken' counts the network's predictions that the method makes right, and that it makes wrong.",
)
_VERDICT_MEANINGS = {
    "better": "Probe scaling has a clearly lower NLL than temperature scaling",
    "worse": "Probe scaling has a clearly higher NLL than temperature scaling",
    "no clear difference": "Neither probe scaling nor temperature scaling has a clearly lower NLL than the other",
}


def as_text(summary: Summary) -> str:
    """Return a table for each scored set, followed by the notes, the verdict and the recommendation."""
    lines = []
    for name, test in summary["tests"].items():
        rows = [cells(method, figures) for method, figures in test["methods"].items()]
        lines.append(escaped(caption(summary, name)))
        lines.extend(text_table([HEADINGS, *rows], align="<>>>>>>>"))
        lines.append("")
    lines.extend([*LEGEND, ""])
    for note in summary["notes"]:
        lines.append(textwrap.fill(f"Note ({note['kind']}): {note['text']}", 110, break_on_hyphens=False))
        lines.append("")
    lines.append(verdict_text(summary))
    lines.append(f"Recommended: {summary['recommended']}. {summary['advice']}")
    return escaped("\n".join(lines), keep="\n")


def as_html(summary: Summary, template: str, **values: object) -> str:
    """Fill in one of the templates. Every value is escaped, so the names that users give cannot inject HTML."""
    loader = jinja2.PackageLoader("skprobe.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(
        HEADINGS=HEADINGS, LEGEND=LEGEND, cells=cells, caption=caption, verdict_text=verdict_text
    )
    return environment.get_template(template).render(summary=summary, **values)


def verdict_text(summary: Summary) -> str:
    """Return the verdict, and a sentence that says what it means."""
    if summary["setup"]["judged"] is None:
        meaning = "Without hidden layers, probe scaling is the same as temperature scaling"
    else:
        meaning = _VERDICT_MEANINGS[summary["verdict"]]
        if len(summary["tests"]) > 1:
            meaning += " on the first test set"
    return f"Verdict: {summary['verdict']}. {meaning}."


def caption(summary: Summary, name: str) -> str:
    """Return the line above the table of the set `name`, which says what was scored and what was fitted on."""
    setup = summary["setup"]
    test = summary["tests"][name]
    if setup["n_folds"]:
        text = f"{setup['n_folds']}-fold cross-validation on {test['n_rows']:,} hold-out rows"
        if setup["class_prior"]:
            text += ", weighted to the class prior"
    else:
        fitted_on = counted(setup["n_holdout"], "hold-out row")
        text = f"Scores on {name} ({counted(test['n_rows'])}), after fitting on {fitted_on}"
    if setup["n_train"]:
        text += f", with probes from {counted(setup['n_train'], 'training row')}"
    text += "."
    if len(summary["tests"]) > 1:
        text += f" Probe scaling against temperature scaling: {test['verdict']}."
    return text


def cells(method: str, figures: Figures) -> tuple[str, ...]:
    """Return a method's row of the table, with a text for each of HEADINGS."""
    return (
        method,
        f"{figures['nll']:.4f}",
        "" if method == "temperature" else _difference_text(figures),
        f"{figures['brier']:.4f}",
        f"{figures['ece']:.3f} ({figures['ece_floor']:.3f})",
        f"{figures['accuracy']:.4f}",
        f"{figures['changed_for_better']}/{figures['changed_for_worse']}",
        f"{figures['fit_seconds']:.2f}",
    )


def _difference_text(figures: Figures) -> str:
    low, high = figures["nll_interval"]
    interval = f"{low:+.4f}, {high:+.4f}" if math.isfinite(low) else "no interval"
    return f"{figures['nll_difference']:+.4f} [{interval}]"
