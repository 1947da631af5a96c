"""The pipeline that `calibrated_pipeline` returns for a language model's responses. It writes and scores them.

This module needs transformers, which is optional, as soon as it is imported.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
import transformers

from skprobe.common.modules import modules_of
from skprobe.messages import listing
from skprobe.network.generation import ResponseWriter, Written
from skprobe.network.scorer import ResponseScorer
from skprobe.preprocessing.responses import Prompt, ResponsePreprocessor, as_scored
from skprobe.provenance import ResponsesRecord
from skprobe.serving.model import CalibratedModel
from skprobe.serving.pipeline_base import CalibratedPipelineMixin, PipelineModel

ResponseRow = Prompt | tuple[Prompt, str]  # A prompt to answer, or a prompt with a response to score.

_MAX_NEW_TOKENS = 256  # This is the default, if the calibrated responses were not generated.


class ResponsePipeline(CalibratedPipelineMixin, transformers.Pipeline):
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
        options.setdefault("max_new_tokens", _default_max_new_tokens(recorded, preprocessor.max_length))
        options["tokenizer"] = preprocessor.tokenizer
        super().__init__(model=PipelineModel(served).eval(), **options)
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


def _default_max_new_tokens(recorded: ResponsesRecord | None, max_length: int | None) -> int:
    """Return the limit that the calibrated responses were generated with, or else one that fits the context."""
    if recorded and recorded["generate"]:
        return recorded["generate"]
    if not max_length:
        return _MAX_NEW_TOKENS
    return min(_MAX_NEW_TOKENS, max_length // 4)  # Most of a short context is left to the prompt.
