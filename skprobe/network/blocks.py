"""Choose the module calls to probe: automatically, or by name.

A *cut* is a call whose output is all that the rest of the network knows of the signal. A residual block is
one; the convolutions inside it are not. The blocks of a network are its repeated cuts of two or more layers.
A network that is not made of such blocks is probed at each layer, after its activation.
"""

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from skprobe.messages import listing
from skprobe.network.trace import Call, Trace

ACTIVATIONS = {
    "celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu", "relu", "relu6", "selu",
    "sigmoid", "silu", "softplus", "tanh",
}  # fmt: skip

# A call, and the activation to apply to its output when the network does that with a function.
Choice = tuple[Call, str | None]


def choose_blocks(trace: Trace, blocks: str | Sequence[str]) -> list[Choice]:
    if blocks == "auto":
        return _stacked_layers(trace) or _Graph(trace).automatic()
    return _named(trace, [blocks] if isinstance(blocks, str) else blocks)


def _stacked_layers(trace: Trace) -> list[Choice]:
    """The layers of a transformers model that generates or has a decoder, where cuts do not find them.

    The encoder's output is needed all through a decoder, so no layer of that is a cut.
    """
    stacks = [module for module in trace.root.module.modules() if _has_decoder(module)]
    lists = [inner for stack in stacks for inner in stack.modules() if isinstance(inner, nn.ModuleList)]
    members = {member for layers in lists for member in layers if next(member.children(), None) is not None}
    return [(call, None) for call in _outermost(trace.root, members)]


def _has_decoder(module: nn.Module) -> bool:
    if not hasattr(type(module), "can_generate"):
        return False
    model: Any = module
    return bool(model.can_generate() or model.config.is_encoder_decoder)


def _outermost(parent: Call, modules: set[nn.Module]) -> Iterator[Call]:
    for call in parent.children:
        if call.module in modules:
            yield call
        else:
            yield from _outermost(call, modules)


def _named(trace: Trace, patterns: Sequence[str]) -> list[Choice]:
    calls = list(trace.root.walk())
    chosen = set()
    for pattern in patterns:
        found = [call.label for call in calls if _matches(call, pattern)]
        if not found:
            labels = [call.label for call in calls]
            close = difflib.get_close_matches(pattern, labels, n=6, cutoff=0.5) or labels
            raise ValueError(
                f"No module that ran in the forward pass matches the block {pattern!r}. Some that did: "
                f"{listing(close)}. In a pattern, * stands for one part of a dotted name."
            )
        chosen.update(found)
    return [(call, None) for call in calls if call.label in chosen]


def _matches(call: Call, pattern: str) -> bool:
    """A name means every call of that module, and "name#2" its second."""
    wanted, _, number = pattern.partition("#")
    parts = call.name.split(".")
    wanted_parts = wanted.split(".")
    return number in ("", str(call.number)) and (
        wanted == call.name or (len(parts) == len(wanted_parts) and all(map(fnmatchcase, parts, wanted_parts)))
    )


def _last_uses(trace: Trace) -> dict[int, int]:
    """The last step to need each step's result. Steps that never reach the logits, as in auxiliary heads, have none."""
    last = len(trace.steps) - 1 if trace.root.producer is None else trace.root.producer
    last_use = {last: len(trace.steps)}
    for index in range(last, -1, -1):
        if index in last_use:
            for source in trace.steps[index].sources:
                last_use.setdefault(source, index)
    return last_use


def _count_alive(last_use: dict[int, int], n_steps: int) -> np.ndarray:
    """How many earlier results are still needed at each step."""
    alive = np.zeros(n_steps + 1, int)
    for index, use in last_use.items():
        alive[index + 1 : use + 1] += 1
    return alive


