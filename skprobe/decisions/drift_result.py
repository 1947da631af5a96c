"""The result of a drift check, and its words: what changed and by how much, before and now, and what to do."""

from __future__ import annotations

import textwrap
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skprobe import messages
from skprobe.common.text_table import text_table
from skprobe.messages import counted, escaped, listing, option
from skprobe.rows.traits import row_traits
from skprobe.tasks import POSITION_TASKS, Task

# The significance level of each test, in the order in which causes are named. They add up to a false alarm rate of
# 4.4%, or 4.7% with rows of no class. The rest of the promised 5% is a margin for the tests that are approximate.
_LEVELS = {
    "unknown": 0.003,
    "inputs": 0.01,
    "unfamiliar": 0.015,
    "class mix": 0.01,
    "coverage": 0.003,
    "error": 0.003,
    "recall": 0.003,
}
MEAN_TASKS = (*POSITION_TASKS, "multilabel")  # The guarantees of these tasks are means over inputs.
_WIDTH = 110
_N_CLASSES_SHOWN = 5
_CHANCE_LEVEL = 0.05  # A gap with a larger p-value is said to be within chance.
# The cause of the other tests is "guarantees".
_CAUSES = {"unknown": "inputs", "inputs": "inputs", "unfamiliar": "inputs", "class mix": "class mix"}
_ACCURACIES = {"responses": "accuracy in telling right responses from wrong ones", "multilabel": "accuracy for a label"}
_MEASUREMENTS = {
    "coverage": "The prediction set contains the true class for {share} of {rows}",
    "error": "Of the accepted {rows}, {share} are wrong",
    "recall": "Of the positive {rows}, {share} are flagged",
}


