"""The cache format, as docs/formats.md describes it: one contiguous dataset for each per-row array."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from skprobe.provenance import Provenance
from skprobe.schema import Schema
from skprobe.storage import hdf5

KIND = "cache"
VERSION = 1
STRIPE = 64  # Rows under one checksum: few enough that reading some rows does not verify the whole file.


def block_key(block: str | None) -> str:
    """The dataset that holds a block, or the logits (None)."""
    return "logits" if block is None else f"blocks/{quote(block, safe='#')}"


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def n_stripes(n_rows: int) -> int:
    return -(-n_rows // STRIPE)


def schema_to_json(schema: Schema) -> dict[str, Any]:
    return {
        "blocks": [[name, size] for name, size in schema.block_sizes.items()],
        "n_logits": schema.n_logits,
        "class_names": schema.class_names,
        "origin": schema.origin,
    }


def schema_from_json(header: dict[str, Any]) -> Schema:
    provenance = Provenance.from_json(header["origin"])
    return Schema(dict(header["blocks"]), header["n_logits"], header["class_names"], provenance)


@dataclass(frozen=True)
class Extent:
    """Where a dataset's bytes lie in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:], dtype=np.int64)) * self.dtype.itemsize

    @contextmanager
    def mapped(self, fileno: int, start: int, stop: int) -> Iterator[np.ndarray]:
        """Map a range of rows. Mapping little at a time keeps the resident memory small."""
        first = self.offset + start * self.row_bytes
        skew = first % mmap.ALLOCATIONGRANULARITY
        length = skew + (stop - start) * self.row_bytes
        window = mmap.mmap(fileno, length, offset=first - skew, access=mmap.ACCESS_READ)
        yield np.frombuffer(window, self.dtype, offset=skew).reshape(-1, *self.shape[1:])


def stripe_checksums(rows: np.ndarray) -> np.ndarray:
    """The checksums of rows that begin at the start of a stripe."""
    return np.array([hdf5.checksum(rows[i : i + STRIPE]) for i in range(0, len(rows), STRIPE)], np.uint64)


def find_extents(file: h5py.File, header: dict[str, Any]) -> dict[str, Extent]:
    """Locate the datasets that the header lists, their checksums and the counter."""
    n_rows = header["n_rows"]
    expected = {"rows_done": ((1,), "<i8")}
    for key, (row_shape, dtype) in header["datasets"].items():
        expected[key] = ((n_rows, *row_shape), dtype)
        expected[f"checksums/{key}"] = ((n_stripes(n_rows),), "<u8")
    extents = {}
    for key, (shape, dtype) in expected.items():
        found = hdf5.dataset(file, key)
        if found.shape != shape or found.dtype != np.dtype(dtype):
            raise hdf5.Damaged(f"{key} is {found.dtype} {found.shape}, not {dtype} {shape}")
        extents[key] = Extent(found.id.get_offset() or 0, shape, np.dtype(dtype))
    return extents
