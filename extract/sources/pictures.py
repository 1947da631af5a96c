"""Images that are already in memory: PIL images, or the encoded ones of a Dataset or a Parquet file."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from extract.sources.base import Batch
from extract.sources.decoding import as_rgb, decode
from extract.sources.images import ImagePreparer
from extract.sources.workers import IndexedSource
from skprobe.network.loading import LoadedModel


def is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or (isinstance(value, Mapping) and set(value) == {"bytes", "path"})


class PictureSource(IndexedSource):
    """It has no workers, since a PIL image may hold an open file."""

    def __init__(self, pictures: Sequence[Any], model: LoadedModel) -> None:
        self._preparer = ImagePreparer.of(model)
        self._pictures = pictures
        self.n_rows = len(pictures)
        self.preprocessing = model.preprocessing

    def row_key(self, row: int) -> bytes:
        picture = self._unpacked(row)
        if isinstance(picture, bytes):
            return xxhash.xxh3_128_digest(picture)
        image = as_rgb(picture)
        return xxhash.xxh3_128_digest(repr(image.size).encode() + image.tobytes())

    def _read(self, rows: Sequence[int]) -> Batch:
        return Batch(self._preparer.stack([self._preparer.prepare(self._image(row)) for row in rows]))

    def _image(self, row: int) -> Image.Image:
        picture = self._unpacked(row)
        try:
            return decode(io.BytesIO(picture)) if isinstance(picture, bytes) else as_rgb(picture)
        except (OSError, ValueError, SyntaxError) as error:
            raise ValueError(f"The image in row {row} cannot be read: {error}. Replace it, or drop the row.") from error

    def _unpacked(self, row: int) -> Image.Image | bytes:
        picture = self._pictures[row]
        if isinstance(picture, Mapping):
            picture = picture.get("bytes") or picture.get("path")
        if isinstance(picture, str | os.PathLike):
            return Path(picture).read_bytes()
        if not isinstance(picture, Image.Image | bytes):
            raise ValueError(f"Row {row} holds {type(picture).__name__}, not an image. Replace it, or drop the row.")
        return picture
