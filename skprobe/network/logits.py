"""Find the logits in what a model returns, which may be any nest of tuples, dicts and dataclasses.

The user may name them. Otherwise they are chosen by the outputs' names, by the layers that each output comes from, and
by comparing the outputs' widths with the number of classes in the data.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from skprobe.messages import option, warn
from skprobe.network.inputs import main_tensor
from skprobe.network.trace import ACTIVATIONS, Trace

# The way to a tensor in what a model returns: a key, a field or an index for each level of the nest.
Route = tuple[str, ...]
# Returns the numbers of classes that the data suggests. It may read all the data, so it is called only when needed.
ClassCounts = Callable[[], Set[int]]

_MOST_SHOWN = 20  # A message lists at most this many outputs.
_NAMES_OF_FEATURES = re.compile(r"feat|emb|hidden|proj|latent|aux|loss|attn|attention|pooler", re.IGNORECASE)
# Features often come straight from one of these operations, and logits do not.
_LAST_OPERATIONS_OF_FEATURES = (ACTIVATIONS - {"sigmoid"}) | {"normalize", "layer_norm"}
# After one of these operations, features are still features and logits are still logits.
_NEUTRAL_OPERATIONS = re.compile(r"pool|dropout|flatten|view|reshape|squeeze|mean|getitem|contiguous|clone|detach")


@dataclass(frozen=True, eq=False)
class ReturnedTensor:
    """One of the tensors that a model returned."""

    route: Route
    tensor: Tensor

    @property
    def name(self) -> str:
        """The name that the option `output` takes for this tensor."""
        return ".".join(self.route)

    def has_rows(self, n_rows: int) -> bool:
        """Tell whether the tensor holds one vector for each row, as logits do."""
        return len(self.tensor) == n_rows and math.prod(self.tensor.shape[2:]) == 1


def logits_in(result: object, route: Route | None) -> Tensor:
    """Return the tensor at `route` in a model's result. If `route` is None, return the result's `main_tensor`."""
    found = result
    if route is None:
        found = main_tensor(result)
    else:
        for key in route:
            found = _members(found).get(key)
    if not isinstance(found, Tensor):
        raise ValueError(
            "The model's result has no logits where the calibrated model's had them. Use the model that was calibrated."
        )
    return found


def recorded_route(trace: Trace, output: ReturnedTensor) -> Route | None:
    """Return the route that a cache records for these logits. It is None if `logits_in` finds them without one."""
    return None if output.tensor is main_tensor(trace.result) else output.route


def named_output(trace: Trace, name: str) -> ReturnedTensor:
    """Return the output that the user named."""
    outputs = _outputs_of(trace)
    if isinstance(trace.result, Tensor):
        if name not in ("0", "-1"):
            raise ValueError(f"The model returns just one tensor, so {option('output', name)} names nothing. Drop it.")
        return outputs[0]
    route = _route_named(trace.result, name)
    for output in outputs:
        if output.route == route:
            return output
    raise ValueError(
        f"{option('output', name)} names no tensor of scores. The model returns {_describe(trace)}. Name one of those."
    )


def choose_output(trace: Trace, class_counts: ClassCounts) -> ReturnedTensor:
    """Return the output that holds the logits. Warn if that is only likely, and refuse if no output is likely."""
    outputs = _outputs_of(trace)
    if len(outputs) == 1:
        return outputs[0]
    called_logits = _called_logits(outputs)
    if called_logits is not None:
        return called_logits

    candidates = [_candidate(trace, output) for output in outputs]
    main = main_tensor(trace.result)
    default = next((candidate for candidate in candidates if candidate.output.tensor is main), candidates[0])
    heads = [candidate for candidate in candidates if candidate.is_head(candidates)]
    if default in heads and all(head.layers == default.layers and head.width == default.width for head in heads):
        return default.output  # Any other heads are the same scores in another form, such as their softmax.
    if len(heads) == 1 and default.feeds(heads[0]) and (default.looks_like_features or not default.has_rows):
        return heads[0].output

    choice = _choose_by_width(default, heads, class_counts())
    if choice is None:
        raise ValueError(
            f"The model returns {_describe(trace)}, and does not say which are the logits. If one of them has a score "
            f"for each class, name it with {option('output')}.{how_to_read_positions(default.output)}"
        )
    chosen = choice.candidate
    if not choice.is_certain:
        deeper = [head.output.name for head in heads if chosen.may_be_early_exit_of(head)]
        caveat = f", though {deeper[-1]!r} lies deeper, as the last of several exits would" if deeper else ""
        warn(
            f"The model returns {_describe(trace)}. The output {chosen.output.name!r} is taken as the logits{caveat}. "
            f"To confirm that, or to choose another, use {option('output')}."
        )
    return chosen.output


def choose_map(trace: Trace, n_axes: int) -> ReturnedTensor:
    """Return the output that holds the logits of every token or pixel, which lie along `n_axes` axes.

    That is the one with a usual name, or the only one of that shape. Otherwise it is the first, with a warning.
    """
    outputs = _outputs_of(trace)
    if len(outputs) == 1:
        return outputs[0]
    named = _called_logits(outputs) or next((output for output in outputs if output.route == ("out",)), None)
    if named is not None:
        return named
    maps = [output for output in outputs if output.tensor.dim() - n_axes in (1, 2)] or outputs
    candidates = [_candidate(trace, output) for output in maps if not output.has_rows(trace.n_rows) or n_axes == 1]
    heads = [candidate.output for candidate in candidates if not candidate.looks_like_features] or maps
    with_classes = [output for output in heads if output.tensor.dim() == n_axes + 2] or heads
    if len(with_classes) > 1:
        warn(
            f"The model returns {_describe(trace)}. The output {with_classes[0].name!r} is taken as the logits. To "
            f"confirm that, or to choose another, use {option('output')}."
        )
    return with_classes[0]


def how_to_read_positions(output: ReturnedTensor) -> str:
    """Return a sentence that names the task for an output with a vector at each position, or "" for any other."""
    if output.tensor.dim() not in (3, 4) or math.prod(output.tensor.shape[2:]) == 1:
        return ""
    tasks = f"{option('task', 'tokens')} or {option('task', 'pixels')}"
    return f" If the model labels each token or pixel, say so with {tasks}."


def _outputs_of(trace: Trace) -> list[ReturnedTensor]:
    outputs = list(_outputs_in(trace.result, ()))
    if not outputs:
        raise ValueError(
            f"The model returned {type(trace.result).__name__} with no logits in it. Make it return them, "
            "alone or in a tuple, a dict or a dataclass."
        )
    return outputs


def _outputs_in(value: object, route: Route) -> Iterator[ReturnedTensor]:
    """Yield each tensor in `value` that may hold scores. A scalar, such as a loss, cannot."""
    if not isinstance(value, Tensor):
        for key, member in _members(value).items():
            yield from _outputs_in(member, (*route, key))
    elif value.is_floating_point() and value.dim() > 0 and not value.is_nested:
        yield ReturnedTensor(route, value)


def _members(value: Any) -> dict[str, object]:
    """Return the members of a container by their keys, fields or indices. Anything else has no members."""
    if isinstance(value, Mapping):
        return {str(key): member for key, member in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return {str(index): member for index, member in enumerate(value)}
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        if hasattr(value, "__dict__"):
            return vars(value)
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _route_named(value: object, name: str) -> Route | None:
    """Return the route that a name such as "pred", "1", "-1" or "heads.0" stands for. A key may itself hold dots."""
    members = _members(value)
    keys_by_spelling = {}
    for index, key in enumerate(members):
        keys_by_spelling[str(index)] = key
        keys_by_spelling[str(index - len(members))] = key
    keys_by_spelling.update({key: key for key in members})
    for spelling, key in keys_by_spelling.items():
        if name == spelling:
            return (key,)
        if name.startswith(f"{spelling}."):
            rest = _route_named(members[key], name.removeprefix(f"{spelling}."))
            if rest is not None:
                return (key, *rest)
    return None


def _called_logits(outputs: list[ReturnedTensor]) -> ReturnedTensor | None:
    """Return the one output that the model itself calls "logits", if there is one. The top level comes first."""
    named = [output for output in outputs if output.route[-1].lower() in ("logits", "logit")]
    at_top_level = [output for output in named if len(output.route) == 1]
    best = at_top_level or named
    return best[0] if len(best) == 1 else None


@dataclass(frozen=True, eq=False)
class _Candidate:
    """An output, with the evidence on whether it holds the logits."""

    output: ReturnedTensor
    has_rows: bool
    width: int
    layers: frozenset[int]  # The layers that it is computed from.
    depth: int  # The length of the longest chain of those layers.
    looks_like_features: bool  # Its name says so, or it comes from an activation or from no layer at all.

    @property
    def n_classes(self) -> int:
        """The number of classes if these are the logits. A single logit stands for two classes."""
        return max(self.width, 2)

    def feeds(self, other: "_Candidate") -> bool:
        """Tell whether `other` is computed from all of this output's layers, and from more layers after them."""
        return self.layers < other.layers and self.depth < other.depth

    def is_head(self, candidates: list["_Candidate"]) -> bool:
        """Tell whether this may be the output of a classification head: a vector a row that feeds no other output."""
        return self.has_rows and not self.looks_like_features and not any(map(self.feeds, candidates))

    def may_be_early_exit_of(self, other: "_Candidate") -> bool:
        """Tell whether `other` is as wide and lies deeper. The head of a second task may look just the same."""
        return self.width == other.width and self.depth < other.depth

    def is_summary_of(self, other: "_Candidate") -> bool:
        """Tell whether this is one number from the same layers as a wider `other`, such as its top probability."""
        return self.width == 1 and other.width > 1 and self.layers == other.layers


