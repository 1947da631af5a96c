"""Show a comparison as text for a terminal, or as HTML for a notebook and the report."""

import math
import textwrap
from typing import Any, TypedDict

import jinja2

from skprobe.calibrators.catalogue import traits_of
from skprobe.common.text_table import text_table
from skprobe.messages import counted, escaped
from skprobe.reporting import lead
from skprobe.reporting.lead import Summary
from skprobe.tasks import Task

Figures = dict[str, Any]  # One method's scores on one set, which docs/report.md describes.


class PositiveClass(TypedDict):
    """The one of two classes that recall and precision are about."""

    name: object
    column: int


class Setup(TypedDict):
    """What a comparison was run on. This is the entry "setup" of a summary."""

    task: Task
    baseline: str  # The name of the method that every other is measured against.
    figure: str | None  # The key, among a method's scores, of the figure that the task's field reports.
    group: str  # What one group of the hold-out set is: "text", "image" or just "group".
    n_holdout: int
    n_unknown: int  # The hold-out rows of no class, which n_holdout does not count.
    positive: PositiveClass | None  # It is None unless there are two classes.
    n_train: int  # The number of training rows that the probes were trained on, or zero.
    n_folds: int  # It is zero if there is a test set.
    n_classes: int | None
    class_names: list[Any] | None
    blocks: list[str]
    model: str | None
    judged: str | None  # The name of the probe scaling method that the verdict is about.
    class_prior: list[float] | None
    keep_top: bool


MARK = "*"  # In a terminal, this follows the name of the recommended method.
NLL_MEANING = "NLL is the negative log-likelihood, or log loss: the lower it is, the better the probabilities."
_WIDTH = 110
_VERDICT_MEANINGS = {
    "better": "Probe scaling has a clearly lower NLL than {baseline}",
    "worse": "Probe scaling has a clearly higher NLL than {baseline}",
    "no clear difference": "Neither probe scaling nor {baseline} has a clearly lower NLL than the other",
}


def as_text(summary: Summary) -> str:
    """Return the recommendation, what changes in practice and the notes, followed by a table for each scored set."""
    lines = [escaped(f"Recommended: {summary['recommended']}. {summary['advice']}")]
    lines.extend([wrapped(lead.methods_text(summary)), NLL_MEANING, ""])
    caution = lead.caution(summary)
    if caution is not None:
        lines.append(wrapped(caution))
    if len(summary["tests"]) > 1:
        lines.append(wrapped(f"On {next(iter(summary['tests']))}:"))
    for topic, sentence in lead.findings(summary):
        lines.append(wrapped(f"{topic}: {sentence}", indent="  "))
    positive = lead.positive_text(summary)
    if positive is not None:
        lines.append(wrapped(f"Positive class: {positive}", indent="  "))
    lines.append("")
    notes = [f"Note ({note['kind']}): {note['text']}" for note in summary["notes"]]
    for paragraph in filter(None, [lead.unknown_text(summary), *notes]):
        lines.extend([wrapped(paragraph), ""])

    for name in summary["tests"]:
        headings, *rows = main_table(summary, name)
        for row in rows:
            if row[0] == summary["recommended"]:
                row[0] += f" {MARK}"
        lines.append(escaped(caption(summary, name)))
        lines.extend(text_table([headings, *rows], align="<".ljust(len(headings), ">")))
        lines.append("")
    lines.extend([f"{MARK} marks the recommended method.", *legend(summary), verdict_text(summary)])
    return "\n".join(lines)


