"""Make a classifier of a language model, from a prompt and the words that may follow it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from skprobe.messages import advice, option
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.verbalizer import Verbalizer, check_language_model
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.preprocessing.texts import TransformersTokenizer


def prompted(loaded: LoadedModel, prompt: str, answers: Mapping[str, str], chat: bool) -> LoadedModel:
    """Return a classifier whose logits are the language model's for each answer. `answers` maps classes to words."""
    model: Any = loaded.module
    check_language_model(model)
    if not isinstance(loaded.preprocessor, TransformersTokenizer):
        by_option = advice(shell="Return", python=f"Pass it as {option('tokenizer')}, return")
        raise ValueError(
            f"A prompt needs the model's tokenizer from transformers. {by_option} it from the factory beside the "
            "model, or save it in the model's folder."
        )
    preprocessor = PromptPreprocessor.for_model(
        model, loaded.preprocessor, prompt, answers, chat, loaded.earlier_prompt
    )
    classifier = Verbalizer(model, preprocessor.record["answer_tokens"], preprocessor.record["decoder_start"])
    return dataclasses.replace(
        loaded, module=classifier, class_names=list(answers), class_aliases=None, preprocessor=preprocessor
    )
