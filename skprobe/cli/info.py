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

    if kind_of(file) == "calibrator":
        facts = describe_calibrator(skprobe.load(file), file)
    else:  # If the file is no cache either, the cache's reader says what is wrong with it.
        facts = describe_cache(file)
    print(json.dumps(facts, indent=2) if as_json else as_text(file, facts))
