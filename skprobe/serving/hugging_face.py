"""The pipeline classes that `calibrated_pipeline` returns. They prepare inputs as the extraction did.

They have a module of their own because they need transformers, which is optional, as soon as they are defined.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NoReturn, cast

import torch
import transformers
from PIL.Image import Image
from transformers.image_utils import load_image

from skprobe.common.modules import modules_of
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import listing
from skprobe.network.generation import ResponseWriter, Written
from skprobe.network.inputs import Inputs
from skprobe.network.placement import device_of
from skprobe.network.scorer import ResponseScorer
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.preprocessing.responses import Prompt, ResponsePreprocessor, as_scored
from skprobe.preprocessing.texts import FunctionTokenizer, TextPreprocessor
from skprobe.provenance import ResponsesRecord
from skprobe.serving.label_sets import add_label_decisions
from skprobe.serving.model import CalibratedModel, named_outputs

TextRow = str | Mapping[str, str]  # A text, {"text": ..., "text_pair": ...}, or the fields of a prompt.
ResponseRow = Prompt | tuple[Prompt, str]  # A prompt to answer, or a prompt with a response to score.

_MAX_NEW_TOKENS = 256  # This is the default, if the calibrated responses were not generated.


class _Calibrated(transformers.PreTrainedModel):
    """A CalibratedModel in the form that a pipeline needs: it has a config that names the classes, and gives a dict."""

    def __init__(self, served: CalibratedModel) -> None:
        id2label = {column: str(name) for column, name in enumerate(served.class_names)}
        label2id = {name: column for column, name in id2label.items()}
        config = transformers.PretrainedConfig(id2label=id2label, label2id=label2id)
        if served.is_multilabel:  # A pipeline then applies a sigmoid to each logit.
            config.problem_type = "multi_label_classification"
        super().__init__(config)
        self.served = served

    @property
    def device(self) -> torch.device:
        """The device where the model takes its inputs. That of its first weight is "meta" if it is offloaded."""
        return device_of(self.served)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = Inputs(args, kwargs).suited_to(self.served, self.device)
        return named_outputs(self.served(*inputs.args, **inputs.kwargs))


class _CalibratedPipelineMixin:
    """What all these pipelines do differently from their parent classes."""

    model: Any

    def postprocess(self, model_outputs: dict[str, torch.Tensor], *args: Any, **options: Any) -> Any:
        """Return the labels and scores of one row. The predicted class's entry also gets a policy's decisions."""
        result = super().postprocess(model_outputs, *args, **options)  # type: ignore[misc]
        entries = result if isinstance(result, list) else [result]
        if self.model.served.is_multilabel:
            add_label_decisions(entries, model_outputs, list(self.model.config.id2label.values()))
            return result
        predicted: dict[str, object] = max(entries, key=itemgetter("score"), default={})
        predicted.update(self._decisions(model_outputs))
        return result

    def _decisions(self, model_outputs: dict[str, torch.Tensor]) -> dict[str, object]:
        """Return a policy's decisions for one row, by name."""
        decisions: dict[str, object] = {}
        logits = model_outputs["logits"][0]
        for name, values in model_outputs.items():
            if values.ndim == 1:
                decisions[name] = values.item()
            elif name != "logits":  # This is a set of classes, which are listed from the likeliest.
                ranked = logits.argsort(descending=True, stable=True)
                decisions[name] = [self.model.config.id2label[column] for column in ranked[values[0, ranked]].tolist()]
        return decisions

    def check_model_type(self, supported_models: object) -> None:
        """Accept the model. transformers knows only its own classes, and would log an error."""

    def save_pretrained(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A calibrated pipeline cannot be saved this way, because transformers could not load it again. Store the "
            "calibrator with skprobe.save, and call skprobe.calibrated_pipeline where the model is served."
        )


class TextPipeline(_CalibratedPipelineMixin, transformers.TextClassificationPipeline):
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
        super().__init__(model=_Calibrated(served).eval(), tokenizer=tokenizer, task="text-classification", **options)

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


