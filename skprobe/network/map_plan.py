"""Decide where to tap a network that labels every token or pixel. `skprobe.network.maps` follows such a plan.

A block must keep the positions, as a sequence, an image, or a grid of patches in a row. Any other block is left out of
the automatic choice, and refused if it is named.

Skip connections leave a segmentation network without the cuts that `skprobe.network.blocks` looks for. So the
automatic choice divides the network by its modules: into the outermost ones that are small or repeated. An even spread
of those is kept, which ends with the last.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from skprobe.messages import option, warn
from skprobe.network.blocks import Block, choose_blocks, last_uses
from skprobe.network.inputs import Inputs
from skprobe.network.lengths import by_name, declared_padding, parameter_names
from skprobe.network.logits import ReturnedTensor, choose_map, logits_in, named_output, recorded_route
from skprobe.network.maps import as_rows, patch_grid, pixel_scores, token_scores
from skprobe.network.plan import (
    Plan,
    adds_own_padding,
    batch_axis_of,
    output_kind,
    trace_or_explain,
    without_sorted_rows,
)
from skprobe.network.pooling import MOST_PREFIX_TOKENS, Pooling, Shape
from skprobe.network.tap import Tap
from skprobe.network.trace import ACTIVATIONS, Call, Trace
from skprobe.tasks import Task

_MAX_STRIDE = 64  # No network's patches lie further apart than this many pixels.


@dataclass(frozen=True)
class _Layout:
    """What differs between sequences and images."""

    n_axes: int
    shape_text: str
    as_map: Callable[[Tensor], Tensor]
    n_blocks: int  # The most blocks that are chosen. Neighbouring blocks add little, and each is stored for every row.


_LAYOUTS: dict[Task, _Layout] = {
    "tokens": _Layout(1, "(batch, length, classes)", token_scores, n_blocks=6),
    "pixels": _Layout(2, "(batch, classes, height, width)", pixel_scores, n_blocks=8),
}


def make_map_plan(
    model: nn.Module, example: Inputs, task: Task, blocks: str | Sequence[str], output: str | None
) -> Plan:
    """Trace the model on rows of `example`, and plan how to read `blocks` and the logits at any position."""
    layout = _LAYOUTS[task]
    # The model runs twice, to see which axis of each block grows with the batch.
    ends = [0, len(example) - 1]
    traced = trace_or_explain(model, example.take(ends))
    trace_of_three = trace_or_explain(model, example.take([0, 0, len(example) - 1]))
    shapes_for_three = {call.label: call.shape for call in trace_of_three.root.walk()}
    input_shape = tuple(next(example.tensors()).shape)

    logits = choose_map(traced, layout.n_axes) if output is None else named_output(traced, output)
    _check_logits(logits, traced, input_shape, task, _longest_of(model, example, ends) if task == "tokens" else None)
    logits_at = recorded_route(traced, logits)
    scores = layout.as_map(logits_in(traced.result, logits_at))
    traced = traced.ending_in(logits.tensor)
    may_overpad = adds_own_padding(model)

    def reading_of(call: Call) -> Pooling | None:
        batch_axis = batch_axis_of(call.shape, shapes_for_three.get(call.label), may_fold=False)
        if batch_axis is None:
            return None
        if layout.n_axes == 1:
            return _sequence_reading(call, batch_axis, scores.shape[2], may_overpad)
        return _image_reading(call, batch_axis, input_shape[-2:], traced)

    if blocks == "auto":
        parts = _Division(traced, layout.n_blocks, lambda call: reading_of(call) is not None).blocks()
        chosen = _spread(without_sorted_rows(parts, trace_of_three, may_drop=True), layout.n_blocks)
    else:
        chosen = without_sorted_rows(choose_blocks(traced, blocks), trace_of_three, may_drop=False)
    taps = []
    shapes = []
    for call, activation in chosen:
        reading = reading_of(call)
        if reading is None:
            raise ValueError(
                f"The block {call.label!r} does not keep the {task} apart: its shape for 2 inputs of shape "
                f"{input_shape[1:]} is {call.shape}. Choose {option('blocks')} that have a vector for each position."
            )
        taps.append(Tap(call.label, reading, activation))
        shapes.append(_row_shape(call, reading.batch_axis))
    kind, _ = output_kind(traced, as_rows(scores))
    return Plan(taps, shapes, kind, None, logits_at)


def _longest_of(model: nn.Module, example: Inputs, rows: list[int]) -> int | None:
    """Return where the longest of these sequences ends, if a mask or lengths show that."""
    parameters = parameter_names(model)
    padding = declared_padding(example, parameters)
    spans = None if padding is None else padding.spans(by_name(example, parameters))
    return None if spans is None else int(spans.stops[rows].max())


def _check_logits(logits: ReturnedTensor, traced: Trace, input_shape: Shape, task: Task, longest: int | None) -> None:
    """Refuse logits that do not have the task's shape, and warn if they seem to cover only a part of the image.

    A tagger's logits may end with its `longest` sequence, as they do after `pad_packed_sequence`.
    """
    layout = _LAYOUTS[task]
    shape = tuple(logits.tensor.shape)
    channel_axis = traced.channel_axis_of(logits.tensor)
    has_classes = len(shape) == layout.n_axes + 2
    has_one_logit = len(shape) == layout.n_axes + 1
    if task == "tokens":
        fits = (has_classes or has_one_logit) and shape[1:2] in (input_shape[1:2], (longest,)) and channel_axis != 1
    elif has_classes:
        is_channels_last = channel_axis == 3 or shape[1:3] in (input_shape[1:3], input_shape[2:])
        fits = shape[2:] != (1, 1) and (shape[2:] == input_shape[2:] or not is_channels_last)
    else:
        fits = has_one_logit and (channel_axis is None or shape[1:] == input_shape[-2:])
    if not fits or shape[0] != traced.n_rows:
        raise ValueError(
            f"For 2 inputs of shape {input_shape[1:]} the model returned the shape {shape}, but "
            f"{option('task', task)} needs {layout.shape_text}. Make the model return that, or choose another "
            f"{option('task')} or {option('output')}."
        )
    if task == "pixels" and not all(map(_is_strided, shape[-2:], input_shape[-2:])):
        warn(
            f"The logits have the size {shape[-2:]}, which is no whole fraction of the images' {input_shape[-2:]}. "
            "They are taken to cover the whole image. If the model drops the borders, as convolutions without padding "
            "do, pad the images inside the model."
        )


def _is_strided(length: int, input_length: int) -> bool:
    """Tell whether a side of the logits is a whole multiple or fraction of the image's, apart from rounding."""
    shorter, longer = sorted((length, input_length))
    return abs(longer / round(longer / shorter) - shorter) <= max(1, shorter / 20)