def wrapped(text: str, indent: str = "") -> str:
    """Return a paragraph for a terminal, with its control characters spelled out."""
    return textwrap.fill(escaped(text), _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def as_html(summary: Summary, template: str, **values: object) -> str:
    """Fill in one of the templates. Every value is escaped, so the names that users give cannot inject HTML."""
    loader = jinja2.PackageLoader("skprobe.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(
        summary=summary,
        traits=lead.traits_in(summary),
        NLL_MEANING=NLL_MEANING,
        lead=lead,
        table_cells=main_table,
        legend_lines=legend,
        caption=caption,
        verdict_text=verdict_text,
        traits_of=traits_of,
        isfinite=math.isfinite,
    )
    return environment.get_template(template).render(**values)


def verdict_text(summary: Summary) -> str:
    """Return the verdict, and a sentence that says what it means."""
    if summary["setup"]["judged"] is None:
        meaning = f"Without hidden layers, probe scaling is the same as {baseline_title(summary)}"
    else:
        meaning = _VERDICT_MEANINGS[summary["verdict"]].format(baseline=baseline_title(summary))
        if len(summary["tests"]) > 1:
            meaning += " on the first test set"
    return f"Verdict: {summary['verdict']}. {meaning}."


def caption(summary: Summary, name: str) -> str:
    """Return the line above the table of the set `name`, which says what was scored and what was fitted on."""
    setup = summary["setup"]
    test = summary["tests"][name]
    traits = lead.traits_in(summary)
    inputs = "" if traits.input is None else f" of {counted(test['n_inputs'], traits.input)}"
    if setup["n_folds"]:
        text = f"{setup['n_folds']}-fold cross-validation on {test['n_rows']:,} hold-out {traits.rows}{inputs}"
        if setup["class_prior"]:
            text += ", weighted to the class prior"
    else:
        fitted_on = counted(setup["n_holdout"], f"hold-out {traits.row}")
        text = f"Scores on {name} ({counted(test['n_rows'], traits.row)}{inputs}), after fitting on {fitted_on}"
    if setup["n_train"]:
        text += f", with probes from {counted(setup['n_train'], f'training {traits.row}')}"
        if any(traits_of(method, setup["task"]).uses_both_sets for method in test["methods"]):
            text += f". Methods named 'both' also learn from the hold-out {traits.rows} of each fit"
    text += "."
    if test["n_unknown"]:
        text += f" This leaves out {counted(test['n_unknown'])} of no class."
    if len(summary["tests"]) > 1 and setup["judged"] is not None:
        text += f" Probe scaling against {baseline_title(summary)}: {test['verdict']}."
    return text


def cells(summary: Summary, method: str, figures: Figures) -> dict[str, str]:
    """Return a method's row of the table, with the text of each cell under its column's heading."""
    baseline = summary["setup"]["baseline"]
    row = {
        "method": method,
        "NLL": f"{figures['nll']:.4f}",
        f"vs {baseline} [95% CI]": "" if method == baseline else difference_text(figures),
        "Brier": f"{figures['brier']:.4f}",
        "ECE (floor)": f"{figures['ece']:.3f} ({figures['ece_floor']:.3f})",
    }
    if lead.traits_in(summary).predicts_class:
        row["accuracy"] = f"{figures['accuracy']:.4f}"
        row["fixed/broken"] = f"{figures['changed_for_better']}/{figures['changed_for_worse']}"
    figure = lead.field_figure(summary)
    if figure is not None:
        row[figure.name] = lead.figure_text(figures[summary["setup"]["figure"]])
    row["seconds"] = f"{figures['fit_seconds']:.2f}"
    return row


def main_table(summary: Summary, name: str) -> list[list[str]]:
    """Return the headings of the table of the set `name`, followed by a row of cells for each method."""
    rows = [cells(summary, method, figures) for method, figures in summary["tests"][name]["methods"].items()]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def legend(summary: Summary) -> list[str]:
    """Return the lines that explain the columns of the table."""
    traits = lead.traits_in(summary)
    lines = [
        f"'vs {traits.baseline}' is the NLL minus that of {baseline_title(summary)}, with its 95% confidence interval.",
        "Brier is the squared error of the probabilities, and ECE the mean gap between confidence and accuracy.",
        f"Lower is better for both. 'floor' is the ECE that perfect calibration would show on this many {traits.rows}.",
    ]
    if traits.predicts_class:
        lines.append(
            "'fixed/broken' counts the network's predictions that the method makes right, and that it makes wrong."
        )
    if traits.input is not None:
        lines.append(
            f"Intervals are over whole {summary['setup']['group']}s. 'floor' takes the {traits.rows} to be "
            "independent, so it is too low."
        )
    return lines


def baseline_title(summary: Summary) -> str:
    """Return what a sentence calls the method that every other is measured against."""
    return traits_of(summary["setup"]["baseline"], summary["setup"]["task"]).title


def difference_text(figures: Figures) -> str:
    """Return a method's NLL minus the baseline's, with its interval."""
    low, high = figures["nll_interval"]
    interval = f"{low:+.4f}, {high:+.4f}" if math.isfinite(low) else "no interval"
    return f"{figures['nll_difference']:+.4f} [{interval}]"
