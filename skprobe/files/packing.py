"""Compressed files, and how far one may expand."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from skprobe.messages import size_text

MOST_BYTES = 256_000_000  # Any file may expand to this.
MOST_RATIO = 200  # Tables shrink up to about 20 times, and gzip shrinks one repeated line 1,000 times.

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def inner_suffix(path: Path) -> str:
    """It is .csv for both scores.csv and scores.CSV.gz."""
    return (Path(path.stem) if is_packed(path) else path).suffix.lower()


def open_unpacked(path: Path, mode: str = "rb", encoding: str | None = None) -> IO[Any]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, encoding=encoding)


def check_packed(path: Path) -> None:
    """Unpack a compressed file once and keep nothing, so that its readers meet neither damage nor a flood."""
    try:
        with open_unpacked(path) as file:
            while file.read(2**22):
                check_expansion(path, file.tell())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the content's.
            raise
        raise ValueError(
            f"{path} is damaged or truncated, or is no {path.suffix} file ({error}). Compress it again."
        ) from error


def check_archive(path: Path) -> None:
    """For the formats that are zip archives inside."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))


def check_expansion(path: Path, n_bytes: int) -> None:
    if n_bytes > MOST_BYTES and n_bytes > MOST_RATIO * path.stat().st_size:
        raise ValueError(
            f"{path} expands past the limit for a compressed file: {size_text(MOST_BYTES)}, or {MOST_RATIO} times its "
            "size if that is more. If it is sound, save it without compression, as CSV or with numpy.savez."
        )
