"""Find where a transform moves an image's pixels, so that a mask can follow them, and a result can be moved back.

A transform of known steps says so itself. An opaque one is measured on made-up images of the same size, and the result
is checked on others. Only resizing, cropping and padding are followed. Anything else is refused.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from skprobe.images.decoding import CHANNEL_COUNTS
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.steps import ImageStep, changes_size
from skprobe.images.transforms import ImageTransform, crop_start, size_after_resize

Size = tuple[int, int]  # A height and a width.
Indices = NDArray[np.int32]

PADDING = -1

# The pattern for the check is smooth noise that changes over this many pixels. Its correlation with a copy that is
# moved along both axes is about 0.95 for half a pixel, by which ways of resizing differ, and 0.8 for a whole one.
_PATTERN_CELL = 4
_MIN_CORRELATION = 0.85
_N_REPEATS = 10  # A transform that flips half of the images gives one result so often with a chance of 0.2%.
_MAX_REMEMBERED_SIZES = 256


@dataclass(frozen=True)
class Geometry:
    """For each row and each column of a model's input, the row or the column of the image that it shows, or PADDING."""

    image_size: Size
    rows: Indices
    columns: Indices

    @classmethod
    def unchanged(cls, size: Size) -> Self:
        """Return the geometry of an image that goes to the model as it is."""
        return cls(size, np.arange(size[0], dtype=np.int32), np.arange(size[1], dtype=np.int32))

    @property
    def size(self) -> Size:
        """The height and the width of the model's input."""
        return len(self.rows), len(self.columns)

    @property
    def is_image(self) -> NDArray[np.bool_]:
        """For each pixel of the model's input, whether it shows the image and is not padding."""
        return (self.rows != PADDING)[:, None] & (self.columns != PADDING)

    def resized(self, size: Size) -> Self:
        """Return this geometry, followed by a resize with nearest resampling."""
        return type(self)(self.image_size, _resized(self.rows, size[0]), _resized(self.columns, size[1]))

    def cropped(self, top: int, left: int, size: Size) -> Self:
        """Return this geometry, followed by a crop. What lies outside is padding."""
        return type(self)(self.image_size, _cropped(self.rows, top, size[0]), _cropped(self.columns, left, size[1]))

    def applied(self, values: np.ndarray) -> np.ndarray:
        """Move a map of the image's pixels to the model's input. Its values in the padding mean nothing."""
        return values[np.ix_(self.rows, self.columns)]

    def undone(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Move maps on the last two axes from the model's input to the image. What a crop cut off gets `fill`."""
        rows = _inverse(self.rows, self.image_size[0])
        columns = _inverse(self.columns, self.image_size[1])
        moved = values[..., rows[:, None], columns]
        moved[..., rows == PADDING, :] = fill
        moved[..., columns == PADDING] = fill
        return moved


class GeometryFinder:
    """Finds the geometry that a preprocessor gives to images of any size."""

    def __init__(self, preprocessor: ImagePreprocessor) -> None:
        self._transform = preprocessor.transform
        self._steps = preprocessor.steps
        self._measured: dict[Size, Geometry] = {}

    def __call__(self, size: Size) -> Geometry:
        if self._steps is not None:
            return _of_steps(self._steps, size)
        if size not in self._measured:
            if not self._measured:
                _refuse_random(self._transform, size)
            if len(self._measured) == _MAX_REMEMBERED_SIZES:
                self._measured.popitem()
            self._measured[size] = _of_opaque(self._transform, size)
        return self._measured[size]


def size_of(shape: tuple[int, ...]) -> Size:
    """Return the height and the width of an image that has its channels first or last, or has none."""
    return (shape[0], shape[1]) if _has_channels_last(shape) else (shape[-2], shape[-1])


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[-1] in CHANNEL_COUNTS and shape[0] not in CHANNEL_COUNTS


def _resized(indices: Indices, length: int) -> Indices:
    """Resize with Pillow, so that a tie between two neighbours ends as it does when Pillow resizes a mask."""
    return np.asarray(Image.fromarray(indices[None]).resize((length, 1), Image.Resampling.NEAREST))[0]


def _cropped(indices: Indices, start: int, length: int) -> Indices:
    wanted = start + np.arange(length)
    is_inside = (wanted >= 0) & (wanted < len(indices))
    return np.where(is_inside, indices.take(wanted, mode="clip"), PADDING).astype(np.int32)


def _inverse(sources: Indices, length: int) -> Indices:
    """Return the input's index for each of the image's indices along one axis, or PADDING where none shows it."""
    shown = np.flatnonzero(sources != PADDING).astype(np.int32)
    first = int(sources[shown[0]])
    last = int(sources[shown[-1]])
    step = (last - first) / max(len(shown) - 1, 1)  # A pixel of the input stands for so many of the image.
    start = 0 if first < step else first - int(step / 2)
    stop = length if length - 1 - last < step else last + 1 + int(step / 2)
    return _cropped(_resized(shown, stop - start), -start, length)


def _of_steps(steps: list[ImageStep], size: Size) -> Geometry:
    geometry = Geometry.unchanged(size)
    for step in filter(changes_size, steps):
        height, width = geometry.size
        if step["step"] == "center_crop":
            top = crop_start(step, height, step["height"])
            left = crop_start(step, width, step["width"])
            geometry = geometry.cropped(top, left, (step["height"], step["width"]))
        else:
            geometry = geometry.resized(size_after_resize(step, height, width))
    return geometry


def _of_opaque(transform: ImageTransform, size: Size) -> Geometry:
    """Return the geometry that best explains what a transform makes of two patterns. Refuse it if none does."""
    black = _channels(transform, np.zeros(size))
    candidates = [Geometry.unchanged(size).resized(size_of(black.shape[1:]))]
    measured = _measured(transform, size, black)
    if measured is not None:
        candidates.append(measured)

    patterns = _patterns(size, candidates[-1])
    outputs = [_channels(transform, pattern) for pattern in patterns]

    def fit(geometry: Geometry) -> float:
        return min(_correlation(geometry, pattern, output) for pattern, output in zip(patterns, outputs, strict=True))

    best = max(candidates, key=fit)
    if fit(best) < _MIN_CORRELATION:
        raise ValueError(
            f"The transform does more to the pixels of a {size[0]} x {size[1]} image than resize, crop and pad them, "
            "so a mask cannot follow. It may flip, turn or warp them, or crop by the image's content. Drop that "
            "step, or give a Dataset that prepares each image and its mask together."
        )
    return best


def _channels(transform: ImageTransform, grey_levels: np.ndarray) -> NDArray[np.float32]:
    """Return what a transform makes of a grey image, as (channels, height, width)."""
    image = Image.fromarray(np.rint(grey_levels).astype(np.uint8)).convert("RGB")
    with np.errstate(all="ignore"):  # The transform may divide by the spread of the pixels, which can be 0 here.
        output = transform(image).float().cpu().numpy()
    if output.ndim not in (2, 3):
        raise ValueError(f"The transform gives the shape {output.shape}. Make it give (channels, height, width).")
    if _has_channels_last(output.shape):
        return np.moveaxis(output, -1, 0)
    return output.reshape(-1, *output.shape[-2:])


def _measured(transform: ImageTransform, size: Size, black: NDArray[np.float32]) -> Geometry | None:
    """Return the resize and the crop that explain what a transform makes of two ramps from black to white.

    A pixel's brightness then tells where it came from. The result is None if the transform adapts to the brightness.
    """
    ramps = 255 * (np.indices(size, np.float32) + 0.5) / np.reshape(size, (2, 1, 1))
    white, *of_ramps = (_channels(transform, image) for image in (np.full(size, 255), *ramps))
    if any(output.shape != black.shape for output in (white, *of_ramps)):
        return None
    contrasts = np.nan_to_num(white - black)
    channel = np.abs(contrasts).max(axis=(1, 2)).argmax()
    contrast = contrasts[channel]
    is_image = np.abs(contrast) > 0.99 * np.abs(contrast).max()
    lengths = []
    starts = []
    for indices, output in zip(np.nonzero(is_image), of_ramps, strict=True):
        if len(indices) == 0 or indices.min() == indices.max():
            return None
        shares = (output[channel] - black[channel])[is_image] / contrast[is_image]  # They run from 0 to 1.
        centres = indices + 0.5
        slope = np.cov(centres, shares)[0, 1] / centres.var(ddof=1)
        if not slope > 0.01 / len(np.unique(indices)):  # The input would show under a hundredth of this side.
            return None
        lengths.append(max(1, round(1 / slope)))
        starts.append(round(float(shares.mean() * lengths[-1] - centres.mean())))
    return Geometry.unchanged(size).resized((lengths[0], lengths[1])).cropped(starts[0], starts[1], contrast.shape)


def _patterns(size: Size, likely: Geometry) -> list[NDArray[np.uint8]]:
    """Return smooth noise that survives the likely resize, and the same with a black frame.

    The frame shows a transform that crops to the content, as is done for scans.
    """
    cells = []
    for length, sources in zip(size, (likely.rows, likely.columns), strict=True):
        shown = sources[sources != PADDING]
        shrinking = (np.ptp(shown) + 1) / len(shown) if len(shown) else 1
        cells.append(max(2, round(length / max(shrinking, 1) / _PATTERN_CELL)))
    noise = np.random.default_rng(0).integers(32, 224, cells, np.uint8)
    plain = np.asarray(Image.fromarray(noise).resize(size[::-1], Image.Resampling.BICUBIC))
    top, left = (length // 8 for length in size)
    framed = np.pad(plain[top : size[0] - top, left : size[1] - left], ((top, top), (left, left)))
    return [plain, framed]


def _correlation(geometry: Geometry, pattern: NDArray[np.uint8], output: NDArray[np.float32]) -> float:
    """Return how well the pattern, moved by the geometry, matches the best channel of the transform's output."""
    is_image = geometry.is_image
    if output.shape[1:] != geometry.size or np.count_nonzero(is_image) < 2:
        return 0.0
    expected = geometry.applied(pattern)[is_image]
    with np.errstate(all="ignore"):  # A constant channel has no correlation.
        correlations = np.corrcoef(expected, output[:, is_image])[0, 1:]
    return float(np.abs(np.nan_to_num(correlations)).max())


def _refuse_random(transform: ImageTransform, size: Size) -> None:
    pattern = _patterns(size, Geometry.unchanged(size))[0]
    first = _channels(transform, pattern)
    if not all(np.array_equal(first, _channels(transform, pattern), equal_nan=True) for _ in range(_N_REPEATS - 1)):
        raise ValueError("The transform is random, so a mask cannot follow it. Give the one for evaluation.")
