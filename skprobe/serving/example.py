"""Turn the batches of the user's example into those that a file is traced with and checked on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skprobe.messages import warn
from skprobe.network.inputs import Inputs
from skprobe.provenance import Provenance
from skprobe.serving.axes import file_inputs, match_records, named_tensors, recorded_varying_axes, shapes_of


def example_batches(example: Sequence[Inputs], provenance: Provenance, with_other_lengths: bool) -> list[Inputs]:
    """Return a batch to trace with, its first row alone, and the example's own batches.

    Without other lengths, only the batches of the traced shape are returned. With them, a length that varied in the
    extraction also varies here, even if it does not in the example.
    """
    first = _batch_to_trace(example, provenance)
    batches = [first.take([0, len(first) - 1, 0]), first.take([0]), *example]
    if provenance.task == "pixels":  # A few images have rows enough, and a whole batch may not fit in memory.
        batches = [batch.take(slice(2)) for batch in batches]
    if not with_other_lengths:
        return [batch for batch in batches if shapes_of(batch) == shapes_of(first)]
    recorded_axes = recorded_varying_axes(provenance)
    indices = match_records(named_tensors(first), provenance)
    unvaried = {}
    for described in file_inputs(batches):
        if described.name in indices:
            unvaried[described.name] = set(recorded_axes[indices[described.name]]) - described.free_axes.keys()
    if any(unvaried.values()):
        # A model may have a limit on the length, or be told each row's length, so it may run on only one of these.
        batches += [_resized(batches[0], unvaried, change) for change in (-1, 1)]
    return batches


def warn_of_other_shapes(example: Sequence[Inputs], provenance: Provenance) -> None:
    """Warn if the example has a size that the calibrated rows did not have, on an axis that did not vary among them."""
    recorded_axes = recorded_varying_axes(provenance)
    indices = match_records(named_tensors(example[0]), provenance)
    for described in file_inputs(example):
        if described.name not in indices:
            continue
        index = indices[described.name]
        calibrated = (provenance.inputs or [])[index]["shape"]
        may_vary = set(recorded_axes[index])
        if provenance.input_ranges is None:  # Version 0.2 recorded the first batch alone.
            may_vary |= described.free_axes.keys()
        if any(axis not in may_vary and described.shape[axis] != size for axis, size in enumerate(calibrated, 1)):
            warn(
                f"The example's {described.name!r} has other shapes than the calibrated rows, which had the shape "
                f"{tuple(calibrated)}. The file follows the example, but the calibration may not hold there. Prepare "
                "the example as for the extraction, or calibrate on inputs like it."
            )


def _batch_to_trace(example: Sequence[Inputs], provenance: Provenance) -> Inputs:
    """Return a batch of the recorded shape if there is one, since the file may fix it. Otherwise return the longest."""
    recorded = [record["shape"] for record in provenance.inputs or []]
    for batch in example:
        if shapes_of(batch) == recorded:
            return batch
    return max(example, key=shapes_of)


def _resized(batch: Inputs, axes: dict[str, set[int]], change: int) -> Inputs:
    """Return the batch with these axes of its inputs one shorter or longer, as `change` is -1 or 1.

    The second position is dropped, or the first is repeated. The last ones stay, as they may end a text.
    """
    axes_by_id = {id(tensor): axes.get(name, set()) for name, tensor in named_tensors(batch).items()}

    def resize(tensor: Tensor) -> Tensor:
        for axis in axes_by_id[id(tensor)]:
            positions = torch.tensor([0, *range(1 - change, tensor.shape[axis])])
            tensor = tensor.index_select(axis, positions)
        return tensor

    return batch.map(resize)
