"""Build estimators from the flags that choose a method and set its options."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skprobe.calibrators.catalogue import make_calibrator
from skprobe.common.atomic import written_whole
from skprobe.messages import listing

if TYPE_CHECKING:
    from skprobe.calibrators.base import BaseCalibrator
    from skprobe.probes.base import BaseProbes
    from skprobe.schema import Schema

ClassPrior = str | list[float] | dict[int, float] | None

_PAIR = re.compile(r"\s*([^=]+?)\s*=([^,]*)(?:,|$)")  # A name may hold commas, as ImageNet's do.


def method_key(name: str) -> str:
    """Return a method's name as the catalogue spells it, so that last-layer needs no quotes in a shell."""
    return name.strip().lower().replace("-", " ").replace("_", " ")


def compared_methods(
    names: list[str], kinds: "list[BaseProbes] | None", schema: "Schema", holdout: Path, sizes: tuple[int, int]
) -> "dict[str, BaseCalibrator]":
    """Return an unfitted calibrator for each name of --methods, or the default ones, with the `kinds` of --probes.

    `sizes` holds the numbers of hold-out rows and of training rows.
    """
    from skprobe.evaluation.methods import default_methods

    chosen = {name: make_calibrator(name, schema.task) for name in names or default_methods(schema, *sizes)}
    if kinds is not None:
        if not schema.block_sizes:
            raise ValueError(f"--probes needs hidden layers, and {holdout} has none. Leave it out.")
        chosen["probe"] = make_calibrator("probe", schema.task).set_params(probes=kinds)
        if "probe both" in chosen:
            chosen["probe both"].set_params(probes=kinds)
    return chosen


def parse_class_prior(text: str | None, class_names: list[Any] | None) -> ClassPrior:
    """Turn the text of --class-prior into a value of `class_prior`. A class is given by its name or its column."""
    if text is None:
        return None
    if text.strip().lower() == "uniform":
        return "uniform"
    if text.lower().endswith(".json"):
        return _read_class_prior(Path(text), class_names)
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
        f"--class-prior takes uniform, a .json file, a number for each column, or each class once, as in "
        f"a=0.9,b=0.1; got {text!r:.200}. The classes are {classes}."
    )


def write_class_prior(path: Path, class_names: list[Any], frequencies: list[float]) -> None:
    """Write a file that --class-prior reads: a JSON object with the frequency of each class under its name."""
    by_name = {str(name): float(f"{value:.4g}") for name, value in zip(class_names, frequencies, strict=True)}
    with written_whole(path) as temporary:
        temporary.write_text(json.dumps(by_name, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _read_class_prior(path: Path, class_names: list[Any] | None) -> list[float]:
    """Return the frequency of each column, from a file like those of `write_class_prior`."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path} for --class-prior. Write one with skprobe check --save-prior."
        )
    try:
        by_name = {name: float(value) for name, value in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f'{path} must be a JSON object with a number for each class, as in {{"cat": 0.9, "dog": 0.1}}. Write one '
            "with skprobe check --save-prior."
        ) from None
    names = [str(name) for name in class_names or range(len(by_name))]
    if set(by_name) != set(names):
        missing = [name for name in names if name not in by_name]
        others = [name for name in by_name if name not in names]
        raise ValueError(
            f"The classes in {path} are not those of the hold-out set. Missing: {listing(missing)}. Not known: "
            f"{listing(others)}. Give every class once, by its name."
        )
    return [by_name[name] for name in names]
