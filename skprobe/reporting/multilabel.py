"""Show a comparison of many labels a row as text for a terminal, or as HTML for a notebook and the report."""

import math

from skprobe import __version__
from skprobe.calibrators.catalogue import traits_of
from skprobe.common.text_table import text_table
from skprobe.messages import escaped
from skprobe.reporting import tables
from skprobe.reporting.lead import Summary

_MAX_PRINTED_LABELS = 30  # A terminal and a notebook list this many labels. The report and the JSON have them all.
_MEANINGS = {
    "uncalibrated": "is the network as it is",
    "temperature": "divides all logits by one number",
    "pooled": "fits a sigmoid to each label, and shrinks them all towards a shared one",
    "platt": "fits a sigmoid to each label on its own",
    "isotonic": "fits an increasing curve to each label on its own",
    "probe": "adds linear classifiers on the hidden layers to 'pooled'",
    "memory": "adds to 'probe' a vote of the most similar labelled rows",
}


def as_text(summary: Summary) -> str:
    """Return the recommendation and the notes, followed by a table for each scored set and the table by label."""
    lines = [tables.wrapped(f"Recommended: {summary['recommended']}. {summary['advice']}"), tables.NLL_MEANING, ""]
    for note in summary["notes"]:
        lines.extend([tables.wrapped(f"Note ({note['kind']}): {note['text']}"), ""])
    for name in summary["tests"]:
        rows = score_table(summary, name)
        for row in rows[1:]:
            if row[0] == summary["recommended"]:
                row[0] += f" {tables.MARK}"
        lines.extend([escaped(tables.caption(summary, name)), *_aligned(rows), ""])
    lines.append(f"{tables.MARK} marks the recommended method.")
    lines.extend(tables.wrapped(text) for text in _explanations(summary))
    lines.extend(["", tables.wrapped(label_caption(summary, _MAX_PRINTED_LABELS))])
    lines.extend(_aligned(label_table(summary, _MAX_PRINTED_LABELS)))
    return "\n".join(lines)


def as_html(summary: Summary, template: str, **values: object) -> str:
    """Return one of the templates for many labels, filled in with the summary and these values."""
    return tables.as_html(
        summary,
        template,
        version=__version__,
        max_printed_labels=_MAX_PRINTED_LABELS,
        recommended_title=traits_of(summary["recommended"], "multilabel").title,
        score_table=score_table,
        label_table=label_table,
        label_caption=label_caption,
        explanations=_explanations(summary),
        **values,
    )


def score_table(summary: Summary, name: str) -> list[list[str]]:
    """Return the headings of the table of the set `name`, followed by a row of cells for each method."""
    baseline = summary["setup"]["baseline"]
    top_ece = f"top-{summary['setup']['n_top']} ECE (floor)"
    rows = [["method", "NLL", f"vs {baseline} [95% CI]", "Brier", "mAP", top_ece, "seconds"]]
    for method, figures in summary["tests"][name]["methods"].items():
        difference = "" if method == baseline else tables.difference_text(figures)
        precision = _number(figures["mean_average_precision"], ".4f")
        ece = f"{_number(figures['ece'], '.3f')} ({_number(figures['ece_floor'], '.3f')})"
        scores = [f"{figures['nll']:.4f}", difference, f"{figures['brier']:.4f}", precision, ece]
        rows.append([method, *scores, f"{figures['fit_seconds']:.2f}"])
    return rows


def label_table(summary: Summary, most: int | None = None) -> list[list[str]]:
    """Return the headings of the table by label, followed by the cells of up to `most` labels, the commonest first."""
    recommended = summary["recommended"]
    compared = [method for method in _first_methods(summary) if method in ("uncalibrated", "platt", recommended)]
    headings = ["label", "known", "positive", "share", "mean probability", "AP"]
    rows = [[*headings, *(f"NLL {method}" for method in compared)]]
    for label in sorted(summary["by_label"], key=lambda label: -label["n_positive"])[:most]:
        figures = label["methods"][recommended]
        share = label["n_positive"] / label["n_known"] if label["n_known"] else math.nan
        counts = [f"{label['n_known']:,}", f"{label['n_positive']:,}", _number(share, ".2%")]
        own = [_number(figures["mean_probability"], ".2%"), _number(figures["average_precision"], ".3f")]
        losses = [_number(label["methods"][method]["nll"], ".4f") for method in compared]
        rows.append([str(label["name"]), *counts, *own, *losses])
    return rows


def label_caption(summary: Summary, most: int | None = None) -> str:
    """Return the sentences above the table by label."""
    n_labels = len(summary["by_label"])
    text = f"By label, on the {next(iter(summary['tests']))} rows, with the commonest first."
    if most is not None and n_labels > most:
        text += f" These are {most} of {n_labels:,} labels, and the report and the JSON have them all."
    return (
        f"{text} The mean probability and the average precision (AP) are those of {summary['recommended']!r}. A label "
        "with few positives has very noisy figures."
    )


def meanings(summary: Summary) -> str:
    """Return a sentence on what each built-in method of the comparison does."""
    built_in = [method for method in _first_methods(summary) if method in _MEANINGS]
    return " ".join(f"{method!r} {_MEANINGS[method]}." for method in built_in)


def legend(summary: Summary) -> list[str]:
    """Return the sentences that explain the columns of the table of scores."""
    n_top = summary["setup"]["n_top"]
    top_labels = "most probable label" if n_top == 1 else f"{n_top} most probable labels"
    return [
        "NLL and Brier, the squared error of the probabilities, are means over all known labels. Lower is better.",
        "'vs platt' is the NLL minus that of Platt scaling for each label, with its 95% confidence interval over rows.",
        "mAP is the mean over labels of the average precision, which measures only the ranking. Higher is better.",
        f"ECE is the mean gap between the probability and the share that is present, over each row's {top_labels}. "
        "Over all labels it would mostly measure the easy zeros. 'floor' is what perfect calibration would show.",
    ]


def verdict_text(summary: Summary) -> str:
    """Return the verdict, and a sentence that says what it means."""
    if summary["setup"]["judged"] is None:
        return f"Verdict: {summary['verdict']}. Without hidden layers, there are no probes to judge."
    return tables.verdict_text(summary)


def _explanations(summary: Summary) -> list[str]:
    """Return the paragraphs that follow the tables of scores."""
    return [meanings(summary), *legend(summary), verdict_text(summary)]


def _first_methods(summary: Summary) -> list[str]:
    """Return the names of the methods that were scored on the first set."""
    return list(next(iter(summary["tests"].values()))["methods"])


def _aligned(rows: list[list[str]]) -> list[str]:
    """Return the lines of a table whose first column is aligned on the left, and all others on the right."""
    return list(text_table(rows, align="<".ljust(len(rows[0]), ">")))


def _number(value: float, specification: str) -> str:
    """Return a number in this format, or "-" for NaN."""
    return "-" if math.isnan(value) else format(value, specification)