class _Graph:
    """A *layer* is a step with parameters. A *unit* is a cut of two or more layers, before the last layer."""

    def __init__(self, trace: Trace) -> None:
        self.root = trace.root
        self.steps = trace.steps
        self.last_use = _last_uses(trace)
        self.alive = _count_alive(self.last_use, len(self.steps))
        self.layers = [index for index in sorted(self.last_use) if self.steps[index].weighted]
        units = self._units_in(self.root)
        self.repeats = Counter(type(call.module) for call in units)
        self.stages = {type(call.module) for call in units if self._holds_repeats(call)}
        # A list of blocks may hold only one, as a transformer of one layer does.
        self.lone = {m[0] for m in self.root.module.modules() if isinstance(m, nn.ModuleList) and len(m) == 1}

    def automatic(self) -> list[Choice]:
        blocks = list(self._blocks_in(self.root))
        choices: list[Choice] = [(call, None) for call in blocks]
        hold_most_layers = 3 * sum(map(self._n_layers, blocks)) >= 2 * (len(self.layers) - 1)
        if len(blocks) < 2 or not hold_most_layers:
            for layer, following in pairwise(self.layers):
                if not any(call.start <= layer < call.stop for call in blocks):
                    choices.extend(self._after_activation(layer, following))
        return sorted(choices, key=lambda choice: choice[0].stop)

    def _n_layers(self, call: Call) -> int:
        return self._n_layers_between(call.start, call.stop)

    def _n_layers_between(self, start: int, stop: int) -> int:
        return bisect_left(self.layers, stop) - bisect_left(self.layers, start)

    def _is_cut(self, call: Call) -> bool:
        return self.last_use.get(call.producer or 0, -1) >= call.stop and self.alive[call.stop] == 1

    def _is_unit(self, call: Call) -> bool:
        return self._n_layers(call) >= 2 and self._is_cut(call) and call.stop <= self.layers[-1]

    def _units_in(self, call: Call) -> list[Call]:
        return [inner for inner in call.walk() if self._is_unit(inner)]

    def _holds_repeats(self, call: Call) -> bool:
        kinds = [type(unit.module) for unit in self._units_in(call) if type(unit.module) is not nn.Sequential]
        return len(set(kinds)) < len(kinds)

    def _is_repeated(self, call: Call, parent: Call) -> bool:
        """Whether it is one of a series, and no mere container of a series."""
        kind = type(call.module)
        if kind is nn.Sequential or kind in self.stages:
            return False
        is_small_member = isinstance(parent.module, nn.Sequential) and 2 * self._n_layers(call) < len(self.layers)
        return is_small_member or self.repeats[kind] >= 2 or call.module in self.lone

    def _has_parts(self, call: Call) -> bool:
        """Whether it only wraps another unit, or a cut inside it has layers on both sides."""
        n_layers = self._n_layers(call)
        wraps = any(self._n_layers(unit) == n_layers for unit in self._units_in(call))
        cuts = filter(self._is_cut, call.walk())
        return wraps or any(0 < self._n_layers_between(call.start, cut.stop) < n_layers for cut in cuts)

    def _blocks_in(self, parent: Call) -> Iterator[Call]:
        for call in parent.children:
            if self._is_unit(call) and (self._is_repeated(call, parent) or not self._has_parts(call)):
                yield call
            else:
                yield from self._blocks_in(call)

    def _end_of_layer(self, between: list[int]) -> int:
        """Its activation. Without one, stop short of pooling and reshaping, but after any normalisation."""
        activations = [index for index in between if self.steps[index].name in ACTIVATIONS]
        norms = [index for index in between if self.steps[index].name.endswith("_norm")]
        return activations[0] if activations else max(norms, default=between[0])

    def _after_activation(self, layer: int, following: int) -> Iterator[Choice]:
        between = [index for index in range(layer, following) if index in self.last_use]
        end = self._end_of_layer(between)
        calls = [c for c in self.root.walk() if c.producer in between and c.stop <= following]
        calls = [c for c in calls if self._n_layers(c) <= 1]
        holding_end = [c for c in calls if c.start <= end < c.stop]
        earlier = [c for c in calls if c.stop <= end]
        # The outermost call that holds both the layer and its activation names the block best.
        if candidates := [c for c in holding_end if c.start <= layer] or holding_end:
            yield [c for c in candidates if c.stop == candidates[0].stop][-1], None
        elif earlier:
            name = self.steps[end].name
            yield earlier[-1], name if name in ACTIVATIONS - {"prelu"} else None
