"""Items of a Dataset that are still images, their paths or texts, which get the model's own preprocessing."""

import os
from typing import Any

from PIL import Image

from extract.sources.decoding import why_unreadable
from extract.sources.images import ImagePreparer, are_image_paths
from extract.sources.pictures import as_image, holds_pixels
from extract.sources.texts import tokenizer_of
from skprobe.network.loading import LoadedModel


def is_raw(value: Any, model: LoadedModel) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image) or holds_pixels(value, model)


class RawCollator:
    """Makes a batch's arguments of each row's: an image, a text or a pair of texts."""

    def __init__(self, example: Any, model: LoadedModel) -> None:
        is_text = isinstance(example, str) and not are_image_paths([example], model)
        self._tokenize = tokenizer_of(model) if is_text else None
        self._preparer = None if is_text else ImagePreparer.of(model)

    def __call__(self, rows: list[list[Any]]) -> list[Any]:
        inputs, *rest = map(list, zip(*rows, strict=True))
        if len(rest) > (0 if self._tokenize is None else 1):
            raise ValueError("The Dataset's items must be (image, label), (text, label) or (text, pair, label).")
        if self._tokenize is not None:
            return [dict(self._tokenize(inputs, rest[0] if rest else None))]
        assert self._preparer is not None
        pixels = self._preparer.stack([self._preparer.prepare(_decoded(image)) for image in inputs])
        return [pixels.kwargs or pixels.args[0]]


def _decoded(image: Any) -> Image.Image:
    try:
        return as_image(image)
    except (OSError, ValueError, SyntaxError) as error:
        name = f"The image {image}" if isinstance(image, str | os.PathLike) else "An image of the Dataset"
        raise ValueError(f"{name} cannot be read: {why_unreadable(error)}. Replace it, or drop its item.") from error
