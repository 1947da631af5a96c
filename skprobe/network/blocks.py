"""Choose the module calls to probe, automatically or by name.

The automatic choice reads a trace, in these terms:

- A *layer* is an operation that applies weights: a convolution or a linear layer.
- A *cut* is a module call whose output is all that the rest of the network sees of the signal, like a cut vertex of a
  graph. A residual block is a cut. The convolutions inside it are not, because the skip connection passes them by.
- A *candidate* is a cut that holds two or more layers and ends before the network's last layer.

The blocks of a network are its repeated candidates. A network that is not made of such blocks is probed at each layer,
after the activation.
"""

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from torch import nn

from skprobe.common.modules import modules_of
from skprobe.messages import listing
from skprobe.network.trace import ACTIVATIONS, Call, Trace

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Block(NamedTuple):
    """A call to probe. `activation` is to be applied to its output, if the network does so with a plain function."""

    call: Call
    activation: str | None = None


def choose_blocks(trace: Trace, blocks: str | Sequence[str]) -> list[Block]:
    """Return the blocks in the order in which they run. `blocks` is "auto", a pattern of names, or several patterns."""
    if blocks == "auto":
        return _transformer_layers(trace) or _Graph(trace).choose()
    patterns = [blocks] if isinstance(blocks, str) else blocks
    return _matching_blocks(trace, patterns)


def _matching_blocks(trace: Trace, patterns: Sequence[str]) -> list[Block]:
    calls = list(trace.root.walk())
    chosen = set()
    for pattern in patterns:
        found = [call.label for call in calls if _matches(call, pattern)]
        if not found:
            labels = [call.label for call in calls]
            similar = difflib.get_close_matches(pattern, labels, n=6, cutoff=0.5) or labels
            raise ValueError(
                f"No module that ran in the forward pass matches the block {pattern!r}. Choose among those that ran, "
                f"such as {listing(similar)}. In a pattern, * stands for one part of a dotted name."
            )
        chosen.update(found)
    return [Block(call) for call in calls if call.label in chosen]


def _matches(call: Call, pattern: str) -> bool:
    """Tell whether a pattern selects a call. "name" selects every call of that module, and "name#2" its second."""
    name, _, number = pattern.partition("#")
    if number not in ("", str(call.number)):
        return False
    if name == call.name:
        return True
    parts = call.name.split(".")
    pattern_parts = name.split(".")
    return len(parts) == len(pattern_parts) and all(map(fnmatchcase, parts, pattern_parts))


def _transformer_layers(trace: Trace) -> list[Block]:
    """Return the layers of any transformers model inside the network that generates text or has a decoder.

    Cuts do not find them: a decoder reads the encoder's output in every layer, so none of its layers is a cut.
    """
    layers: set[nn.Module] = set()
    for model in filter(_has_decoder, modules_of(trace.root.module)):
        for module in modules_of(model):
            if isinstance(module, nn.ModuleList):
                layers.update(member for member in module if list(member.children()))
    return [Block(call) for call in _outermost_calls(trace.root, layers)]


def _has_decoder(module: nn.Module) -> bool:
    if not hasattr(type(module), "can_generate"):
        return False
    model = cast("PreTrainedModel", module)
    return bool(model.can_generate() or model.config.is_encoder_decoder)


def _outermost_calls(parent: Call, modules: set[nn.Module]) -> Iterator[Call]:
    """Yield the calls of `modules` that are not inside another call of one of them."""
    for call in parent.children:
        if call.module in modules:
            yield call
        else:
            yield from _outermost_calls(call, modules)


def last_uses(trace: Trace) -> dict[int, int]:
    """Map each operation to the last one that reads its result.

    Operations whose results never reach the logits, such as those of an auxiliary head, are left out.
    """
    n_operations = len(trace.operations)
    final = n_operations - 1 if trace.root.producer is None else trace.root.producer
    last_use = {final: n_operations}
    for index in range(final, -1, -1):
        if index in last_use:
            for source in trace.operations[index].sources:
                last_use.setdefault(source, index)
    return last_use


def _count_live_results(last_use: dict[int, int], n_operations: int) -> NDArray[np.int_]:
    """Return, for each operation, how many earlier results are still needed when it starts."""
    n_live = np.zeros(n_operations + 1, int)
    for index, use in last_use.items():
        n_live[index + 1 : use + 1] += 1
    return n_live


