"""The pipelines that `calibrated_pipeline` returns for a classifier of texts or images.

They prepare inputs as the extraction did. This module needs transformers, which is optional, as soon as it is imported.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from PIL.Image import Image
from transformers.image_utils import load_image

from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import listing
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.preprocessing.texts import FunctionTokenizer, TextPreprocessor
from skprobe.serving.model import CalibratedModel
from skprobe.serving.pipeline_base import CalibratedPipelineMixin, PipelineModel

TextRow = str | Mapping[str, str]  # A text, {"text": ..., "text_pair": ...}, or the fields of a prompt.

_Calibrated = PipelineModel  # The joblib files of version 0.2 know the class by this name.


class TextPipeline(CalibratedPipelineMixin, transformers.TextClassificationPipeline):
    """A pipeline that classifies texts. It tokenizes them only once they are in a batch, to pad as the model needs."""

    _text_pairs: bool | None = None  # Whether the calibrator was fitted on pairs of texts, if it records that.

    def __init__(
        self, served: CalibratedModel, preprocessor: TextPreprocessor, text_pairs: bool | None = None, **options: Any
    ) -> None:
        self._tokenize = preprocessor
        self._text_pairs = text_pairs
        # transformers batches texts only for a pipeline that has a tokenizer, though this one never calls it.
        tokenizer = preprocessor.tokenizer
        if isinstance(preprocessor, FunctionTokenizer):
            tokenizer = getattr(preprocessor.own, "tokenizer", None)
        super().__init__(model=PipelineModel(served).eval(), tokenizer=tokenizer, task="text-classification", **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One of version 0.2 may hold a plain function in place of a preprocessor."""
        vars(self).update(state)
        if not isinstance(self._tokenize, TextPreprocessor):
            self._tokenize = FunctionTokenizer(self._tokenize)

    def preprocess(self, inputs: TextRow | tuple[str, str], **options: object) -> dict[str, TextRow]:  # type: ignore[override]
        """Check one input, and pass it on as it is."""
        unsupported = sorted(options.keys() - {"truncation", "padding"})  # Texts are always cut and padded.
        if unsupported:
            raise TypeError(f"Texts are tokenised as they were for the calibration. Drop {listing(unsupported)}.")
        if isinstance(inputs, tuple | list) and len(inputs) == 2:  # A cross-encoder takes its pairs in this form.
            inputs = {"text": inputs[0], "text_pair": inputs[1]}
        if not isinstance(inputs, str | Mapping):
            raise TypeError('Give each input as a text, as {"text": ..., "text_pair": ...} or as a prompt\'s fields.')
        if not isinstance(self._tokenize, PromptPreprocessor):
            is_pair = isinstance(inputs, Mapping) and inputs.get("text_pair") is not None
            if self._text_pairs not in (None, is_pair):
                form = 'pairs of texts, as {"text": ..., "text_pair": ...}' if self._text_pairs else "single texts"
                raise ValueError(f"The calibrator was fitted on {form}. Give each input so, or calibrate again.")
        return {"row": inputs}

    def _forward(self, model_inputs: dict[str, Any]) -> dict[str, torch.Tensor]:  # type: ignore[override]
        given = model_inputs["row"]  # transformers makes a list of the rows only if it batches them.
        rows = given if isinstance(given, list) else [given]
        return self.model(**self._tokenized(rows))

    def _tokenized(self, rows: list[Any]) -> dict[str, torch.Tensor]:
        """Return the model's keyword arguments for a batch of rows."""
        preprocessor = self._tokenize
        if all(isinstance(row, str) for row in rows) or isinstance(preprocessor, PromptPreprocessor):
            return preprocessor.prepare(rows).kwargs
        texts = [row["text"] for row in rows]
        if any("text_pair" in row for row in rows):
            return preprocessor.tokenize(texts, [row["text_pair"] for row in rows])
        return preprocessor.tokenize(texts)


class ImagePipeline(CalibratedPipelineMixin, transformers.ImageClassificationPipeline):
    """A pipeline that classifies images. transformers opens each image, and the model's own transform prepares it."""

    def __init__(self, served: CalibratedModel, preprocessor: ImagePreprocessor, **options: Any) -> None:
        self._prepare: Any = preprocessor.transform
        self._keyword = preprocessor.keyword
        model = PipelineModel(served).eval()
        super().__init__(model=model, image_processor=self._prepare, task="image-classification", **options)

    def preprocess(self, image: str | Image, timeout: float | None = None) -> Any:  # type: ignore[override]
        """Return the pixels of one image, as a batch of one row."""
        pixels = self._prepare(load_image(image, timeout=timeout))
        return {"pixel_values": pixels[None]}

    def _forward(self, model_inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:  # type: ignore[override]
        pixels = model_inputs["pixel_values"]
        if self._keyword is None:
            return self.model(pixels)
        return self.model(**{self._keyword: pixels})
