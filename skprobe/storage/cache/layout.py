"""The format of a cache, which docs/formats.md describes: one contiguous HDF5 dataset for each array of rows.

Each dataset is cut into stripes of `STRIPE` consecutive rows, and each stripe has a checksum.
"""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import h5py
import numpy as np

from skprobe.provenance import Provenance
from skprobe.schema import Schema
from skprobe.storage import hdf5
from skprobe.storage.hdf5 import Header

KIND = "cache"
VERSION = 3  # This is the newest that can be read. `version_for` gives the one that a file is written in.
STRIPE = 64  # A stripe is short, so that reading a few rows does not mean verifying much of the file.


def version_for(header: Header) -> int:
    """Return the oldest format version that holds this cache.

    Version 2 added the label -1, for rows of no class. Version 3 added the tasks other than "classes".
    """
    if header["origin"].get("task") is not None:
        return 3
    return 1 if header["origin"].get("unknown") is None else 2


def block_key(block: str | None) -> str:
    """Return the name of the dataset that holds a block, or that holds the logits if `block` is None."""
    return "logits" if block is None else f"blocks/{quote(block, safe='#')}"


def checksums_key(key: str) -> str:
    """Return the name of the dataset that holds the checksums of the dataset `key`."""
    return f"checksums/{key}"


def partial_path(path: Path) -> Path:
    """Return the path that the cache `path` has while it is unfinished."""
    return path.with_name(f"{path.name}.partial")


def n_stripes(n_rows: int) -> int:
    """Return the number of stripes in this many rows. The last stripe may be short."""
    return (n_rows + STRIPE - 1) // STRIPE


def stripe_start(row: int) -> int:
    """Return the first row of the stripe that holds this row."""
    return row // STRIPE * STRIPE


def stripe_checksums(rows: np.ndarray) -> np.ndarray:
    """Return a checksum for each stripe of some consecutive rows, which must begin at the start of a stripe."""
    checksums = [hdf5.checksum(rows[start : start + STRIPE]) for start in range(0, len(rows), STRIPE)]
    return np.array(checksums, np.uint64)


def schema_to_json(schema: Schema) -> Header:
    """Return the entries of a header that describe the columns."""
    return {
        "blocks": [[name, size] for name, size in schema.block_sizes.items()],
        "n_logits": schema.n_logits,
        "class_names": schema.class_names,
        "origin": schema.origin,
    }


def schema_from_json(header: Header) -> Schema:
    """Return the schema that a header describes."""
    provenance = Provenance.from_json(header["origin"])
    return Schema(dict(header["blocks"]), header["n_logits"], header["class_names"], provenance)


def expected_datasets(header: Header) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return the shape and type of every dataset in a file with this header, the checksums and the counter included."""
    n_rows = header["n_rows"]
    datasets: dict[str, tuple[tuple[int, ...], str]] = {"rows_done": ((1,), "<i8")}
    for key, (row_shape, dtype) in header["datasets"].items():
        datasets[key] = ((n_rows, *row_shape), dtype)
        datasets[checksums_key(key)] = ((n_stripes(n_rows),), "<u8")
    return datasets


@dataclass(frozen=True)
class Extent:
    """Where a dataset's bytes lie in its file. With this, rows are read and written without the HDF5 library."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def offset_of(self, row: int) -> int:
        """Return the position in the file at which this row starts."""
        return self.offset + row * self.row_bytes

    def mapped(self, fileno: int, start: int, stop: int) -> np.ndarray:
        """Return a range of rows, mapped into memory. The mapping ends when the array is freed."""
        first_byte = self.offset_of(start)
        lead = first_byte % mmap.ALLOCATIONGRANULARITY  # A mapping must start at a multiple of this granularity.
        length = lead + (stop - start) * self.row_bytes
        window = mmap.mmap(fileno, length, offset=first_byte - lead, access=mmap.ACCESS_READ)
        return np.frombuffer(window, self.dtype, offset=lead).reshape(-1, *self.shape[1:])


def find_extents(file: h5py.File, header: Header) -> dict[str, Extent]:
    """Locate every dataset of the file, and check that each has the shape and type that the header gives."""
    extents = {}
    for key, (shape, dtype) in expected_datasets(header).items():
        found = hdf5.dataset(file, key)
        if found.shape != shape or found.dtype != np.dtype(dtype):
            raise hdf5.Damaged(f"{key} is {found.dtype} {found.shape}, not {dtype} {shape}")
        offset = found.id.get_offset() or 0  # An empty dataset has no offset.
        extents[key] = Extent(offset, shape, np.dtype(dtype))
    return extents
