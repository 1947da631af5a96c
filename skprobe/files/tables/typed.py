"""Tables whose cells have types: DataFrames, the Datasets of Hugging Face, and Parquet files."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from skprobe.common.extras import require
from skprobe.files.tables.table import Row, Table

_PANDAS_INDEX = "__index_level_"


@dataclass(frozen=True)
class TypedTable(Table):
    """Its cells read as text like any table's, with their spaces kept. A missing value is an empty cell."""

    unit: ClassVar[str] = "row"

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
    arrow = require("pyarrow")
    parquet = require("pyarrow.parquet")

    def read(names: list[str] | None) -> Any:
        try:
            with parquet.ParquetFile(path) as file:
                return file.schema_arrow if names is None else file.read(names)
        except arrow.ArrowException as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error} Write it again, or as CSV.") from error

    schema = read(None)
    header = [name for name in schema.names if not name.startswith(_PANDAS_INDEX)]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    described = {place: features[name] for place, name in enumerate(header) if isinstance(features.get(name), dict)}
    names = {place: feature["names"] for place, feature in described.items() if feature.get("_type") == "ClassLabel"}
    return _table(path, header, lambda place: read([header[place]]).column(0).to_pylist(), names)


def _table(
    path: Path, header: list[str], values: Callable[[int], Sequence[Any]], label_names: dict[int, list[str]]
) -> TypedTable:
    if not header:
        raise ValueError(f"{path} is empty: it has no columns.")

    def rows() -> Iterator[Row]:
        for row, cells in enumerate(zip(*map(values, range(len(header))), strict=True)):
            yield row, [_as_text(cell) for cell in cells]

    return TypedTable(path, header, rows, values, label_names)


def _as_text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
