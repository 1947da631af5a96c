"""What a comparison leads with: a few sentences on what changes in practice, and the bars that picture them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from skprobe.calibrators.catalogue import both_sets_methods, traits_of
from skprobe.messages import counted, listing
from skprobe.rows.traits import RowTraits, row_traits

# These are JSON objects, which docs/report.md describes. A Summary is `Comparison.to_dict()`, except that it may
# hold figures that are not finite. A Practice is one set's entry of its "in_practice".
Summary = dict[str, Any]
Practice = dict[str, Any]
Estimate = dict[str, Any]
Reliability = dict[str, float]

# A mean gap between confidence and accuracy of two points changes few decisions. If chance alone can give five, the
# rows cannot show that the confidence is right.
_SMALL_GAP = 0.02
_UNTESTABLE_GAP = 0.05
_NOTES_THAT_VOID_FIGURES = ("seen by network", "near copies", "class subset", "few of a kind", "reversed labels")
_METHOD_MEANINGS = {
    "uncalibrated": "leaves the model's probabilities as they are",
    "temperature": "makes all predictions more or less confident by one factor, and is the usual, simplest method",
    "platt": "rescales and shifts the model's scores, so it can also correct probabilities that are all too high",
    "isotonic": "maps the model's probabilities to observed frequencies, by a rising curve of steps",
    "spline": "maps the model's probabilities to observed frequencies, by a smooth curve",
    "matrix": "computes each class's score anew, as a weighted sum of the model's scores for all classes",
    "last layer": "trains a new output layer on the model's last hidden layer, and uses it in place of the model's own",
    "probe": "combines the model's scores with those of probes, which are small classifiers on its hidden layers",
    "memory": (
        "combines the model's scores with those of probes, which are small classifiers on its hidden layers, and with "
        "a vote of the most similar labelled rows, which it remembers"
    ),
}
_METHOD_MEANINGS |= {
    name: f"{_METHOD_MEANINGS[name.removesuffix(' both')]}. It learns from the training and hold-out rows together"
    for name in both_sets_methods("classes")
}


class FieldFigure(NamedTuple):
    """The words for a figure that a task's own field reports."""

    name: str
    meaning: str


_FIELD_FIGURES = {
    "auroc": FieldFigure("AUROC", "the chance that a right response gets a higher probability than a wrong one"),
    "entity_f1": FieldFigure("entity F1", "the F1 score of entities, where both the type and the words must be right"),
    "mean_iou": FieldFigure("mean IoU", "the mean over classes of intersection over union, on the sampled pixels"),
}


class Finding(NamedTuple):
    """One of the things that a comparison leads with."""

    topic: str
    sentence: str


class MethodBar(NamedTuple):
    """One method's bar. `length` and `span` are shares of the panel's width."""

    method: str
    text: str
    length: float
    span: tuple[float, float] | None  # The range that chance accounts for.


class Panel(NamedTuple):
    """One of the parts of the picture."""

    title: str
    subtitle: str
    bars: list[MethodBar]


def traits_in(summary: Summary) -> RowTraits:
    """Return the traits of the rows that were compared."""
    return row_traits(summary["setup"]["task"])


def field_figure(summary: Summary) -> FieldFigure | None:
    """Return the words for the figure that the task's field reports, if the comparison has one."""
    return _FIELD_FIGURES.get(summary["setup"]["figure"])


def findings(summary: Summary) -> list[Finding]:
    """Return sentences on accuracy, the field's own figure, the rows that need no review and the confidence.

    They are about the first set.
    """
    practice = next(iter(summary["in_practice"].values()))
    test = next(iter(summary["tests"].values()))
    method = summary["recommended"]
    traits = traits_in(summary)
    found = [Finding("Accuracy", _accuracy_sentence(practice, method, test["n_rows"], test["n_unknown"], traits))]
    figure = field_figure(summary)
    if figure is not None:
        found.append(Finding(_capitalised(figure.name), _figure_sentence(practice, method, figure)))
    if traits.can_bound_errors:
        found.append(Finding("Without review", _review_sentence(practice, method, traits.rows)))
    found.append(Finding("Confidence", _confidence_sentence(practice, method, traits)))
    return found


