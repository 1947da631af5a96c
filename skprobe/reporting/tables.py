"""A comparison as tables, in text and in HTML."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skprobe.evaluation.comparison import Comparison
    from skprobe.scoring.contributions import Contributions

HEADINGS = ("method", "NLL", "vs temperature [95%]", "Brier", "ECE (floor)", "accuracy", "fixed/broken", "fit s")
LEGEND = (
    "floor: the ECE that perfect calibration would show on this many rows. "
    "fixed/broken: predictions changed for better and for worse."
)
_FURTHER = {"auc": "AUC", "smooth_ece": "smooth ECE", "ks": "KS error", "aurc": "AURC"}


def cells(scores: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for method, s in scores.items():
        low, high = s["nll_interval"]
        rows.append(
            (
                method,
                f"{s['nll']:.4f}",
                "" if method == "temperature" else f"{s['nll_difference']:+.4f} [{low:+.4f}, {high:+.4f}]",
                f"{s['brier']:.4f}",
                f"{s['ece']:.3f} ({s['ece_floor']:.3f})",
                f"{s['accuracy']:.4f}",
                f"{s['changed_for_better']}/{s['changed_for_worse']}",
                f"{s['fit_seconds']:.2f}",
            )
        )
    return rows


def caption(comparison: Comparison, name: str) -> str:
    setup, n_rows = comparison._setup, comparison._outcomes[name].n_rows
    probes = f", probes on {setup['n_train']:,} training rows" if setup["n_train"] else ""
    if setup["n_folds"]:
        return f"{setup['n_folds']}-fold cross-validation of {n_rows:,} hold-out rows{probes}"
    verdict = f": {comparison.verdicts[name]}" if len(comparison.verdicts) > 1 else ""
    return f"{name} ({n_rows:,} rows), fitted on {setup['n_holdout']:,} hold-out rows{probes}{verdict}"


def as_text(comparison: Comparison) -> str:
    lines = []
    for name, scores in comparison.scores.items():
        rows = [HEADINGS, *cells(scores)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append(caption(comparison, name))
        for first, *others in rows:
            lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))
        lines.append("")
    return "\n".join([*lines, LEGEND.replace(". ", ".\n"), "", f"Verdict: {comparison.verdict}. {comparison.advice}"])


def html_table(comparison: Comparison, name: str) -> str:
    return _html(caption(comparison, name), HEADINGS, cells(comparison.scores[name]))


def further_html_table(comparison: Comparison, name: str) -> str:
    rows = [(method, *(f"{s[key]:.4f}" for key in _FURTHER)) for method, s in comparison.scores[name].items()]
    return _html("Further metrics", ("method", *_FURTHER.values()), rows)


def probe_html_table(found: Contributions) -> str:
    columns = zip(found.names, found.depths, found.weights, found.contributions, found.accuracies, strict=True)
    rows = [(name, *(f"{value:.3f}" for value in values)) for name, *values in columns]
    return _html("Each probe, then the network", ("probe", "depth", "weight", "contribution", "accuracy"), rows)


def _html(title: str, headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    head = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in headings)
    body = "".join(
        f'<tr><th scope="row">{escape(first)}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in others)}</tr>'
        for first, *others in rows
    )
    top = f"<caption><span>{escape(title)}</span></caption><thead><tr>{head}</tr></thead>"
    return f"<table>{top}<tbody>{body}</tbody></table>"


def as_html(comparison: Comparison) -> str:
    tables = "".join(html_table(comparison, name) for name in comparison.scores)
    verdict = f"<p><b>Verdict: {comparison.verdict}.</b> {escape(comparison.advice)}</p>"
    return f"<div>{verdict}{tables}<p><small>{LEGEND}</small></p></div>"
