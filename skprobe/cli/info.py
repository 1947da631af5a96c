"""skprobe info: what a cache or a calibrator holds."""

import json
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
    from skprobe.storage.hdf5 import kind_of

    is_calibrator = kind_of(file) == "calibrator"  # Of any other file, the cache's reader says what is wrong.
    facts = describe_calibrator(skprobe.load(file), file) if is_calibrator else describe_cache(file)
    print(json.dumps(facts, indent=2) if as_json else as_text(file, facts))
