"""Make a plan leave out the padding of blocks that are not as long as the mask, or that have further axes.

Any chain of convolutions and poolings turns n positions into (n + offset) // stride frames. The two numbers are
measured, by running one row at several lengths, so it does not matter how the model shortens its input.
"""

from dataclasses import replace

import torch
from torch import nn

from skprobe.common.modules import modules_of
from skprobe.network.lengths import PaddedBatch
from skprobe.network.plan import Plan, mean_and_last_token
from skprobe.network.pooling import Frames, Pooling, Shape
from skprobe.network.tap import TORCH_ENCODERS, Tap, is_usual_mask
from skprobe.network.trace import Trace, trace
from skprobe.network.verbalizer import Verbalizer


def without_padding(model: nn.Module, plan: Plan, batch: PaddedBatch, budget: int | None, device: torch.device) -> Plan:
    """Return the plan, with each block that grows with the input pooled over its real frames alone.

    A block that the mask covers already is left as it is, and so is one whose length follows no stride.
    """
    is_prompted = isinstance(model, Verbalizer)
    if budget is None and not is_prompted:  # Flattened blocks need inputs of one size.
        return plan
    lengths = _BlockLengths(model, batch, device)
    is_mask_read = is_usual_mask(batch.padding)
    has_encoder = any(isinstance(module, TORCH_ENCODERS) for module in modules_of(model))
    doubtful = [
        tap
        for tap, shape in zip(plan.taps, plan.shapes, strict=True)
        if len(shape) > 1 and (has_encoder or not is_mask_read or not tap.pooling.masked)
    ]
    # The shortest blocks come first. Wherever one of them gains a frame the longer ones do too, which saves passes.
    frames = {tap.name: lengths.frames_of(tap) for tap in reversed(doubtful) if not lengths.has_encoders_mask(tap)}

    taps: list[Tap] = []
    shapes: list[Shape] = []
    for tap, shape in zip(plan.taps, plan.shapes, strict=True):
        found = frames.get(tap.name)
        new_taps = [tap]
        if found is not None and not (tap.pooling.masked and is_mask_read and (found.stride, found.offset) == (1, 0)):
            new_taps = [replace(tap, pooling=_pooling(tap.pooling, shape, found, budget))]
            if is_prompted and len(shape) > 2:
                new_taps = mean_and_last_token(new_taps[0])
        taps += new_taps
        shapes += [shape] * len(new_taps)
    return replace(plan, taps=taps, shapes=shapes)


def _pooling(old: Pooling, shape: Shape, frames: Frames, budget: int | None) -> Pooling:
    """Return a pooling that takes the mean of the real frames, and then fits any other axes to the budget."""
    channels_last = old.channels_last
    if frames.axis in (0, len(shape) - 1):  # The channels cannot be on the axis of the frames.
        channels_last = frames.axis == 0
    one_frame = (*shape[: frames.axis], 1, *shape[frames.axis + 1 :])
    pooling = Pooling.fitting(one_frame, old.batch_axis, channels_last, masked=False, budget=budget)
    return replace(pooling, masked=True, last=old.last, frames=frames)


class _BlockLengths:
    """The shapes of a model's blocks for the longest row of a batch, cut to various lengths.

    No row is made longer, because on CUDA an index beyond a table of positions is an error that ends the process.
    """

    def __init__(self, model: nn.Module, batch: PaddedBatch, device: torch.device) -> None:
        self._model = model
        self._batch = batch
        self._device = device
        self._full_length = batch.lengths[batch.longest]
        self._shapes: dict[int, dict[str, Shape]] = {}  # By the input's length. It is empty if the model failed.
        self._full_trace: Trace | None = None

    def has_encoders_mask(self, tap: Tap) -> bool:
        """Tell whether a block is masked by what the model gives to one of torch's encoders, which is always right."""
        if not tap.pooling.masked or self._shape(tap, self._full_length) is None:
            return tap.pooling.masked
        assert self._full_trace is not None
        calls = list(self._full_trace.root.walk())
        stop = next(call.stop for call in calls if call.label == tap.call)
        return any(isinstance(call.module, TORCH_ENCODERS) and call.start < stop for call in calls)

    def frames_of(self, tap: Tap) -> Frames | None:
        """Return how a block's length follows the input's, or None unless it has one stride along one axis."""
        axis = self._growing_axis(tap)
        if axis is None:
            return None
        upper = self._last_step(tap, axis, self._full_length)
        lower = None if upper is None else self._last_step(tap, axis, upper - 1)
        if upper is None or lower is None:
            return None
        stride = upper - lower
        offset = self._n_frames(tap, axis, upper) * stride - upper
        for length in self._shapes:
            if self._n_frames(tap, axis, length) not in (0, (length + offset) // stride):
                return None
        return Frames(self._batch.padding, axis, stride, offset)

    def _growing_axis(self, tap: Tap) -> int | None:
        """Return the only axis of a block's rows that is shorter for a shorter input, or None if there is not one."""
        full = self._shape(tap, self._full_length)
        shorter = self._shape(tap, self._full_length // 2) or self._shape(tap, 3 * self._full_length // 4)
        if full is None or shorter is None or len(full) != len(shorter):
            return None
        axes = [axis for axis in range(len(full)) if full[axis] != shorter[axis]]
        return axes[0] if len(axes) == 1 else None

    def _last_step(self, tap: Tap, axis: int, length: int) -> int | None:
        """Return the shortest input that gives as many frames as one of `length`, or None if one less cannot run."""
        n_frames = self._n_frames(tap, axis, length)
        known = {other: self._n_frames(tap, axis, other) for other in self._shapes if other <= length}
        high = min(other for other, found in known.items() if found == n_frames)
        low = max((other for other in known if other < high), default=0)
        # The step is about one stride away, so the search begins there.
        probe = max(high - 2 * length // max(n_frames, 1), (low + high) // 2)
        while high - low > 1:
            if self._n_frames(tap, axis, probe) == n_frames:
                high = probe
            else:
                low = probe
            probe = (low + high) // 2
        return high if self._n_frames(tap, axis, low) else None

    def _n_frames(self, tap: Tap, axis: int, length: int) -> int:
        """Return a block's length for an input of this length, or 0 if the model cannot take one so short."""
        shape = self._shape(tap, length)
        return 0 if shape is None else shape[axis]

    def _shape(self, tap: Tap, length: int) -> Shape | None:
        """Return the shape of one row of a block, or None if the model cannot take an input of this length."""
        if length not in self._shapes:
            self._shapes[length] = self._measured(length)
        shape = self._shapes[length].get(tap.call)
        batch_axis = tap.pooling.batch_axis
        return None if shape is None else shape[:batch_axis] + shape[batch_axis + 1 :]

    def _measured(self, length: int) -> dict[str, Shape]:
        if length < 1:
            return {}
        # The row is given twice, because a model may squeeze away the axis of a single row.
        inputs = self._batch.resized(self._batch.longest, length, length).take([0, 0])
        try:
            traced = trace(self._model, inputs.suited_to(self._model, self._device))
        except Exception:  # The input may be shorter than a kernel, or the model may take only one length.
            return {}
        if length == self._full_length:
            self._full_trace = traced
        return {call.label: call.shape for call in traced.root.walk() if call.shape is not None}
