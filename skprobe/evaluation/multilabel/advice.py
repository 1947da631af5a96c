"""What a comparison of many labels a row concludes: which method to use, why, and notes on what may mislead."""

from collections.abc import Mapping

import numpy as np

from skprobe.calibrators.catalogue import MULTILABEL_METHODS, both_sets_methods, traits_of
from skprobe.evaluation.advice import Conclusion, notes_on_precision, recommend
from skprobe.evaluation.multilabel.outcome import MultiLabelOutcome
from skprobe.evaluation.significance import MIN_CLUSTERS, paired_interval
from skprobe.evaluation.splits import ComparisonSets, LabelledSet
from skprobe.messages import listing, option
from skprobe.multilabel.diagnostics import LabelDiagnostics
from skprobe.probes.logits import network_scores
from skprobe.rows.notes import Note
from skprobe.scoring.multilabel import log_losses

_SMALL_GAIN = 0.02  # The advice calls a gain of less than this share of the NLL small.
# The hold-out set counts as easier if the network's NLL on it is surely below this share of its NLL on the test set.
_EASIER_SHARE = 0.85


def conclude(
    sets: ComparisonSets,
    outcomes: Mapping[str, MultiLabelOutcome],
    candidates: list[str],
    overlap_notes: list[Note | None],
) -> Conclusion:
    """Recommend one of `candidates`, which are sorted from the simplest, and gather the notes.

    The first of `outcomes` decides.
    """
    outcome = next(iter(outcomes.values()))
    if outcome.has_intervals:
        recommended = recommend(outcome, candidates)
        sentences = [_reason(outcome, recommended), *_on_probes(sets, outcome, recommended)]
    else:
        # So few rows cannot fit a curve for each label on its own.
        recommended = "pooled" if "pooled" in candidates else candidates[0]
        sentences = [
            f"Use {_title(recommended)} for now. Comparing methods takes at least {MIN_CLUSTERS} independent rows or "
            f"groups, and this comparison has {outcome.n_clusters}."
        ]
    worse_on = [name for name, each in outcomes.items() if each.verdict(recommended) == "worse"]
    if worse_on:
        baseline = _title(outcome.traits.baseline)
        sentences.append(f"But if you expect data like {listing(worse_on)}, use {baseline}, which is better there.")
    sentences.append(traits_of(recommended, "multilabel").caveat)

    holdout = sets.holdout
    diagnostics = LabelDiagnostics(
        network_scores(holdout.X), holdout.columns, np.ones(len(holdout.X)), holdout.class_names
    )
    notes = [
        *overlap_notes,
        *(labelled.near_copies_note for labelled in (holdout, *sets.tests.values())),
        *diagnostics.notes(),
        _easier_holdout_note(sets),
        *notes_on_precision(sets, outcomes, recommended, candidates),
    ]
    advice = " ".join(filter(None, sentences))
    return Conclusion(recommended, advice, [note for note in dict.fromkeys(notes) if note is not None])


def _title(method: str) -> str:
    """Return what a sentence calls a method."""
    return traits_of(method, "multilabel").title


def _reason(outcome: MultiLabelOutcome, method: str) -> str:
    """Say which method to use, and how it stands against the baseline."""
    baseline = outcome.traits.baseline
    if method == "uncalibrated":
        return "Leave the network uncalibrated, since no method clearly improves on it."
    use = f"Use {_title(method)}."
    if method == baseline:
        return f"{use} No other method clearly beats it."
    gain = outcome.gain(method, baseline)
    if outcome.verdict(method) == "better":
        return f"{use} Its NLL is {gain:.1%} below that of {_title(baseline)}."
    side = "below" if gain > 0 else "above"
    standing = f"Its NLL is {abs(gain):.1%} {side} that of {_title(baseline)}, which is no clear difference."
    return f"{use} It is the simplest method that no other clearly beats. {standing}"


def _on_probes(sets: ComparisonSets, outcome: MultiLabelOutcome, recommended: str) -> list[str]:
    """Say what the hidden layers add to the best built-in method that needs only the logits."""
    if not sets.holdout.X.block_names:
        return ["These rows have no hidden layers to probe."]
    catalogue = MULTILABEL_METHODS | both_sets_methods("multilabel")
    built_in = [name for name in outcome.methods if name in catalogue]
    on_logits = min((name for name in built_in if not catalogue[name].needs_blocks), key=outcome.nll)
    with_probes = [name for name in built_in if catalogue[name].needs_blocks]
    if recommended in with_probes:
        gain = outcome.gain(recommended, on_logits)
        if gain >= _SMALL_GAIN:
            return []
        return [
            f"The gain from the probes is small: {gain:.1%} over {_title(on_logits)}, which needs no hidden layers and "
            "is simpler to serve."
        ]
    if not with_probes or recommended not in built_in:
        return []
    sentence = "The probes add nothing clear on these rows. More rows may show a gain"
    if sets.training is None:
        sentence += f", and so may training the probes on the network's training set, with {option('train')}"
    return [f"{sentence}."]


def _easier_holdout_note(sets: ComparisonSets) -> Note | None:
    """Return a note if the network does clearly better on the hold-out set than on the first test set."""
    if not sets.tests:
        return None
    on_holdout, on_test = (
        paired_interval(_network_losses(labelled), labelled.clusters, level=0.99)
        for labelled in (sets.holdout, sets.first_scored)
    )
    if not on_holdout.high < _EASIER_SHARE * on_test.low:  # The ends may be NaN.
        return None
    return Note(
        "seen by network",
        f"The network's NLL is {on_holdout.mean:.3g} on the hold-out set, but {on_test.mean:.3g} on the "
        f"{sets.first_scored.description}. It may have been trained on the hold-out rows, or the test rows may be of "
        "another kind. Calibrate on rows that the network never saw, and that are like the live ones.",
    )


def _network_losses(labelled: LabelledSet) -> np.ndarray:
    """Return each row's mean log loss over its known labels, for the network as it is."""
    losses = log_losses(labelled.columns, network_scores(labelled.X))
    return np.average(losses, axis=1, weights=labelled.columns >= 0)
