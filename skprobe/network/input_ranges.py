"""Summarise the inputs that an extraction sees, so that export can make up others like them.

The summary has shapes and bounds, and must not give away a row. So it has no bounds for only a few rows, the most
extreme rows are left out of each bound, and the bounds are rounded. It may be narrower than the data, but never wider.
"""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import NamedTuple

import numpy as np
from torch import Tensor

from skprobe.network.inputs import Inputs
from skprobe.provenance import JSON

TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "response_mask")

_MIN_ROWS = 16
_MIN_DISTINCT_ROWS = 4  # Two columns of two categories have no more.
_MAX_ROWS = 1024  # If this many rows have too few distinct ones, the search for bounds ends.
_ROWS_PER_PASS = 64  # Only this many rows of a forward pass are read.
_ROWS_PER_BOUND = 3  # This many distinct rows must reach each bound.
_MAX_COLUMNS = 512  # A wider input gets one range for all its values.

Shapes = list[list[int]]  # The shape of one row of each input of a batch.


class _Extremes(NamedTuple):
    """The smallest and the largest values of one input, as arrays of shape (n_rows, n_columns)."""

    lows: np.ndarray
    highs: np.ndarray


class InputSurvey:
    """Collects the shapes of all batches, and the ranges of the values of the first rows."""

    def __init__(self) -> None:
        self._shapes: list[Shapes] = []
        self._extremes: list[list[_Extremes]] = []  # For each pass that was read, those of each input.
        self._sums: list[np.ndarray] = []  # The sums tell rows apart whose extremes are equal.
        self._ranges: list[JSON] | None = None
        self._n_rows = 0

    def add(self, inputs: Inputs) -> None:
        """Take note of the inputs of one forward pass. Once the ranges are known, this reads only their shapes."""
        arguments = [(None, value) for value in inputs.args] + list(inputs.kwargs.items())
        tensors = [(name, value) for name, value in arguments if isinstance(value, Tensor)]
        shapes = [list(tensor.shape[1:]) for _, tensor in tensors]
        if self._shapes and list(map(len, shapes)) != list(map(len, self._shapes[0])):
            return  # This batch has other arguments than the first, which is the one that is recorded.
        if not self._shapes or varying_axes([*self._shapes, shapes]) != varying_axes(self._shapes):
            self._shapes.append(shapes)
        if self._ranges is None and self._n_rows < _MAX_ROWS:
            try:
                self._add_values(tensors)
            except (RuntimeError, TypeError, ValueError, IndexError):  # Sparse tensors, for one, have no extremes.
                self._n_rows = _MAX_ROWS

    def record(self) -> list[JSON]:
        """Return the provenance's entry `input_ranges`."""
        by_input = zip(*self._shapes, strict=True)
        records = [{"shapes": list(shapes)} for shapes in by_input]
        if self._ranges is None:
            return records
        return [record | ranges for record, ranges in zip(records, self._ranges, strict=True)]

    def _add_values(self, tensors: list[tuple[str | None, Tensor]]) -> None:
        n_rows = min(_ROWS_PER_PASS, *(len(tensor) for _, tensor in tensors if tensor.ndim))
        tables = [_as_table(name, tensor, n_rows) for name, tensor in tensors]
        self._extremes.append([_Extremes(_as_array(table.amin(1)), _as_array(table.amax(1))) for table in tables])
        self._sums.append(np.column_stack([_as_array(table.sum((1, 2))) for table in tables]))
        self._n_rows += n_rows
        if self._n_rows < _MIN_ROWS:
            return
        by_input = [_joined(passes) for passes in zip(*self._extremes, strict=True)]
        summaries = np.hstack([np.vstack(self._sums), *(extremes.highs for extremes in by_input)])
        _, distinct = np.unique(np.nan_to_num(summaries), axis=0, return_index=True)
        if len(distinct) >= _MIN_DISTINCT_ROWS:
            self._ranges = [_ranges(lows[distinct], highs[distinct]) for lows, highs in by_input]


def varying_axes(batches: list[Shapes]) -> list[list[int]]:
    """Return, for each input, the axes whose size differs between these batches. The axis of the rows is number 0."""
    axes = []
    for shapes in zip(*batches, strict=True):
        sizes_by_axis = enumerate(zip(*shapes, strict=True), start=1)
        axes.append([axis for axis, sizes in sizes_by_axis if len(set(sizes)) > 1])
    return axes


def _as_table(name: str | None, tensor: Tensor, n_rows: int) -> Tensor:
    """Return the first rows in the shape (n_rows, values per column, n_columns).

    The last axis counts as columns if it is short, in a matrix or among integers. Any other input is one column.
    """
    if tensor.ndim == 0:
        return tensor.expand(n_rows, 1, 1)
    is_table = tensor.ndim == 2 or (tensor.ndim == 3 and not tensor.is_floating_point())
    has_columns = is_table and tensor.shape[-1] <= _MAX_COLUMNS and name not in TOKEN_ARGUMENTS
    return tensor[:n_rows].reshape(n_rows, -1, tensor.shape[-1] if has_columns else 1)


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().copy()  # A loader may overwrite its own tensors.


def _joined(passes: tuple[_Extremes, ...]) -> _Extremes:
    """Join the rows of several passes. If they differ in width, the columns were steps in time, and become one."""
    if len({extremes.lows.shape[1] for extremes in passes}) > 1:
        passes = tuple(_Extremes(lows.min(1, keepdims=True), highs.max(1, keepdims=True)) for lows, highs in passes)
    return _Extremes(*(np.vstack(parts) for parts in zip(*passes, strict=True)))


def _ranges(lows: np.ndarray, highs: np.ndarray) -> JSON:
    """Return the bounds of each column of some distinct rows. A column of whole numbers has bounds of the type int."""
    bounds = [_bounds(*column) for column in zip(lows.T, highs.T, strict=True)]
    return {"low": [low for low, _ in bounds], "high": [high for _, high in bounds]}


def _bounds(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    """Return two round numbers within the values of one column. Missing and infinite values are ignored."""
    is_finite = np.isfinite(lows) & np.isfinite(highs)
    rank = min(_ROWS_PER_BOUND, int(is_finite.sum()) // 2)
    if rank == 0:
        return 0, 0
    lows = np.sort(lows[is_finite])
    highs = np.sort(highs[is_finite])
    low = Decimal(lows[rank - 1])
    high = Decimal(highs[-rank])
    if low < high:
        # Round inwards, at the second digit of the distance between the bounds.
        step = Decimal(10) ** (math.floor(math.log10(high - low)) - 1)
        low = (low / step).to_integral_value(ROUND_CEILING) * step
        high = (high / step).to_integral_value(ROUND_FLOOR) * step
    if (lows % 1 == 0).all() and (highs % 1 == 0).all():
        return int(low), int(high)
    return float(low), float(high)
