"""What skprobe's two file formats share: an HDF5 file with a format name, a version and a checksummed JSON header."""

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
from skprobe.messages import advice, option

Header = dict[str, Any]  # The JSON header of a file. docs/formats.md lists its keys.

_SIGNATURE = b"\x89HDF\r\n\x1a\n"  # Every HDF5 file starts with these bytes.
_KINDS = ("cache", "calibrator")
# h5py and the JSON parser raise all of these for a damaged file.
_READ_ERRORS = (OSError, KeyError, IndexError, ValueError, TypeError, RuntimeError)


class Damaged(Exception):
    """A file's content is wrong. Raised inside `opened`, it becomes the error that the user sees."""


def damaged(path: Path, kind: str, cause: object) -> ValueError:
    """Return the error that tells the user of a damaged cache or calibrator."""
    remedy = f"extract it again with {option('force', True)}" if kind == "cache" else "fit and save it again"
    return ValueError(f"The {kind} {path} is damaged or truncated ({cause}). Copy it again, or {remedy}.")


def checksum(data: bytes | np.ndarray) -> int:
    """Return the XXH3-64 hash of some bytes, or of an array's bytes in C order."""
    if isinstance(data, np.ndarray):
        return xxhash.xxh3_64_intdigest(raw_bytes(data))
    return xxhash.xxh3_64_intdigest(data)


class _FileThatDefersErrors(io.FileIO):
    """A file that reports every write as done, and keeps the first error in `failure` for its owner to raise.

    The HDF5 library crashes the process when one of its writes fails.
    """

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        unwritten = memoryview(data).cast("B")
        size = len(unwritten)
        with self._keeping_failure():
            while len(unwritten):
                n_written = super().write(unwritten)
                unwritten = unwritten[n_written:]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.failure is None:
                self.failure = error


@contextmanager
def created(path: Path, kind: str, version: int, header: Header) -> Iterator[h5py.File]:
    """Create a file with this header, and yield it for its datasets to be added. Nobody else may be using `path`."""
    text = json.dumps(header).encode()
    # The structures of HDF5 1.8 carry checksums of their own. The heap that holds variable-length strings does not,
    # and a damaged heap can hang the library, so all strings here are of fixed length.
    with (
        _FileThatDefersErrors(path, "w+") as output,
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
def opened(path: Path, kind: str, version: int) -> Iterator[tuple[h5py.File, Header]]:
    """Open a file of this kind, of format `version` or an older one, and yield it with its verified header.

    A failure to read the file inside the `with` block is also reported as damage.
    """
    if not path.exists():
        raise FileNotFoundError(f"There is no {kind} at {path}: the file does not exist. Check the path.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a skprobe {kind}. Give the .h5 file.")
    path.open("rb").close()  # Raise any PermissionError here, so that it is not reported as damage.
    try:
        found_kind, found_version = _read_format(path)
    except _READ_ERRORS as error:
        raise damaged(path, kind, error) from error
    _check_kind(path, kind, found_kind)
    if found_version > version:
        raise ValueError(
            f"{path} has format version {found_version}, which is newer than this skprobe reads "
            f"(version {version}). Upgrade skprobe."
        )
    if found_version < 1:
        raise damaged(path, kind, f"its format version is {found_version}")
    try:
        with _opened_without_lock(path) as file:
            text = read_array(file, "header")
            if checksum(text) != file.attrs["header_checksum"]:
                raise Damaged("its header fails its checksum")
            yield file, json.loads(text.item())
    except (Damaged, *_READ_ERRORS) as error:
        raise damaged(path, kind, error) from error


def dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """Return a dataset, if it is a plain array whose bytes all lie in this file.

    HDF5 can also link to other files, or describe a huge array in a few bytes. Refusing both means that reading a
    dataset never needs more memory than the size of the file.
    """
    parts = name.split("/")
    for depth in range(1, len(parts) + 1):
        link = file.get("/".join(parts[:depth]), getlink=True)
        if not isinstance(link, h5py.HardLink):
            raise Damaged(f"{name} is missing")
    found = file[name]
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biufS":
        raise Damaged(f"{name} is not an array")
    offset = found.id.get_offset()
    is_in_file = offset is not None and offset + found.nbytes <= file.id.get_filesize()
    if found.nbytes and not is_in_file:
        raise Damaged(f"{name} is not stored whole, contiguous and uncompressed")
    return found


def read_array(file: h5py.File, name: str) -> np.ndarray:
    """Return all the values of a dataset."""
    return np.asarray(dataset(file, name)[()])


def kind_of(path: Path) -> str | None:
    """Return "cache" or "calibrator" for one of skprobe's files, and None for any other or unreadable file."""
    try:
        kind, _ = _read_format(path)
    except _READ_ERRORS:
        return None
    return kind


@contextmanager
def _opened_without_lock(path: Path) -> Iterator[h5py.File]:
    """Open a file through a Python stream. HDF5 then takes no lock, and shares nothing with the user's own handles."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def _read_format(path: Path) -> tuple[str | None, int]:
    """Return the kind and the format version of one of skprobe's files, or (None, 0) for any other file."""
    with path.open("rb") as stream:
        if stream.read(len(_SIGNATURE)) != _SIGNATURE:
            return None, 0
    with _opened_without_lock(path) as file:
        stored = file.attrs.get("format", "")
        name = stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)
        if not name.startswith("skprobe-"):
            return None, 0
        return name.removeprefix("skprobe-"), int(file.attrs["format_version"])


def _check_kind(path: Path, kind: str, found_kind: str | None) -> None:
    """Refuse a file that is not of the expected `kind`, and say how to get one that is."""
    if found_kind == kind:
        return
    if kind == "cache":
        maker = advice(shell="python -m extract", python="extract_activations")
        other_opener = "skprobe.load"
    else:
        maker = advice(shell="skprobe fit", python="skprobe.save")
        other_opener = "skprobe.load_cache"
    if found_kind not in _KINDS:
        raise ValueError(f"{path} is not a skprobe {kind}, or its start is damaged. Make a {kind} with {maker}.")
    remedy = advice(shell="Check the order of the files in the command.", python=f"Open it with {other_opener}.")
    raise ValueError(f"{path} is a {found_kind}, not a {kind}. {remedy}")
