"""Serve a calibrator of tokens or pixels: turn every position into a row, and the rows' results back into maps.

`skprobe.network.maps` defines those rows, for extraction too.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.activations import MASKED
from skprobe.common.arrays import row_chunks
from skprobe.decisions.served import ServedPolicy
from skprobe.messages import option
from skprobe.network.head import Features, Head
from skprobe.network.inputs import Inputs
from skprobe.network.maps import Points, as_map, as_rows, have_same_size
from skprobe.network.pooling import Shape
from skprobe.network.resizing import is_in_graph, resized
from skprobe.tasks import Task

_VALUES_PER_CHUNK = 2**24  # The positions go through a head in chunks whose largest array has about this many values.
_MAX_EXPORTED_VALUES = 2**30  # An exported file has no loop over chunks, so its largest array must fit in memory.
_N_CHECKED = 512  # An exported file is checked at this many positions of each batch.


class ServedPositions(nn.Module):
    """Applies a head and a policy at every position. With `upsample`, those are the pixels of the input image."""

    def __init__(self, task: Task, head: Head, decisions: ServedPolicy | None, upsample: bool) -> None:
        super().__init__()
        self.has_classes_last = task == "tokens"
        self.upsample = upsample
        self.map_head = head.for_maps() if task == "pixels" else None
        on_rows: list[nn.Module] = [] if self.map_head else [head]
        if decisions is not None:
            on_rows.append(decisions)
        # These modules run on rows. Their longest axis, such as that of a memory, says how much they compute for each.
        lengths = [length for module in on_rows for array in module.buffers() for length in array.shape or (1,)]
        self.values_per_row = max(lengths, default=1)

    def forward(
        self, head: Head, decisions: ServedPolicy | None, maps: Features, logits: Tensor, inputs: Inputs
    ) -> dict[str, Tensor]:
        """Return the calibrated logits and any decisions by their names, each in the model's own layout."""
        network_logits = logits
        if self.upsample:  # Interpolation would turn a logit of -inf into NaN.
            network_logits = resized(logits.clamp(min=MASKED), self.output_size(inputs, logits))
        calibrated = None
        blocks = set() if decisions is None else set(decisions.blocks)
        if self.map_head is None:
            blocks |= head.blocks
        else:
            calibrated = self.map_head(maps, network_logits, tuple(logits.shape[2:]))
            if decisions is None:
                return {"logits": calibrated.contiguous()}

        read = {name: block for name, block in maps.items() if name in blocks}
        logit_rows = as_rows(network_logits)
        calibrated_rows = None if calibrated is None else as_rows(calibrated)
        chunks = []
        for rows, features in self._chunks(read, logits, network_logits):
            own = head(features, logit_rows[rows]) if calibrated_rows is None else calibrated_rows[rows]
            if decisions is None:
                chunks.append({"logits": own})
            else:
                chunks.append(decisions(features, own, logit_rows[rows]))
        return {name: self._shaped([chunk[name] for chunk in chunks], network_logits) for name in chunks[0]}

    def output_size(self, inputs: Inputs, logits: Tensor) -> Shape:
        """Return the length, or the height and width, of the outputs."""
        if self.upsample:
            images = next(inputs.tensors())
            return tuple(images.shape[-2:])
        return tuple(logits.shape[2:])

    def _chunks(self, maps: Features, logits: Tensor, output: Tensor) -> Iterator[tuple[slice, Features]]:
        """Yield ranges of the positions of `output`, each with the features of its rows. A graph has just one range."""
        size = tuple(output.shape[2:])
        if is_in_graph():
            logit_size = tuple(logits.shape[2:])
            features_by_name = {}
            for name, block in maps.items():
                at_logit_size = resized(block.float(), logit_size)
                features_by_name[name] = as_rows(resized(at_logit_size, size))
            yield slice(None), features_by_name
            return
        are_aligned = have_same_size(logits, output) and all(have_same_size(block, logits) for block in maps.values())
        whole = {name: as_rows(block) for name, block in maps.items()} if are_aligned else {}
        width = max(self.values_per_row, sum(block.shape[1] for block in maps.values()))
        for rows in row_chunks(output[:, 0].numel(), width, _VALUES_PER_CHUNK):
            if are_aligned or not maps:
                yield rows, {name: block[rows].float() for name, block in whole.items()}
            else:
                points = Points.numbered(np.arange(rows.start, rows.stop), len(logits), size)
                *features, _ = points.rows(list(maps.values()), logits)
                yield rows, dict(zip(maps, features, strict=True))

    def _shaped(self, chunks: list[Tensor], like: Tensor) -> Tensor:
        """Return the rows of an output with the batch and the positions of the map `like`."""
        rows = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
        if self.has_classes_last or rows.dim() == 1:
            return rows.reshape(like.shape[0], *like.shape[2:], *rows.shape[1:])
        return as_map(rows, like).contiguous()

    def points_to_check(self, inputs: Inputs, logits: Tensor) -> Points:
        """Return a seeded sample of the outputs' positions, without padding. Refuse outputs too large to export."""
        size = self.output_size(inputs, logits)
        numbers = np.arange(len(logits) * np.prod(size))
        if len(numbers) * self.values_per_row > _MAX_EXPORTED_VALUES:
            raise MemoryError(
                f"An exported file would hold {self.values_per_row:,} values for each of a batch's {len(numbers):,} "
                f"positions at once. Fit linear probes, give a smaller {option('example')}, or serve from Python with "
                "skprobe.CalibratedModel, which works in chunks."
            )
        mask = inputs.kwargs.get("attention_mask")
        if self.has_classes_last and mask is not None and mask.numel() == len(numbers):
            numbers = np.flatnonzero(mask.numpy())
        chosen = np.random.default_rng(0).permutation(numbers)[:_N_CHECKED]
        return Points.numbered(chosen, len(logits), size)

    def outputs_at(self, outputs: Mapping[str, np.ndarray], points: Points) -> dict[str, np.ndarray]:
        """Return the rows of an exported file's outputs at these points."""
        rows = {}
        for name, values in outputs.items():
            if not self.has_classes_last and values.ndim == 4:
                values = np.moveaxis(values, 1, -1)
            rows[name] = values[(points.inputs, *points.indices.T)]
        return rows
