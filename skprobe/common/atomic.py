"""Write a file so that it appears whole, or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
        yield temporary
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
