"""Find where the rows of a batch end and their padding begins, and give one row another length.

A *position* is a token, a sample or a frame of an input. The *width* of a batch is its number of positions, with the
padding.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skprobe.network.inputs import Inputs, mapped, tensors_in

_LENGTHS_NAME = re.compile(r"len(gth)?s?($|_)|^(n|num)_(frames|samples|tokens|steps)$", re.IGNORECASE)


class Spans(NamedTuple):
    """The real positions of each row, from `starts` up to but not including `stops`. Both have the shape (n_rows,)."""

    starts: Tensor
    stops: Tensor


@dataclass(frozen=True)
class Padding:
    """The argument of a model that shows which positions are padding.

    It holds `value` at those positions, which lie along `axis`. If `value` is None, it holds each row's length instead,
    and `axis` is the axis of positions in the model's first tensor.
    """

    argument: str
    value: float | None
    axis: int
    is_relative: bool = False  # The lengths are shares of the batch's width, as SpeechBrain's are.

    def spans(self, arguments: Mapping[str, object]) -> Spans | None:
        """Return the real positions of each row, or None if the argument was not given."""
        tensor = arguments.get(self.argument)
        if not isinstance(tensor, Tensor):
            return None
        if self.is_relative:
            tensor = (tensor.float() * next(tensors_in(arguments)).shape[self.axis]).round()
        if self.value is None:
            lengths = tensor.reshape(-1).to(torch.int64, copy=True)  # The model may divide its own lengths in place.
            return Spans(torch.zeros_like(lengths), lengths)
        n_real_so_far = self.is_real(tensor).long().cumsum(1)
        starts = (n_real_so_far == 0).sum(1)
        return Spans(starts, (n_real_so_far < n_real_so_far[:, -1:]).sum(1) + 1)

    def is_real(self, tensor: Tensor) -> Tensor:
        """Return a mask of shape (n_rows, width) that is true wherever the argument does not hold the padding value."""
        differs = tensor.float().ne(self.value or 0)
        if differs.dim() == 2:
            return differs
        return differs.movedim(self.axis, 1).flatten(2).any(2)


class PaddedBatch:
    """A batch of inputs whose padding is known. `parameters` are the names of the model's positional arguments."""

    def __init__(self, inputs: Inputs, parameters: Sequence[str], padding: Padding) -> None:
        self.inputs = inputs
        self.padding = padding
        self._parameters = parameters
        arguments = by_name(inputs, parameters)
        spans = padding.spans(arguments)
        if spans is None:
            raise ValueError(f"The batch has no tensor {padding.argument!r}.")
        self._starts: list[int] = spans.starts.tolist()
        self.lengths: list[int] = (spans.stops - spans.starts).tolist()
        with_positions = next(inputs.tensors()) if padding.value is None else arguments[padding.argument]
        assert isinstance(with_positions, Tensor)
        self.width = with_positions.shape[padding.axis]
        self.shortest = self.lengths.index(min(self.lengths))
        self.longest = self.lengths.index(max(self.lengths))

    @property
    def has_padding(self) -> bool:
        """Whether any row is shorter than the batch is wide."""
        return 0 < self.lengths[self.shortest] < self.width

    def has_varying_padding(self) -> bool:
        """Tell whether the first tensor still varies at the very end of the shortest row's padding."""
        first = next(self.inputs.tensors())
        axis = self._axis_of_positions(first)
        if axis is None or self.width - self.lengths[self.shortest] < 2 or any(self._starts):
            return False
        positions = first[self.shortest].movedim(axis - 1, 0)
        return not torch.equal(positions[-1], positions[-2])

    def ends_where_constant(self) -> bool:
        """Tell whether the rows differ in length, and the first tensor holds a constant just from each row's end on."""
        first = next(self.inputs.tensors())
        axis = self._axis_of_positions(first)
        if axis is None or len(set(self.lengths)) < 2 or any(self._starts):
            return False
        positions = first.movedim(axis, 1).reshape(len(first), self.width, -1)
        is_filler = (positions == positions[self.shortest, -1]).all(2)
        rows = zip(is_filler, self.lengths, strict=True)
        return all(row[length:].all() and not row[length - 1] for row, length in rows)

    def resized(self, row: int, length: int, width: int) -> Inputs:
        """Return one row with `length` real positions, padded to `width` as the batch is padded.

        A longer row loses its middle, so that a text keeps the special tokens at both of its ends.
        """
        start = self._starts[row]
        stop = start + self.lengths[row]
        n_first = length // 2
        kept = [*range(start, start + n_first), *range(stop - (length - n_first), stop)]
        is_left_padded = any(self._starts)

        def resize(tensor: Tensor) -> Tensor:
            axis = self._axis_of_positions(tensor)
            if axis is None:
                return tensor[row : row + 1].clone() if tensor.ndim else tensor
            real = tensor[row : row + 1].index_select(axis, torch.tensor(kept, device=tensor.device))
            filler = self._filler(tensor, axis, is_left_padded).repeat_interleave(width - length, dim=axis)
            return torch.cat([filler, real] if is_left_padded else [real, filler], dim=axis)

        def resize_argument(name: str, value: object) -> object:
            is_lengths = name == self.padding.argument or _LENGTHS_NAME.search(name) is not None
            if is_lengths and isinstance(value, Tensor) and _has_one_number_a_row(value):
                return torch.full_like(value[:1], length / width if self.padding.is_relative else length)
            return mapped(value, resize)

        names = _positional_names(self.inputs, self._parameters)
        args = tuple(resize_argument(name, value) for name, value in zip(names, self.inputs.args, strict=True))
        return Inputs(args, {name: resize_argument(name, value) for name, value in self.inputs.kwargs.items()})

    def _axis_of_positions(self, tensor: Tensor) -> int | None:
        """Return the axis that is as long as the batch is wide, or None if the tensor has no such axis."""
        axes = [axis for axis in range(1, tensor.dim()) if tensor.shape[axis] == self.width]
        if self.padding.axis in axes:
            return self.padding.axis
        return axes[0] if axes else None

    def _filler(self, tensor: Tensor, axis: int, is_left_padded: bool) -> Tensor:
        """Return one position of a tensor's padding. If the batch has none to copy, it is zeros or the mask's value."""
        edge = tensor[self.shortest : self.shortest + 1].narrow(axis, 0 if is_left_padded else -1, 1)
        if self.has_padding:
            return edge
        is_mask = tensor is by_name(self.inputs, self._parameters)[self.padding.argument]
        return torch.full_like(edge, self.padding.value or 0) if is_mask else torch.zeros_like(edge)


