"""Decide from one example batch where a network is tapped, and how each block is pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from skprobe.messages import listing, warn
from skprobe.network.blocks import Choice, choose_blocks
from skprobe.network.inputs import Inputs
from skprobe.network.logits import OPTION, ClassCounts, choose_output, has_rows, named_output, recorded_route
from skprobe.network.outputs import Route
from skprobe.network.pooling import Pooling, TokenMask
from skprobe.network.tap import LAST_TOKEN, Tap, TappedNetwork
from skprobe.network.trace import Call, Trace, trace
from skprobe.network.verbalizer import Verbalizer
from skprobe.provenance import Provenance

_SAME_VALUES = {
    "squeeze", "unsqueeze", "view", "reshape", "flatten", "ravel", "getitem", "contiguous", "clone", "detach",
    "float", "double", "to",
}  # fmt: skip


@dataclass(frozen=True)
class Plan:
    taps: list[Tap]
    shapes: list[tuple[int, ...]]  # Of one row of each block, before pooling.
    output: str
    logits_block: str | None
    logits_at: Route | None = None

    def recorded_in(self, provenance: Provenance) -> Provenance:
        """Return `provenance` with this plan recorded in it."""
        return replace(
            provenance,
            pooling=[tap.to_json() for tap in self.taps],
            output=self.output,
            logits_block=self.logits_block,
            logits_at=None if self.logits_at is None else list(self.logits_at),
        )

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> Self:
        """Return the plan that an extraction recorded. Without such a record, the plan takes the logits alone."""
        taps = [Tap.from_json(entry) for entry in provenance.pooling or ()]
        logits_at = None if provenance.logits_at is None else tuple(provenance.logits_at)
        return cls(taps, [() for _ in taps], provenance.output or "logits", provenance.logits_block, logits_at)


def make_plan(
    model: nn.Module,
    example: Inputs,
    blocks: str | Sequence[str],
    budget: int | None,
    output: str | None = None,
    class_counts: ClassCounts = frozenset,
) -> Plan:
    """`output` names the logits among several outputs. Without it, `class_counts` may help to tell them."""
    # Shape alone cannot tell which axis holds the rows: it is the one that grows with the batch.
    pair = example.take([0, len(example) - 1])
    two, three = _traced(model, pair), _traced(model, example.take([0, 0, len(example) - 1]))
    logits = choose_output(three, class_counts) if output is None else named_output(three, output)
    if not has_rows(logits, 3):
        which = f" as its output {logits.name!r}" if logits.route else ""
        raise ValueError(
            f"For 3 rows the model returned the shape {tuple(logits.tensor.shape)}{which}, not (3, n_classes). "
            "skprobe calibrates classifiers that give one row of logits for each input."
        )
    logits_at = recorded_route(three, logits)
    two = two.ending_in(next(same for same in two.outputs if same.route == logits.route))
    larger = {call.label: call.shape for call in three.root.walk()}
    mask = _padding_mask(model, pair, logits_at)
    overpads = _overpads(model)
    taps: list[Tap] = []
    shapes = []
    for call, activation in _in_order(choose_blocks(two, blocks), three, blocks == "auto"):
        axis = _batch_axis(call, larger.get(call.label))
        if axis is None or call.shape is None:
            if blocks == "auto":
                continue
            raise ValueError(
                f"The block {call.label!r} does not give a tensor with one entry for each row (its shape for 2 "
                f"rows is {call.shape}). Choose the module around it."
            )
        row = call.shape[:axis] + call.shape[axis + 1 :]
        pooling = _pooling(call, row, axis, mask, budget, overpads)
        new = [Tap(call.label, pooling, activation)]
        if isinstance(model, Verbalizer) and len(row) == 2 and pooling.channels_last:
            new = _mean_and_last_token(new[0])
        taps += new
        shapes += [row] * len(new)
    return Plan(taps, shapes, *_output_kind(two), logits_at)


def check_output(model: nn.Module, example: Inputs, plan: Plan, output: str) -> None:
    """Refuse an `output` that is not the one that a recorded plan reads."""
    seen = _traced(model, example)
    if recorded_route(seen, named_output(seen, output)) != plan.logits_at:
        raise ValueError(f"{OPTION} is {output!r}, but --like (like=) was extracted from another. Drop the option.")


def _in_order(choices: list[Choice], seen: Trace, may_drop: bool) -> list[Choice]:
    """Without the blocks that run while the model has its rows sorted by length, for packing."""
    packed = [call for call in seen.root.walk() if call.needs_sorted_rows]
    if not packed or not seen.shuffles or seen.shuffles[0] > packed[-1].start:
        return choices
    restored = seen.shuffles[-1] if seen.shuffles[-1] >= packed[-1].stop else len(seen.steps)
    sorted_calls = {call.label for call in seen.root.walk() if seen.shuffles[0] < call.stop <= restored}
    if labels := [call.label for call, _ in choices if call.label in sorted_calls]:
        fault = f"The model sorts a batch's rows itself, so the features of {listing(labels)} would go to other rows"
        remedy = "Leave the sorting to pack_padded_sequence(..., enforce_sorted=False), or choose other blocks."
        if not may_drop:
            raise ValueError(f"{fault}. {remedy}")
        warn(f"{fault}, and are left out. {remedy}")
    return [choice for choice in choices if choice[0].label not in sorted_calls]


def _pooling(
    call: Call, row: tuple[int, ...], axis: int, mask: TokenMask | None, budget: int | None, overpads: bool
) -> Pooling:
    channels_last = len(row) == 2 if call.channel_axis is None else call.channel_axis == len(row)
    if mask is None or len(row) != 2:
        return Pooling.fitting(row, axis, channels_last and len(row) > 1, False, budget)
    extra_tokens = row[0 if channels_last else 1] - mask.real.shape[1]
    overpadded = overpads and channels_last and extra_tokens >= 0
    pooling = Pooling.fitting(row, axis, channels_last, overpadded or extra_tokens == 0, budget)
    return replace(pooling, overpadded=overpadded)


def _overpads(model: nn.Module) -> bool:
    """Longformer and LED pad their input to a whole number of attention windows."""
    return any(hasattr(getattr(module, "config", None), "attention_window") for module in model.modules())


def _mean_and_last_token(tap: Tap) -> list[Tap]:
    mean = replace(tap.pooling, grid=(1,), prefix=None)
    return [replace(tap, pooling=mean), replace(tap, name=tap.name + LAST_TOKEN, pooling=replace(mean, last=True))]


def _traced(model: nn.Module, inputs: Inputs) -> Trace:
    try:
        return trace(model, inputs)
    except (RuntimeError, TypeError, IndexError, AttributeError, AssertionError) as error:
        given = ", ".join(f"{str(t.dtype).removeprefix('torch.')} {tuple(t.shape)}" for t in inputs.tensors())
        raise ValueError(
            f"The model failed on a batch of {given}: {error}. {_likely_cause(model, inputs)}"
            "Give the inputs the shape, type and scale that it was trained on."
        ) from error


def _likely_cause(model: nn.Module, inputs: Inputs) -> str:
    first = next(inputs.tensors())
    channels = next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    faults = []
    if first.dim() == 4 and first.shape[1] != channels == first.shape[-1]:
        faults.append("have their channels last, where the model takes (rows, channels, height, width)")
    if first.dtype == torch.uint8:
        faults.append("are uint8, where the model takes floats")
    if not faults:
        return ""
    return f"The inputs {', and '.join(faults)}. These arrays go to it as they are, neither resized nor normalised. "


def _batch_axis(call: Call, larger: tuple[int, ...] | None) -> int | None:
    if call.shape is None or larger is None or len(larger) != len(call.shape):
        return None
    grown = [axis for axis, (a, b) in enumerate(zip(call.shape, larger, strict=True)) if a != b]
    return grown[0] if len(grown) == 1 and (call.shape[grown[0]], larger[grown[0]]) == (2, 3) else None


def _padding_mask(model: nn.Module, inputs: Inputs, logits_at: Route | None) -> TokenMask | None:
    network = TappedNetwork(model, [], logits_at=logits_at)
    try:
        with torch.no_grad():
            return network.run(inputs.args, inputs.kwargs)[0].mask
    finally:
        network.release()


def _output_kind(seen: Trace) -> tuple[str, str | None]:
    """Whether the model ends in a softmax or sigmoid, and the call that gives the logits before it."""
    index = seen.root.producer or 0
    output = seen.outputs[0].tensor.float().reshape(2, -1)
    indexed = False
    while seen.steps[index].name in _SAME_VALUES:
        indexed |= seen.steps[index].name == "getitem"
        index = seen.steps[index].sources[0]
    step = seen.steps[index]
    if step.name == "sigmoid" and output.shape[1] > 1:
        raise ValueError(
            f"The model ends in {output.shape[1]} sigmoids, as a multi-label classifier does. skprobe "
            "calibrates one label a row: remove the sigmoid if the classes exclude each other."
        )
    if step.name in ("softmax", "sigmoid"):
        if indexed:  # These are not the columns of the layer before. One alone is the second class's probability.
            return "sigmoid" if output.shape[1] == 1 else "softmax", None
        before = [
            call.label
            for call in seen.root.walk()
            if call.producer == step.sources[0] and call.shape == tuple(output.shape)
        ]
        return step.name, before[0] if before else None
    sums_to_one = bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-5).all())
    return "softmax" if sums_to_one and output.shape[1] > 1 and not step.weighted else "logits", None
