"""An image file as a viewer shows it: upright, in 8-bit RGB, on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from extract.sources import png

MAX_PIXELS = 500_000_000  # The largest phone and medium-format photos have 200 to 400 million.

# Formats that need a plug-in are here too, so that such a file is reported and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")


def decode(path: str | io.BytesIO) -> Image.Image:
    try:
        return _decoded(path)
    except ValueError:
        data = Path(path).read_bytes() if isinstance(path, str) else path.getvalue()
        if not data.startswith(png.SIGNATURE):
            raise
    return _decoded(io.BytesIO(png.without_large_metadata(data)))


def why_unreadable(error: Exception) -> str:
    return "it is damaged, or in no known format" if isinstance(error, UnidentifiedImageError) else str(error)


def _decoded(path: str | io.BytesIO) -> Image.Image:
    Image.init()
    with _strict_pillow(), Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its {image.width:,} x {image.height:,} pixels are over the limit of {MAX_PIXELS:,}")
        image.load()
        return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    image = _upright(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}, so they have no known brightness")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow writes the EXIF block again when it turns an image, which fails if any other tag is malformed."""
    image.load()
    try:
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Its parser raises many kinds. A viewer shows such an image as it is stored.
        orientation = 1
    bare = image.copy()
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


@contextmanager
def _strict_pillow() -> Iterator[None]:
    """Other libraries set Pillow to fill truncated files with grey, and its own limit refuses real photos."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS = None
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # Of damaged metadata.
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before
