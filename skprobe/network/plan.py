"""Decide from one example batch where a network is tapped, how each block is pooled, and where its logits are.

`make_plan` decides this once, when rows are extracted, and the provenance records it. `tapped_network` builds the
module that follows such a record.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from skprobe.common.modules import modules_of
from skprobe.messages import listing, option, warn
from skprobe.network.blocks import Block, choose_blocks
from skprobe.network.dropout import MCDropout
from skprobe.network.inputs import Inputs
from skprobe.network.logits import (
    ClassCounts,
    Route,
    choose_output,
    how_to_read_positions,
    logits_in,
    named_output,
    recorded_route,
)
from skprobe.network.maps import PixelNetwork, TokenNetwork
from skprobe.network.pooling import Pooling, Shape, TokenMask
from skprobe.network.tap import LAST_TOKEN, Tap, TappedNetwork, with_kept_columns
from skprobe.network.trace import Call, Operation, Trace, trace
from skprobe.network.verbalizer import Verbalizer
from skprobe.provenance import Provenance
from skprobe.tasks import Task

# These operations select, reshape or cast values without changing them.
_VALUE_PRESERVING = {
    "squeeze", "unsqueeze", "view", "reshape", "flatten", "ravel", "getitem", "contiguous", "clone", "detach",
    "float", "double", "to",
}  # fmt: skip
_NETWORK_OF_TASK: dict[Task | None, type[TappedNetwork]] = {"tokens": TokenNetwork, "pixels": PixelNetwork}


@dataclass(frozen=True)
class Plan:
    """The blocks to read from a network, and how to get its logits. `TappedNetwork` explains the last three fields."""

    taps: list[Tap]
    shapes: list[Shape]  # The shape of one row of each block, before pooling.
    output: str
    logits_block: str | None
    logits_at: Route | None = None

    def without(self, blocks: Collection[str]) -> Self:
        """Return the plan without the blocks of these names."""
        kept = [index for index, tap in enumerate(self.taps) if tap.name not in blocks]
        return replace(self, taps=[self.taps[index] for index in kept], shapes=[self.shapes[index] for index in kept])

    def network(self, model: nn.Module, task: Task | None) -> TappedNetwork:
        """Put hooks on the model, and return the network that gives this plan's blocks and logits."""
        kind = _NETWORK_OF_TASK.get(task, TappedNetwork)
        return kind(model, self.taps, self.output, self.logits_block, self.logits_at)

    def recorded_in(self, provenance: Provenance) -> Provenance:
        """Return `provenance` with this plan recorded in it."""
        return replace(
            provenance,
            pooling=[tap.to_json() for tap in self.taps],
            output=self.output,
            logits_block=self.logits_block,
            logits_at=None if self.logits_at is None else list(self.logits_at),
        )

    def is_recorded_in(self, provenance: Provenance | None) -> bool:
        """Tell whether `provenance` records the same blocks as this plan, pooled in the same way."""
        return provenance is not None and self.from_provenance(provenance).taps == self.taps

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> Self:
        """Return the plan that an extraction recorded. Without such a record, the plan takes the logits alone."""
        taps = [Tap.from_json(entry) for entry in provenance.pooling or ()]
        logits_at = None if provenance.logits_at is None else tuple(provenance.logits_at)
        return cls(taps, [() for _ in taps], provenance.output or "logits", provenance.logits_block, logits_at)


def tapped_network(model: nn.Module, provenance: Provenance, blocks: list[str] | None = None) -> nn.Module:
    """Return a module that gives features and logits as `provenance` records, for all its blocks or only `blocks`."""
    plan = Plan.from_provenance(provenance)
    taps = [tap for tap in plan.taps if blocks is None or tap.name in blocks]
    network: nn.Module = replace(plan, taps=taps).network(model, provenance.task)
    if provenance.mc_dropout is not None:
        token_batch_axis = max((tap.pooling.batch_axis for tap in plan.taps), default=0)
        passes, seed = provenance.mc_dropout["passes"], provenance.mc_dropout["seed"]
        network = MCDropout(network, passes, seed, token_batch_axis, provenance.task == "multilabel")
    return with_kept_columns(network, provenance)


