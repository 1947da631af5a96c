"""Choose the module calls to probe: automatically, or by name.

A *cut* is a call whose output is all that the rest of the network knows of the signal. A residual block is
one; the convolutions inside it are not. The blocks of a network are its repeated cuts of two or more layers.
A network that is not made of such blocks is probed at each layer, after its activation.
"""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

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
    if isinstance(blocks, str):
        return _Graph(trace).automatic() if blocks == "auto" else _named(trace, [blocks])
    return _named(trace, blocks)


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
    parts, wanted_parts = call.name.split("."), wanted.split(".")
    return number in ("", str(call.number)) and (
        wanted == call.name or (len(parts) == len(wanted_parts) and all(map(fnmatchcase, parts, wanted_parts)))
    )


class _Graph:
    def __init__(self, trace: Trace) -> None:
        self.root, self.steps = trace.root, trace.steps
        # Only steps that reach the logits count, which leaves out auxiliary heads.
        last = len(self.steps) - 1 if self.root.producer is None else self.root.producer
        self.last_use = {last: len(self.steps)}
        for index in range(last, -1, -1):
            if index in self.last_use:
                for source in self.steps[index].sources:
                    self.last_use.setdefault(source, index)
        is_layer = [step.weighted and index in self.last_use for index, step in enumerate(self.steps)]
        self.layers = [index for index, flag in enumerate(is_layer) if flag]
        self.layers_before = [0, *accumulate(is_layer)]
        changes = [0] * (len(self.steps) + 2)
        for index, use in self.last_use.items():
            changes[index + 1] += 1
            changes[use + 1] -= 1
        self.alive = list(accumulate(changes))  # How many earlier results are still needed at each step.
        units = [call for call in self.root.walk() if self._is_unit(call)]
        self.repeats = Counter(type(call.module) for call in units)
        self.stages = {type(call.module) for call in units if self._holds_repeats(call)}
        # A list of blocks may hold only one, as a transformer of one layer does.
        self.lone = {m[0] for m in self.root.module.modules() if isinstance(m, nn.ModuleList) and len(m) == 1}

    def automatic(self) -> list[Choice]:
        blocks = list(self._blocks_in(self.root))
        choices: list[Choice] = [(call, None) for call in blocks]
        if len(blocks) < 2 or 3 * sum(map(self._n_layers, blocks)) < 2 * (len(self.layers) - 1):
            for layer, following in zip(self.layers, self.layers[1:], strict=False):
                if not any(call.start <= layer < call.stop for call in blocks):
                    choices.extend(self._after_activation(layer, following))
        return sorted(choices, key=lambda choice: choice[0].stop)

    def _n_layers(self, call: Call) -> int:
        return self.layers_before[call.stop] - self.layers_before[call.start]

    def _is_cut(self, call: Call) -> bool:
        return self.last_use.get(call.producer or 0, -1) >= call.stop and self.alive[call.stop] == 1

    def _is_unit(self, call: Call) -> bool:
        return self._n_layers(call) >= 2 and self._is_cut(call) and call.stop <= self.layers[-1]

    def _holds_repeats(self, call: Call) -> bool:
        inside = [c for c in call.walk() if self._is_unit(c) and type(c.module) is not nn.Sequential]
        return max(Counter(type(c.module) for c in inside).values(), default=0) >= 2

    def _divides(self, call: Call) -> bool:
        """Whether a cut inside it has layers on both sides."""
        before, after = self.layers_before[call.start], self.layers_before[call.stop]
        return any(self._is_cut(c) and before < self.layers_before[c.stop] < after for c in call.walk())

    def _blocks_in(self, parent: Call) -> Iterator[Call]:
        for call in parent.children:
            kind = type(call.module)
            member = isinstance(parent.module, nn.Sequential) and 2 * self._n_layers(call) < len(self.layers)
            repeated = self.repeats[kind] >= 2 or call.module in self.lone
            whole = (member or repeated) and kind is not nn.Sequential and kind not in self.stages
            wraps = any(self._is_unit(c) and self._n_layers(c) == self._n_layers(call) for c in call.walk())
            if self._is_unit(call) and (whole or not (wraps or self._divides(call))):
                yield call
            else:
                yield from self._blocks_in(call)

    def _after_activation(self, layer: int, following: int) -> Iterator[Choice]:
        between = [index for index in range(layer, following) if index in self.last_use]
        activation = next((index for index in between if self.steps[index].name in ACTIVATIONS), None)
        if activation is None:  # Stop short of pooling and reshaping, but after any normalisation.
            end = max(i for i in between if i == layer or self.steps[i].name.endswith("_norm"))
        else:
            end = activation
        calls = [c for c in self.root.walk() if c.producer in between and c.stop <= following]
        calls = [c for c in calls if self._n_layers(c) <= 1]
        # The outermost call that holds both the layer and its activation names the block best.
        whole = [c for c in calls if c.start <= layer and c.stop > end]
        exact = [c for c in calls if c.start <= end < c.stop]
        earlier = [c for c in calls if c.stop <= end]
        if whole or exact:
            candidates = whole or exact
            yield [c for c in candidates if c.stop == candidates[0].stop][-1], None
        elif earlier:
            name = None if activation is None else self.steps[activation].name
            yield earlier[-1], None if name == "prelu" else name
