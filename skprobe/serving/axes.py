"""The inputs of an exported file: their names, and which of their axes are free to vary in size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from skprobe.network.input_ranges import TOKEN_ARGUMENTS, Shapes, varying_axes
from skprobe.network.inputs import Inputs, tensors_in
from skprobe.provenance import InputRecord, Provenance

LENGTH_AXIS = 1  # This axis of a sequence counts its tokens.
_IMAGE_STEP = 32  # Many segmentation networks take only sides that are multiples of this.


@dataclass(frozen=True)
class FileInput:
    """One input of an exported file. In `shape`, a free axis has a name, and a fixed axis has its size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @property
    def free_axes(self) -> dict[int, str]:
        """The name of each free axis, by its number."""
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, str)}

    @property
    def shape_text(self) -> str:
        """The shape as it is printed, such as "(batch, 3, length)"."""
        return str(self.shape).replace("'", "")

    def __str__(self) -> str:
        free = " and ".join(self.free_axes.values()) or "none"
        fixed = "; the other sizes are fixed" if len(self.free_axes) < len(self.shape) else ""
        return f"{self.name}: {self.dtype} of shape {self.shape_text}; free axes: {free}{fixed}"


def named_tensors(inputs: Inputs) -> dict[str, Tensor]:
    """Return each tensor of a batch by its name in the exported file. The parts of a nested argument are numbered."""
    positional = list(tensors_in(inputs.args))
    named = {}
    for index, tensor in enumerate(positional):
        named["input" if len(positional) == 1 else f"input{index}"] = tensor
    for name, value in inputs.kwargs.items():
        for index, tensor in enumerate(tensors_in(value)):
            named[name if tensor is value else f"{name}{index}"] = tensor
    return named


def shapes_of(inputs: Inputs) -> Shapes:
    """Return the shape of one row of each tensor of a batch."""
    return [list(tensor.shape[1:]) for tensor in inputs.tensors()]


def file_inputs(batches: Sequence[Inputs], are_images: bool = False) -> list[FileInput]:
    """Return the inputs of a file that takes all these batches. An axis is free if its size differs between them.

    Axes that have equal sizes in every batch get one name, as the lengths of the tokens and of their mask do.
    """
    named_batches = [named_tensors(batch) for batch in batches]
    axis_names: dict[tuple[int, ...], str] = {}
    described = []
    for name, tensor in named_batches[0].items():
        shape: list[int | str] = ["batch"] if tensor.ndim else []
        for axis in range(1, tensor.ndim):
            sizes = tuple(batch[name].shape[axis] for batch in named_batches)
            if len(set(sizes)) == 1:
                shape.append(sizes[0])
                continue
            next_name = f"length{len(axis_names) + 1}" if axis_names else "length"
            if are_images and tensor.ndim == 4 and axis > 1:
                shape.append("height" if axis == 2 else "width")
                continue
            shape.append(axis_names.setdefault(sizes, next_name))
        described.append(FileInput(name, str(tensor.dtype).removeprefix("torch."), tuple(shape)))
    return described


def recorded_shapes(provenance: Provenance) -> list[Shapes]:
    """Return the shapes of the first batch of the extraction, and of each later one that first varied an axis."""
    if not provenance.input_ranges:
        return [[record["shape"] for record in provenance.inputs or []]]
    return [list(shapes) for shapes in zip(*(entry["shapes"] for entry in provenance.input_ranges), strict=True)]


def recorded_varying_axes(provenance: Provenance) -> list[list[int]]:
    """Return, for each recorded input, the axes whose size varied in the extraction, or that count tokens."""
    axes = varying_axes(recorded_shapes(provenance))
    for record, varying in zip(provenance.inputs or [], axes, strict=True):
        if LENGTH_AXIS not in varying and _is_sequence(record, provenance):
            varying.append(LENGTH_AXIS)
    for block in provenance.pooling or []:
        padding = block.get("frames", {}).get("padding")
        if padding is not None and padding["value"] is None and padding["axis"] not in axes[0]:
            axes[0].append(padding["axis"])  # The model takes lengths, which count along this axis of its first input.
    return axes


def other_image_sizes(batch: Inputs, with_odd_size: bool) -> list[Inputs]:
    """Return a batch's first image at a few larger sizes. Its borders are repeated."""

    def enlarged(tensor: Tensor, steps: tuple[int, int]) -> Tensor:
        if tensor.ndim != 4:
            return tensor
        for axis, step in enumerate(steps, 2):
            length = tensor.shape[axis]
            tensor = tensor.index_select(axis, torch.arange(length + step).clamp(max=length - 1))
        return tensor

    all_steps = [(_IMAGE_STEP, 0), (0, _IMAGE_STEP)]
    if with_odd_size:
        all_steps.append((3, 5))
    return [batch.take([0]).map(partial(enlarged, steps=steps)) for steps in all_steps]


def _is_sequence(record: InputRecord, provenance: Provenance) -> bool:
    """Tell whether this input's second axis counts tokens. Their number may vary even if all rows were padded alike."""
    if not record["shape"]:
        return False
    if record["name"] in TOKEN_ARGUMENTS:
        return True
    if provenance.task == "tokens" and provenance.inputs:
        return record["shape"][0] == provenance.inputs[0]["shape"][0]
    if not any(block["masked"] for block in provenance.pooling or []):
        return False
    # An input of any other name counts tokens if it is as long as an input of ids or a mask.
    for other in provenance.inputs or []:
        is_ids_or_mask = len(other["shape"]) == 1 and "float" not in other["dtype"]
        if is_ids_or_mask and other["shape"][0] == record["shape"][0]:
            return True
    return False


def match_records(tensors: Mapping[str, Tensor], provenance: Provenance) -> dict[str, int]:
    """Return the index in `provenance.inputs` of each tensor that has a record, found by name or else by position."""
    records = provenance.inputs or []
    names = [record["name"] for record in records]
    indices = {}
    for position, (name, tensor) in enumerate(tensors.items()):
        if name in names:
            index = names.index(name)
        elif len(tensors) == len(records):
            index = position
        else:
            continue
        if len(records[index]["shape"]) == tensor.ndim - 1:
            indices[name] = index
    return indices
