"""Images in memory: PIL images, arrays of bytes, or the encoded ones of a Dataset or a Parquet file."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from extract.options import Options
from extract.sources.base import Batch
from extract.sources.decoding import as_rgb, decode, why_unreadable
from extract.sources.images import ImagePreparer
from extract.sources.workers import IndexedSource
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading import LoadedModel

_CHANNELS = (1, 3, 4)


def is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or (isinstance(value, Mapping) and set(value) == {"bytes", "path"})


def holds_pixels(row: Any, model: LoadedModel) -> bool:
    """Whether it is an image as an array of bytes, for a model whose own preprocessing makes floats of those."""
    if not isinstance(row, np.ndarray | torch.Tensor) or row.dtype not in (np.dtype(np.uint8), torch.uint8):
        return False
    known = model.preprocessing or {}
    is_prepared = (
        known.get("shape") == list(row.shape) and known.get("range", [0])[-1] > 127
    )  # A transform's own bytes.
    asks_for_unit = isinstance(model.module, KerasNetwork) and known.get("maximum") == 1 and not model.range_doubt
    if model.prepare_image is None or is_prepared or (known.get("kind") == "pixels" and not asks_for_unit):
        return False
    return row.ndim == 2 or (row.ndim == 3 and (row.shape[0] in _CHANNELS) != (row.shape[-1] in _CHANNELS))


def as_image(picture: Any) -> Image.Image:
    """In RGB, from any form that a row may have."""
    picture = _unpacked(picture)
    return decode(io.BytesIO(picture)) if isinstance(picture, bytes) else as_rgb(picture)


def _unpacked(picture: Any) -> Image.Image | bytes:
    if isinstance(picture, Mapping):
        picture = picture.get("bytes") or picture.get("path")
    if isinstance(picture, str | os.PathLike):
        return Path(picture).read_bytes()
    if isinstance(picture, np.ndarray | torch.Tensor):
        return _from_array(picture.cpu().numpy() if isinstance(picture, torch.Tensor) else picture)
    if not isinstance(picture, Image.Image | bytes):
        raise ValueError(f"it is {type(picture).__name__}, not an image")
    return picture


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        raise ValueError(f"it is an array of {pixels.dtype}, not of uint8")
    pixels = np.atleast_3d(pixels)
    if pixels.shape[-1] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, -1)
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


class PictureSource(IndexedSource):
    """It has no workers, since a PIL image may hold an open file."""

    def __init__(self, pictures: Any, model: LoadedModel, options: Options) -> None:
        self._preparer = ImagePreparer.of(model)
        self._pictures = pictures
        self.n_rows = len(pictures)
        self.preprocessing = model.preprocessing
        self.may_skip = options.skip_bad
        if self.may_skip:  # So that the rows that remain can be matched to the data.
            self.row_ids = np.arange(self.n_rows).astype(f"U{len(str(self.n_rows))}")

    def paths_of(self, row_ids: list[str]) -> list[str]:
        return [f"row {row_id}" for row_id in row_ids]

    def row_key(self, row: int) -> bytes:
        try:
            picture = _unpacked(self._pictures[row])
            if isinstance(picture, bytes):
                return xxhash.xxh3_128_digest(picture)
            image = as_rgb(picture)
        except (OSError, ValueError, SyntaxError) as error:
            raise _unreadable(row, error) from error
        return xxhash.xxh3_128_digest(repr(image.size).encode() + image.tobytes())

    def _read(self, rows: Sequence[int]) -> Batch:
        prepared = []
        skipped = {}
        for place, row in enumerate(rows):
            try:
                image = as_image(self._pictures[row])
            except MemoryError:
                raise  # No fault of the image's, so it is not skipped.
            except Exception as error:  # Pillow's decoders raise many kinds.
                if not self.may_skip:
                    raise _unreadable(row, error) from error
                skipped[place] = why_unreadable(error)
            else:
                prepared.append(self._preparer.prepare(image))
        return Batch(self._preparer.stack(prepared) if prepared else None, skipped=skipped)


def _unreadable(row: int, error: Exception) -> ValueError:
    return ValueError(
        f"The image in row {row} cannot be read: {why_unreadable(error)}. Replace it, drop the row, or extract with "
        "--skip-bad (skip_bad=True)."
    )
