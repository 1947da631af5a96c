"""A comparison as tables, for a terminal and for a notebook.

A `summary` has the keys of `Comparison.to_dict()`, with the figures that are not finite left as they are.
"""

import textwrap
from typing import Any

import jinja2

from skprobe.common.text_table import text_table
from skprobe.messages import counted, escaped

HEADINGS = ("method", "NLL", "vs temperature [95%]", "Brier", "ECE (floor)", "accuracy", "fixed/broken", "fit s")
LEGEND = (
    "floor: the ECE that perfect calibration would show on this many rows.",
    "fixed/broken: predictions changed for better and for worse.",
)


def as_text(summary: dict[str, Any]) -> str:
    lines = []
    for name, test in summary["tests"].items():
        rows = [HEADINGS, *(cells(method, scores) for method, scores in test["methods"].items())]
        lines += [escaped(caption(summary, name)), *text_table(rows, align="<>>>>>>>"), ""]
    lines += [*LEGEND, ""]
    for note in summary["notes"]:
        lines += [textwrap.fill(f"Note, {note['kind']}: {note['text']}", 110, break_on_hyphens=False), ""]
    lines.append(f"Verdict: {summary['verdict']}, for probe scaling against temperature scaling.")
    lines.append(f"Recommended: {summary['recommended']}. {summary['advice']}")
    return escaped("\n".join(lines), keep="\n")


def as_html(summary: dict[str, Any], template: str, **values: Any) -> str:
    """Fill one of the templates. Every value is escaped, so the names that users give stay text."""
    loader = jinja2.PackageLoader("skprobe.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(HEADINGS=HEADINGS, LEGEND=LEGEND, cells=cells, caption=caption)
    return environment.get_template(template).render(summary=summary, **values)


def caption(summary: dict[str, Any], name: str) -> str:
    setup = summary["setup"]
    test = summary["tests"][name]
    probes = f", probes on {setup['n_train']:,} training rows" if setup["n_train"] else ""
    if setup["n_folds"]:
        weighted = ", weighted to the class prior" if setup["class_prior"] else ""
        return f"{setup['n_folds']}-fold cross-validation of {test['n_rows']:,} hold-out rows{weighted}{probes}"
    verdict = f": {test['verdict']}" if len(summary["tests"]) > 1 else ""
    fitted_on = counted(setup["n_holdout"], "hold-out row")
    return f"{name} ({counted(test['n_rows'])}), fitted on {fitted_on}{probes}{verdict}"


def cells(method: str, scores: dict[str, Any]) -> tuple[str, ...]:
    """A method's row, under HEADINGS."""
    low, high = scores["nll_interval"]
    return (
        method,
        f"{scores['nll']:.4f}",
        "" if method == "temperature" else f"{scores['nll_difference']:+.4f} [{low:+.4f}, {high:+.4f}]",
        f"{scores['brier']:.4f}",
        f"{scores['ece']:.3f} ({scores['ece_floor']:.3f})",
        f"{scores['accuracy']:.4f}",
        f"{scores['changed_for_better']}/{scores['changed_for_worse']}",
        f"{scores['fit_seconds']:.2f}",
    )
