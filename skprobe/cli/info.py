"""skprobe info: what a cache or a calibrator holds."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument

import skprobe
from skprobe.cli import flags


def info(file: Annotated[Path, Argument(help="A cache or a calibrator.")], as_json: flags.Json = False) -> None:
    """Describe and verify a cache or a calibrator.

    \b
    Examples:
      skprobe info holdout.h5
      skprobe info calibrator.h5 --json
    """
    from skprobe.cli.describe import as_text, describe_cache, describe_calibrator

    facts = describe_calibrator(skprobe.load(file), file) if _is_calibrator(file) else describe_cache(file)
    print(json.dumps(facts, indent=2) if as_json else as_text(file, facts))


def _is_calibrator(path: Path) -> bool:
    """Whatever else the file is, the cache's reader says what is wrong with it."""
    import h5py

    with suppress(OSError, KeyError, ValueError, TypeError, RuntimeError), h5py.File(path, "r", locking=False) as file:
        return bool(file.attrs["format"] == b"skprobe-calibrator")
    return False
