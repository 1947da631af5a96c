"""What a comparison concludes from its scores: which method to use, why, and notes on what may mislead."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from skprobe.calibrators.catalogue import traits_of
from skprobe.calibrators.diagnostics import Diagnostics, new_classifier, zero_probabilities
from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.significance import MIN_CLUSTERS, has_few_groups
from skprobe.evaluation.splits import ComparisonSets, LabelledSet
from skprobe.messages import advice as worded
from skprobe.messages import counted, listing, option
from skprobe.reporting.tables import Setup
from skprobe.rows.notes import Note, warn_of
from skprobe.scoring.contributions import Contributions

# All gains are shares of the negative log-likelihood (NLL).
# A gain this large is worth having even if it is only likely. Without this rule, a few hundred rows would never be
# enough to move on from temperature scaling, which would cost several percent.
_WORTHWHILE_GAIN = 0.02
_LIKELY_LEVEL = 0.8  # If an interval of this level just excludes zero, there is a one in ten chance of no gain.
_NEGLIGIBLE_GAIN = 0.01
_COSTLY_MISSED_GAIN = 0.03  # If another method may gain more than this over the recommended one, there is a note.
_MOST_OF_THE_GAIN = 0.75  # If a refitted last layer has this share of the gain, the advice mentions retraining.


class Conclusion(NamedTuple):
    """The fields `recommended`, `advice` and `notes` of a `Comparison`, before the notes become dicts."""

    recommended: str
    advice: str
    notes: list[Note]


def warn_of_unusable_holdout(holdout: LabelledSet) -> None:
    """Warn, once for the whole hold-out set, if it is tiny or the network is no better than chance on it."""
    diagnostics = _diagnostics(holdout)
    warn_of(diagnostics.too_few_rows())
    if holdout.traits.predicts_class:
        warn_of(diagnostics.at_chance(holdout.X.schema.provenance))


def conclude(
    sets: ComparisonSets,
    outcomes: Mapping[str, Outcome],
    candidates: list[str],
    dear: list[str],
    setup: Setup,
    contributions: Mapping[str, Contributions],
    overlap_notes: list[Note | None],
) -> Conclusion:
    """Recommend one of `candidates`, which are sorted from the simplest, and gather the notes.

    The first of `outcomes` decides. `dear` names the methods that are dear to serve. `contributions` has an entry for
    each method with probes.
    """
    outcome = next(iter(outcomes.values()))
    diagnostics = _diagnostics(sets.holdout)
    seen_note = _seen_by_network_note(sets, diagnostics) if outcome.traits.predicts_class else None
    notes = [*overlap_notes, *_notes_on_data(sets, diagnostics, outcome, setup), seen_note]

    if seen_note is not None and setup["n_folds"] and "uncalibrated" in candidates:
        recommended = "uncalibrated"
        advice = (
            "Leave the network uncalibrated for now. It may have been trained on these rows, and then they cannot "
            "show how it does on new ones. If you know that it never saw them, use "
            f"{traits_of(_best_calibration(outcome, candidates)).title}."
        )
    else:
        recommended = recommend(outcome, candidates)
        advice = _advice(outcomes, recommended, setup)
    # More rows of the network's own training set would not help to choose among the candidates.
    notes.extend(notes_on_precision(sets, outcomes, recommended, candidates if seen_note is None else []))

    if outcome.traits.predicts_class and not setup["keep_top"]:
        advice += _advice_on_retraining(outcome, recommended)
    if outcome.traits.has_coarse_blocks and setup["blocks"]:
        advice += _advice_on_cost(sets.holdout, recommended, dear)
    if recommended in contributions and outcome.traits.predicts_class:
        network_contribution = contributions[recommended].contributions[-1]
        changed_share = outcome.scores(recommended)["changed"] / outcome.n_rows
        classifier_note = new_classifier(network_contribution, changed_share)
        if classifier_note is not None:
            notes.append(classifier_note)
            advice += " The result is mostly a new classifier, as the note explains."
    return Conclusion(recommended, advice, [note for note in dict.fromkeys(notes) if note is not None])


def notes_on_precision(
    sets: ComparisonSets, outcomes: Mapping[str, Outcome], recommended: str, rivals: list[str]
) -> list[Note | None]:
    """Return the notes on sets that have too few rows for intervals, or to rule out that a rival is much better."""
    notes = [_no_interval_note(sets.scored[name], each) for name, each in outcomes.items()]
    outcome = next(iter(outcomes.values()))
    if rivals and outcome.has_intervals:
        notes.append(_few_rows_note(sets.first_scored, outcome, recommended, rivals))
    return notes


def recommend(outcome: Outcome, candidates: list[str]) -> str:
    """Return the simplest candidate that no more complex one beats, and whose NLL is below that of all simpler ones."""
    if not outcome.has_intervals:
        baseline = outcome.traits.baseline
        return baseline if baseline in candidates else candidates[0]
    for index, method in enumerate(candidates):
        is_beaten = any(_beats(outcome, other, method) for other in candidates[index + 1 :])
        is_best_so_far = all(outcome.nll(method) < outcome.nll(simpler) for simpler in candidates[:index])
        if is_best_so_far and not is_beaten:
            return method
    return min(candidates, key=outcome.nll)


def _best_calibration(outcome: Outcome, candidates: list[str]) -> str:
    """Return the method to recommend if the network is to be calibrated in any case."""
    return recommend(outcome, [name for name in candidates if name != "uncalibrated"])


def _beats(outcome: Outcome, method: str, simpler: str) -> bool:
    """Tell whether `method` gains enough, and surely enough, to be preferred to a simpler method."""
    gain = outcome.gain(method, simpler)
    is_temperature_against_nothing = method == "temperature" and simpler == "uncalibrated"
    if is_temperature_against_nothing and outcome.mean_confidence(method) < outcome.mean_confidence(simpler):
        return gain > _NEGLIGIBLE_GAIN  # A temperature that lowers the confidence is safe, so it needs no test.
    if outcome.verdict(method, simpler) == "better":
        return True
    return gain >= _WORTHWHILE_GAIN and outcome.difference("nll", method, simpler, _LIKELY_LEVEL).high < 0


def _advice(outcomes: Mapping[str, Outcome], recommended: str, setup: Setup) -> str:
    """Say in a few sentences why the recommended method should be used."""
    outcome = next(iter(outcomes.values()))
    if recommended == outcome.traits.baseline:
        return _advice_to_keep_baseline(outcome, setup)
    sentences = [_advice_to_change(outcome, recommended)]
    worse_on = [name for name, each in outcomes.items() if each.verdict(recommended) == "worse"]
    if worse_on:
        names = listing(worse_on, most=len(worse_on))
        sentences.append(f"But if you expect data like {names}, use {_baseline_title(outcome)}, which is better there.")
    caveat = traits_of(recommended).caveat
    if caveat:
        sentences.append(caveat)
    return " ".join(sentences)


def _advice_on_retraining(outcome: Outcome, recommended: str) -> str:
    """Return a sentence or two, after a space, if a last layer from both sets has most of the probes' gain."""
    refitted = "last layer both"
    if refitted not in outcome.methods or not traits_of(recommended).needs_blocks:
        return ""
    gain = outcome.gain(refitted, outcome.traits.baseline)
    if gain <= 0 or gain < _MOST_OF_THE_GAIN * outcome.gain(recommended, outcome.traits.baseline):
        return ""
    finding = "" if recommended == refitted else f" A last layer that is refitted on both sets gains {gain:.1%}."
    return (
        f"{finding} If the head or the network is cheap to retrain with the hold-out rows, that may do as well; keep "
        "some rows back to calibrate it."
    )


