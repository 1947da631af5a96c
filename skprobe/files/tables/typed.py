"""Tables whose cells have types: pandas DataFrames, and the Datasets of Hugging Face. Parquet files build on this."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skprobe.common.extras import require
from skprobe.files.tables.chunks import CellChunk, RenumberedChunk, RowChunk
from skprobe.files.tables.table import Table

if TYPE_CHECKING:
    import datasets
    import pandas


class TypedTable(Table):
    """A table whose columns can be read as they are stored, and also as texts. The texts keep their spaces."""

    unit = "row"

    def __init__(self, path: Path, header: list[str]) -> None:
        if not header:
            raise ValueError(f"{path} is empty: it has no columns.")
        super().__init__(path, header)

    @abstractmethod
    def values(self, column: int) -> Sequence[Any]:
        """Return the values of one column as they are stored, with None for a missing one."""

    def _read_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        columns = columns or [0]  # Some column must give the number of rows.
        by_column = [map(as_text, self.values(column)) for column in columns]
        rows = [(row, list(cells)) for row, cells in enumerate(zip(*by_column, strict=True))]
        positions = [len(columns)] * len(self.header)  # A position past the end of a row reads as an empty cell.
        for position, column in enumerate(columns):
            positions[column] = position
        yield RenumberedChunk(CellChunk(rows), positions)


class _FrameTable(TypedTable):
    def __init__(self, frame: pandas.DataFrame) -> None:
        super().__init__(Path("The DataFrame"), [str(name) for name in frame.columns])
        self._frame = frame

    def values(self, column: int) -> list[Any]:
        series = self._frame.iloc[:, column]
        return [None if is_missing else value for value, is_missing in zip(series, series.isna(), strict=True)]

    def first_texts(self, columns: Sequence[int], n_rows: int) -> dict[int, list[str]]:
        texts = {}
        for column in columns:
            texts[column] = [value if isinstance(value, str) else "" for value in self._frame.iloc[:n_rows, column]]
        return texts


class _DatasetTable(TypedTable):
    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset = dataset.with_format(None)
        super().__init__(Path("The Dataset"), list(self._dataset.column_names))
        features = [self._dataset.features[name] for name in self.header]
        self.label_names = {column: names for column, each in enumerate(features) if (names := names_of(each))}

    def values(self, column: int) -> Sequence[Any]:
        name = self.header[column]
        image_feature = require("datasets").Image
        if isinstance(self._dataset.features[name], image_feature):  # Images are decoded later, one at a time.
            return self._dataset.cast_column(name, image_feature(decode=False))[name]
        return self._dataset.with_format("arrow")[name].to_pylist()

    def first_texts(self, columns: Sequence[int], n_rows: int) -> dict[int, list[str]]:
        texts = {}
        for column in columns:
            name = self.header[column]
            if getattr(self._dataset.features[name], "dtype", None) in ("string", "large_string"):
                texts[column] = list(map(as_text, self._dataset.select_columns(name)[:n_rows][name]))
        return texts


def from_frame(frame: pandas.DataFrame) -> TypedTable:
    """Return a DataFrame as a table, without copying it."""
    return _FrameTable(frame)


def from_dataset(dataset: datasets.Dataset) -> TypedTable:
    """Return a Dataset of Hugging Face as a table, without copying it."""
    return _DatasetTable(dataset)


def names_of(feature: object) -> list[str] | None:
    """Return the names of a ClassLabel, or of a list of those, and None for any other feature."""
    names = getattr(getattr(feature, "feature", feature), "names", None)
    return names if isinstance(names, list) else None


def as_text(value: object) -> str:
    """Return a stored value as a cell. None and NaN become an empty cell, and lists become JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
