"""Read a Parquet file, or a folder of Parquet parts, one column at a time.

Parquet stores a repeated text only once, so a tiny file can hold gigabytes. Texts are therefore read in that
dictionary form, and their full size is checked against the limit before they are expanded.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray

from skprobe.files import compression
from skprobe.files.tables.chunks import RowChunk, rows_per_chunk
from skprobe.files.tables.survey import Survey
from skprobe.files.tables.typed import TypedTable, as_text

_SUFFIXES = (".parquet", ".pq")
_UNNAMED_INDEX = "__index_level_"
_MAX_MEAN_TEXT_BYTES = 20_000  # A column of larger cells probably holds files, such as images.
_MAX_SURVEYED_LENGTH = 400  # A column whose first cell is longer holds no scores, labels or summary words.


def is_parquet(path: Path) -> bool:
    """Tell whether a path is a Parquet file, or a folder of them as Spark and Dask write."""
    return path.suffix.lower() in _SUFFIXES or (path.is_dir() and bool(_parts_in(path)))


class _ArrowChunk(RowChunk):
    """A batch of Arrow columns. `count_bytes` is told the size of each column before it is expanded."""

    def __init__(
        self, lines: Sequence[int], arrays: dict[int, pyarrow.Array], count_bytes: Callable[[int], None]
    ) -> None:
        self.lines = lines
        self._arrays = arrays
        self._count_bytes = count_bytes

    def values(self, column: int) -> list[Any]:
        """Return the values of one column as Python objects."""
        array = self._arrays[column]
        self._count_bytes(_expanded_size(array))
        return array.to_pylist()

    def texts(self, column: int) -> list[str]:
        if column not in self._arrays:
            return [""] * len(self)
        return list(map(as_text, self.values(column)))

    def take(self, indices: Sequence[int]) -> _ArrowChunk:
        positions = np.array(indices, np.int64)
        arrays = {column: array.take(positions) for column, array in self._arrays.items()}
        return _ArrowChunk([self.lines[index] for index in indices], arrays, self._count_bytes)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        types = pyarrow.types
        arrays = [self._arrays[column] for column in columns]
        if not all(types.is_floating(array.type) or types.is_integer(array.type) for array in arrays):
            return super().numbers(columns)
        return np.column_stack([array.to_numpy(zero_copy_only=False) for array in arrays]).astype(np.float64)


class ParquetTable(TypedTable):
    """A Parquet table. Opening it reads only its metadata, and a column is read only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._parts = _find_parts(path)
        self._n_stored_bytes = sum(part.stat().st_size for part in self._parts)
        self._metadata = []
        schemas = []
        for part in self._parts:
            with _opened(part) as file:
                self._metadata.append(file.metadata)
                schemas.append(file.schema_arrow)
            if schemas[-1].names != schemas[0].names:
                raise ValueError(f"{part} has other columns than {self._parts[0]}. Keep one table in each folder.")
        schema = schemas[0]
        super().__init__(path, [name for name in schema.names if not name.startswith(_UNNAMED_INDEX)])
        self._is_nested = [schema.field(schema.get_all_field_indices(name)[0]).type.num_fields for name in self.header]
        self._measure_columns()
        self._read_annotations(schema.metadata or {})

    def values(self, column: int) -> list[Any]:
        return [value for chunk in self._read_chunks([column]) for value in chunk.values(column)]

    def first_texts(self, columns: Sequence[int], n_rows: int) -> dict[int, list[str]]:
        flat = [column for column in columns if self._has_bytes[column] and not self._is_nested[column]]
        small = [column for column in flat if self._sizes[column] <= _MAX_MEAN_TEXT_BYTES * self._n_rows]
        return super().first_texts(small, n_rows)

    def _read_chunks(self, columns: Sequence[int]) -> Iterator[_ArrowChunk]:
        columns = list(dict.fromkeys(columns))
        compression.check_expansion(self.path, sum(self._sizes[column] for column in columns), self._n_stored_bytes)
        n_expanded_bytes = 0

        def count_bytes(n_bytes: int) -> None:
            nonlocal n_expanded_bytes
            n_expanded_bytes += n_bytes
            compression.check_expansion(self.path, n_expanded_bytes, self._n_stored_bytes)

        n_values_in_row = sum(self._n_values[column] for column in columns) // max(self._n_rows, 1)
        batch_rows = min([rows_per_chunk(n_values_in_row), *(self._max_batch_rows[column] for column in columns)])
        start = 0
        for part in self._parts:
            with _opened(part, self._dictionary_leaves) as file:
                for batch in file.iter_batches(batch_rows, columns=self.names(columns), use_threads=False):
                    arrays = {column: batch.column(self.header[column]) for column in columns}
                    yield _ArrowChunk(range(start, start + batch.num_rows), arrays, count_bytes)
                    start += batch.num_rows

    def _make_survey(self, columns: Sequence[int]) -> Survey:
        """Survey the short, flat columns. Of the others, such as images and lists, look only at the first row."""
        columns = self._within_limit(columns)
        first_chunk = next(self.chunks(columns), None)
        if first_chunk is None:
            return super()._make_survey([])
        first_row = next(first_chunk.take([0]).rows(range(len(self.header))))
        flat = [column for column in columns if not self._is_nested[column]]
        short = [column for column in flat if len(first_row[1][column]) <= _MAX_SURVEYED_LENGTH]
        return replace(super()._make_survey(short), first_row=first_row)

    def _within_limit(self, columns: Sequence[int]) -> list[int]:
        """Return these columns without any huge texts or lists that would take them past the limit."""
        room = compression.expansion_limit(self._n_stored_bytes)
        kept = []
        for column in sorted(columns, key=self._sizes.__getitem__):
            room -= self._sizes[column]
            if room >= 0 or not (self._is_nested[column] or self._has_bytes[column]):
                kept.append(column)
        return sorted(kept)

    def _measure_columns(self) -> None:
        """Note from the metadata how large each column is, and how it can be read without expanding it."""
        n_columns = len(self.header)
        self._n_rows = sum(metadata.num_rows for metadata in self._metadata)
        self._sizes = [0] * n_columns
        self._n_values = [0] * n_columns
        self._has_bytes = [False] * n_columns
        self._max_batch_rows = [self._n_rows + 1] * n_columns
        by_name = {name: column for column, name in enumerate(self.header)}
        text_leaves = set()
        delta_leaves = set()
        for leaf, stored in self._stored_columns():
            column = _owner_of(leaf.path, by_name)
            if column is None:
                continue
            self._sizes[column] += max(stored.total_uncompressed_size, max(8, leaf.length) * stored.num_values)
            self._n_values[column] += stored.num_values
            if leaf.physical_type != "BYTE_ARRAY":
                continue
            self._has_bytes[column] = True
            text_leaves.add(leaf.path)
            if any(encoding.startswith("DELTA") for encoding in stored.encodings):
                # Arrow cannot read these as a dictionary. Any one value may be as long as all the stored bytes.
                delta_leaves.add(leaf.path)
                safe_rows = max(1, compression.MAX_BYTES // max(stored.total_uncompressed_size, 1))
                self._max_batch_rows[column] = min(self._max_batch_rows[column], safe_rows)
        self._dictionary_leaves = sorted(text_leaves - delta_leaves)

    def _stored_columns(self) -> Iterator[tuple[pyarrow.parquet.ColumnSchema, pyarrow.parquet.ColumnChunkMetaData]]:
        """Yield the schema and the metadata of each stored column in each row group. A nested column has several."""
        for metadata in self._metadata:
            leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
            for number in range(metadata.num_row_groups):
                row_group = metadata.row_group(number)
                for index, leaf in enumerate(leaves):
                    yield leaf, row_group.column(index)

    def _read_annotations(self, annotations: dict[bytes, bytes]) -> None:
        """Read what pandas notes about its index, and what Hugging Face notes about its class labels."""
        index_names = json.loads(annotations.get(b"pandas", "{}")).get("index_columns", [])
        self.index_columns = [column for column, name in enumerate(self.header) if name in index_names]
        features = json.loads(annotations.get(b"huggingface", "{}")).get("info", {}).get("features", {})
        label_names = {}
        for column, name in enumerate(self.header):
            feature = features.get(name)
            if isinstance(feature, dict):
                feature = feature.get("feature", feature)  # A list of labels has the names of its entries.
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                label_names[column] = feature["names"]
        self.label_names = label_names


def _owner_of(leaf_path: str, columns_by_name: dict[str, int]) -> int | None:
    """Return the column that a stored column such as "logits.list.element" is part of. Names may hold dots too."""
    while leaf_path and leaf_path not in columns_by_name:
        leaf_path = leaf_path.rpartition(".")[0]
    return columns_by_name.get(leaf_path)


def _expanded_size(array: pyarrow.Array) -> int:
    """Return about how many bytes an array takes once each row has its own copy of its texts."""
    types = pyarrow.types
    if types.is_dictionary(array.type):
        if array.dictionary.type not in ("string", "large_string", "binary", "large_binary"):
            return 8 * len(array)
        lengths = pyarrow.compute.binary_length(array.dictionary)
        return lengths.take(array.indices).sum().as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_expanded_size, array.flatten()))
    if types.is_map(array.type):
        return _expanded_size(array.keys) + _expanded_size(array.items)
    if array.type.num_fields:
        return _expanded_size(array.flatten())
    return array.nbytes


def _parts_in(folder: Path) -> list[Path]:
    """Return the Parquet files in a folder, sorted so that part.2 comes before part.10."""

    def sort_key(part: Path) -> list[str | int]:
        return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", part.name)]

    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    return sorted((path for path in visible if path.suffix.lower() in _SUFFIXES and path.is_file()), key=sort_key)


def _find_parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if any("=" in child.name and child.is_dir() for child in path.iterdir()):
        raise ValueError(
            f"{path} is partitioned into subfolders by the values of a column, which is not supported. Save it as one "
            "file, as in pandas.read_parquet(FOLDER).to_parquet(FILE)."
        )
    parts = _parts_in(path)
    if not parts:
        raise ValueError(f"{path} is a folder with no .parquet files in it. Give a file, or a folder of Parquet parts.")
    return parts


@contextmanager
def _opened(path: Path, dictionary_leaves: Sequence[str] = ()) -> Iterator[pyarrow.parquet.ParquetFile]:
    open_file = pyarrow.parquet.ParquetFile
    try:
        with open_file(path, read_dictionary=list(dictionary_leaves), page_checksum_verification=True) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error} Write it again, or as CSV.") from error
