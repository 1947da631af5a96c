"""Decode an image as a viewer shows it: upright, in 8-bit RGB, and on a white background."""

import io
import os
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from skprobe.messages import listing

T = TypeVar("T")

MAX_PIXELS = 500_000_000  # The largest phone and medium-format photos have 200 to 400 million.
CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.

# Formats that need a plug-in are listed too, so that such a file is reported and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")


def to_rgb_image(image: object) -> Image.Image:
    """Return an RGB image from a path, encoded bytes, a PIL image, an array of uint8, or a cell of `datasets`."""
    return read_image(image, as_shown)


def read_image(image: object, read: Callable[[Image.Image], T]) -> T:
    """Open an image in any form that `to_rgb_image` takes, and return what `read` makes of it as it is stored."""
    image = unwrap_image(image)
    if isinstance(image, Image.Image):
        return read(image)
    return _read_file(image, read)


def unwrap_image(image: object) -> Image.Image | bytes | str:
    """Reduce any form of image that `to_rgb_image` takes to a PIL image, encoded bytes or a path."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, os.PathLike):
        image = os.fspath(image)
    if isinstance(image, torch.Tensor):
        image = image.cpu().numpy()
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, Image.Image | bytes | str):
        raise ValueError(f"it is {type(image).__name__}, not an image")
    return image


def decode(file: str | bytes) -> Image.Image:
    """Return the RGB image in a file, which is given by its path or by its content."""
    return _read_file(file, as_shown)


def _read_file(file: str | bytes, read: Callable[[Image.Image], T]) -> T:
    try:
        return _read_strictly(file, read)
    except ValueError:  # Pillow raises this for a PNG whose metadata is very large.
        content = file if isinstance(file, bytes) else Path(file).read_bytes()
        if not content.startswith(_PNG_SIGNATURE):
            raise
    return _read_strictly(_without_large_metadata(content), read)


def why_unreadable(error: Exception) -> str:
    """Return the cause of an error of `to_rgb_image`, in words that follow "The image cannot be read:"."""
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or in no known format"
    return str(error)


def is_image_in_memory(value: object) -> bool:
    """Tell whether a value is a PIL image, an encoded image, or a cell of an image column of `datasets`."""
    if isinstance(value, Mapping):
        return set(value) == {"bytes", "path"}
    return isinstance(value, Image.Image | bytes)


def has_image_suffix(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file's name ends as an image's does."""
    return os.path.splitext(path)[1].lower() in SUFFIXES


def check_some_are_images(paths: Sequence[str]) -> None:
    """Refuse files of another kind, such as sound: those of which none is an image by its name or by its content."""
    if any(map(has_image_suffix, paths)):
        return
    files = [path for path in paths if os.path.isfile(path)]
    if files and not any(map(_may_hold_image, files)):
        raise ValueError(
            f"The data is files that are not images: {listing(files, 3)}. skprobe itself reads only images and "
            "texts. Load these files in a Dataset that gives the model's input tensors, as docs/recipes.md shows."
        )


def _may_hold_image(path: str) -> bool:
    try:
        with _open_strictly(path):
            return True
    except Exception as error:  # Any other error means that the file is unreadable, or is a damaged image.
        return not isinstance(error, UnidentifiedImageError)


def _read_strictly(file: str | bytes, read: Callable[[Image.Image], T]) -> T:
    with _open_strictly(file) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its {image.width:,} x {image.height:,} pixels are over the limit of {MAX_PIXELS:,}")
        return read(image)


@contextmanager
def _open_strictly(file: str | bytes) -> Iterator[Image.Image]:
    """Open an image in one of `_FORMATS`, with two of Pillow's global settings changed while it is open.

    Other libraries set Pillow to fill a truncated file with grey, which would hide damage. Pillow's own limit on the
    number of pixels refuses real photos.
    """
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    pixel_limit = Image.MAX_IMAGE_PIXELS
    loads_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS = None
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # Pillow warns of damaged metadata.
            with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=formats) as image:
                yield image
    finally:
        Image.MAX_IMAGE_PIXELS = pixel_limit
        ImageFile.LOAD_TRUNCATED_IMAGES = loads_truncated


def _from_array(pixels: NDArray[np.generic]) -> Image.Image:
    """Return the image in an array of uint8, which has its channels first or last, or has none."""
    if pixels.dtype != np.uint8:
        raise ValueError(f"it is an array of {pixels.dtype}, not of uint8")
    pixels = np.atleast_3d(pixels)
    if pixels.shape[-1] not in CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(np.ascontiguousarray(pixels))


def as_shown(image: Image.Image) -> Image.Image:
    """Return a copy of an image that is upright, has 8-bit RGB pixels, and is white where it was transparent."""
    image = turned(image, orientation_of(image))
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips 16-bit and float pixels at 255.
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}, so they have no known brightness")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def orientation_of(image: Image.Image) -> int:
    """Return an image's EXIF orientation, from 1 to 8. An image that is stored upright has 1."""
    image.load()
    try:
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The EXIF parser raises many kinds of error. A viewer shows such an image as it is stored.
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Return a copy of an image that is turned as an EXIF orientation says.

    Pillow writes the EXIF block again when it turns an image, which fails if any other tag is malformed. So the copy
    gets the orientation alone.
    """
    upright = image.copy()
    upright.info = {key: value for key, value in image.info.items() if key == "transparency"}
    upright.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(upright, in_place=True)
    return upright


def _without_large_metadata(png: bytes) -> bytes:
    """Drop the chunks of metadata that make Pillow refuse a PNG. Raising its limit would affect the whole process."""
    kept = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while start + 8 <= len(png):
        # A chunk is its length (4 bytes), its kind (4 bytes), its body, and a checksum (4 bytes).
        length, kind = struct.unpack_from(">I4s", png, start)
        stop = start + 12 + length
        body = png[start + 8 : stop - 4]
        if kind not in _PNG_COMPRESSED_METADATA or not _is_over_pillows_limit(kind, body):
            kept.append(png[start:stop])
        start = stop
    return b"".join(kept)


def _is_over_pillows_limit(kind: bytes, body: bytes) -> bool:
    """Tell whether a compressed chunk of a PNG is too large for Pillow once it is decompressed."""
    after_name = body.partition(b"\0")[2]
    # Before its text, iTXt has a flag, a method, a language and a translated name. The others have only a method.
    compressed = after_name[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else after_name[1:]
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(compressed, limit)) >= limit
    except zlib.error:
        return False