def make_plan(
    model: nn.Module,
    example: Inputs,
    blocks: str | Sequence[str],
    budget: int | None,
    output: str | None = None,
    class_counts: ClassCounts = frozenset,
    *,
    as_version_0_2: bool = False,
) -> Plan:
    """Trace the model on rows of `example`, and plan how to read `blocks` with at most `budget` features each.

    `output` names the logits among several outputs. Without it, `class_counts` may help to find them.
    `as_version_0_2` chooses no blocks that are folded or lie behind a gap in the trace, since that version did not.
    """
    # One shape cannot show which axis holds the rows. So the model runs twice, to see which axis grows with the batch.
    two_rows = example.take([0, len(example) - 1])
    trace_of_two = trace_or_explain(model, two_rows, not as_version_0_2)
    trace_of_three = trace_or_explain(model, example.take([0, 0, len(example) - 1]), not as_version_0_2)
    shapes_for_three = {call.label: call.shape for call in trace_of_three.root.walk()}

    logits_at = _find_logits(trace_of_three, output, class_counts)
    scores = logits_in(trace_of_two.result, logits_at)
    trace_of_two = trace_of_two.ending_in(scores)

    is_automatic = blocks == "auto"
    chosen = without_sorted_rows(choose_blocks(trace_of_two, blocks), trace_of_three, is_automatic)
    mask = _padding_mask(model, two_rows, logits_at)
    adds_padding = adds_own_padding(model)
    taps: list[Tap] = []
    shapes: list[Shape] = []
    may_fold = not is_automatic
    if is_automatic and not as_version_0_2:
        may_fold = _has_only_folded_blocks(chosen, shapes_for_three, example)
    for call, activation in chosen:
        batch_axis = batch_axis_of(call.shape, shapes_for_three.get(call.label), may_fold)
        if batch_axis is None or call.shape is None:
            if is_automatic:
                continue
            raise ValueError(
                f"The block {call.label!r} does not give a tensor with one entry for each row (its shape for 2 "
                f"rows is {call.shape}). Choose a module that runs after the model has pooled each row's parts, or "
                "one around it."
            )
        row_shape = call.shape[:batch_axis] + call.shape[batch_axis + 1 :]
        if call.shape[batch_axis] == len(two_rows):
            pooling = _pooling(call, row_shape, batch_axis, mask, budget, adds_padding)
        else:  # The mask covers a row, and not one of its parts.
            pooling = replace(_pooling(call, row_shape, batch_axis, None, budget, False), folded="by row")
        new_taps = [Tap(call.label, pooling, activation)]
        if isinstance(model, Verbalizer) and len(row_shape) == 2 and pooling.channels_last:
            new_taps = mean_and_last_token(Tap(call.label, replace(pooling, grid=(1,), prefix=None), activation))
        taps += new_taps
        shapes += [row_shape] * len(new_taps)
    taps = _with_order_of_parts(model, taps, example, logits_at)
    kind, logits_block = output_kind(trace_of_two, scores.reshape(len(two_rows), -1))
    return Plan(taps, shapes, kind, logits_block, logits_at)


def check_output(model: nn.Module, example: Inputs, plan: Plan, output: str) -> None:
    """Refuse an `output` that is not the one that a recorded plan reads."""
    traced = trace_or_explain(model, example)
    if recorded_route(traced, named_output(traced, output)) != plan.logits_at:
        raise ValueError(
            f"The rows of {option('like')} were extracted from another output than {option('output', output)}. "
            f"Drop {option('output')}."
        )


def trace_or_explain(model: nn.Module, inputs: Inputs, may_bridge_gaps: bool = True) -> Trace:
    """Trace the model. If it fails, raise an error that says what it was given and what to change."""
    try:
        return trace(model, inputs, may_bridge_gaps)
    except (RuntimeError, TypeError, IndexError, AttributeError, AssertionError) as error:
        _check_has_head(model, error)
        given = [f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}" for tensor in inputs.tensors()]
        raise ValueError(
            f"The model failed on a batch of {', '.join(given)}: {error}. {_raw_image_hint(model, inputs)}"
            "Give the inputs the shape, type and scale that it was trained on."
        ) from error
    except ValueError as error:
        _check_has_head(model, error)
        raise


def _check_has_head(model: nn.Module, error: Exception) -> None:
    """Blame a failed forward pass on the model, and not on the inputs, if transformers did not build it to classify."""
    kind = type(model)
    has_head = "Classification" in kind.__name__ or "SemanticSegmentation" in kind.__name__
    if kind.__module__.startswith("transformers.models.") and not has_head:
        raise ValueError(
            f"A {kind.__name__} is not a classifier: it has no head that turns one input into a logit for each class. "
            "Wrap it in a torch.nn.Module that does so, as docs/recipes.md shows."
        ) from error


