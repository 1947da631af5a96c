"""The options that say how images are prepared, checked and brought into one form."""

import math
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skprobe.messages import advice, option


@dataclass(frozen=True)
class ImageOptions:
    """The options of `extract_activations` that have these names. Each is None if the user did not give it."""

    transform: Callable[..., Any] | str | os.PathLike[str] | None = None
    image_size: tuple[int, int] | None = None  # The height and the width.
    resize: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def parsed(
        cls,
        transform: Callable[..., Any] | str | os.PathLike[str] | None,
        image_size: ArrayLike | None,
        resize: ArrayLike | None,
        mean: ArrayLike | None,
        std: ArrayLike | None,
    ) -> Self:
        """Read the options from Python's values or from the command line's texts, and refuse ones that conflict."""
        shorter_side = None if resize is None else _parse_sides("resize", resize, max_sides=1)[0]
        size = None if image_size is None else _parse_sides("image_size", image_size, max_sides=2)
        options = cls(transform, size, shorter_side, _parse_statistic("mean", mean), _parse_statistic("std", std))
        if transform is not None and len(options.given) > 1:
            others = ", ".join(map(option, options.given[1:]))
            raise ValueError(f"{option('transform')} is the whole preprocessing. Drop {others}.")
        if shorter_side is not None and (size is None or shorter_side < max(size)):
            raise ValueError(
                f"{option('resize')} is the shorter side before a centre crop. Give the size of the crop as "
                f"{option('image_size')}, which must be no larger."
            )
        return options

    @property
    def given(self) -> list[str]:
        """The names of the options that the user gave."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]


def _parse_sides(name: str, value: ArrayLike, max_sides: int) -> tuple[int, int]:
    """Return the height and the width that the option `name` gives. One number stands for both."""
    try:
        if isinstance(value, str):
            sides = [int(part) for part in re.split("[xX×,]", value)]
        else:
            sides = [operator.index(side) for side in np.ravel(value)]
    except (TypeError, ValueError):
        sides = []
    if not 1 <= len(sides) <= max_sides or min(sides) < 1:
        forms = "a whole number of pixels, such as 96"
        if max_sides == 2:
            forms += ", or a height and a width, such as " + advice(shell="96x128", python="(96, 128)")
        raise ValueError(f"{option(name)} must be {forms}; got {value!r}.")
    return sides[0], sides[-1]


def _parse_statistic(name: str, value: ArrayLike | None) -> tuple[float, ...] | None:
    """Return the numbers of the option `name`, which is "mean" or "std"."""
    if value is None:
        return None
    try:
        parts = re.split(r"[,\s]+", value.strip("()[] ")) if isinstance(value, str) else np.ravel(value)
        numbers = tuple(float(part) for part in parts)
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        example = option(name, [0.485, 0.456, 0.406])
        raise ValueError(f"{option(name)} must be one number, or one for each channel, as in {example}; got {value!r}.")
    if name == "std" and min(numbers) <= 0:
        raise ValueError(f"{option(name)} must be above 0; got {value!r}.")
    if max(numbers) > 1:
        raise ValueError(
            f"{option(name)} is for pixels from 0 to 1; got {value!r}. If yours are for pixels from 0 to 255, divide "
            f"both the mean and the std by 255. Otherwise give the whole preprocessing as {option('transform')}."
        )
    return numbers