def parameter_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the parameters of the model's `forward`."""
    return tuple(inspect.signature(model.forward).parameters)


def by_name(inputs: Inputs, parameters: Sequence[str]) -> dict[str, object]:
    """Return all the arguments of a call under their names."""
    return dict(zip(_positional_names(inputs, parameters), inputs.args, strict=True)) | inputs.kwargs


def _positional_names(inputs: Inputs, parameters: Sequence[str]) -> list[str]:
    """Name each positional argument. Those that `*args` takes after its first are named by their index."""
    return [parameters[index] if index < len(parameters) else str(index) for index in range(len(inputs.args))]


def declared_padding(inputs: Inputs, parameters: Sequence[str]) -> Padding | None:
    """Return the mask or the lengths among the inputs. The result is None if there are none, or several that differ.

    An argument counts if its name says what it is, or else if it marks exactly where the first tensor turns constant.
    """
    first = next(inputs.tensors())
    found: dict[tuple[int, ...], Padding] = {}  # By the lengths that each gives.
    for name, value in by_name(inputs, parameters).items():
        if not isinstance(value, Tensor) or value is first:
            continue
        if _has_one_number_a_row(value):
            padding = _padding_by_lengths(name, value, first)
            is_named = _LENGTHS_NAME.search(name) is not None
        else:
            padding = _padding_by_mask(name, value, first)
            is_named = "mask" in name.lower()
        if padding is None:
            continue
        batch = PaddedBatch(inputs, parameters, padding)
        if is_named or batch.ends_where_constant():
            found.setdefault(tuple(batch.lengths), padding)
    return next(iter(found.values())) if len(found) == 1 else None


