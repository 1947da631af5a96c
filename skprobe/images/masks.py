"""Read a mask: the label of each pixel of an image, as a whole number. What might be misread is refused.

The message of each MaskError says what is wrong and what to do, in words that follow "The mask of this image".
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from skprobe.common.arrays import as_numpy
from skprobe.images.decoding import orientation_of, read_image, turned
from skprobe.images.geometry import Size
from skprobe.messages import listing, option

Mask = NDArray[np.int32]  # Its shape is (height, width).

ARRAY_SUFFIX = ".npy"

_LOSSY_FORMATS = ("JPEG", "MPO", "JPEG2000", "WEBP", "AVIF", "HEIF")
_DARK = 32  # Nobody shows a class in a darker grey than this, so such a colour is itself a label.


class MaskError(ValueError):
    """A mask was read, and does not hold one label for each pixel of its image."""


@dataclass(frozen=True)
class _Stored:
    """A mask as its file or its array holds it."""

    values: np.ndarray
    orientation: int = 1


def read_mask(mask: object, size: Size, image_orientation: int = 1) -> Mask:
    """Return the labels in a mask, for an image that has this size once it is upright.

    The mask is a path, encoded bytes, a PIL image, an array or a cell of `datasets`. A palette is not applied.
    """
    stored = _read(mask)
    labels = _whole_numbers(_one_channel(stored.values, size))
    orientation = stored.orientation
    if orientation == 1 and image_orientation != 1:
        orientation = _shared_orientation(labels.shape, size, image_orientation)
    if orientation != 1:
        labels = np.asarray(turned(Image.fromarray(labels), orientation))
    if labels.shape != size:
        raise MaskError(
            "is {} x {} pixels, and the image is {} x {}. ".format(*labels.shape, *size)
            + "Check that they belong together. If you resized or cropped the image, do the same to the mask, with "
            f"nearest resampling. Or give the image as it was, and your preprocessing as {option('transform')}."
        )
    return labels


def _read(mask: object) -> _Stored:
    if isinstance(mask, str | os.PathLike) and os.fspath(mask).lower().endswith(ARRAY_SUFFIX):
        return _Stored(np.load(mask, allow_pickle=False))
    if isinstance(mask, np.ndarray | np.generic | torch.Tensor | int | float):
        return _Stored(as_numpy(mask))
    if isinstance(mask, Sequence) and not isinstance(mask, str | bytes):
        return _Stored(np.asarray(mask))
    return read_image(mask, _stored_in)


def _stored_in(image: Image.Image) -> _Stored:
    was_jpeg = "jfif" in image.info or "jpeg" in str(image.info.get("compression"))  # A converted image has no format.
    if image.format in _LOSSY_FORMATS or was_jpeg:
        raise MaskError("is in a lossy format, such as JPEG, which changes labels. Save the original masks as PNG.")
    if getattr(image, "n_frames", 1) > 1:
        raise MaskError("has several frames. Give one mask for each image, with the class's number at each pixel.")
    orientation = orientation_of(image)  # This loads the pixels, and Pillow turns a TIFF itself when it does that.
    values = np.asarray(image)
    if image.mode == "P":
        _check_palette(image, values)
    if image.mode in ("LA", "PA", "RGBA"):
        if values[..., -1].min() != values[..., -1].max():
            raise MaskError("is partly transparent. Save it with one channel, which holds each pixel's class.")
        values = values[..., :-1]
    return _Stored(values, orientation)


def _check_palette(image: Image.Image, indices: np.ndarray) -> None:
    """Refuse a grey mask that a tool for compressing PNGs has given a palette, since its indices are arbitrary."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    used = np.flatnonzero(np.bincount(indices.ravel())[: len(palette)])
    colours = palette[used]
    greys = colours[:, 0]
    if (colours == greys[:, None]).all() and ((greys != used) & (greys > 0) & (greys < _DARK)).any():
        raise MaskError(
            f"has the palette indices {listing(used)} for the grey levels {listing(greys)}, and either could be the "
            "labels. Save it without a palette: image.convert('L') keeps the grey levels."
        )


def _one_channel(values: np.ndarray, size: Size) -> np.ndarray:
    """Return a mask as (height, width). It may have an axis of channels, first or last, if those are all the same."""
    if values.dtype.kind not in "biuf" or values.ndim not in (2, 3) or values.size == 0:
        raise MaskError(
            f"has the shape {values.shape} and the type {values.dtype}. Give an array of (height, width), with the "
            "class's number at each pixel."
        )
    if values.ndim == 2:
        return values
    is_first = values.shape[1:] == size or (values.shape[:2] != size and values.shape[0] < values.shape[2])
    axis = 0 if is_first else -1
    channels = np.moveaxis(values, axis, 0)
    is_binary = channels.min() >= 0 and channels.max() <= 1
    if len(channels) == 1 or (len(channels) == 3 and (channels == channels[0]).all()):
        return channels[0]
    if is_binary and np.allclose(channels.sum(axis=0), 1, atol=1e-3):
        raise MaskError(f"is one-hot or soft, with {len(channels)} channels. Give mask.argmax({axis}) in its place.")
    if len(channels) in (3, 4):
        raise MaskError(
            "is in colour, or has a channel for each class, and nothing says which colour is which class. Replace "
            "each colour by its class's number. If it is a palette PNG, give it without converting it to RGB."
        )
    raise MaskError(f"has {len(channels)} channels. Give one, with the number of each pixel's only class.")


def _whole_numbers(values: np.ndarray) -> Mask:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise MaskError("has NaN or inf. Give pixels that have no label a number of their own, and ignore that label.")
    labels = values.clip(-(2**30), 2**30).astype(np.int32) if values.itemsize > 2 else values.astype(np.int32)
    if values.dtype.kind != "f" or np.array_equal(labels, values):
        return labels
    levels = values.astype(np.float64) * 255
    if values.min() >= 0 and values.max() <= 1 and np.allclose(levels, levels.round(), rtol=0, atol=1e-3):
        raise MaskError(
            "has labels that were divided by 255, as ToTensor does, or has soft edges. Make masks with PILToTensor "
            "or numpy.array, and resize them with nearest resampling."
        )
    raise MaskError(
        f"has values that are not whole numbers, such as {values[labels != values][0]:.3g}. Give each pixel its "
        "class's number: threshold a soft mask, do not normalise it, and resize it with nearest resampling."
    )


def _shared_orientation(mask_size: tuple[int, ...], upright_size: Size, image_orientation: int) -> int:
    """Return the orientation of a mask that has none, and whose image has one. Only their sizes can tell.

    Some labelling tools show an image upright, and others show it as it is stored.
    """
    swaps_sides = image_orientation >= 5 and upright_size[0] != upright_size[1]
    if swaps_sides or mask_size != upright_size:
        return image_orientation if swaps_sides and mask_size == upright_size[::-1] else 1
    raise MaskError(
        f"has no EXIF orientation, and the image has {image_orientation}, so it is unknown whether the mask is turned "
        "too. Save the image without that tag, as it was shown for labelling (PIL.ImageOps.exif_transpose turns it "
        "upright), or give the mask the same tag."
    )