class _Graph:
    """The data flow of a traced network, from which `choose` picks the blocks."""

    def __init__(self, trace: Trace) -> None:
        self.root = trace.root
        self.operations = trace.operations
        self.last_use = last_uses(trace)
        self.n_live = _count_live_results(self.last_use, len(self.operations))
        self.layers = [index for index in sorted(self.last_use) if self.operations[index].is_layer]
        candidates = self._candidates_in(self.root)
        self.n_candidates_by_class = Counter(type(call.module) for call in candidates)
        # A stage is a container of repeated blocks. Stages repeat too, but the blocks inside them are chosen.
        self.stage_classes = {type(call.module) for call in candidates if self._holds_repeats(call)}
        # A list of blocks may hold only one, as in a transformer of one layer.
        lists = [module for module in modules_of(self.root.module) if isinstance(module, nn.ModuleList)]
        self.sole_members = {members[0] for members in lists if len(members) == 1}

    def choose(self) -> list[Block]:
        """Return the repeated blocks. Unless several hold two thirds of the hidden layers, add the other layers too."""
        calls = list(self._blocks_in(self.root))
        blocks = [Block(call) for call in calls]
        n_covered = sum(self._n_layers(call) for call in calls)
        n_hidden = len(self.layers) - 1
        if len(calls) < 2 or 3 * n_covered < 2 * n_hidden:
            for layer, next_layer in pairwise(self.layers):
                if any(call.start <= layer < call.stop for call in calls):
                    continue
                block = self._block_of_layer(layer, next_layer)
                if block is not None:
                    blocks.append(block)
        return sorted(blocks, key=lambda block: block.call.stop)

    def _blocks_in(self, parent: Call) -> Iterator[Call]:
        """Yield the outermost candidates that are repeated, or that cannot be divided."""
        for call in parent.children:
            if self._is_candidate(call) and (self._is_repeated(call, parent) or not self._can_be_divided(call)):
                yield call
            else:
                yield from self._blocks_in(call)

    def _n_layers(self, call: Call) -> int:
        return self._n_layers_between(call.start, call.stop)

    def _n_layers_between(self, start: int, stop: int) -> int:
        return bisect_left(self.layers, stop) - bisect_left(self.layers, start)

    def _is_cut(self, call: Call) -> bool:
        is_used_afterwards = self.last_use.get(call.producer or 0, -1) >= call.stop
        return is_used_afterwards and self.n_live[call.stop] == 1

    def _is_candidate(self, call: Call) -> bool:
        return self._n_layers(call) >= 2 and self._is_cut(call) and call.stop <= self.layers[-1]

    def _candidates_in(self, call: Call) -> list[Call]:
        return [inner for inner in call.walk() if self._is_candidate(inner)]

    def _holds_repeats(self, call: Call) -> bool:
        """Tell whether two candidates inside the call have the same class, other than nn.Sequential."""
        counts = Counter(type(inner.module) for inner in self._candidates_in(call))
        return any(count > 1 for kind, count in counts.items() if kind is not nn.Sequential)

    def _is_repeated(self, call: Call, parent: Call) -> bool:
        """Tell whether the call is one block of a series, and not a container of such a series."""
        kind = type(call.module)
        if kind is nn.Sequential or kind in self.stage_classes:
            return False
        if isinstance(parent.module, nn.Sequential) and 2 * self._n_layers(call) < len(self.layers):
            return True  # A small member of a Sequential is one of a series even if no other has its class.
        return self.n_candidates_by_class[kind] >= 2 or call.module in self.sole_members

    def _can_be_divided(self, call: Call) -> bool:
        """Tell whether the call only wraps another candidate, or holds a cut that has layers on both sides."""
        n_layers = self._n_layers(call)
        if any(self._n_layers(inner) == n_layers for inner in self._candidates_in(call)):
            return True
        cuts = filter(self._is_cut, call.walk())
        return any(0 < self._n_layers_between(call.start, cut.stop) < n_layers for cut in cuts)

    def _block_of_layer(self, layer: int, next_layer: int) -> Block | None:
        """Return the block that gives a single layer's output after its activation, or None if no module does."""
        between = [index for index in range(layer, next_layer) if index in self.last_use]
        end = self._end_of_layer(between)
        calls = [
            call
            for call in self.root.walk()
            if call.producer in between and call.stop <= next_layer and self._n_layers(call) <= 1
        ]
        holding_end = [call for call in calls if call.start <= end < call.stop]
        if holding_end:
            # A call that holds both the layer and its activation names the block best. Of the calls that end first,
            # the outermost is taken, which is the last in the list.
            holding_both = [call for call in holding_end if call.start <= layer]
            best = holding_both or holding_end
            ending_first = [call for call in best if call.stop == best[0].stop]
            return Block(ending_first[-1])
        earlier = [call for call in calls if call.stop <= end]
        if not earlier:
            return None
        # The activation is a plain function, so it is applied again to the output of the module before it. PReLU
        # cannot be, because it has weights.
        name = self.operations[end].name
        can_apply = name in ACTIVATIONS and name != "prelu"
        return Block(earlier[-1], name if can_apply else None)

    def _end_of_layer(self, between: list[int]) -> int:
        """Return the operation, among those from one layer up to the next, whose result is the layer's output.

        That is the first activation. Without one it is the last normalisation, or else the layer itself.
        """
        activations = [index for index in between if self.operations[index].name in ACTIVATIONS]
        if activations:
            return activations[0]
        normalisations = [index for index in between if self.operations[index].name.endswith("_norm")]
        return max(normalisations, default=between[0])