def _raw_image_hint(model: nn.Module, inputs: Inputs) -> str:
    """Return sentences that say how the inputs look like unprepared images, or "" if they do not."""
    first = next(inputs.tensors())
    n_channels = next((module.in_channels for module in modules_of(model) if isinstance(module, nn.Conv2d)), None)
    faults = []
    if first.dim() == 4 and first.shape[1] != n_channels and first.shape[-1] == n_channels:
        faults.append("have their channels last, where the model takes (rows, channels, height, width)")
    if first.dtype == torch.uint8:
        faults.append("are uint8, where the model takes floats")
    if not faults:
        return ""
    return f"The inputs {', and '.join(faults)}. These arrays go to it as they are, neither resized nor normalised. "


def _find_logits(traced: Trace, output: str | None, class_counts: ClassCounts) -> Route | None:
    """Return the route to the logits, and refuse them unless they have one vector for each row."""
    logits = choose_output(traced, class_counts) if output is None else named_output(traced, output)
    n_rows = traced.n_rows
    if not logits.has_rows(n_rows):
        which = f" as its output {logits.name!r}" if logits.route else ""
        raise ValueError(
            f"For {n_rows} rows the model returned the shape {tuple(logits.tensor.shape)}{which}, not ({n_rows}, "
            f"n_classes), which is one row of logits for each input.{how_to_read_positions(logits)}"
        )
    return recorded_route(traced, logits)


def without_sorted_rows(blocks: list[Block], traced: Trace, may_drop: bool) -> list[Block]:
    """Drop or refuse the blocks whose rows are out of order, because the model sorts them by length to pack them."""
    unusable = _calls_on_sorted_rows(traced)
    labels = [block.call.label for block in blocks if block.call.label in unusable]
    if labels:
        fault = f"The model sorts a batch's rows itself, so the features of {listing(labels)} would go to other rows"
        remedy = "Leave the sorting to pack_padded_sequence(..., enforce_sorted=False), or choose other blocks."
        if not may_drop:
            raise ValueError(f"{fault}. {remedy}")
        warn(f"{fault}, and are left out. {remedy}")
    return [block for block in blocks if block.call.label not in unusable]


def _calls_on_sorted_rows(traced: Trace) -> set[str]:
    """Return the labels of the calls that end after the model sorts its rows and before it restores their order."""
    packed = [call for call in traced.root.walk() if call.needs_sorted_rows]
    if not packed or not traced.row_permutations:
        return set()
    sorted_at = traced.row_permutations[0]
    if sorted_at > packed[-1].start:
        return set()
    restored_at = traced.row_permutations[-1]
    if restored_at < packed[-1].stop:  # The order is never restored.
        restored_at = len(traced.operations)
    return {call.label for call in traced.root.walk() if sorted_at < call.stop <= restored_at}


def _padding_mask(model: nn.Module, inputs: Inputs, logits_at: Route | None) -> TokenMask | None:
    """Run the model, and return the padding mask that a tapped network finds, if it finds one."""
    network = TappedNetwork(model, [], logits_at=logits_at)
    try:
        with torch.no_grad():
            collected, _ = network.run(inputs.args, inputs.kwargs)
    finally:
        network.release()
    return collected.mask


def adds_own_padding(model: nn.Module) -> bool:
    """Tell whether the model pads its input to a whole number of attention windows, as Longformer and LED do."""
    return any(hasattr(getattr(module, "config", None), "attention_window") for module in modules_of(model))


def _has_only_folded_blocks(blocks: list[Block], shapes_for_three: dict[str, Shape | None], example: Inputs) -> bool:
    """Tell whether no block has one entry for each row, and the model's only input gives all rows equally many parts.

    A second input may be a mask, by which the model takes another number of parts from each row.
    """
    has_rows = any(batch_axis_of(call.shape, shapes_for_three.get(call.label), False) is not None for call, _ in blocks)
    return not has_rows and len(list(example.tensors())) == 1


def _with_order_of_parts(model: nn.Module, taps: list[Tap], example: Inputs, logits_at: Route | None) -> list[Tap]:
    """Give each folded block the order of parts under which a row's features change least in other company."""
    by_row = [tap for tap in taps if tap.pooling.folded]
    if not by_row:
        return taps
    by_part = [replace(tap, pooling=replace(tap.pooling, folded="by part")) for tap in by_row]
    changes_by_row = _changes_in_company(model, by_row, example, logits_at)
    changes_by_part = _changes_in_company(model, by_part, example, logits_at)
    better = {tap.name: tap for tap in by_part if changes_by_part[tap.name] < changes_by_row[tap.name]}
    return [better.get(tap.name, tap) for tap in taps]


