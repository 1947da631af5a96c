"""What a comparison leads with: three sentences on what changes in practice, and the bars that picture them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from skprobe.calibrators.catalogue import traits_of
from skprobe.messages import counted, listing

# These are JSON objects, which docs/evaluation.md describes. A Summary is `Comparison.to_dict()`, except that it may
# hold figures that are not finite. A Practice is one set's entry of its "in_practice".
Summary = dict[str, Any]
Practice = dict[str, Any]
Estimate = dict[str, Any]
Reliability = dict[str, float]

# A mean gap between confidence and accuracy of two points changes few decisions. If chance alone can give five, the
# rows cannot show that the confidence is right.
_SMALL_GAP = 0.02
_UNTESTABLE_GAP = 0.05
_NOTES_THAT_VOID_FIGURES = ("seen by network", "near copies", "class subset")
_METHOD_MEANINGS = {
    "uncalibrated": "leaves the model's probabilities as they are",
    "temperature": "makes all predictions more or less confident by one factor, and is the usual, simplest method",
    "platt": "rescales and shifts the model's scores, so it can also correct a bias towards a class",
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


class Finding(NamedTuple):
    """One of the three things that a comparison leads with."""

    topic: str
    sentence: str


class MethodBar(NamedTuple):
    """One method's bar. `length` and `span` are shares of the panel's width."""

    method: str
    text: str
    length: float
    span: tuple[float, float] | None  # The range that chance accounts for.


class Panel(NamedTuple):
    """One of the three parts of the picture."""

    title: str
    subtitle: str
    bars: list[MethodBar]


def findings(summary: Summary) -> list[Finding]:
    """Return a sentence each on accuracy, on the rows that need no review and on the confidence, for the first set."""
    practice = next(iter(summary["in_practice"].values()))
    test = next(iter(summary["tests"].values()))
    method = summary["recommended"]
    return [
        Finding("Accuracy", _accuracy_sentence(practice, method, test["n_rows"], test["n_unknown"])),
        Finding("Without review", _review_sentence(practice, method)),
        Finding("Confidence", _confidence_sentence(practice, method)),
    ]


def panels(summary: Summary) -> list[Panel]:
    """Return the picture of the three findings."""
    practice = next(iter(summary["in_practice"].values()))
    methods = {method: on_all_rows(figures) for method, figures in practice["methods"].items()}
    limits = [figures["confidence"][key] for figures in methods.values() for key in ("gap", "gap_by_chance")]
    gap_scale = max(2 * _UNTESTABLE_GAP, *filter(math.isfinite, limits))
    return [
        Panel(
            "Accuracy",
            "higher is better",
            [_share_bar(method, figures["accuracy"], 1) for method, figures in methods.items()],
        ),
        Panel(
            "Without review",
            f"at most {_bound_text(practice)} of them wrong",
            [_share_bar(method, figures["without_review"], 0) for method, figures in methods.items()],
        ),
        Panel(
            "Confidence is off by",
            "lower is better",
            [_gap_bar(method, figures["confidence"], gap_scale) for method, figures in methods.items()],
        ),
    ]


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
    found = f"Of the rows of class {name}, {share_text(figures['recall'])} are found (recall)"
    beside = practice["beside"]
    if beside is not None and practice["methods"][beside]["positive"]["recall"]["value"] != figures["recall"]["value"]:
        found += (
            f", against {percent(practice['methods'][beside]['positive']['recall']['value'])} {with_method(beside)}"
        )
    right = f"Of the rows predicted as {name}, {share_text(figures['precision'])} are right (precision)"
    if math.isnan(figures["precision"]["value"]):
        right = f"No row is predicted as {name}, so there is no precision"
    reliability = figures["reliability"]
    scope = (
        "These figures leave out the rows of no class. " if next(iter(summary["tests"].values()))["n_unknown"] else ""
    )
    return (
        f"{scope}{found}. {right}. The class is {percent(reliability['frequency'], 1)} of the rows, and its "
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


def points(share: float) -> str:
    """Write a difference between two shares in percentage points."""
    return f"{100 * share:.1f} points"


def with_method(method: str) -> str:
    """Return the words that attribute a figure to a method, as in "with temperature scaling"."""
    return "with no calibration" if method == "uncalibrated" else f"with {traits_of(method).title}"


def _bound_text(practice: Practice) -> str:
    return f"{100 * practice['max_error']:g}%"


def _accuracy_sentence(practice: Practice, method: str, n_known: int, n_unknown: int) -> str:
    accuracy = percent(on_all_rows(practice["methods"][method])["accuracy"]["value"], 1).capitalize()
    against = _other_accuracy(practice)
    if not n_unknown:
        return f"{accuracy} of the predictions are right{against}."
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


def _review_sentence(practice: Practice, method: str) -> str:
    share = practice["methods"][method]["without_review"]
    bound = _bound_text(practice)
    if math.isnan(share["value"]):
        return "This comparison did not measure how many rows can go without review."
    if not any(figures["without_review"]["value"] for figures in practice["methods"].values()):
        return (
            "No rows can go without review yet, because these labelled rows are too few, or have too many confident "
            f"errors, to guarantee at most {bound} wrong."
        )
    start = f"If at most {bound} of them may be wrong, {percent(share['value'])} of the rows can go without review"
    low, high = share["interval"]
    if math.isfinite(low) and percent(low) != percent(high):
        start += (
            f" ({percent(low)} to {percent(high)}, depending on which {practice['n_policy_rows']:,} rows are labelled)"
        )
    beside = practice["beside"]
    if beside is None:
        return f"{start}."
    other = percent(practice["methods"][beside]["without_review"]["value"])
    if other == percent(share["value"]):
        return f"{start}, the same as {with_method(beside)}."
    return f"{start}, against {other} {with_method(beside)}{_judgement(practice['without_review_change'])}."


def _confidence_sentence(practice: Practice, method: str) -> str:
    beside = practice["beside"]
    aside = ""
    if beside is not None:
        gap = on_all_rows(practice["methods"][beside])["confidence"]["gap"]
        aside = f" ({100 * gap:.1f} {with_method(beside)})"
    figures = practice["methods"][method]
    claim = f"probability given to the predicted class {_trust(on_all_rows(figures)['confidence'], aside)}"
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


def _gap_bar(method: str, figures: Reliability, scale: float) -> MethodBar:
    by_chance = figures["gap_by_chance"]
    span = (0.0, by_chance / scale) if math.isfinite(by_chance) else None
    return MethodBar(method, points(figures["gap"]), figures["gap"] / scale, span)
