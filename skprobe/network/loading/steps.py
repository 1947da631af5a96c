"""Image preprocessing as a list of steps in JSON, exact to the pixel. docs/serving.md defines each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")

Step = dict[str, Any]
Prepare = Callable[[Image.Image], Any]

_TRIAL_SIZES = ((83, 60), (47, 71), (334, 301))  # Wide, tall and large, with odd margins to round.
# In grey levels. torch's resize of 8-bit tensors differs from Pillow's by roundings, which cancel out.
_WORST_GAP = 2.1
_MEAN_GAP = 0.4
_BIAS = 0.1


@dataclass(frozen=True)
class Steps:
    """From an RGB image to one row of the model's input."""

    steps: list[Step]

    def __call__(self, image: Image.Image) -> torch.Tensor:
        pixels: Any = image
        for step in self.steps:
            pixels = _RUN[step["step"]](pixels, step)
        return torch.from_numpy(np.array(_array(pixels), order="C"))


def trial_rows(prepare: Prepare) -> list[np.ndarray] | None:
    """What it makes of fixed images. None if it fails on them or is random."""
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (h, w, 3), np.uint8)) for w, h in _TRIAL_SIZES]
    images += [Image.new("RGB", _TRIAL_SIZES[0], colour) for colour in ("black", "white")]
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        try:
            rows = [torch.as_tensor(prepare(image)).double().numpy() for image in images]
        except Exception:  # It may be the user's code, which need not take images of any size.
            return None
        return rows if torch.equal(before, torch.get_rng_state()) else None


def one_shape(rows: list[np.ndarray] | None) -> tuple[int, ...] | None:
    """Of a result of `trial_rows`: the shape that every image gets, if there is one."""
    shapes = {row.shape for row in rows or ()}
    return shapes.pop() if len(shapes) == 1 else None


def are_alike(first: list[np.ndarray] | None, second: list[np.ndarray] | None) -> bool:
    """Of two results of `trial_rows`."""
    if first is None or second is None or [row.shape for row in first] != [row.shape for row in second]:
        return False
    level = np.abs(first[-1] - first[-2]).max() / 255  # From black to white.
    gaps = [ours - theirs for ours, theirs in zip(first, second, strict=True)]
    limits = np.array([_WORST_GAP, _MEAN_GAP, _BIAS]) * level
    return all((np.array([abs(gap).max(), abs(gap).mean(), abs(gap.mean())]) <= limits).all() for gap in gaps)


def _array(pixels: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(pixels))


def _sides(pixels: Any) -> tuple[int, int]:
    return (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else pixels.shape[:2]


def _resized(pixels: Any, height: int, width: int, step: Step) -> Any:
    resampling = Image.Resampling[step["interpolation"].upper()]
    if isinstance(pixels, Image.Image):
        return pixels.resize((width, height), resampling)
    bands = [Image.fromarray(band) for band in pixels.transpose(2, 0, 1)]
    return np.dstack([np.asarray(band.resize((width, height), resampling)) for band in bands])


def _resize_shorter_side(pixels: Any, step: Step) -> Any:
    height, width = (step["size"] * side // min(_sides(pixels)) for side in _sides(pixels))
    return _resized(pixels, height, width, step)


def _resize_by(pick: Callable[[float, float], float]) -> Callable[[Any, Step], Any]:
    def resize(pixels: Any, step: Step) -> Any:
        height, width = _sides(pixels)
        ratio = pick(height / step["height"], width / step["width"])
        return _resized(pixels, round(height / ratio), round(width / ratio), step)

    return resize


def _center_crop(pixels: Any, step: Step) -> np.ndarray:
    pixels = _array(pixels)
    height, width = step["height"], step["width"]
    rows, columns = max(len(pixels), height), max(pixels.shape[1], width)
    if (rows, columns) != pixels.shape[:2]:
        canvas = np.full((rows, columns, pixels.shape[2]), step["fill"], pixels.dtype)
        top, left = (rows - len(pixels)) // 2, (columns - pixels.shape[1]) // 2
        canvas[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        pixels = canvas
    rounded = int if step["rounding"] == "down" else round
    top, left = rounded((rows - height) / 2), rounded((columns - width) / 2)
    return pixels[top : top + height, left : left + width]


def _grey(pixels: Any, step: Step) -> Image.Image:
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return image.convert("L").convert("L" if step["channels"] == 1 else "RGB")


def _normalize(pixels: Any, step: Step) -> np.ndarray:
    return (_array(pixels) - np.array(step["mean"], np.float32)) / np.array(step["std"], np.float32)


_RUN: dict[str, Callable[[Any, Step], Any]] = {
    "grey": _grey,
    "resize": lambda pixels, step: _resized(pixels, step["height"], step["width"], step),
    "resize_shorter_side": _resize_shorter_side,
    "resize_to_cover": _resize_by(min),
    "resize_to_fit": _resize_by(max),
    "center_crop": _center_crop,
    "divide": lambda pixels, step: _array(pixels).astype(np.float32) / np.float32(step["by"]),
    "normalize": _normalize,
    "channels_first": lambda pixels, step: _array(pixels).transpose(2, 0, 1),
}


def resize(size: Any, interpolation: str, step: str = "resize") -> Step:
    """As torchvision reads a size: one number is the shorter side's."""
    sides = np.ravel(size).tolist()
    if len(sides) == 1:
        return {"step": "resize_shorter_side", "size": sides[0], "interpolation": interpolation}
    return {"step": step, "height": sides[0], "width": sides[1], "interpolation": interpolation}


def center_crop(size: Any, fill: Any = 0, rounding: str = "half to even") -> Step:
    sides = np.ravel(size).tolist()
    return {"step": "center_crop", "height": sides[0], "width": sides[-1], "fill": fill, "rounding": rounding}


def normalize(mean: Any, std: Any) -> Step:
    """With the digits of a float32, so that numbers which went through one compare equal."""
    return {"step": "normalize", "mean": _rounded(mean), "std": _rounded(std)}


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.7g}") for value in np.asarray(values).ravel()]


def tidied(steps: list[Step]) -> list[Step]:
    """One spelling for one effect: a number for each channel, no step that does nothing, and the layout last."""
    channels = 3
    kept: list[Step] = []
    for step in sorted(steps, key=lambda step: step["step"] == "channels_first"):
        channels = step.get("channels", channels)
        if step["step"] == "normalize":
            step = normalize(*(np.broadcast_to(step[name], channels) for name in ("mean", "std")))
        is_cropped_already = step["step"] == "center_crop" and kept and kept[-1]["step"] == "resize"
        if is_cropped_already and size_after([step]) == size_after(kept):
            continue
        if step != normalize([0] * channels, [1] * channels):
            kept.append(step)
    return kept


def size_after(steps: list[Step]) -> tuple[int, int] | None:
    """None if it depends on the image."""
    last = next((step for step in reversed(steps) if is_geometry(step)), None)
    return (last["height"], last["width"]) if last and last["step"] in ("resize", "center_crop") else None


def is_geometry(step: Step) -> bool:
    return step["step"].startswith(("resize", "center_crop"))
