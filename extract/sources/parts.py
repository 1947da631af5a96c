"""What each part of a Dataset's items holds, judged from the first few rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from extract.sources.decoding import SUFFIXES


class Kind(Enum):
    ARRAY = auto()  # Also an image, a dict of arrays, and whatever else is no single value.
    WHOLE = auto()
    REAL = auto()
    TEXT = auto()
    PATH = auto()
    NOTHING = auto()


@dataclass(frozen=True, eq=False)
class Part:
    key: Any  # A place, or a dict's key.
    kind: Kind
    example: Any
    is_distinct: bool = False
    is_row_number: bool = False

    @property
    def may_be_label(self) -> bool:
        return self.kind in (Kind.WHOLE, Kind.TEXT)

    @property
    def is_bookkeeping(self) -> bool:
        return self.is_row_number or self.kind in (Kind.PATH, Kind.NOTHING)

    def __str__(self) -> str:
        if self.kind is Kind.ARRAY:
            shape = getattr(self.example, "shape", None)
            return type(self.example).__name__ if shape is None else f"array {tuple(shape)}"
        return "index" if self.is_row_number else _WORDS[self.kind]


_WORDS = {Kind.WHOLE: "integer", Kind.REAL: "float", Kind.TEXT: "text", Kind.PATH: "path", Kind.NOTHING: "None"}


def members(item: Any) -> dict[Any, Any]:
    """Of one item, or of a batch."""
    if isinstance(item, Mapping):
        return dict(item)
    return dict(enumerate(item if isinstance(item, tuple | list) else [item]))


def parts_of_items(items: Sequence[Any], numberings: Sequence[Sequence[Any]]) -> list[Part]:
    """`numberings` are the rows' numbers, in the Dataset and in each that it is a subset of."""
    rows = [members(item) for item in items]
    return [_part(key, [row.get(key) for row in rows], numberings) for key in rows[0]]


def parts_of_batches(batches: Sequence[Any], numberings: Sequence[Sequence[Any]]) -> list[Part]:
    columns = [members(batch) for batch in batches]
    return [_part(key, [row for batch in columns for row in _rows(batch.get(key))], numberings) for key in columns[0]]


def _rows(column: Any) -> list[Any]:
    has_rows = isinstance(column, tuple | list) or (isinstance(column, torch.Tensor | np.ndarray) and column.ndim > 0)
    return list(column) if has_rows and len(column) else [None if column is None else [column]]


def _part(key: Any, values: list[Any], numberings: Sequence[Sequence[Any]]) -> Part:
    singles = [_single(value) for value in values]
    kind = _kind(singles)
    if kind not in (Kind.WHOLE, Kind.TEXT, Kind.PATH):
        return Part(key, kind, values[0])
    found = set(singles)
    is_distinct = len(found) == len(singles)
    is_row_number = is_distinct and any(found == set(numbers[: len(singles)]) for numbers in numberings)
    return Part(key, kind, values[0], is_distinct, is_row_number)


def _single(value: Any) -> Any:
    is_single = isinstance(value, torch.Tensor | np.ndarray | np.generic) and tuple(value.shape) in ((), (1,))
    return value.item() if is_single else value


def _kind(values: list[Any]) -> Kind:
    if all(value is None for value in values):
        return Kind.NOTHING
    if all(isinstance(value, int | float) for value in values):
        return Kind.WHOLE if all(float(value).is_integer() for value in values) else Kind.REAL
    if all(isinstance(value, str | bytes | os.PathLike) for value in values):
        return Kind.PATH if all(map(_is_path, values)) else Kind.TEXT
    return Kind.ARRAY


def _is_path(value: Any) -> bool:
    """A class may be called "sci.med" or "and/or"."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    suffix = os.path.splitext(value)[1].lower()
    return suffix in SUFFIXES or (suffix[1:].isalnum() and ("/" in value or "\\" in value))
