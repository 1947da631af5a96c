"""Write a file so that it appears whole, or not at all, and say which file could not be written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OSError):
    """A failure to write. Its message names the file that the user asked for, and not a temporary one."""

    def __str__(self) -> str:
        return str(self.strerror)


class _DeniedError(WriteError, PermissionError):
    """A WriteError that `except PermissionError` also catches."""


class _NoFolderError(WriteError, FileNotFoundError):
    """A WriteError that `except FileNotFoundError` also catches."""


def write_error(path: Path | str, error: OSError) -> WriteError:
    """Reword an error of the operating system, so that it names `path` and a remedy."""
    if isinstance(error, WriteError):
        return error
    kind = {errno.EACCES: _DeniedError, errno.EPERM: _DeniedError, errno.ENOENT: _NoFolderError}
    remedy = "Free some space, raise the limit, or write elsewhere." if error.errno in NO_ROOM else "Write elsewhere."
    message = f"Cannot write {path}: {error.strerror or error}. {remedy}"
    return kind.get(error.errno or 0, WriteError)(error.errno, message)


@contextmanager
def writing(path: Path | str, through: Path | None = None) -> Iterator[None]:
    """Report an error of the operating system in this block as a failure to write `path`.

    `through` is the temporary file that is being written. If it is given, an error that names any other file is about
    an input, and is left as it is.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, WriteError):  # skprobe has worded this error already.
            raise
        names_other_file = through is not None and error.filename not in (None, str(through))
        if names_other_file and error.errno not in NO_ROOM:
            raise
        raise write_error(path, error) from error


def publish(temporary: Path, path: Path) -> None:
    """Give a finished file its name, so that a reader sees the old file or all of the new one."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(temporary, path)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. The file is renamed to `path` if the block succeeds, and removed if not."""
    # The name is cut short, since it may already be as long as the file system allows.
    temporary = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}")
    try:
        with writing(path, through=temporary):
            yield temporary
            publish(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