def panels(summary: Summary, name: str) -> list[Panel]:
    """Return the picture of the findings on one set. No method changes the accuracy of responses, so it is left out."""
    practice = summary["in_practice"][name]
    methods = {method: on_all_rows(figures) for method, figures in practice["methods"].items()}
    limits = [figures["confidence"][key] for figures in methods.values() for key in ("gap", "gap_by_chance")]
    gap_scale = max(2 * _UNTESTABLE_GAP, *filter(math.isfinite, limits))
    traits = traits_in(summary)
    figure = field_figure(summary)
    shown = []
    if traits.predicts_class:
        bars = [_share_bar(method, figures["accuracy"], 1) for method, figures in methods.items()]
        shown.append(Panel("Accuracy", "higher is better", bars))
    if figure is not None:
        bars = [_figure_bar(method, figures["figure"]) for method, figures in methods.items()]
        shown.append(Panel(_capitalised(figure.name), "higher is better", bars))
    if traits.can_bound_errors:
        bars = [_share_bar(method, figures["without_review"], 0) for method, figures in methods.items()]
        shown.append(Panel("Without review", f"at most {_bound_text(practice)} of them wrong", bars))
    bars = [_gap_bar(method, figures["confidence"], gap_scale) for method, figures in methods.items()]
    return [*shown, Panel("Confidence is off by", "lower is better", bars)]


def on_all_rows(figures: dict[str, Any]) -> dict[str, Any]:
    """Return one method's figures in practice, with an accuracy and a confidence that count any rows of no class."""
    return figures | (figures["all_rows"] or {})


def methods_text(summary: Summary) -> str:
    """Say what the recommended method does, and the one that stands beside it."""
    return meanings(next(iter(summary["in_practice"].values()))["methods"])


def meanings(methods: Iterable[str]) -> str:
    """Return a sentence on what each of some methods does. A method of the user's own gets none."""
    built_in = [method for method in methods if method in _METHOD_MEANINGS]
    return " ".join(f"The method {method!r} {_METHOD_MEANINGS[method]}." for method in built_in)


def caution(summary: Summary) -> str | None:
    """Return a warning to put above the figures, if a note says that they may not hold on new rows."""
    kinds = dict.fromkeys(note["kind"] for note in summary["notes"] if note["kind"] in _NOTES_THAT_VOID_FIGURES)
    if not kinds:
        return None
    return f"These figures may not hold on new rows. Before you rely on them, read the note on {listing(kinds)}."


def unknown_text(summary: Summary) -> str | None:
    """Return a sentence that counts the rows of no class, if there are any."""
    counts = {"the hold-out set": summary["setup"]["n_unknown"]}
    if not summary["setup"]["n_folds"]:
        counts |= {f"the test set {name!r}": test["n_unknown"] for name, test in summary["tests"].items()}
    if not any(counts.values()):
        return None
    listed = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
    return (
        f"Rows of no class: {listed}. No method is fitted on them. They are also left out of the NLL, which decides "
        "the recommendation, and of the other detailed scores."
    )


def positive_text(summary: Summary) -> str | None:
    """Return a few sentences on the recall, precision and reliability of the positive class, if there are two."""
    positive = summary["setup"]["positive"]
    if positive is None:
        return None
    practice = next(iter(summary["in_practice"].values()))
    figures = practice["methods"][summary["recommended"]]["positive"]
    name = listing([positive["name"]])
    if math.isnan(figures["recall"]["value"]):
        return f"No scored row is of the class {name}, so its recall cannot be measured."
    rows = traits_in(summary).rows
    found = f"Of the {rows} of class {name}, {share_text(figures['recall'])} are found (recall)"
    beside = practice["beside"]
    if beside is not None and practice["methods"][beside]["positive"]["recall"]["value"] != figures["recall"]["value"]:
        found += (
            f", against {percent(practice['methods'][beside]['positive']['recall']['value'])} {with_method(beside)}"
        )
    right = f"Of the {rows} predicted as {name}, {share_text(figures['precision'])} are right (precision)"
    if math.isnan(figures["precision"]["value"]):
        right = f"No row is predicted as {name}, so there is no precision"
    reliability = figures["reliability"]
    scope = (
        "These figures leave out the rows of no class. " if next(iter(summary["tests"].values()))["n_unknown"] else ""
    )
    return (
        f"{scope}{found}. {right}. The class is {percent(reliability['frequency'], 1)} of the {rows}, and its "
        f"probability, which averages {percent(reliability['probability'], 1)}, {_trust(reliability)}."
    )


