"""Write a file so that it appears whole, or not at all, and say which file could not be written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OSError):
    """It names the file that the user asked for, and not a temporary one."""

    def __str__(self) -> str:
        return str(self.strerror)


class _DeniedError(WriteError, PermissionError):
    pass


class _NoFolderError(WriteError, FileNotFoundError):
    pass


def write_error(path: Path | str, error: OSError) -> WriteError:
    if isinstance(error, WriteError):
        return error
    kind = {errno.EACCES: _DeniedError, errno.EPERM: _DeniedError, errno.ENOENT: _NoFolderError}
    remedy = "Free some space, raise the limit, or write elsewhere." if error.errno in NO_ROOM else "Write elsewhere."
    message = f"Cannot write {path}: {error.strerror or error}. {remedy}"
    return kind.get(error.errno or 0, WriteError)(error.errno, message)


@contextmanager
def writing(path: Path | str, through: Path | None = None) -> Iterator[None]:
    """Report what the system refuses inside as a failure to write `path`.

    With `through`, an error that names any other file is about an input, and stays as it is.
    """
    try:
        yield
    except OSError as error:
        is_of_input = through is not None and error.filename not in (None, str(through)) and error.errno not in NO_ROOM
        if is_of_input or error.errno is None or isinstance(error, WriteError):  # The last two are in our words.
            raise
        raise write_error(path, error) from error


def publish(temporary: Path, path: Path) -> None:
    """Give a finished file its name, so that a reader sees the old file or all of the new one."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(temporary, path)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` if all goes well, and is removed if not."""
    temporary = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}")  # The name may be as long as names go.
    try:
        with writing(path, through=temporary):
            yield temporary
            publish(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
