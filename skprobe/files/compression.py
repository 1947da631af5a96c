"""Open compressed files, and limit how far a small file may expand in memory."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from skprobe.messages import size_text

MAX_BYTES = 256_000_000  # Any file may expand to this size.
MAX_RATIO = 200  # Real tables shrink up to about 20 times, and gzip shrinks one repeated line 1,000 times.

_OPENERS: dict[str, Callable[..., IO]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_BYTES = 2**22


def is_compressed(path: Path) -> bool:
    """Tell whether a file's name ends in the suffix of a compression that can be read."""
    return path.suffix.lower() in _OPENERS


def inner_suffix(path: Path) -> str:
    """Return the suffix of a file's content, which is ".csv" for both scores.csv and scores.CSV.gz."""
    if is_compressed(path):
        path = Path(path.stem)
    return path.suffix.lower()


def open_decompressed(path: Path, mode: str = "rb", encoding: str | None = None) -> IO:
    """Open a file for reading, and decompress it on the way if its suffix asks for that."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    return opener(path, mode, encoding=encoding)


def check_compressed(path: Path) -> None:
    """Refuse a compressed file that is damaged or expands too far. This is much quicker than parsing it."""
    try:
        with open_decompressed(path) as file:
            while file.read(_READ_BYTES):
                check_expansion(path, file.tell())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The disk has failed, and the content may be sound.
            raise
        raise ValueError(
            f"{path} is damaged or truncated, or is no {path.suffix} file ({error}). Compress it again."
        ) from error


def check_archive(path: Path) -> None:
    """Refuse a file that is a zip archive inside, as a workbook is, if its members expand too far."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))


def check_archive_checksums(path: Path) -> None:
    """Raise `zipfile.BadZipFile` if a file is a zip archive and a member does not match its checksum."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC == 0:  # torch.save can be told to compute no checksums.
                continue
            with archive.open(member) as file:
                while file.read(_READ_BYTES):
                    pass


def expansion_limit(n_stored_bytes: int) -> int:
    """Return the number of bytes to which a file of this size may expand."""
    return max(MAX_BYTES, MAX_RATIO * n_stored_bytes)


def check_expansion(path: Path, n_bytes: int, n_stored_bytes: int | None = None) -> None:
    """Refuse a file whose content takes `n_bytes`, if that is past the limit. A folder needs `n_stored_bytes`."""
    if n_bytes <= MAX_BYTES:
        return
    if n_stored_bytes is None:
        n_stored_bytes = path.stat().st_size
    if n_bytes > expansion_limit(n_stored_bytes):
        raise ValueError(
            f"{path} expands past the limit for a compressed file, which is {size_text(MAX_BYTES)}, or {MAX_RATIO} "
            "times its size if that is more. If it is sound, save it without compression, as CSV or with numpy.savez."
        )
