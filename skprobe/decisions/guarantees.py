"""Sentences that state a fitted policy's guarantees, and say where it had too few rows to be useful."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import bdtri
from sklearn.base import BaseEstimator

from skprobe.calibrators.pipelines import class_names, network_order
from skprobe.decisions.acceptance import AcceptanceTest, ThresholdResult, best_evidence, rows_for_error
from skprobe.decisions.recall import rows_for_recall
from skprobe.decisions.rejection import Rejection
from skprobe.decisions.sets import rows_for_coverage
from skprobe.decisions.threshold_rows import Observations
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS
from skprobe.messages import advice, counted, listing, option
from skprobe.reading import Reading
from skprobe.rows.traits import row_traits
from skprobe.schema import Schema
from skprobe.tasks import Task

# When nothing is accepted, these values of max_error are tried in turn, to name the least that would pass.
_ROUND_BOUNDS = [float(f"{digits}e{power}") for power in (-5, -4, -3) for digits in (10, 12, 15, *range(20, 100, 5))]
_ROUND_BOUNDS += [0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5]
_NOTABLE_MERGED_SHARE = 0.1  # Fewer repeats than this cost so little that only `guarantees_` mentions them.
_DEFAULT_CONFIDENCE = 0.9
_GROUP_TEXTS = {
    "classes": "A group of rows counts as one row.",
    "responses": "The responses to one prompt, or of one group, count as one response.",
}


class FittedThresholds(Protocol):
    """The attributes of a fitted `DecisionPolicy` that define its guarantees. That class documents them."""

    coverage: float | None
    max_error: float | None
    min_recall: float | None
    positive: Label | Sequence[Label] | None
    accept_classes: Label | Sequence[Label] | None
    confidence: float
    by_class: bool
    set_score: str
    calibrator_: BaseEstimator
    classes_: np.ndarray
    set_thresholds_: np.ndarray | None
    accept_thresholds_: np.ndarray | None
    accepted_share_: float | None
    flag_threshold_: float | np.ndarray | None
    positive_columns_: np.ndarray | None
    n_threshold_rows_: int
    rejection_: Rejection | None


class FitRecord(NamedTuple):
    """What a fit saw. Targets are the columns of labels, with -1 for a row of no class."""

    observations: Observations
    schema: Schema | None  # This is None if the groups were passed to `fit`, so that no column is theirs.
    targets: np.ndarray
    threshold_targets: np.ndarray
    acceptance: AcceptanceTest | None
    task: Task


def guarantees(policy: FittedThresholds, record: FitRecord) -> list[str]:
    """Return a sentence for each guarantee, followed by the condition under which they hold."""
    has_unknown = bool((record.targets == NO_CLASS).any())
    sure = f"With {percent(policy.confidence)} confidence"
    traits = row_traits(record.task)
    sentences = []
    if policy.coverage is not None:
        rows = f"the {traits.rows} that are of a class" if has_unknown else traits.rows
        if policy.by_class:
            rows = f"the {traits.rows} of each class"
        sentences.append(
            f"On average, the prediction set contains the true class for at least {percent(policy.coverage)} of {rows}."
        )
    if policy.max_error is not None and record.acceptance is not None:
        scope = ", within every predicted class" if policy.by_class else ""
        sentence = f"{sure}, at most {percent(policy.max_error)} of accepted {traits.rows} are wrong{scope}."
        if has_unknown:
            sentence += " An accepted row of no class counts as wrong."
        if policy.rejection_ is not None:
            sentence += " The most unfamiliar rows are never accepted."
        if policy.accept_classes is not None:
            sentence += f" Only predictions of {named(policy, record.acceptance.columns)} are accepted."
        elif not traits.predicts_class:
            sentence += f" A {traits.row} is accepted only if it is more likely to be right than wrong."
        sentences.append(sentence)
    if policy.min_recall is not None and policy.positive_columns_ is not None:
        classes = named(policy, policy.positive_columns_)
        if len(policy.positive_columns_) > 1:
            classes = f"each of {classes}" if policy.by_class else f"{classes} together"
        positives = f"rows of {classes}" if traits.predicts_class else f"{traits.rows} with the label {classes}"
        sentence = f"{sure}, at least {percent(policy.min_recall)} of the {positives} are flagged."
        if policy.max_error is not None:
            sentence += f" A flagged {traits.row} is never accepted as another class."
        sentences.append(sentence)
    if sentences:
        condition = f"This holds while new {traits.rows} are like the hold-out set's."
        if record.observations.has_groups:
            condition += f" {_GROUP_TEXTS.get(record.task, _GROUP_TEXTS['classes'])}"
        sentences.append(f"{condition} {_repeats_text(record.observations)}".strip())
    return sentences


def cautions(policy: FittedThresholds, record: FitRecord) -> list[str]:
    """Return a message for each option that was set but has no effect, and for rows that count for little."""
    messages = idle_options(policy)
    repeats = _many_repeats_message(policy, record)
    if repeats is not None:
        messages.append(repeats)
    return messages


def idle_options(policy: FittedThresholds) -> list[str]:
    """Return a message for each option that was set but has no effect."""
    messages = []
    if policy.confidence != _DEFAULT_CONFIDENCE and policy.max_error is None and policy.min_recall is None:
        messages.append(
            f"{option('confidence')} has no effect without {option('max_error')} or {option('min_recall')}. The "
            "coverage holds on average over hold-out sets, and not with a stated confidence."
        )
    if policy.positive is not None and policy.min_recall is None:
        messages.append(f"{option('positive')} has no effect without {option('min_recall')}. Add that.")
    if policy.accept_classes is not None and policy.max_error is None:
        messages.append(f"{option('accept_classes')} has no effect without {option('max_error')}. Add that.")
    return messages


def find_shortfalls(policy: FittedThresholds, record: FitRecord) -> list[str]:
    """Return a message, with the fix, for each guarantee that is met in a way that is of little use."""
    messages = [
        _full_sets_message(policy, record),
        _all_flagged_message(policy, record),
        _nothing_accepted_message(policy, record),
        _rare_classes_message(policy, record),
    ]
    return [message for message in messages if message is not None]


def _repeats_text(observations: Observations) -> str:
    """Say how many rows were merged, with the commonest as an example. The text is empty if none were."""
    n_merged = observations.n_units - observations.n_clusters
    if not n_merged:
        return ""
    _, first_rows = np.unique(observations.units, return_index=True)
    clusters = observations.clusters[first_rows]
    example = np.sort(first_rows[clusters == np.bincount(clusters).argmax()])
    if observations.has_groups:
        merged = f"Groups that hold an equal row were merged, such as those of rows {listing(example, 3)}. That "
        merged += f"leaves {observations.n_clusters:,} of {observations.n_units:,} groups"
    else:
        merged = f"{n_merged:,} of the {observations.n_units:,} rows repeat another, and were merged, as rows "
        merged += f"{listing(example, 3)} were"
    return f"{merged}. Repeats may be copies or real traffic, so each threshold holds both with them and without."


def _many_repeats_message(policy: FittedThresholds, record: FitRecord) -> str | None:
    observations = record.observations
    has_guarantee = any(bound is not None for bound in (policy.coverage, policy.max_error, policy.min_recall))
    if not has_guarantee or observations.n_clusters > (1 - _NOTABLE_MERGED_SHARE) * observations.n_units:
        return None
    message = _repeats_text(observations)
    if record.schema is not None and not record.schema.block_sizes and not observations.has_groups:
        message += " If they are different inputs whose scores were rounded, use the scores in full precision"
        message += advice(shell=".", python=", or pass groups=np.arange(len(y)) to fit.")
    return message


def _full_sets_message(policy: FittedThresholds, record: FitRecord) -> str | None:
    thresholds = policy.set_thresholds_
    if policy.coverage is None or thresholds is None or np.isfinite(thresholds).all():
        return None
    unit = _unit(record)
    needed = counted(rows_for_coverage(policy.coverage), unit)
    if policy.by_class:
        return (
            f"These classes are in every prediction set: {named(policy, np.flatnonzero(np.isinf(thresholds)))}. A "
            f"coverage of {percent(policy.coverage)} needs {needed} of each class to set its threshold, and they have "
            f"fewer. {_groups_text(record)}Add {unit}s of these classes."
        )
    n_known = (record.threshold_targets != NO_CLASS).sum()
    return (
        f"Every prediction set contains every class. A coverage of {percent(policy.coverage)} needs {needed} to set "
        f"the threshold, and it was set on {n_known:,}. {_groups_text(record)}Add {unit}s, or ask for less coverage."
    )


def _all_flagged_message(policy: FittedThresholds, record: FitRecord) -> str | None:
    positive = policy.positive_columns_
    if policy.min_recall is None or positive is None or policy.flag_threshold_ != 0:
        return None
    counts = (record.threshold_targets == positive[:, None]).sum(axis=1)
    if policy.by_class:
        n_needed = rows_for_recall(policy.min_recall, policy.confidence, n_bounds=len(positive))
        positive = positive[[counts.argmin()]]
        n_found = counts.min()
    else:
        n_needed = rows_for_recall(policy.min_recall, policy.confidence)
        n_found = counts.sum()
    recall = f"a recall of {percent(policy.min_recall)}"
    classes = named(policy, positive)
    if n_found >= n_needed:
        return (
            f"Every row is flagged, because too many rows of {classes} get no probability of being so for {recall}. "
            "Check their labels, or ask for less recall."
        )
    unit = _unit(record)
    n_in_all = math.ceil(n_needed * record.observations.n_clusters / policy.n_threshold_rows_)
    return (
        f"Every row is flagged, because {recall} needs {counted(n_needed, unit)} of {classes} among those set aside "
        f"for the thresholds, and there are {n_found:,}. {_groups_text(record)}Use a hold-out set with about "
        f"{n_in_all:,} or more, or ask for less recall."
    )


def _nothing_accepted_message(policy: FittedThresholds, record: FitRecord) -> str | None:
    test = record.acceptance
    if policy.max_error is None or policy.accept_thresholds_ is None or test is None:
        return None
    failed = test.columns[np.isinf(policy.accept_thresholds_[test.columns])]
    if not len(failed):
        return None
    problem = "Nothing is accepted"
    if policy.by_class:
        problem += f" for the predicted classes {named(policy, failed)}"

    without_flags = replace(test, floors=np.where(np.isinf(test.floors), np.inf, 0))
    if np.isfinite(without_flags.thresholds(policy.max_error)[failed]).all():
        return (
            f"{problem}, because a flagged row is never accepted as another class, and too few rows are surely not "
            f"flagged to show that at most {percent(policy.max_error)} of them are wrong. Add {_unit(record)}s, or "
            f"lower {option('min_recall')}."
        )
    worst = failed[:1] if policy.by_class else failed
    remedy = f"Add {_unit(record)}s"
    passing = (bound for bound in _ROUND_BOUNDS if bound > policy.max_error and test.passes(worst, bound))
    least = next(passing, None)
    if least is not None:
        remedy += f", or allow more errors: the least that would pass is {option('max_error', least)}"
    scope = f"For {named(policy, worst)}: " if policy.by_class else ""
    return (
        f"{problem}, because the {counted(policy.n_threshold_rows_, _unit(record))} set aside for the thresholds "
        f"cannot show that the error rate is at most {percent(policy.max_error)}. {_groups_text(record)}{scope}"
        f"{_errors_seen(test, worst, policy.max_error, _unit(record))} {remedy}."
    )


def _errors_seen(test: AcceptanceTest, columns: np.ndarray, max_error: float, unit: str) -> str:
    """Say how many predictions of these classes were wrong, in the sample that is the furthest from passing."""
    n_bounds = len(test.columns) if test.by_class else 1
    n_needed = rows_for_error(max_error, test.confidence, n_bounds)
    too_few = f"It takes about {n_needed:,} confident {unit}s if none of them is wrong, and more otherwise."
    samples = [sample.of_classes(columns) for sample in test.samples]
    if not len(samples[0].columns):
        return f"There was no such prediction. {too_few}"
    sample = max(samples, key=lambda each: best_evidence(each, max_error).p_value)
    n_rows = len(sample.columns)
    seen = f"{sample.is_wrong.sum():,} of {counted(n_rows, 'prediction')} were wrong"
    best = best_evidence(sample, max_error)
    if best.n_accepted < n_rows:
        seen += f", and at best {best.n_wrong:,} of the {best.n_accepted:,} most confident"
    if best.n_accepted < n_needed:
        return f"{seen}. {too_few}"
    seen += f" ({best.n_wrong / best.n_accepted:.1%})"
    return f"{seen}. {_why_not_enough(best, test.confidence, n_bounds, unit)}"


def _why_not_enough(best: ThresholdResult, confidence: float, n_bounds: int, unit: str) -> str:
    """Say why the errors at the best threshold do not show the bound, even if their rate is below it."""
    level = (1 - confidence) / n_bounds
    if best.p_value < level:
        text = (
            "But that threshold was picked after seeing the errors, so its rate may be luck. Only thresholds that were "
            "chosen beforehand count, and none of those passed."
        )
    else:
        upper_limit = bdtri(best.n_wrong, best.n_accepted, level) if best.n_wrong < best.n_accepted else 1
        text = f"With {counted(best.n_accepted, unit)}, the true rate could be as high as {upper_limit:.1%}."
    if n_bounds > 1:
        text += (
            f" With {option('by_class', True)}, the bound must hold for {n_bounds:,} classes at once, so each is "
            f"tested at {100 * (1 - level):.4g}% confidence."
        )
    return text


def _rare_classes_message(policy: FittedThresholds, record: FitRecord) -> str | None:
    """Warn if always predicting the commonest class would meet `max_error`, which then protects no other class."""
    if policy.max_error is None or policy.accept_thresholds_ is None or policy.min_recall is not None:
        return None
    counts = np.bincount(record.targets[record.targets != NO_CLASS], minlength=len(policy.accept_thresholds_))
    commonest = counts.argmax()
    prevalence = 1 - counts[commonest] / counts.sum()
    if prevalence > policy.max_error or np.isinf(policy.accept_thresholds_[commonest]):
        return None
    others = np.delete(np.arange(len(counts)), commonest)
    return (
        f"The bound of {percent(policy.max_error)} on errors is above the prevalence of {named(policy, others)}, "
        f"which is {prevalence:.1%}. So it could be met while every such row is accepted as "
        f"{named(policy, np.array([commonest]))}. To guarantee that they are found, use {option('min_recall', 0.95)} "
        f"with {option('positive')}."
    )


def _unit(record: FitRecord) -> str:
    """Return what the guarantees count. Groups of one row each, as responses mostly have, go by the row's name."""
    return "group" if _has_large_groups(record) else row_traits(record.task).row


def _has_large_groups(record: FitRecord) -> bool:
    return record.observations.n_units < len(record.observations.units)


def _groups_text(record: FitRecord) -> str:
    """Say that groups count in place of rows, and which column they are from. Without groups, the text is empty."""
    observations = record.observations
    if not _has_large_groups(record):
        return ""
    reading = None if record.schema is None else Reading.from_provenance(record.schema.provenance)
    source = ""
    if reading is not None and "groups" in reading.used:
        source = f", from {reading.used['groups']}"
    if record.task == "responses":
        return f"The responses to one prompt are a group, and the {observations.n_units:,} groups count once each. "
    return (
        f"The {counted(len(observations.units))} are in {counted(observations.n_units, 'group')}{source}, and each "
        "group counts once. If the rows of a group are independent, leave the groups out. "
    )


def named(policy: FittedThresholds, columns: np.ndarray) -> str:
    """List the classes with these indices in `classes_`, by their names."""
    names = class_names(policy.calibrator_)
    network_columns = network_order(policy.calibrator_).argsort()
    return listing(names[column] for column in network_columns[columns])


def percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
