"""A model, with what is known of its inputs and its classes."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from skprobe.images.preprocessor import ImagePreprocessor, pixels_keyword
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.texts import FunctionTokenizer, TextPreprocessor


@dataclass
class LoadedModel:
    """What `load_model` returns."""

    module: nn.Module
    spec: str | None = None  # The model's name as on the command line, or None for a model object.
    class_names: list[str] | None = None  # One name for each logit column. They are all different.
    class_aliases: list[list[str]] | None = None  # Other names of each column, such as synonyms or a WordNet id.
    preprocessor: Preprocessor | None = None  # It turns raw inputs into arguments. None if only tensors can be given.
    source_digest: str | None = None  # A digest of the user's file, if a factory in it built the model.
    recorded_classes: list[str] | None = None  # The checkpoint's names for the logit columns.
    weights_key: str | None = None  # Which weights were taken, if the checkpoint had several.
    transform_input: bool | None = None  # False if a named GoogLeNet or Inception has this option off.

    # FORWARDER: everything from here to the end of the file. Each docstring says what replaces the attribute.

    @property
    def _images(self) -> Any:
        return self.preprocessor if isinstance(self.preprocessor, ImagePreprocessor) else None

    @property
    def prepare_image(self) -> Any:
        """`preprocessor.prepare(images)`, or `.transform(image)`. To set: `ImagePreprocessor.from_processor`."""
        return self._images and self._images.transform

    @prepare_image.setter
    def prepare_image(self, transform: Any) -> None:
        self.preprocessor = ImagePreprocessor(transform, None, pixels_keyword(self.module))

    @property
    def tokenize(self) -> Any:
        """`preprocessor.prepare(rows)`, or `.tokenize(texts, pairs)`. To set: `TransformersTokenizer.for_model`."""
        if isinstance(self.preprocessor, FunctionTokenizer) and hasattr(self.preprocessor.own, "tokenizer"):
            return self.preprocessor.own
        return self.preprocessor if isinstance(self.preprocessor, TextPreprocessor) else None

    @tokenize.setter
    def tokenize(self, function: Any) -> None:
        self.preprocessor = function if isinstance(function, TextPreprocessor) else FunctionTokenizer(function)

    @property
    def preprocessing(self) -> Any:
        """`preprocessor.record`."""
        return self.preprocessor and self.preprocessor.record

    @preprocessing.setter
    def preprocessing(self, record: Any) -> None:
        assert self.preprocessor is not None
        self.preprocessor.record = record

    @property
    def has_own_preprocessing(self) -> bool:
        """`ImagePreprocessor.is_from_user`."""
        return bool(self._images and self._images.is_from_user)

    @has_own_preprocessing.setter
    def has_own_preprocessing(self, value: bool) -> None:
        self._images.is_from_user = value

    @property
    def image_keyword(self) -> str | None:
        """`ImagePreprocessor.keyword`, or `pixels_keyword(module)`. It need not be set."""
        return pixels_keyword(self.module)

    @property
    def image_steps(self) -> Any:
        """`ImagePreprocessor.steps`."""
        return self._images and self._images.steps

    @property
    def image_sources(self) -> list[str]:
        """`ImagePreprocessor.set_by`."""
        return self._images.set_by if self._images else []

    @property
    def image_doubts(self) -> list[str]:
        """`preprocessor.warnings`."""
        return self._images.warnings if self._images else []

    @property
    def range_doubt(self) -> str | None:
        """`ImagePreprocessor.range_warning`."""
        return self._images and self._images.range_warning


def _init_with_old_arguments(self: LoadedModel, *args: Any, image_keyword: Any = None, **kwargs: Any) -> None:
    old = {name: kwargs.pop(name, None) for name in ("prepare_image", "tokenize", "preprocessing")}
    _init(self, *args, **kwargs)
    for name, value in old.items():
        if value is not None:
            setattr(self, name, value)


_init = LoadedModel.__init__
LoadedModel.__init__ = _init_with_old_arguments  # type: ignore[method-assign]
