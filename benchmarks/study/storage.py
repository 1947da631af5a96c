"""Files that appear whole or not at all, so that a file's presence marks its stage as done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class StudyError(Exception):
    """A mistake in the command or its folders, shown without a traceback."""


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value))


def pin_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Record what a folder's results depend on, and refuse to add results that depend on something else."""
    path = folder / "settings.json"
    if not path.exists() or not any(file.is_file() for file in folder.glob("*/*/*")):
        write_json(path, settings)
        return
    recorded = json.loads(path.read_text())
    if changed := [key for key, value in settings.items() if recorded.get(key) != value]:
        raise StudyError(f"{folder} holds a study that differs in {', '.join(changed)}. Give another --out.")