class ImagePipeline(_CalibratedPipelineMixin, transformers.ImageClassificationPipeline):
    """A pipeline that classifies images. transformers opens each image, and the model's own transform prepares it."""

    def __init__(self, served: CalibratedModel, preprocessor: ImagePreprocessor, **options: Any) -> None:
        self._prepare: Any = preprocessor.transform
        self._keyword = preprocessor.keyword
        model = _Calibrated(served).eval()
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


class ResponsePipeline(_CalibratedPipelineMixin, transformers.Pipeline):
    """Answers each prompt with a dict of the "text", its "probability" of being right, and a policy's decisions.

    The text is written greedily, in at most `max_new_tokens` tokens, and is then scored as the calibrated rows were.
    An input that is a tuple of a prompt and a response is only scored. So is a dict that has the column of responses
    that the calibrator records.
    """

    def __init__(
        self,
        served: CalibratedModel,
        preprocessor: ResponsePreprocessor,
        recorded: ResponsesRecord | None,
        **options: Any,
    ) -> None:
        self._preprocessor = preprocessor
        self._response_column = None if recorded is None else recorded["column"]
        # The default leaves most of a short context to the prompt.
        default = min(_MAX_NEW_TOKENS, (preprocessor.max_length or 4 * _MAX_NEW_TOKENS) // 4)
        options.setdefault("max_new_tokens", (recorded and recorded["generate"]) or default)
        options["tokenizer"] = preprocessor.tokenizer
        super().__init__(model=_Calibrated(served).eval(), **options)
        scorer = next(module for module in modules_of(served) if isinstance(module, ResponseScorer))
        self._writer = ResponseWriter(scorer, preprocessor)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        unsupported = sorted(options.keys() - {"max_new_tokens"})
        if unsupported:
            raise TypeError(
                f"Responses are written greedily, and only max_new_tokens may be set. Drop {listing(unsupported)}. To "
                "score a response that was written in another way, give a tuple of the prompt and that response."
            )
        return {}, options, {}

    def preprocess(self, inputs: ResponseRow, **options: object) -> dict[str, ResponseRow]:  # type: ignore[override]
        """Check one input, and pass it on as a prompt or as a tuple."""
        if isinstance(inputs, Mapping) and self._response_column is not None and self._response_column in inputs:
            inputs = (inputs, cast(str, inputs[self._response_column]))
        prompt = inputs
        if isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], str):
            prompt = inputs[0]
        if not isinstance(prompt, str | Mapping):
            raise TypeError("Give each input as a prompt's fields or text. A response to score must be a text.")
        self._preprocessor.field_values(prompt)
        return {"row": inputs}

    def _forward(self, model_inputs: dict[str, Any], max_new_tokens: int) -> dict[str, Any]:  # type: ignore[override]
        given = model_inputs["row"]  # transformers makes a list of the rows only if it batches them.
        rows: list[ResponseRow] = given if isinstance(given, list) else [given]
        unanswered = [row for row in rows if not isinstance(row, tuple)]
        written = self._writer.write(unanswered, max_new_tokens) if unanswered else Written([])
        texts = iter(written.texts)
        pairs = [row if isinstance(row, tuple) else (row, next(texts)) for row in rows]

        arguments: dict[str, Any] = self._preprocessor.prepare(pairs).kwargs
        # A prompt that was cut to leave room for the longest response may be cut less for the actual one.
        scored_prompt = arguments["input_ids"][0, arguments["response_mask"][0] == 0].tolist()
        if len(rows) == 1 and scored_prompt == written.prompt_tokens:
            arguments["read_prompt"] = written.read_prompt
        responses = [as_scored(response) for _, response in pairs]
        return self.model(**arguments) | {"text": responses if isinstance(given, list) else responses[0]}

    def postprocess(self, model_outputs: dict[str, Any], *args: Any, **options: Any) -> dict[str, object]:
        """Return the text of one row, its probability and its decisions."""
        outputs: dict[str, torch.Tensor] = dict(model_outputs)
        text = outputs.pop("text")
        probability = outputs["logits"][0].double().softmax(dim=0)[1].item()
        return {"text": text, "probability": probability, **self._decisions(outputs)}
