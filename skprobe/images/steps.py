"""Image preprocessing as a list of steps in JSON: how to write them, read them and describe them.

A step is a dict with its name under "step", beside its settings. docs/export.md defines each step to the pixel, and
`StepsTransform` carries them out.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

ImageStep = dict[str, Any]

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")

_PHRASES = {
    "resize": "resized whole to {height} x {width} px ({interpolation})",
    "resize_shorter_side": "resized to a shorter side of {size} px ({interpolation})",
    "resize_to_cover": "resized to cover {height} x {width} px ({interpolation})",
    "resize_to_fit": "resized to fit in {height} x {width} px ({interpolation})",
    "center_crop": "centre cropped to {height} x {width} px",
    "grey": "made grey",
    "divide": "divided by {by:g}",
}


def resize(size: ArrayLike, interpolation: str, name: str = "resize") -> ImageStep:
    """Return the step `name` for a height and a width. As in torchvision, a single number is the shorter side."""
    sides = np.ravel(size).tolist()
    if len(sides) == 1:
        return {"step": "resize_shorter_side", "size": sides[0], "interpolation": interpolation}
    return {"step": name, "height": sides[0], "width": sides[1], "interpolation": interpolation}


def center_crop(size: ArrayLike, fill: ArrayLike = 0, rounding: str = "half to even") -> ImageStep:
    """Return the step that cuts out the centre. A smaller image is padded with `fill`."""
    sides = np.ravel(size).tolist()
    return {"step": "center_crop", "height": sides[0], "width": sides[-1], "fill": fill, "rounding": rounding}


def grey(channels: int) -> ImageStep:
    """Return the step that makes an image grey, in one channel or in three equal ones."""
    return {"step": "grey", "channels": channels}


def divide(by: float) -> ImageStep:
    """Return the step that turns the pixels into floats and divides them."""
    return {"step": "divide", "by": by}


def normalize(mean: ArrayLike, std: ArrayLike) -> ImageStep:
    """Return the step that subtracts `mean` and divides by `std`."""
    return {"step": "normalize", "mean": _to_float32_digits(mean), "std": _to_float32_digits(std)}


def channels_first() -> ImageStep:
    """Return the step that moves the channels to the first axis."""
    return {"step": "channels_first"}


def _to_float32_digits(values: ArrayLike) -> list[float]:
    """Round to 7 digits, so that a number compares equal whether or not it was ever stored as a float32."""
    return [float(f"{value:.7g}") for value in np.asarray(values).ravel()]


def canonical(steps: list[ImageStep]) -> list[ImageStep]:
    """Rewrite steps in one standard form, so that lists with the same effect compare equal.

    The mean and the std get a number for each channel, steps that do nothing are dropped, and the layout comes last.
    """
    channels = 3
    kept: list[ImageStep] = []
    for step in sorted(steps, key=lambda step: step["step"] == "channels_first"):
        channels = step.get("channels", channels)
        if step["step"] == "normalize":
            step = normalize(np.broadcast_to(step["mean"], channels), np.broadcast_to(step["std"], channels))
            if step == normalize([0] * channels, [1] * channels):
                continue
        follows_resize = bool(kept) and kept[-1]["step"] == "resize"
        if step["step"] == "center_crop" and follows_resize and size_after([step]) == size_after(kept):
            continue
        kept.append(step)
    return kept


def changes_size(step: ImageStep) -> bool:
    """Tell whether a step resizes or crops."""
    return step["step"].startswith(("resize", "center_crop"))


def setting_of(steps: list[ImageStep], key: str) -> Any:
    """Return the setting `key` of the first step that has one, or None."""
    return next((step[key] for step in steps if key in step), None)


def channels_after(steps: list[ImageStep]) -> int:
    """Return the number of channels that the steps give."""
    return setting_of(steps, "channels") or 3


def size_after(steps: list[ImageStep]) -> tuple[int, int] | None:
    """Return the height and the width that the steps give, or None if these depend on the image."""
    sizing = [step for step in steps if changes_size(step)]
    if not sizing or sizing[-1]["step"] not in ("resize", "center_crop"):
        return None
    return sizing[-1]["height"], sizing[-1]["width"]


def range_after(steps: list[ImageStep]) -> tuple[float, float]:
    """Return the lowest and the highest value that the steps can give."""
    black_and_white = np.array([[0.0], [255.0]])
    for step in steps:
        if step["step"] == "divide":
            black_and_white = black_and_white / step["by"]
        elif step["step"] == "normalize":
            black_and_white = (black_and_white - step["mean"]) / step["std"]
    return black_and_white.min(), black_and_white.max()


def describe_steps(steps: list[ImageStep]) -> str:
    """Say what the steps do, in words that complete "The images are ..."."""
    phrases = []
    if not any(map(changes_size, steps)):
        phrases.append("left at their own size")
    for step in steps:
        if step["step"] == "normalize":
            phrases.append(f"normalised with mean {numbers_text(step['mean'])} and std {numbers_text(step['std'])}")
        elif step["step"] != "channels_first":
            phrases.append(_PHRASES[step["step"]].format(**step))
    if setting_of(steps, "mean") is None:
        phrases.append("not normalised")
    return ", ".join(phrases)


def numbers_text(numbers: Sequence[float]) -> str:
    """Write a mean or a std as the options take it: one number if all channels agree, or else a list with commas."""
    if len(set(numbers)) == 1:
        numbers = numbers[:1]
    return ",".join(f"{number:g}" for number in numbers)