class _Choice(NamedTuple):
    candidate: _Candidate
    is_certain: bool


def _choose_by_width(default: _Candidate, heads: list[_Candidate], counts: Set[int]) -> _Choice | None:
    """Choose the logits by the numbers of classes, `counts`, that the data suggests. Return None if none is likely.

    `default` is the output that would be taken without any evidence, which is usually the first.
    """
    fitting = [head for head in heads if head.n_classes in counts]
    if default in heads:
        return _confirm_default(default, heads, fitting, counts)
    if len(fitting) == 1:
        return _Choice(fitting[0], is_certain=True)
    default_is_possible = default.has_rows and not (default.looks_like_features and heads)
    if default_is_possible and not fitting and default.n_classes in counts:
        return _Choice(default, is_certain=False)  # The model computes something more from its logits.
    if len(heads) == 1 and (not default.has_rows or heads[0].width < default.width):
        return _Choice(heads[0], is_certain=False)
    if default_is_possible and not counts:
        # The rows have no labels. A calibrator refuses them if it was fitted on another output.
        return _Choice(default, is_certain=False)
    return None


def _confirm_default(
    default: _Candidate, heads: list[_Candidate], fitting: list[_Candidate], counts: Set[int]
) -> _Choice | None:
    """Keep a default that is a head, unless another head is more likely. The `fitting` heads match `counts`."""
    if fitting and default not in fitting:
        return None
    rivals = [head for head in fitting or heads if head is not default]
    if counts and not fitting:
        # The labels may lack some classes, so a narrower head that has room for all of them is more likely.
        narrower = [rival for rival in rivals if 1 < rival.width < default.width]
        if any(rival.width >= min(counts) for rival in narrower):
            return None
    if any(default.is_summary_of(rival) for rival in rivals):
        return None
    return _Choice(default, is_certain=not rivals)