@dataclass(frozen=True, repr=False)
class DriftCheck:
    """The result of `DecisionPolicy.check`. Printing it explains the result. Every share counts rows as they came.

    Attributes
    ----------
    drifted : bool
        Whether any test found drift. On rows like the hold-out set's, this happens in at most 5% of checks. False
        does not show that nothing has changed.
    cause : "inputs", "class mix", "guarantees" or None
        The first of these that was found. "class mix" is label shift: a change in the class frequencies.
    unfamiliar_share, reference_unfamiliar_share : float
        The share of the new rows, and of the reference rows, with a familiarity of at most 0.01. With under 99
        reference rows, the limit is the lowest familiarity that is possible.
    accepted_share, reference_accepted_share, flagged_share, reference_flagged_share : float or None
        The shares that the policy accepts and flags, if it does.
    unknown_share, reference_unknown_share : float or None
        The shares that are labelled as of no class, if there are labels and either set has such rows.
    class_shares, reference_class_shares : array of shape (n_classes,)
        The share of each label, or without labels of each prediction, in the order of `classes`.
    strangest_rows : list
        The ids of the least familiar inputs, or their row numbers from zero if they have no ids.
    class_prior : array of shape (n_classes,)
        The class frequencies of the new rows, in the order of `classes`. Without labels this is `suggested_prior`.
    suggested_prior : array of shape (n_classes,)
        The frequencies to fit with after label shift. They are shrunk towards the earlier ones as far as chance
        explains the difference, so that a rare class does not get a frequency of zero.
    expected_accuracy : float
        The accuracy, estimated without labels. It cannot be trusted if the inputs have changed.
    p_values : dict of str to float
        The p-value of each test: "inputs", "unfamiliar" and "class mix", and with labels those of `promised`.
        "unknown" is the test of `unknown_share`, if that is given.
    sizes : dict of str to float
        How large each change is. "inputs" is the chance that a new row has a higher value of `changed_feature` than
        a reference row. "unfamiliar" is the share of rows that must be of a new kind. "class mix" is the share of
        rows that would have to change class. "unknown" is the rise in the share of rows of no class.
    changed_feature : str
        The feature in which the test of the inputs saw the clearest change.
    measured : dict of str to float
        What the labels show, if there are any: the "accuracy", the share that is "unknown" if any row is of no class,
        and a figure for each key of `promised`.
    promised : dict of str to float
        The guarantees that were tested: the "coverage" of the prediction sets, the "error" rate of the accepted
        rows, and the "recall" of the flags.
    advice : str
        What to do about the result.
    notes : list of str
        What groups and repeated rows meant for the tests.
    classes : list
    class_names : list or None
        The name of each class, if `classes` holds the numbers of columns that have names.
    n_rows : int
        How many rows were examined.
    n_independent : int
        How many of those are left if a group, or a row with its copies, counts once.
    task : str
        What a row is. For tokens, pixels and many labels, the coverage and the recall are means over inputs. For many
        labels, the accuracy and the flagged share count each label of each row, and a class's share is that of the
        rows that have the label.
    """

    drifted: bool
    cause: str | None
    class_prior: np.ndarray
    expected_accuracy: float
    p_values: dict[str, float]
    measured: dict[str, float]
    advice: str
    classes: list[object]
    n_rows: int
    n_independent: int
    # A result that version 0.2 saved lacks the rest, and gets these defaults.
    unfamiliar_share: float | None = None
    reference_unfamiliar_share: float | None = None
    accepted_share: float | None = None
    reference_accepted_share: float | None = None
    flagged_share: float | None = None
    reference_flagged_share: float | None = None
    class_shares: np.ndarray | None = None
    reference_class_shares: np.ndarray | None = None
    suggested_prior: np.ndarray | None = None
    changed_feature: str | None = None
    class_names: list[object] | None = None
    unknown_share: float | None = None
    reference_unknown_share: float | None = None
    strangest_rows: list[object] = field(default_factory=list)
    sizes: dict[str, float] = field(default_factory=dict)
    promised: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    task: Task = "classes"

    @property
    def failed_tests(self) -> list[str]:
        """The keys of `p_values` whose tests raised an alarm."""
        return failed_tests_of(self.p_values)

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as plain values that JSON can hold."""
        values = deepcopy(vars(self))
        return values | {name: value.tolist() for name, value in values.items() if isinstance(value, np.ndarray)}

    def __getattr__(self, name: str) -> Any:
        """Return an empty list or dict for such a field of a result that version 0.2 saved."""
        make_default = getattr(self.__dataclass_fields__.get(name), "default_factory", None)
        if not callable(make_default):
            raise AttributeError(f"'DriftCheck' object has no attribute {name!r}", name=name, obj=self)
        return make_default()

    def __repr__(self) -> str:
        return _text(self)


def failed_tests_of(p_values: dict[str, float]) -> list[str]:
    """Return the names of the tests whose p-values raise an alarm."""
    return [name for name, level in _LEVELS.items() if p_values.get(name, 1) <= level]


def cause_of(failed_tests: list[str]) -> str | None:
    """Return `DriftCheck.cause`, given the tests that raised an alarm."""
    if not failed_tests:
        return None
    return _CAUSES.get(failed_tests[0], "guarantees")


def _text(result: DriftCheck) -> str:
    """Return the findings of a check, a table of shares before and now, what the labels show, and the advice."""
    traits = row_traits(result.task)
    findings = [f"Drift: {result.cause or 'none found'}, in {counted(result.n_rows, traits.row)}."]
    findings += [_finding(result, name) for name in result.failed_tests if name in result.sizes]
    details = [*_performance(result), *result.notes]
    if result.class_shares is not None and result.p_values["class mix"] > _CHANCE_LEVEL:
        among = "" if result.unknown_share is None else ", among the rows that have a class,"
        details.insert(0, f"The changes in the classes' shares{among} are within chance.")
    if result.strangest_rows:
        where = "" if traits.input is None else f" in the {traits.input}s"
        details.append(f"The strangest {traits.rows} are{where} {listing(result.strangest_rows)}.")
    parts = [_wrapped(findings), _table(result), _wrapped(details), _wrapped([result.advice])]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def advice_for(failed_tests: list[str], has_labels: bool, task: Task) -> str:
    """Return what to do, given the tests that raised an alarm."""
    traits = row_traits(task)
    inputs = f"{traits.input or traits.row}s"
    if not failed_tests:
        if has_labels:
            return "No test raised an alarm, but a small change can be missed. Keep checking."
        return (
            "No test raised an alarm, but a small change can be missed, and so can any change in which answers are "
            f"right. To test those, label a random sample of the {inputs}."
        )
    if failed_tests[0] == "class mix" and task != "classes":
        return f"The guarantees may no longer hold. Label a random sample of new {inputs}, and fit again on those."
    if failed_tests[0] == "class mix":
        setting = messages.advice(
            shell="--class-prior set to the new frequencies",
            python="class_prior= set to this result's suggested_prior",
        )
        return (
            "This looks like label shift: the class frequencies have changed, and no test found a change within the "
            f"classes. To correct the probabilities, fit again with {setting}, which needs no new labels. Of the "
            f"guarantees, only the recall of one class and coverage with {option('by_class', True)} still hold."
        )
    if failed_tests[0] == "unknown":
        return (
            "Check that these rows are a random sample, and that rows of no class were labelled as in the hold-out "
            "set. If so, fit again on rows like these. With more rows of no class, the bound on errors may not hold."
        )
    if failed_tests[0] in _MEASUREMENTS:
        return f"A guarantee fails by more than chance explains. Fit again on {inputs} like these."
    if has_labels and failed_tests[0] == "inputs":
        # This test also looks at which rows are predicted rightly, so it cannot tell new inputs from wrong labels.
        return (
            "Either the inputs have changed or the labels are wrong. Check that the labels are right and in the same "
            f"order as the rows. If they are, the guarantees may no longer hold, so fit again on {inputs} like these."
        )
    advice = (
        f"The guarantees may no longer hold. Read the strangest {inputs} first, in case the data is broken. If it is "
        f"not, label a random sample of new {inputs} and fit again on those."
    )
    if task != "classes":
        return advice
    unknown = option("unknown")
    return f"{advice} Give rows that are of none of the classes a label of their own, and name it with {unknown}."


def _wrapped(paragraphs: list[str]) -> list[str]:
    return [textwrap.fill(escaped(text), _WIDTH, break_on_hyphens=False) for text in paragraphs]


def _finding(result: DriftCheck, name: str) -> str:
    """Say what one test of the rows found, and how large that change is."""
    size = result.sizes[name]
    p_value = _p_value_text(result.p_values[name])
    rows = row_traits(result.task).rows
    if name == "unknown":
        return (
            f"The share of rows of no class has changed from {result.reference_unknown_share:.1%} to "
            f"{result.unknown_share:.1%} ({p_value})."
        )
    if name == "unfamiliar":
        return f"More {rows} are unfamiliar ({p_value}). About {size:.0%} of the {rows}, or more, are of a new kind."
    if name == "class mix" and result.task == "multilabel":
        return f"Some label is not as frequent as it was ({p_value}). The largest change is {size:.1%} of the rows."
    if name == "class mix":
        return (
            f"The class frequencies differ from those that the calibrator expects ({p_value}). About {size:.0%} of "
            f"the {rows} would have to change class to undo that."
        )
    direction = "higher" if size > 0.5 else "lower"
    return (
        f"The inputs differ from those of the hold-out set ({p_value}). The clearest change is in "
        f"{result.changed_feature}: it is {direction} for a new row than for an old one in {max(size, 1 - size):.0%} "
        "of pairs, where 50% is no change."
    )


def _table(result: DriftCheck) -> list[str]:
    """Return the lines of a table of shares, in the reference and in the new rows."""
    shares = [
        ("accepted", result.reference_accepted_share, result.accepted_share),
        ("flagged", result.reference_flagged_share, result.flagged_share),
        ("unfamiliar", result.reference_unfamiliar_share, result.unfamiliar_share),
        ("of no class", result.reference_unknown_share, result.unknown_share),
    ]
    if result.class_shares is not None and result.reference_class_shares is not None:
        before, now = result.reference_class_shares, result.class_shares
        shown = np.argsort(-now, kind="stable")[:_N_CLASSES_SHOWN].tolist()
        fell_most = int(np.argmax(before - now))
        changed_most = int(np.argmax(np.abs(before - now)))
        if "class mix" in result.failed_tests:
            shown = list(dict.fromkeys([*shown, fell_most, changed_most]))
        verb = "labelled" if result.measured else "predicted"
        names = result.class_names or result.classes
        shares += [(f"{verb} {names[index]!r:.60}", before[index], now[index]) for index in shown]
    rows = [(name, f"{before:.1%}", f"{now:.1%}") for name, before, now in shares if now is not None]
    if not rows:  # A result that version 0.2 saved has no shares.
        return []
    return text_table([(f"share of {row_traits(result.task).rows}", "before", "now"), *rows], "<>>")


def _performance(result: DriftCheck) -> list[str]:
    """Say what the labels show, or without labels what accuracy is estimated."""
    accuracy = _ACCURACIES.get(result.task, "accuracy")
    if not result.measured:
        caveat = ", but that may be far too high, since the inputs have changed" if result.cause == "inputs" else ""
        return [f"Without labels, the {accuracy} is estimated at {result.expected_accuracy:.1%}{caveat}."]
    sentences = [f"The {accuracy} is {result.measured['accuracy']:.1%}."]
    if "unknown" in result.measured:
        sentences[0] += f" {result.measured['unknown']:.1%} of the rows are of no class, and count as wrong."
    return sentences + [_guarantee_text(result, name) for name in _MEASUREMENTS if name in result.measured]


def _guarantee_text(result: DriftCheck, name: str) -> str:
    """State what was measured and what was promised, and whether chance explains a gap."""
    measured = result.measured[name]
    traits = row_traits(result.task)
    rows = "labels" if result.task == "multilabel" else traits.rows
    text = _MEASUREMENTS[name].format(share=f"{measured:.1%}", rows=rows)
    if result.task in MEAN_TASKS:
        text += f", as a mean over {traits.input or traits.row}s"
    if name not in result.promised:  # A result that version 0.2 saved has no promises.
        return f"{text}."
    promised = result.promised[name]
    if name == "error":
        bound, falls_short = "at most", measured > promised
    else:
        bound, falls_short = "at least", measured < promised
    text += f", and the promise is {bound} {100 * promised:g}%."
    p_value = _p_value_text(result.p_values[name])
    if name in result.failed_tests:
        where = "" if falls_short else " for some class"
        return f"{text} The promise is broken{where} by more than chance explains ({p_value})."
    if not falls_short:
        return text
    if result.p_values[name] > _CHANCE_LEVEL:
        return f"{text} The gap is within chance ({p_value})."
    return f"{text} The gap is suspicious ({p_value}), but too small for an alarm. Label more rows to settle it."


def _p_value_text(p_value: float) -> str:
    return "p <= 0.001" if p_value <= 1e-3 else f"p = {p_value:.2g}"