def share_text(estimate: Estimate, decimals: int = 0) -> str:
    """Write a share, with its interval if it has one.

    >>> share_text({"value": 0.5, "interval": [0.4, 0.6]})
    '50% (40% to 60%)'
    """
    text = percent(estimate["value"], decimals)
    low, high = estimate["interval"]
    if not math.isfinite(low):
        return text
    return f"{text} ({percent(low, decimals)} to {percent(high, decimals)})"


def percent(share: float, decimals: int = 0) -> str:
    """Write a share as a percentage, which is never rounded to all or nothing.

    >>> percent(0.998), percent(1.0), percent(0.0004, 1), percent(math.nan)
    ('over 99%', '100%', 'under 0.1%', 'not measured')
    """
    if math.isnan(share):
        return "not measured"
    step = 10.0 ** -(decimals + 2)
    if 1e-9 < share <= step / 2:
        return f"under {step:.{decimals}%}"
    if 1e-9 < 1 - share <= step / 2:
        return f"over {1 - step:.{decimals}%}"
    return f"{share:.{decimals}%}"


def figure_text(value: float) -> str:
    """Write a figure such as AUROC, which the rows may not define."""
    return "undefined" if math.isnan(value) else f"{value:.3f}"


def points(share: float) -> str:
    """Write a difference between two shares in percentage points."""
    return f"{100 * share:.1f} points"


def with_method(method: str) -> str:
    """Return the words that attribute a figure to a method, as in "with temperature scaling"."""
    return "with no calibration" if method == "uncalibrated" else f"with {traits_of(method).title}"


def _bound_text(practice: Practice) -> str:
    return f"{100 * practice['max_error']:g}%"


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _figure_sentence(practice: Practice, method: str, figure: FieldFigure) -> str:
    estimate = practice["methods"][method]["figure"]
    if math.isnan(estimate["value"]):
        return f"These labels leave it undefined. It is {figure.meaning}."
    text = figure_text(estimate["value"])
    low, high = estimate["interval"]
    if math.isfinite(low):
        text += f" ({figure_text(low)} to {figure_text(high)})"
    beside = practice["beside"]
    if beside is not None:
        other = practice["methods"][beside]["figure"]["value"]
        if figure_text(other) == figure_text(estimate["value"]):
            text += f", the same as {with_method(beside)}"
        else:
            text += f", against {figure_text(other)} {with_method(beside)}{_judgement(practice['figure_change'])}"
    return f"It is {text}. This is {figure.meaning}."


def _accuracy_sentence(practice: Practice, method: str, n_known: int, n_unknown: int, traits: RowTraits) -> str:
    accuracy = percent(on_all_rows(practice["methods"][method])["accuracy"]["value"], 1).capitalize()
    if not traits.predicts_class:
        return f"{accuracy} of the {traits.rows} are right. Calibration does not change them."
    against = _other_accuracy(practice)
    if not n_unknown:
        subject = "predictions" if traits.input is None else f"predictions for {traits.rows}"
        return f"{accuracy} of the {subject} are right{against}."
    on_known = percent(practice["methods"][method]["accuracy"]["value"], 1)
    return (
        f"{accuracy} of all {n_known + n_unknown:,} predictions are right{against}. That counts as wrong the "
        f"{counted(n_unknown)} whose true answer is none of the model's classes. Of the other {n_known:,}, "
        f"{on_known} are right."
    )


def _other_accuracy(practice: Practice) -> str:
    """Return the end of a sentence, which compares the accuracy with the other method's, if there is one."""
    beside = practice["beside"]
    if beside is None:
        return ""
    change = practice["accuracy_change"]
    if abs(change["value"]) < 1e-12:
        return f", the same as {with_method(beside)}"
    other = percent(on_all_rows(practice["methods"][beside])["accuracy"]["value"], 1)
    return f", against {other} {with_method(beside)}{_judgement(change)}"


