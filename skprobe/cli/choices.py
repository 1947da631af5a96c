"""From the flags that choose and set up a method to estimators."""

import re
from pathlib import Path
from typing import Any

from skprobe.calibrators.catalogue import make_calibrator
from skprobe.messages import listing

_PAIR = re.compile(r"\s*([^=]+?)\s*=([^,]*)(?:,|$)")  # A name may hold commas, as ImageNet's do.


def method_key(name: str) -> str:
    """A shell needs no quotes around last-layer."""
    return name.strip().lower().replace("-", " ").replace("_", " ")


def compared_methods(names: list[str], kinds: list[Any] | None, has_blocks: bool, holdout: Path) -> dict[str, Any]:
    """`names` is from --methods, and `kinds` from --probes."""
    from skprobe.evaluation.methods import default_methods

    chosen = {name: make_calibrator(name) for name in names or default_methods(has_blocks)}
    if kinds is not None:
        if not has_blocks:
            raise ValueError(f"--probes needs hidden layers, and {holdout} has none. Leave it out.")
        chosen["probe"] = make_calibrator("probe").set_params(probes=kinds)
    return chosen


def parse_class_prior(text: str | None, class_names: list[Any] | None) -> Any:
    """The keyword's value for the flag's. A class is named by its name, or else by its column number."""
    if text is None or text.strip().lower() == "uniform":
        return text and "uniform"
    columns = {str(name): column for column, name in enumerate(class_names or ())}
    try:
        if "=" not in text:
            return [float(part) for part in text.split(",")]
        pairs = _PAIR.findall(text)
        frequencies = {columns[name] if name in columns else int(name): float(value) for name, value in pairs}
        if len(frequencies) == text.count("="):
            return frequencies
    except ValueError:
        pass
    classes = listing(class_names) if class_names else "column numbers"
    raise ValueError(
        f"--class-prior takes uniform, a number for each column, or each class once, as in a=0.9,b=0.1; got "
        f"{text!r:.200}. The classes are {classes}."
    )
