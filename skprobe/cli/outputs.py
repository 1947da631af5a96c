"""Check where a command will write, before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path


def check_output(
    path: Path, inputs: Iterable[Path | str | None], *, suffixes: tuple[str, ...] = (), overwrite: bool
) -> None:
    """Refuse an output path that cannot be written, that is one of the `inputs`, or that lacks one of `suffixes`."""
    if path.is_dir():
        raise IsADirectoryError(f"The output {path} is a folder. Name a file in it.")
    if path.exists() and any(other and os.path.exists(other) and path.samefile(other) for other in inputs):
        raise ValueError(f"The output {path} is also an input, which it would overwrite. Choose another name.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"The output {path} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder of the output {path} does not exist. Create it, or choose another.")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"The folder of the output {path} cannot be written to. Choose another.")
    if path.exists() and not path.is_file():
        raise ValueError(f"The output {path} is not a regular file. Choose another name.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass --force to overwrite it, or choose another name.")