def _review_sentence(practice: Practice, method: str, rows: str) -> str:
    share = practice["methods"][method]["without_review"]
    bound = _bound_text(practice)
    if math.isnan(share["value"]):
        return "This comparison did not measure how many rows can go without review."
    if not any(figures["without_review"]["value"] for figures in practice["methods"].values()):
        return (
            f"No {rows} can go without review yet, because these labelled {rows} are too few, or have too many "
            f"confident errors, to guarantee at most {bound} wrong."
        )
    start = f"If at most {bound} of them may be wrong, {percent(share['value'])} of the {rows} can go without review"
    low, high = share["interval"]
    if math.isfinite(low) and percent(low) != percent(high):
        sample = f"{practice['n_policy_rows']:,} {rows}"
        start += f" ({percent(low)} to {percent(high)}, depending on which {sample} are labelled)"
    beside = practice["beside"]
    if beside is None:
        return f"{start}."
    other = percent(practice["methods"][beside]["without_review"]["value"])
    if other == percent(share["value"]):
        return f"{start}, the same as {with_method(beside)}."
    return f"{start}, against {other} {with_method(beside)}{_judgement(practice['without_review_change'])}."


def _confidence_sentence(practice: Practice, method: str, traits: RowTraits) -> str:
    beside = practice["beside"]
    aside = ""
    if beside is not None:
        gap = on_all_rows(practice["methods"][beside])["confidence"]["gap"]
        aside = f" ({100 * gap:.1f} {with_method(beside)})"
    figures = practice["methods"][method]
    event = "given to the predicted class" if traits.predicts_class else f"that a {traits.row} is right"
    claim = f"probability {event} {_trust(on_all_rows(figures)['confidence'], aside)}"
    if figures["all_rows"] is None:
        return f"The {claim}."
    return f"Over all rows, the {claim}. On only the rows that have a class, it {_trust(figures['confidence'])}."


def _trust(figures: Reliability, aside: str = "") -> str:
    """Return the end of a sentence, which says whether a probability can be believed. `aside` follows its gap."""
    gap = figures["gap"]
    by_chance = figures["gap_by_chance"]
    measured = f"is off by {points(gap)} on average{aside}"
    if math.isnan(by_chance):
        return f"{measured}, but there are too few independent rows to tell whether it can be believed"
    chance = f"chance alone can give {100 * by_chance:.1f}"
    if gap <= by_chance and by_chance > _UNTESTABLE_GAP:
        return f"{measured}, but on so few rows {chance}, so it is too early to believe it"
    if gap <= by_chance:
        return f"can be believed: it {measured}, where {chance}"
    excess = figures["probability"] - figures["frequency"]
    # Two points are a lot for an event that happens to one row in fifty.
    if gap <= min(_SMALL_GAP, figures["frequency"] / 5):
        judgement = "is nearly right"
    elif abs(excess) <= gap / 2:
        judgement = "is only a rough guide"
    else:
        judgement = "is too high" if excess > 0 else "is too low"
    return f"{judgement}: it {measured}, where {chance}"


def _judgement(change: Estimate) -> str:
    """Return the end of a sentence, which says whether a difference between two methods is more than noise."""
    low, high = change["interval"]
    if low > 0:
        return ", which is a clear gain"
    if high < 0:
        return ", which is a clear loss"
    return ", a difference that may be chance"


def _share_bar(method: str, estimate: Estimate, decimals: int) -> MethodBar:
    value = estimate["value"]
    low, high = estimate["interval"]
    span = (low, high) if math.isfinite(low) else None
    return MethodBar(method, percent(value, decimals), 0.0 if math.isnan(value) else value, span)


def _figure_bar(method: str, estimate: Estimate) -> MethodBar:
    return _share_bar(method, estimate, 0)._replace(text=figure_text(estimate["value"]))


def _gap_bar(method: str, figures: Reliability, scale: float) -> MethodBar:
    by_chance = figures["gap_by_chance"]
    span = (0.0, by_chance / scale) if math.isfinite(by_chance) else None
    return MethodBar(method, points(figures["gap"]), figures["gap"] / scale, span)
