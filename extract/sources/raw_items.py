"""Items of a Dataset that are still PIL images or texts, which get the model's own preprocessing."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch.utils.data import default_collate

from extract.sources.decoding import as_rgb
from extract.sources.images import ImagePreparer
from extract.sources.texts import tokenizer_of
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

LABEL_KEYS = ("labels", "label", "y", "target", "targets")


def is_raw(item: Any) -> bool:
    return isinstance(_parts(item)[0], str | Image.Image)


class RawCollator:
    """Makes of such items what a DataLoader makes of tensors: (inputs,) or (inputs, labels)."""

    def __init__(self, example: Any, model: LoadedModel) -> None:
        is_text = isinstance(_parts(example)[0], str)
        self._tokenize = tokenizer_of(model) if is_text else None
        self._preparer = None if is_text else ImagePreparer.of(model)

    def __call__(self, items: list[Any]) -> list[Any]:
        inputs, *rest = map(list, zip(*map(_parts, items), strict=True))
        if len(rest) > (1 if self._tokenize is None else 2):
            raise ValueError("The Dataset's items must be (image, label), (text, label) or (text, pair, label).")
        labels = [default_collate(rest.pop())] if rest else []
        if self._tokenize is not None:
            return [dict(self._tokenize(inputs, rest[0] if rest else None)), *labels]
        assert self._preparer is not None
        pixels: Inputs = self._preparer.stack([self._preparer.prepare(as_rgb(image)) for image in inputs])
        return [pixels.kwargs or pixels.args[0], *labels]


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        labels = [item[key] for key in LABEL_KEYS if key in item][:1]
        inputs = [value for key, value in item.items() if key not in LABEL_KEYS]
        return [inputs[0] if len(inputs) == 1 else item, *labels]
    return list(item) if isinstance(item, tuple | list) and item else [item]
