"""What skprobe's two file formats share: a named, versioned, checksummed JSON header in an HDF5 file."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from skprobe.common.arrays import raw_bytes

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_OPENERS = {"cache": "load_cache", "calibrator": "skprobe.load"}


def checksum(data: Any) -> int:
    """The XXH3-64 of bytes, or of an array's bytes in C order."""
    if isinstance(data, np.ndarray):
        data = raw_bytes(data)
    return xxhash.xxh3_64_intdigest(data)


class _FileOutput(io.FileIO):
    """HDF5 crashes the process when a write fails. So it is told that all went well, and we raise afterwards."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        with self._failure_kept():
            while len(rest):
                rest = rest[super().write(rest) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._failure_kept():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


@contextmanager
def created(path: Path, kind: str, version: int, header: dict[str, Any]) -> Iterator[h5py.File]:
    """Write a file at a path that nobody else uses."""
    text = json.dumps(header).encode()
    # The HDF5 1.8 structures carry checksums of their own. Variable-length strings would live in a heap that
    # has none, and a damaged heap can hang the library, so no file of ours holds one.
    with (
        _FileOutput(path, "w+") as output,
        h5py.File(output, "w", libver=("v108", "v108"), alignment_interval=64) as file,
    ):
        file.attrs["format"] = np.bytes_(f"skprobe-{kind}")
        file.attrs["format_version"] = version
        file.attrs["header_checksum"] = np.uint64(checksum(text))
        file["header"] = np.bytes_(text)
        yield file
    if output.failure is not None:
        raise output.failure


@contextmanager
def _read(path: Path) -> Iterator[h5py.File]:
    """Through a file of Python's, so that HDF5 takes no lock, and shares nothing with the caller's own handles."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


class Damaged(Exception):
    """Raised inside `opened`, which turns it into the error that the user sees."""


def damaged(path: Path, kind: str, cause: object) -> ValueError:
    remedy = "extract it again with --force" if kind == "cache" else "fit and save it again"
    return ValueError(f"The {kind} {path} is damaged or truncated ({cause}). Copy it afresh, or {remedy}.")


@contextmanager
def opened(path: Path, kind: str, version: int) -> Iterator[tuple[h5py.File, dict[str, Any]]]:
    """Open a file of this kind, up to this format version, with its verified header."""
    if not path.exists():
        raise FileNotFoundError(f"There is no {kind} at {path}: the file does not exist. Check the path.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a skprobe {kind}. Give the .h5 file.")
    path.open("rb").close()  # A file that may not be read is not a damaged one.
    try:
        found = _describe(path)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, kind, error) from error
    _check_format(path, kind, version, *found)
    try:
        with _read(path) as file:
            text = read_array(file, "header")
            if checksum(text) != file.attrs["header_checksum"]:
                raise Damaged("its header fails its checksum")
            yield file, json.loads(text.item())
    except (Damaged, OSError, KeyError, IndexError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, kind, error) from error


def dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """A plain dataset whose bytes all lie in this file, so that reading it costs no more than the file."""
    parts = name.split("/")
    for depth in range(1, len(parts) + 1):
        if not isinstance(file.get("/".join(parts[:depth]), getlink=True), h5py.HardLink):
            raise Damaged(f"{name} is missing")
    found = file[name]
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biufS":
        raise Damaged(f"{name} is not an array")
    offset = found.id.get_offset()
    if found.nbytes and (offset is None or offset + found.nbytes > file.id.get_filesize()):
        raise Damaged(f"{name} is not stored whole, contiguous and uncompressed")
    return found


def read_array(file: h5py.File, name: str) -> np.ndarray:
    return np.asarray(dataset(file, name)[()])


def kind_of(path: Path) -> str | None:
    """Which kind of skprobe's files this is. None for any other, or for one that cannot be read."""
    try:
        return _describe(path)[0]
    except (OSError, KeyError, ValueError, TypeError, RuntimeError):
        return None


def _describe(path: Path) -> tuple[str | None, int]:
    with path.open("rb") as stream:
        if stream.read(len(_SIGNATURE)) != _SIGNATURE:
            return None, 0
    with _read(path) as file:
        name = file.attrs.get("format", "")
        name = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        if not name.startswith("skprobe-"):
            return None, 0
        return name.removeprefix("skprobe-"), int(file.attrs["format_version"])


def _check_format(path: Path, kind: str, version: int, found_kind: str | None, found_version: int) -> None:
    if found_kind not in _OPENERS:
        maker = "python -m extract" if kind == "cache" else "skprobe.save or skprobe fit"
        raise ValueError(f"{path} is not a skprobe {kind}, or its start is damaged. Make one with {maker}.")
    if found_kind != kind:
        raise ValueError(f"{path} is a {found_kind}, not a {kind}. Open it with {_OPENERS[found_kind]}.")
    if found_version > version:
        raise ValueError(
            f"{path} has format version {found_version}, which is newer than this skprobe reads "
            f"(version {version}). Upgrade skprobe."
        )
    if found_version < 1:
        raise damaged(path, kind, f"format version {found_version}")