def _candidate(trace: Trace, output: ReturnedTensor) -> _Candidate:
    producer = trace.producer_of(output.tensor)
    depths = _depths(trace, producer)
    layers = frozenset(index for index in depths if trace.operations[index].is_layer)
    module_names = [call.name for call in trace.root.walk() if call.producer == producer]
    looks_like_features = (
        any(_NAMES_OF_FEATURES.search(key) for key in output.route)
        or any("aux" in name.lower() for name in module_names)
        or not layers
        or _last_operation(trace, producer or 0) in _LAST_OPERATIONS_OF_FEATURES
    )
    return _Candidate(
        output,
        has_rows=output.has_rows(trace.n_rows),
        width=math.prod(output.tensor.shape[1:]),
        layers=layers,
        depth=max(depths.values(), default=0),
        looks_like_features=looks_like_features,
    )


def _depths(trace: Trace, last: int | None) -> dict[int, int]:
    """Map each operation that `last` depends on to the largest number of layers on a path from there to `last`."""
    if last is None:
        return {}
    depths = {last: int(trace.operations[last].is_layer)}
    for index in range(last, 0, -1):
        if index not in depths:
            continue
        for source in trace.operations[index].sources:
            depth = depths[index] + int(trace.operations[source].is_layer)
            depths[source] = max(depths.get(source, 0), depth)
    return depths


def _last_operation(trace: Trace, index: int) -> str:
    """Return the name of the operation `index`, or of the last one before it that is not neutral."""
    while _NEUTRAL_OPERATIONS.search(trace.operations[index].name):
        index = trace.operations[index].sources[0]
    return trace.operations[index].name


def _describe(trace: Trace) -> str:
    """List the names and shapes of the model's outputs, for a message."""
    outputs = _outputs_of(trace)
    text = ", ".join(f"{output.name!r} of shape {tuple(output.tensor.shape)}" for output in outputs[:_MOST_SHOWN])
    if len(outputs) > _MOST_SHOWN:
        text += f" and {len(outputs) - _MOST_SHOWN:,} more"
    return f"{text} for {trace.n_rows} rows"