def _row_shape(call: Call, batch_axis: int) -> Shape:
    assert call.shape is not None
    return call.shape[:batch_axis] + call.shape[batch_axis + 1 :]


def _has_channels_last(call: Call, row_shape: Shape) -> bool:
    if call.channel_axis is None:
        return len(row_shape) == 2  # Such a row is taken to be (tokens, channels).
    return call.channel_axis == len(row_shape)


def _sequence_reading(call: Call, batch_axis: int, length: int, may_overpad: bool) -> Pooling | None:
    """Return how to read a call's output at each of `length` tokens, or None if it has no vector for each."""
    row_shape = _row_shape(call, batch_axis)
    if call.is_packed:
        return Pooling(channels_last=True, positions=True)
    if len(row_shape) != 2:
        return None
    channels_last = _has_channels_last(call, row_shape)
    n_tokens = row_shape[0] if channels_last else row_shape[1]
    if n_tokens == length or (may_overpad and channels_last and n_tokens > length):
        return Pooling(batch_axis, channels_last, positions=True)
    return None


def _image_reading(call: Call, batch_axis: int, image_size: Shape, traced: Trace) -> Pooling | None:
    """Return how to read a call's output as an image, or None if it is neither one nor a row of an image's patches."""
    row_shape = _row_shape(call, batch_axis)
    channels_last = _has_channels_last(call, row_shape)
    space = row_shape[:-1] if channels_last else row_shape[1:]
    if len(space) == 2 and max(space) > 1:
        return Pooling(batch_axis, channels_last, positions=True)
    if len(space) != 1:
        return None
    reading = Pooling(batch_axis, channels_last, positions=True)
    prefixes = range(min(MOST_PREFIX_TOKENS + 1, space[0] - 1))
    # The number of tokens may fit several grids, so the image that the patches were cut from decides, if there is one.
    earlier = _earlier_grids(call, traced)
    for prefix in prefixes:
        grid = earlier.get(space[0] - prefix)
        if grid is not None:
            stride = _likeliest_stride(space[0] - prefix, image_size, grid)
            # No stride fits if the model resizes the image itself. Its grid is then the same for any image.
            return replace(reading, prefix=prefix or None, stride=stride, grid=None if stride else grid)
    # The model may have merged or split its patches, which rescales their grid. If the number of tokens fits only an
    # unrelated grid, then it includes extra tokens, such as registers, and that grid would be wrong.
    original = _original_patch_grid(call, traced, image_size)
    for prefix in prefixes:
        stride = _likeliest_stride(space[0] - prefix, image_size)
        grid = None if stride is None else patch_grid(space[0] - prefix, image_size, stride)
        if grid is not None and (original is None or _is_rescaled(grid, original)):
            return replace(reading, prefix=prefix or None, stride=stride)
    return None


def _original_patch_grid(call: Call, traced: Trace, image_size: Shape) -> Shape | None:
    """Return the height and width of the grid of patches that a call's tokens came from, or None if it is unknown.

    The last convolution before the call ended gives that grid. In a model with no such convolution, the first linear
    layer embeds the patches, and their number gives the grid.
    """
    earlier = [(other.module, other.shape) for other in traced.root.walk() if other.stop <= call.stop and other.shape]
    for module, shape in reversed(earlier):
        if isinstance(module, nn.Conv2d) and shape[-2:] != (1, 1):
            return shape[-2:]
    for module, shape in earlier:
        if isinstance(module, nn.Linear):
            n_patches = math.prod(shape[:-1]) // traced.n_rows
            stride = _likeliest_stride(n_patches, image_size)
            return None if stride is None else patch_grid(n_patches, image_size, stride)
    return None


