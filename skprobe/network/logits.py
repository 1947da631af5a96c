"""Choose the logits among a model's outputs: by the user's word, or else by names, data flow and widths."""

import math
import re
from collections.abc import Callable, Set
from dataclasses import dataclass

from skprobe.messages import warn
from skprobe.network.blocks import ACTIVATIONS
from skprobe.network.inputs import main_tensor
from skprobe.network.outputs import Route, find_route
from skprobe.network.trace import Output, Trace

OPTION = "--output (output=)"
# The numbers of classes that the data's labels or names suggest. It may read the data, so it is asked only in doubt.
ClassCounts = Callable[[], Set[int]]

_MOST_SHOWN = 20
_OTHER_THAN_LOGITS = re.compile(r"feat|emb|hidden|proj|latent|aux|loss|attn|attention|pooler", re.IGNORECASE)
_ENDS_FEATURES = ACTIVATIONS - {"sigmoid"} | {"normalize", "layer_norm"}
_KEEPS_THE_KIND = re.compile(r"pool|dropout|flatten|view|reshape|squeeze|mean|getitem|contiguous|clone|detach")


@dataclass(frozen=True, eq=False)
class _Candidate:
    output: Output
    width: int
    layers: frozenset[int]  # The steps with parameters that it descends from.
    depth: int  # The longest chain of those.
    looks_hidden: bool  # By its name, or by ending in an activation.

    @property
    def n_classes(self) -> int:
        return max(self.width, 2)

    def feeds(self, other: "_Candidate") -> bool:
        return self.layers < other.layers and self.depth < other.depth

    def may_precede(self, other: "_Candidate") -> bool:
        """As an early exit does the last one. A second task's deeper head looks just the same."""
        return self.width == other.width and self.depth < other.depth

    def sums_up(self, other: "_Candidate") -> bool:
        """As a confidence does the scores."""
        return self.width == 1 < other.width and self.layers == other.layers


def named_output(seen: Trace, name: str) -> Output:
    if seen.outputs[0].route == ():
        if name not in ("0", "-1"):
            raise ValueError(f"{OPTION} is {name!r}, but the model returns just one tensor. Drop the option.")
        return seen.outputs[0]
    route = find_route(seen.result, name)
    for output in seen.outputs:
        if output.route == route:
            return output
    raise ValueError(f"{OPTION} is {name!r}, which is no tensor of scores. The model returns {_described(seen)}.")


def choose_output(seen: Trace, class_counts: ClassCounts) -> Output:
    """A doubt is announced if the first output may be them, else refused."""
    if len(seen.outputs) == 1:
        return seen.outputs[0]
    if named := _called_logits(seen):
        return named
    everything = [_candidate(seen, output) for output in seen.outputs]
    rows = [one for one in everything if has_rows(one.output, seen.n_rows)]
    usual = main_tensor(seen.result)
    first = next((one for one in everything if one.output.tensor is usual), everything[0])
    heads = [one for one in rows if not one.looks_hidden and not any(map(one.feeds, everything))]
    if first in heads and all(one.layers == first.layers and one.width == first.width for one in heads):
        return first.output  # Any others are the same scores in another form.
    if len(heads) == 1 and first.feeds(heads[0]) and (first not in rows or first.looks_hidden):
        return heads[0].output
    chosen, is_sure = _by_width(first, rows, heads, class_counts())
    if chosen is None:
        raise ValueError(
            f"The model returns {_described(seen)}, and does not say which are the logits. If one is a score for "
            f"each class, and not features, name it with {OPTION}."
        )
    if not is_sure:
        deeper = [one.output.name for one in heads if chosen.may_precede(one)]
        caveat = f", though {deeper[-1]!r} lies deeper, as the last of several exits would" if deeper else ""
        warn(
            f"The model returns {_described(seen)}. The output {chosen.output.name!r} is taken as the logits{caveat}. "
            f"Name it, or another, with {OPTION}."
        )
    return chosen.output


def recorded_route(seen: Trace, output: Output) -> Route | None:
    """None where the logits are found without one."""
    return None if output.tensor is main_tensor(seen.result) else output.route


def has_rows(output: Output, n_rows: int) -> bool:
    return len(output.tensor) == n_rows and math.prod(output.tensor.shape[2:]) == 1


def _called_logits(seen: Trace) -> Output | None:
    named = [output for output in seen.outputs if output.route[-1].lower() in ("logits", "logit")]
    named = [output for output in named if len(output.route) == 1] or named
    return named[0] if len(named) == 1 else None


def _by_width(
    first: _Candidate, rows: list[_Candidate], heads: list[_Candidate], counts: Set[int]
) -> tuple[_Candidate | None, bool]:
    """The logits, if any output can be defended as them, and whether there is no doubt."""
    fitting = [one for one in heads if one.n_classes in counts]
    if first in heads:
        rivals = [one for one in fitting or heads if one is not first]
        narrower = [one for one in rivals if 1 < one.width < first.width]
        is_widest = bool(counts) and not fitting and any(one.width >= min(counts) for one in narrower)
        if (fitting and first not in fitting) or is_widest or any(map(first.sums_up, rivals)):
            return None, False
        return first, not rivals
    if len(fitting) == 1:
        return fitting[0], True
    if first in rows and not fitting and first.n_classes in counts and not (first.looks_hidden and heads):
        return first, False  # Logits from which the model computes something more.
    if len(heads) == 1 and (first not in rows or heads[0].width < first.width):
        return heads[0], False
    if first in rows and not counts and not (first.looks_hidden and heads):
        return first, False  # Unlabelled rows. A calibrator refuses them if it was fitted on another output.
    return None, False


def _candidate(seen: Trace, output: Output) -> _Candidate:
    depths = _depths(seen, output.producer)
    layers = frozenset(index for index in depths if seen.steps[index].weighted)
    modules = [call.name for call in seen.root.walk() if call.producer == output.producer]
    is_named_so = any(map(_OTHER_THAN_LOGITS.search, output.route)) or any("aux" in name.lower() for name in modules)
    looks_hidden = is_named_so or not layers or _ending(seen, output.producer or 0) in _ENDS_FEATURES
    return _Candidate(output, math.prod(output.tensor.shape[1:]), layers, max(depths.values(), default=0), looks_hidden)


def _depths(seen: Trace, last: int | None) -> dict[int, int]:
    """For each step that `last` descends from, the most layers on a way from it to `last`."""
    depths = {} if last is None else {last: int(seen.steps[last].weighted)}
    for index in range(last or 0, 0, -1):
        for source in seen.steps[index].sources if index in depths else ():
            depths[source] = max(depths.get(source, 0), depths[index] + seen.steps[source].weighted)
    return depths


def _ending(seen: Trace, index: int) -> str:
    while _KEEPS_THE_KIND.search(seen.steps[index].name):
        index = seen.steps[index].sources[0]
    return seen.steps[index].name


def _described(seen: Trace) -> str:
    shown = [f"{output.name!r} of shape {tuple(output.tensor.shape)}" for output in seen.outputs[:_MOST_SHOWN]]
    rest = f" and {len(seen.outputs) - len(shown):,} more" if len(seen.outputs) > len(shown) else ""
    return f"{', '.join(shown)}{rest} for {seen.n_rows} rows"