def padding_by_value(inputs: Inputs, parameters: Sequence[str], other: Inputs) -> Padding | None:
    """Return the value that the first argument is padded with, given an `other` batch that has another width.

    That is the value of the longest constant run at the end of a row. Such a run alone is no sign of padding, as the
    black border of an image shows, so the result is None unless just one axis differs between the two batches.
    """
    name, tensor = next(iter(by_name(inputs, parameters).items()))
    other_shape = next(other.tensors()).shape
    if not isinstance(tensor, Tensor) or len(tensor) < 2 or tensor.dim() != len(other_shape):
        return None
    axes = [axis for axis in range(1, tensor.dim()) if tensor.shape[axis] != other_shape[axis]]
    if len(axes) != 1:
        return None
    positions = tensor.movedim(axes[0], 1).reshape(len(tensor), tensor.shape[axes[0]], -1)
    last_values = positions[:, -1:, :1]
    runs = (positions == last_values).all(2).flip(1).long().cumprod(1).sum(1)
    if runs.max() < 2 or runs.min() == runs.max():
        return None
    return Padding(name, last_values[runs.argmax()].item(), axes[0])


def _has_one_number_a_row(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and tensor.numel() == len(tensor) and tensor.dtype != torch.bool


def _padding_by_lengths(name: str, lengths: Tensor, first: Tensor) -> Padding | None:
    """Find the axis of `first` that the lengths count. It is best if it is constant after each row's end."""
    if not lengths.min() > 0:
        return None
    is_relative = lengths.is_floating_point() and bool(lengths.max() <= 1)
    likelihoods = {}
    for axis in range(1, first.dim()):
        width = first.shape[axis]
        stops = (lengths * width).round() if is_relative else lengths
        if stops.max() <= width:
            is_padding = torch.arange(width, device=lengths.device) >= stops.reshape(-1, 1)
            likelihoods[axis] = _is_constant(first, axis, is_padding), bool(stops.max() == width), width
    return Padding(name, None, max(likelihoods, key=likelihoods.__getitem__), is_relative) if likelihoods else None


def _padding_by_mask(name: str, mask: Tensor, first: Tensor) -> Padding | None:
    """Read a mask of zeros and ones. It marks padding only if each row is one run that reaches the same end."""
    if mask.dim() < 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    width = max(mask.shape[1:])
    if mask[0].numel() != width or width not in first.shape[1:]:
        return None
    is_one = mask.flatten(1) == 1
    axis_of_first = first.shape.index(width, 1)
    # Some masks are one on the padding. The inputs show that, as they are constant there. Otherwise the name decides.
    is_constant_at_ones = _is_constant(first, axis_of_first, is_one)
    is_constant_at_zeros = _is_constant(first, axis_of_first, ~is_one)
    marks_padding = "pad" in name.lower() if is_constant_at_ones == is_constant_at_zeros else is_constant_at_ones
    steps = (is_one != marks_padding).int().diff(dim=1)
    if (steps > 0).any() and (steps < 0).any():
        return None
    return Padding(name, int(marks_padding), mask.shape.index(width, 1))


def _is_constant(tensor: Tensor, axis: int, is_chosen: Tensor) -> bool:
    """Tell whether a tensor is the same at all the chosen positions. `is_chosen` has the shape (n_rows, width)."""
    chosen = tensor.movedim(axis, 1)[is_chosen.to(tensor.device)]
    return bool((chosen == chosen[:1]).all())


def keep_lengths_on_cpu(model: nn.Module, example: Inputs) -> None:
    """If the model runs only with its lengths on the CPU, as one that packs sequences does, make it get them there.

    `example` is on the model's device. This adds a hook to `model`, which must be a working copy.
    """
    is_on_device = any(_may_be_packed_by(tensor) and not tensor.is_cpu for tensor in example.tensors())
    if not is_on_device or _runs(model, example):
        return
    handle = model.register_forward_pre_hook(_lengths_to_cpu, with_kwargs=True)
    if not _runs(model, example):
        handle.remove()


def _runs(model: nn.Module, example: Inputs) -> bool:
    inputs = example.map(torch.clone)
    try:
        with torch.no_grad():
            model(*inputs.args, **inputs.kwargs)
    except Exception:  # If the lengths are not the cause, planning meets this error again and explains it.
        return False
    return True


def _may_be_packed_by(tensor: Tensor) -> bool:
    return _has_one_number_a_row(tensor) and not tensor.is_floating_point()


def _lengths_to_cpu(
    model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Move every tensor after the first to the CPU, if it holds one integer for each row."""
    inputs = Inputs(args, kwargs)
    first = next(inputs.tensors())
    moved = inputs.map(lambda tensor: tensor.cpu() if tensor is not first and _may_be_packed_by(tensor) else tensor)
    return moved.args, moved.kwargs