def _is_rescaled(grid: Shape, original: Shape) -> bool:
    """Tell whether a grid is a whole multiple of another, or a whole fraction of it that is rounded up or down."""
    height, width = original
    is_multiple = grid[0] % height == 0 and grid[0] * width == grid[1] * height
    return is_multiple or any(patch_grid(math.prod(grid), original, step) == grid for step in range(2, _MAX_STRIDE + 1))


def _earlier_grids(call: Call, traced: Trace) -> dict[int, Shape]:
    """Return the height and width of each image that a convolution gave before a call ended, by its area."""
    grids: dict[int, Shape] = {}
    for other in traced.root.walk():
        if other.stop <= call.stop and isinstance(other.module, nn.Conv2d) and other.shape is not None:
            height, width = other.shape[-2:]
            grids[height * width] = (height, width)
    return grids


def _likeliest_stride(n_patches: int, image_size: Shape, grid: Shape | None = None) -> int | None:
    """Return the stride at which this many patches tile an image, in this `grid` if it is known, or else None."""
    grids = {stride: patch_grid(n_patches, image_size, stride) for stride in range(1, _MAX_STRIDE + 1)}
    strides = [stride for stride, own in grids.items() if own is not None and grid in (None, own)]
    # On a small image several strides give one grid. The likeliest divides the image, or is a power of two.
    return max(
        strides, key=lambda step: (all(side % step == 0 for side in image_size), step.bit_count() == 1), default=None
    )


def _spread(blocks: list[Block], n_most: int) -> list[Block]:
    """Return at most `n_most` evenly spaced blocks, with the last among them."""
    n_kept = min(n_most, len(blocks))
    return [blocks[(number * len(blocks) - 1) // n_kept] for number in range(1, n_kept + 1)]


class _Division:
    """Divides a traced network into the blocks that the automatic choice is made from."""

    def __init__(self, traced: Trace, n_blocks: int, keeps_positions: Callable[[Call], bool]) -> None:
        self._traced = traced
        self._keeps_positions = keeps_positions
        self._used = last_uses(traced)  # An auxiliary head's operations are not among these.
        self._layers = [index for index in sorted(self._used) if traced.operations[index].is_layer]
        self._most_layers = max(1, len(self._layers) // n_blocks)
        self._n_calls_by_class = Counter(type(call.module) for call in traced.root.walk())

    def blocks(self) -> list[Block]:
        """Return the blocks in the order in which they run, each after its normalisation and activation."""
        if not self._layers:
            return []
        calls: list[Call] = []
        for call in self._parts_of(self._traced.root):
            previous = calls[-1] if calls else None
            if previous is None or self._n_layers(previous.stop, call.stop) > 0:
                calls.append(call)
            elif self._only_drops_out(call, previous):
                continue
            elif call.shape == previous.shape:
                calls[-1] = call
            elif self._n_layers(call.start, call.stop) == 0 and self._is_activated(call):
                calls.append(call)  # It joins several blocks. A module that only resizes one adds nothing.
        # Embeddings and copies of the input serve only if the network has no hidden layer.
        hidden = [call for call in calls if call.stop > self._layers[0]] or calls
        return [Block(call, self._activation_after(call)) for call in hidden]

    def _parts_of(self, parent: Call) -> Iterator[Call]:
        for call in parent.children:
            n_layers = self._n_layers(call.start, call.stop)
            is_repeated = self._n_calls_by_class[type(call.module)] > 1 and 2 * n_layers <= len(self._layers)
            is_hidden = call.producer in self._used and call.stop <= self._layers[-1]
            if is_hidden and (n_layers <= self._most_layers or is_repeated) and self._keeps_positions(call):
                yield call
            else:
                yield from self._parts_of(call)

    def _n_layers(self, start: int, stop: int) -> int:
        return bisect_left(self._layers, stop) - bisect_left(self._layers, start)

    def _only_drops_out(self, call: Call, previous: Call) -> bool:
        """Tell whether a call just passes on the previous one's output, as dropout does in eval mode."""
        operation = self._traced.operations[call.producer or 0]
        is_dropout = operation.name.startswith("dropout") and operation.sources == [previous.producer]
        return is_dropout or call.producer == previous.producer

    def _is_activated(self, call: Call) -> bool:
        return self._traced.operations[call.producer or 0].name in ACTIVATIONS

    def _activation_after(self, call: Call) -> str | None:
        """Return the activation that the network applies to a call's output as a plain function, if it does."""
        following = self._traced.operations[call.stop]
        can_apply = following.name in ACTIVATIONS and following.name != "prelu"  # PReLU has weights.
        return following.name if can_apply and following.sources == [call.producer] else None