def _advice_on_cost(holdout: LabelledSet, recommended: str, dear: list[str]) -> str:
    """Return a sentence or two, after a space, on the probes that are dear to serve at every pixel."""
    n_features = sum(holdout.X.block_sizes)
    n_logits = len(holdout.X.block_names) * len(holdout.class_names)
    cost = f"need {n_features:,} features at every pixel, where linear probes need {n_logits:,} logits"
    if recommended in dear:
        return f" It is dear to serve: its probes {cost}."
    if dear:
        return ""
    request = worded(shell="--methods probe,memory, or --method memory in a fit", python="methods=['probe', 'memory']")
    return f" Memory probes were not tried, because in serving they {cost}. To try them, give {request}."


def _baseline_title(outcome: Outcome) -> str:
    return traits_of(outcome.traits.baseline).title


def _advice_to_keep_baseline(outcome: Outcome, setup: Setup) -> str:
    use = f"Use {_baseline_title(outcome)}"
    rows = outcome.traits.rows
    if not outcome.has_intervals:
        units = f"{rows} or groups" if outcome.traits.input is None else f"{setup['group']}s"
        return (
            f"{use} for now. Comparing methods takes at least {MIN_CLUSTERS} independent {units}, and this comparison "
            f"has {outcome.n_clusters}."
        )
    probe_method = setup["judged"]
    if probe_method is None:
        return f"{use}. These {rows} have no hidden layers to probe, and no other method clearly beats it."
    if outcome.verdict(probe_method) == "worse":
        loss = -outcome.gain(probe_method, outcome.traits.baseline)
        return f"{use}. On these {rows}, the NLL of probe scaling is {loss:.1%} higher."
    advice = f"{use}, which is simple and is not clearly beaten. More {outcome.traits.inputs} may show a gain"
    if setup["blocks"] and not setup["n_train"] and outcome.traits.predicts_class:
        return f"{advice}, and so may training the probes on the network's training set, with {option('train')}."
    return f"{advice}."


