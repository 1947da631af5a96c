"""What the user says of images: transform=, image_size=, resize=, mean= and std=, checked and in one form."""

import math
import operator
import re
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class ImageOptions:
    transform: Any = None
    image_size: tuple[int, int] | None = None
    resize: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def parsed(cls, transform: Any, image_size: Any, resize: Any, mean: Any, std: Any) -> Self:
        """From Python's values or the command line's texts."""
        side = None if resize is None else _sides("resize", resize, most=1)[0]
        size = None if image_size is None else _sides("image_size", image_size, most=2)
        options = cls(transform, size, side, _numbers("mean", mean), _numbers("std", std))
        if transform is not None and len(options.given) > 1:
            raise ValueError(
                f"--transform (transform=) is the whole preprocessing. Drop {', '.join(options.given[1:])}."
            )
        if side is not None and (size is None or side < max(size)):
            raise ValueError(
                "--resize (resize=) is the shorter side before a centre crop. Give the crop as --image-size "
                "(image_size=), which must be no larger."
            )
        return options

    @property
    def given(self) -> list[str]:
        """The flags of those that are set."""
        return [flag_of(field.name) for field in fields(self) if getattr(self, field.name) is not None]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _sides(name: str, value: Any, most: int) -> tuple[int, int]:
    try:
        if isinstance(value, str):
            sides = [int(part) for part in re.split("[xX×,]", value)]
        else:
            sides = [operator.index(side) for side in np.ravel(value)]
    except (TypeError, ValueError):
        sides = []
    if not 1 <= len(sides) <= most or min(sides) < 1:
        forms = "as in 96" if most == 1 else "as in 96, or a height and a width, as in 96x128"
        raise ValueError(f"{flag_of(name)} ({name}=) must be a whole number of pixels, {forms}; got {value!r}.")
    return sides[0], sides[-1]


def _numbers(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    try:
        parts = re.split(r"[,\s]+", value.strip("()[] ")) if isinstance(value, str) else np.ravel(value)
        numbers = tuple(float(part) for part in parts)
    except (TypeError, ValueError):
        numbers = ()
    title = f"--{name} ({name}=)"
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{title} must be one number, or one a channel, as in 0.485,0.456,0.406; got {value!r}.")
    if name == "std" and min(numbers) <= 0:
        raise ValueError(f"{title} must be above 0; got {value!r}.")
    if max(numbers) > 1:
        raise ValueError(
            f"{title} is for pixels from 0 to 1; got {value!r}. If yours are for pixels from 0 to 255, divide both "
            "the mean and the std by 255. Otherwise give the whole preprocessing as --transform (transform=)."
        )
    return numbers
