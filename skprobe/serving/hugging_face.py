"""The pipelines of transformers, around a calibrated model. Inputs are prepared as they were for extraction."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers
from transformers.image_utils import load_image

from skprobe.messages import listing
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import Prompter
from skprobe.serving.model import CalibratedModel, named_outputs


class _Calibrated(transformers.PreTrainedModel):
    """What a pipeline expects of its model."""

    def __init__(self, served: CalibratedModel) -> None:
        names = [str(name) for name in served.class_names]
        label2id = {name: column for column, name in enumerate(names)}
        super().__init__(transformers.PretrainedConfig(id2label=dict(enumerate(names)), label2id=label2id))
        self.served = served

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        inputs = Inputs(args, kwargs).suited_to(self.served, self.device)
        return {"logits": named_outputs(self.served(*inputs.args, **inputs.kwargs))["logits"]}


class _Shared:
    def check_model_type(self, supported_models: Any) -> None:
        """transformers knows its own classes only, and would log an error."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "transformers could not load a calibrated pipeline again. Store the calibrator with skprobe.save, and "
            "call skprobe.calibrated_pipeline where it is served."
        )


class TextPipeline(_Shared, transformers.TextClassificationPipeline):
    """Texts are tokenised only once they are in a batch, so that they are padded as the model needs."""

    def __init__(self, served: CalibratedModel, loaded: LoadedModel, **options: Any) -> None:
        self._tokenize: Any = loaded.tokenize
        tokenizer = getattr(loaded.tokenize, "tokenizer", None)
        super().__init__(model=_Calibrated(served).eval(), tokenizer=tokenizer, task="text-classification", **options)

    def preprocess(self, inputs: Any, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        if others := sorted(options.keys() - {"truncation", "padding"}):  # Texts are always cut and padded.
            raise TypeError(f"Texts are tokenised as they were for the calibration. Drop {listing(others)}.")
        if not isinstance(inputs, str | Mapping):
            raise TypeError('Give each input as a text, as {"text": ..., "text_pair": ...} or as a prompt\'s fields.')
        return {"row": inputs}

    def _forward(self, model_inputs: Any) -> Any:  # type: ignore[override]
        given = model_inputs["row"]
        return self.model(**self._tokens(given if isinstance(given, list) else [given]))

    def _tokens(self, rows: list[Any]) -> dict[str, torch.Tensor]:
        if all(isinstance(row, str) for row in rows):
            return self._tokenize(rows, None)
        if isinstance(self._tokenize, Prompter):
            return self._tokenize.batch(
                [{name: str(row[name]) for name in self._tokenize.template.fields} for row in rows]
            )
        pairs = [row["text_pair"] for row in rows] if any("text_pair" in row for row in rows) else None
        return self._tokenize([row["text"] for row in rows], pairs)


class ImagePipeline(_Shared, transformers.ImageClassificationPipeline):
    def __init__(self, served: CalibratedModel, loaded: LoadedModel, **options: Any) -> None:
        self._prepare: Any = loaded.prepare_image
        self._keyword = loaded.image_keyword
        model = _Calibrated(served).eval()
        super().__init__(model=model, image_processor=self._prepare, task="image-classification", **options)

    def preprocess(self, image: Any, timeout: float | None = None) -> Any:  # type: ignore[override]
        return {"pixel_values": self._prepare(load_image(image, timeout=timeout))[None]}

    def _forward(self, model_inputs: Any) -> Any:  # type: ignore[override]
        pixels = model_inputs["pixel_values"]
        return self.model(pixels) if self._keyword is None else self.model(**{self._keyword: pixels})