def _changes_in_company(
    model: nn.Module, taps: list[Tap], example: Inputs, logits_at: Route | None
) -> dict[str, float]:
    """Return how far each block's features differ between two copies of a row that are in a batch with another."""
    inputs = example.take([0, 0, len(example) - 1])
    network = TappedNetwork(model, taps, logits_at=logits_at)
    try:
        with torch.no_grad():
            collected, _ = network.run(inputs.args, inputs.kwargs)
    finally:
        network.release()
    return {name: float((features[0] - features[1]).norm()) for name, features in collected.features.items()}


def batch_axis_of(for_two_rows: Shape | None, for_three_rows: Shape | None, may_fold: bool) -> int | None:
    """Return the axis that grew from 2 to 3 between two shapes of a block, or None unless that is the only change.

    If `may_fold`, it may have grown by that ratio from any length.
    """
    if for_two_rows is None or for_three_rows is None or len(for_two_rows) != len(for_three_rows):
        return None
    lengths = list(zip(for_two_rows, for_three_rows, strict=True))
    changed = [axis for axis, (before, after) in enumerate(lengths) if before != after]
    if len(changed) != 1:
        return None
    before, after = lengths[changed[0]]
    if 3 * before == 2 * after and (may_fold or before == 2):
        return changed[0]
    return None


def _pooling(
    call: Call, row_shape: Shape, batch_axis: int, mask: TokenMask | None, budget: int | None, adds_padding: bool
) -> Pooling:
    """Return the pooling for a call's output. The mask applies to it if its rows are as long as the mask."""
    if call.channel_axis is None:
        channels_last = len(row_shape) == 2  # Such a row is taken to be (tokens, channels).
    else:
        channels_last = len(row_shape) > 1 and call.channel_axis == len(row_shape)
    if mask is None or len(row_shape) != 2:
        return Pooling.fitting(row_shape, batch_axis, channels_last, masked=False, budget=budget)
    n_tokens = row_shape[0] if channels_last else row_shape[1]
    mask_length = mask.is_real.shape[1]
    overpadded = adds_padding and channels_last and n_tokens >= mask_length
    masked = overpadded or n_tokens == mask_length
    return replace(Pooling.fitting(row_shape, batch_axis, channels_last, masked, budget), overpadded=overpadded)


def mean_and_last_token(tap: Tap) -> list[Tap]:
    """Split a layer of a prompted model into two blocks: the mean of its tokens, and its last token."""
    return [tap, replace(tap, name=tap.name + LAST_TOKEN, pooling=replace(tap.pooling, last=True))]


def output_kind(traced: Trace, scores: Tensor) -> tuple[str, str | None]:
    """Return what the model's `scores` are, and the label of the call that gives the logits before them, if any does.

    The scores have the shape (n_rows, n_columns). They are "logits", or the result of a "softmax", of one
    "sigmoid" or of several "sigmoids".
    """
    scores = scores.float()
    n_columns = scores.shape[1]
    last = traced.operations[traced.root.producer or 0]
    is_indexed = False
    while last.name in _VALUE_PRESERVING:
        is_indexed = is_indexed or last.name == "getitem"
        last = traced.operations[last.sources[0]]

    if last.name in ("softmax", "sigmoid"):
        kind = "sigmoids" if last.name == "sigmoid" and n_columns > 1 else last.name
        if is_indexed:
            # These are not all the columns of the layer before. A single column is the second class's probability.
            return ("sigmoid" if n_columns == 1 else kind), None
        for call in traced.root.walk():
            if call.producer == last.sources[0] and call.shape == tuple(scores.shape):
                return kind, call.label
        return kind, None
    # The model may compute probabilities in another way, such as by averaging several softmaxes.
    sums_to_one = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())
    if sums_to_one and n_columns > 1 and not last.is_layer:
        return "softmax", None
    if n_columns > 1 and bool(((scores >= 0) & (scores <= 1)).all()) and _comes_from_sigmoids(traced, last):
        return "sigmoids", None
    return "logits", None


def _comes_from_sigmoids(traced: Trace, last: Operation) -> bool:
    """Tell whether every path back from an operation meets a sigmoid before a layer, as where heads are joined."""
    unvisited = [last]
    seen: set[int] = set()
    while unvisited:
        operation = unvisited.pop()
        if operation.name.endswith(("sigmoid", "expit")):
            continue
        if operation.is_layer or not operation.sources:
            return False
        unvisited += [traced.operations[source] for source in operation.sources if source not in seen]
        seen.update(operation.sources)
    return True
