"""Which method to ship, and one sentence that says why."""

from collections.abc import Mapping
from typing import Any

from skprobe.calibrators.catalogue import traits_of
from skprobe.evaluation.outcome import BASELINE, LEAST_UNITS, Outcome

# A gain this large is worth having even if it is only likely, and not yet beyond doubt. Without that, a few hundred
# rows would never show enough to leave temperature scaling, at a cost of several percent.
_WORTHWHILE_GAIN = 0.02
_LIKELY = 0.8  # The level of an interval that leaves a one in ten chance of no gain.
_NEGLIGIBLE_GAIN = 0.01


def recommend(outcome: Outcome, candidates: list[str]) -> str:
    """The first of `candidates`, which are in order of simplicity, that no other beats and no simpler one equals."""
    if outcome.n_units < LEAST_UNITS:
        return BASELINE if BASELINE in candidates else candidates[0]
    for place, method in enumerate(candidates):
        is_beaten = any(_beats(outcome, other, method) for other in candidates[place + 1 :])
        if not is_beaten and all(outcome.nll(method) < outcome.nll(simpler) for simpler in candidates[:place]):
            return method
    return min(candidates, key=outcome.nll)


def advise(outcomes: Mapping[str, Outcome], method: str, setup: dict[str, Any]) -> str:
    first = next(iter(outcomes.values()))
    judged = setup["judged"]
    if method != BASELINE:
        worse = ", ".join(name for name, outcome in outcomes.items() if outcome.verdict(method) == "worse")
        unless = f", unless you expect data like {worse}, where it is worse" if worse else ""
        return f"{_advice_to_change(first, method)}{unless}. {traits_of(method).caveat}".rstrip()
    if judged is None:
        return "With no hidden layers probe scaling is temperature scaling, and no baseline clearly beats it."
    if first.verdict(judged) == "worse":
        loss = -first.gain(judged, BASELINE)
        return f"Keep temperature scaling: probe scaling's NLL is {loss:.1%} higher on these rows."
    if first.n_units < LEAST_UNITS:
        return f"Keep temperature scaling for now: it takes at least {LEAST_UNITS} separate rows or groups to tell."
    more = "more rows" if setup["n_train"] or not setup["blocks"] else "more rows, or the training set for the probes,"
    return f"Keep temperature scaling, which is simpler; {more} may yet show a gain."


def _advice_to_change(outcome: Outcome, method: str) -> str:
    gain = outcome.gain(method, BASELINE)
    is_clear = outcome.verdict(method) == "better"
    if method == "uncalibrated" and not is_clear:
        return "Leave the network uncalibrated: no method clearly improves on it"
    doubt = "" if is_clear else "; that gain is likely, though more rows are needed to be sure"
    return f"Use {traits_of(method).title}, whose NLL is {gain:.1%} below temperature scaling's{doubt}"


def _beats(outcome: Outcome, method: str, simpler: str) -> bool:
    gain = outcome.gain(method, simpler)
    if (method, simpler) == (BASELINE, "uncalibrated") and outcome.confidence(method) < outcome.confidence(simpler):
        return gain > _NEGLIGIBLE_GAIN  # One temperature that softens the logits has no risk to weigh against that.
    if outcome.verdict(method, simpler) == "better":
        return True
    return gain >= _WORTHWHILE_GAIN and outcome.interval("nll", method, simpler, _LIKELY)[2] < 0
