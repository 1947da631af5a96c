"""Tables whose cells have types: DataFrames, the Datasets of Hugging Face, and Parquet files."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skprobe.common.extras import require
from skprobe.files.packing import check_expansion
from skprobe.files.tables.table import Row, Table

_PANDAS_INDEX = "__index_level_"
_BATCH_ROWS = 512


@dataclass(frozen=True)
class TypedTable(Table):
    """Its cells read as text like any table's, with their spaces kept. A missing value is an empty cell."""

    values: Callable[[int], Sequence[Any]]  # A column as it is stored.
    label_names: Mapping[int, list[str]] = field(default_factory=dict)  # By column: what 0, 1, ... stand for.

    def columns(self, places: Iterable[int]) -> tuple[list[int], dict[int, list[str]]]:
        columns = {place: [_as_text(value) for value in self.values(place)] for place in places}
        n_rows = len(next(iter(columns.values())) if columns else self.values(0))
        return list(range(n_rows)), columns


def from_frame(frame: Any) -> TypedTable:
    def values(place: int) -> list[Any]:
        column = frame.iloc[:, place]
        return [None if missing else value for value, missing in zip(column, column.isna(), strict=True)]

    return _table(Path("The DataFrame"), [str(name) for name in frame.columns], values, {})


def from_dataset(dataset: Any) -> TypedTable:
    plain = dataset.with_format(None)
    header = list(plain.column_names)

    def values(place: int) -> Sequence[Any]:
        name = header[place]
        if isinstance(plain.features[name], require("datasets").Image):  # Left encoded, and read when it is needed.
            return plain.cast_column(name, require("datasets").Image(decode=False))[name]
        return plain.with_format("arrow")[name].to_pylist()

    names = {place: plain.features[name].names for place, name in enumerate(header) if is_named(plain.features[name])}
    return _table(Path("The Dataset"), header, values, names)


def is_named(feature: Any) -> bool:
    """Whether a feature of a Dataset is a ClassLabel."""
    return isinstance(getattr(feature, "names", None), list)


def read_parquet(path: Path) -> TypedTable:
    with _opened_parquet(path) as file:
        schema = file.schema_arrow
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    check_expansion(path, sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks))
    header = [name for name in schema.names if not name.startswith(_PANDAS_INDEX)]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    described = {place: features[name] for place, name in enumerate(header) if isinstance(features.get(name), dict)}
    names = {place: feature["names"] for place, feature in described.items() if feature.get("_type") == "ClassLabel"}

    def values(place: int) -> list[Any]:
        with _opened_parquet(path) as file:
            return file.read([header[place]]).column(0).to_pylist()

    def records() -> Iterator[tuple[Any, ...]]:
        with _opened_parquet(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=header):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    return replace(_table(path, header, values, names), rows=lambda: _as_rows(records()))


@contextmanager
def _opened_parquet(path: Path) -> Iterator[Any]:
    arrow = require("pyarrow")
    try:
        with require("pyarrow.parquet").ParquetFile(path) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error} Write it again, or as CSV.") from error


def _table(
    path: Path, header: list[str], values: Callable[[int], Sequence[Any]], label_names: dict[int, list[str]]
) -> TypedTable:
    if not header:
        raise ValueError(f"{path} is empty: it has no columns.")

    def rows() -> Iterator[Row]:
        return _as_rows(zip(*map(values, range(len(header))), strict=True))

    return TypedTable(path, header, rows, values, label_names, unit="row")


def _as_rows(records: Iterable[tuple[Any, ...]]) -> Iterator[Row]:
    return ((row, [_as_text(cell) for cell in cells]) for row, cells in enumerate(records))


def _as_text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