def _advice_to_change(outcome: Outcome, method: str) -> str:
    is_clear = outcome.verdict(method) == "better"
    if method == "uncalibrated" and not is_clear:
        return "Leave the network uncalibrated, since no method clearly improves on it."
    gain = outcome.gain(method, outcome.traits.baseline)
    advice = f"Use {traits_of(method).title}. Its NLL is {gain:.1%} below that of {_baseline_title(outcome)}."
    if not is_clear:
        advice += f" That gain is likely, but it would take more {outcome.traits.inputs} to be sure."
    return advice


def _notes_on_data(sets: ComparisonSets, diagnostics: Diagnostics, outcome: Outcome, setup: Setup) -> list[Note | None]:
    """Return the notes on near copies within each set, and on the labels, such as absent or unbalanced classes."""
    notes = [labelled.near_copies_note for labelled in (sets.holdout, *sets.tests.values())]
    if not outcome.traits.predicts_class:
        return [*notes, *diagnostics.of_responses()]
    notes.append(diagnostics.class_subset())
    notes.append(zero_probabilities(sets.holdout.X, sets.holdout.columns))
    if setup["class_prior"] is None:
        best = min(outcome.methods, key=outcome.nll)
        notes.append(diagnostics.class_mix(outcome.gain(best, outcome.traits.baseline)))
    return notes


def _seen_by_network_note(sets: ComparisonSets, diagnostics: Diagnostics) -> Note | None:
    """Return a note if the network seems to have been trained on the hold-out rows."""
    if not sets.tests:
        return diagnostics.seen_by_network()
    note = diagnostics.easier_than(_diagnostics(sets.first_scored))
    # A test set is better evidence than the hold-out set alone, unless the network makes no hold-out errors at all.
    if note is None and diagnostics.error_rate == 0:
        return diagnostics.seen_by_network()
    return note


def _no_interval_note(scored: LabelledSet, outcome: Outcome) -> Note | None:
    """Return a note if a set has too few independent rows to compare methods, and say what ties its rows."""
    if outcome.has_intervals:
        return None
    traits = outcome.traits
    rows = counted(outcome.n_rows, traits.row)
    effect = f"and it takes {MIN_CLUSTERS} to tell a difference from noise"
    if has_few_groups(outcome.clusters):
        effect = "so there is no confidence interval"
    if outcome.n_clusters == outcome.n_rows:
        return Note("few rows", f"The {scored.description} has only {rows}, {effect}. Label more {traits.inputs}.")
    groups = counted(outcome.n_clusters, scored.group_noun)
    remedy = "Add other groups."
    if scored.group_noun == traits.input:
        remedy = f"Add other {traits.inputs}."
    elif scored.group_names is None:
        groups += " of copies"
        remedy = f"Add other {traits.inputs}."
    elif scored.groups_source is not None:
        groups += f" (from {scored.groups_source})"
        remedy = (
            "A group is rows that depend on each other, such as one speaker's. If these are such groups, add others. "
            "If they only describe independent rows, as control and treated do, leave them out or rename their column."
        )
    return Note("few rows", f"The {scored.description} has {rows} in only {groups}, {effect}. {remedy}")


def _few_rows_note(scored: LabelledSet, outcome: Outcome, recommended: str, candidates: list[str]) -> Note | None:
    """Return a note if the rows cannot rule out that another method is much better than the recommended one."""
    gains = {name: _largest_plausible_gain(outcome, name, recommended) for name in candidates}
    rival = max(gains, key=lambda name: gains[name])
    if not gains[rival] > _COSTLY_MISSED_GAIN:  # The gain may be NaN.
        return None
    rows = counted(outcome.n_rows, outcome.traits.row)
    if outcome.n_clusters < outcome.n_rows:
        rows += f" in {counted(outcome.n_clusters, scored.group_noun)}"
    text = (
        f"{rows} are too few to be sure that {recommended!r} is the best choice: the NLL of {rival!r} may be up "
        f"to {gains[rival]:.1%} lower. Label more {outcome.traits.inputs}, and compare again."
    )
    return Note("few rows", text)


def _largest_plausible_gain(outcome: Outcome, method: str, other: str) -> float:
    """Return the gain of `method` over `other` at the favourable end of its 95% interval."""
    if method == other or outcome.nll(other) == 0 or not np.isfinite(outcome.nll(method)):
        return 0.0
    return min(1.0, -outcome.difference("nll", method, other).low / outcome.nll(other))


def _diagnostics(labelled: LabelledSet) -> Diagnostics:
    logits = labelled.X.shifted_logits()
    errors_come_in_groups = labelled.traits.input is not None
    return Diagnostics(logits, labelled.columns, np.ones(len(logits)), labelled.groups, errors_come_in_groups)
