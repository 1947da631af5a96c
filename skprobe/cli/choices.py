"""Build estimators from the flags that choose a method and set its options."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skprobe.calibrators.catalogue import make_calibrator
from skprobe.messages import listing

if TYPE_CHECKING:
    from skprobe.calibrators.base import BaseCalibrator
    from skprobe.probes.base import BaseProbes

ClassPrior = str | list[float] | dict[int, float] | None

_PAIR = re.compile(r"\s*([^=]+?)\s*=([^,]*)(?:,|$)")  # A name may hold commas, as ImageNet's do.


def method_key(name: str) -> str:
    """Return a method's name as the catalogue spells it, so that last-layer needs no quotes in a shell."""
    return name.strip().lower().replace("-", " ").replace("_", " ")


def compared_methods(
    names: list[str], kinds: "list[BaseProbes] | None", has_blocks: bool, holdout: Path
) -> "dict[str, BaseCalibrator]":
    """Return an unfitted calibrator for each name of --methods, or the default ones, with the `kinds` of --probes."""
    from skprobe.evaluation.methods import default_methods

    chosen = {name: make_calibrator(name) for name in names or default_methods(has_blocks)}
    if kinds is not None:
        if not has_blocks:
            raise ValueError(f"--probes needs hidden layers, and {holdout} has none. Leave it out.")
        chosen["probe"] = make_calibrator("probe").set_params(probes=kinds)
    return chosen


def parse_class_prior(text: str | None, class_names: list[Any] | None) -> ClassPrior:
    """Turn the text of --class-prior into a value of `class_prior`. A class is given by its name or its column."""
    if text is None:
        return None
    if text.strip().lower() == "uniform":
        return "uniform"
    columns = {str(name): column for column, name in enumerate(class_names or ())}
    try:
        if "=" not in text:
            return [float(part) for part in text.split(",")]
        frequencies = {}
        for name, value in _PAIR.findall(text):
            column = columns[name] if name in columns else int(name)
            frequencies[column] = float(value)
        if len(frequencies) == text.count("="):
            return frequencies
    except ValueError:
        pass
    classes = listing(class_names) if class_names else "column numbers"
    raise ValueError(
        f"--class-prior takes uniform, a number for each column, or each class once, as in a=0.9,b=0.1; got "
        f"{text!r:.200}. The classes are {classes}."
    )
