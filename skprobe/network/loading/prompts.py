"""Make a classifier of a language model: of the words that may follow a prompt, or of whether a response is right."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from skprobe.messages import advice, option
from skprobe.network.language_models import check_language_model
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.scorer import ResponseScorer
from skprobe.network.verbalizer import Verbalizer
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.preprocessing.responses import ResponsePreprocessor
from skprobe.preprocessing.texts import TransformersTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel
from skprobe.tasks import RESPONSE_CLASSES


def prompted(loaded: LoadedModel, prompt: str, answers: Mapping[str, str], chat: bool) -> LoadedModel:
    """Return a classifier whose logits are the language model's for each answer. `answers` maps classes to words."""
    model, plain = _model_and_tokenizer(loaded)
    preprocessor = PromptPreprocessor.for_model(model, plain, prompt, answers, chat, loaded.earlier_prompt)
    classifier = Verbalizer(model, preprocessor.record["answer_tokens"], preprocessor.record["decoder_start"])
    return dataclasses.replace(
        loaded, module=classifier, class_names=list(answers), class_aliases=None, preprocessor=preprocessor
    )


def scoring_responses(loaded: LoadedModel, prompt: str, chat: bool) -> LoadedModel:
    """Return a classifier of responses to the prompt, whose logit is the language model's log-odds of each."""
    model, plain = _model_and_tokenizer(loaded)
    preprocessor = ResponsePreprocessor.for_responses(model, plain, prompt, chat, loaded.earlier_prompt)
    return dataclasses.replace(
        loaded,
        module=ResponseScorer(model, preprocessor.record["decoder_start"]),
        class_names=list(RESPONSE_CLASSES),
        class_aliases=list(RESPONSE_CLASSES.values()),
        preprocessor=preprocessor,
        original=None,
    )


def _model_and_tokenizer(loaded: LoadedModel) -> tuple["PreTrainedModel", TransformersTokenizer]:
    check_language_model(loaded.module)
    if not isinstance(loaded.preprocessor, TransformersTokenizer):
        by_option = advice(shell="Return", python=f"Pass it as {option('tokenizer')}, return")
        raise ValueError(
            f"A prompt needs the model's tokenizer from transformers. {by_option} it from the factory beside the "
            "model, or save it in the model's folder."
        )
    return cast("PreTrainedModel", loaded.module), loaded.preprocessor
