"""Let a language model write responses, greedily. They are then scored as texts, like the responses of any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from skprobe.common.extras import require
from skprobe.common.modules import modules_of
from skprobe.network.copies import working_copy
from skprobe.network.language_models import predictions_differ
from skprobe.network.placement import device_of
from skprobe.network.scorer import ReadPrompt, ResponseScorer
from skprobe.network.scorer_hooks import hooked
from skprobe.preprocessing.responses import Prompt, ResponsePreprocessor, as_scored

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

_PLAIN_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")  # These hold keys and values, and no other state.
_CHECKED_TOKENS = 16  # Batches are checked on at most this many tokens of a prompt.


class Written(NamedTuple):
    """The responses that a model wrote.

    A single response comes with its prompt's tokens, and with the model's cache of them if scoring can reuse that.
    """

    texts: list[str]
    prompt_tokens: list[int] | None = None
    read_prompt: ReadPrompt | None = None


class ResponseWriter:
    """Writes the likeliest token at each step, until a response ends.

    It shares the scorer's weights, so make it once the scorer is on its device. The model's generation config is
    ignored, apart from its end-of-text tokens: it may ask for sampling, beams, penalties or forced tokens.
    """

    def __init__(self, scorer: ResponseScorer, preprocessor: ResponsePreprocessor) -> None:
        self._preprocessor = preprocessor
        self._decoder_start = scorer.decoder_start
        self._lm: Any = working_copy(scorer.lm, "shared")  # The base class of transformers does not declare `generate`.
        self._writes_batches: bool | None = None  # This is found out on the first batch.
        self._end_tokens = _end_tokens(self._lm, preprocessor)
        self._stop_tokens = sorted({*self._end_tokens, *_new_line_tokens(preprocessor)})
        for module in modules_of(self._lm):  # A wrapper, such as PEFT's, has a config of its own.
            if "generation_config" in vars(module):
                vars(module)["generation_config"] = require("transformers").GenerationConfig()

    @torch.no_grad()
    def write(self, prompts: Sequence[Prompt], max_tokens: int) -> Written:
        """Return a response of at most `max_tokens` tokens to each prompt. They are one batch, if the model allows."""
        preprocessor = self._preprocessor
        token_ids = [preprocessor.prompt_tokens(prompt, max_tokens + 1, "a response") for prompt in prompts]
        if len(prompts) > 1:
            if self._writes_batches is None:
                self._writes_batches = self._is_unchanged_in_batch(token_ids[0])
            if not self._writes_batches:
                return Written([self.write([prompt], max_tokens).texts[0] for prompt in prompts])
        arguments = self._arguments(token_ids)
        result = self._generate(arguments, max_new_tokens=max_tokens, eos_token_id=self._stop_tokens)
        # Each sequence begins with the decoder's start tokens, or else with its padded prompt.
        n_given = len(self._decoder_start) if self._decoder_start else max(map(len, token_ids))
        texts = [self._text_of(tokens) for tokens in result["sequences"][:, n_given:].tolist()]
        if len(prompts) > 1:
            return Written(texts)
        (tokens,) = token_ids
        if self._decoder_start:
            return Written(texts, tokens, ReadPrompt(len(tokens), {"encoder_outputs": arguments["encoder_outputs"]}))
        # The prompt's last token is read again, because its hidden state predicts the response's first.
        return Written(texts, tokens, _rewound(result, len(tokens) - 1))

    def _is_unchanged_in_batch(self, tokens: list[int]) -> bool:
        """Tell whether padding leaves the logits unchanged. The start of a prompt is run alone, and then in a batch.

        Some models, such as recurrent ones, ignore the attention mask, and would read the padding as text.
        """
        longer = tokens[:_CHECKED_TOKENS]
        shorter = longer[: (len(longer) + 1) // 2]
        logits = []
        for token_ids in ([shorter], [shorter, longer]):
            # Both runs are made to write the same token, or else rounding could choose two different ones.
            result = self._generate(
                self._arguments(token_ids),
                max_new_tokens=2,
                output_logits=True,
                prefix_allowed_tokens_fn=lambda row, written: longer[-1:],
            )
            logits.append(torch.stack(result["logits"])[:, 0])
        return not predictions_differ(self._lm, *logits)

    def _generate(self, arguments: dict[str, object], **options: object) -> ModelOutput:
        """Return the result of the model's own `generate`, which is made to decode greedily."""
        with hooked(lambda hidden: hidden[:, -1:]):  # Only the last token's logits are needed.
            return self._lm.generate(
                **arguments,
                **options,
                do_sample=False,
                use_cache=True,
                pad_token_id=self._stop_tokens[0],
                return_dict_in_generate=True,
            )

    def _arguments(self, token_ids: list[list[int]]) -> dict[str, object]:
        """Return the inputs of `generate`. A causal model goes on from the last column, so it is padded on the left."""
        device = device_of(self._lm)
        if not self._decoder_start:
            backwards = self._preprocessor.padded([tokens[::-1] for tokens in token_ids])
            return {name: tensor.flip(1).to(device) for name, tensor in backwards.items()}
        prompts = {name: tensor.to(device) for name, tensor in self._preprocessor.padded(token_ids).items()}
        return {
            "encoder_outputs": self._lm.get_encoder()(**prompts, return_dict=True),
            "attention_mask": prompts["attention_mask"],
            "decoder_input_ids": torch.tensor([self._decoder_start] * len(token_ids), device=device),
            "decoder_start_token_id": self._decoder_start[0],
        }

    def _text_of(self, tokens: list[int]) -> str:
        """Return the response that new tokens spell, up to its end."""
        length = next((index for index, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
        tokenizer = self._preprocessor.tokenizer
        text = str(tokenizer.decode(tokens[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False))
        if self._preprocessor.ends_at_new_line:
            text = text.partition("\n")[0]
        return as_scored(text)


def _end_tokens(lm: nn.Module, preprocessor: ResponsePreprocessor) -> set[int]:
    """Return the special tokens that end a response: the one that is scored, and any that ends the model's text."""
    configured = getattr(lm.generation_config, "eos_token_id", None)
    tokens = [preprocessor.record["response_end_token"], preprocessor.tokenizer.eos_token_id]
    tokens += configured if isinstance(configured, list) else [configured]
    return {token for token in tokens if token is not None}


def _new_line_tokens(preprocessor: ResponsePreprocessor) -> list[int]:
    """Return every token that holds a new line, if a new line ends a response."""
    if not preprocessor.ends_at_new_line:
        return []
    tokenizer = preprocessor.tokenizer
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, text in enumerate(texts) if "\n" in text]


def _rewound(generated: ModelOutput, n_tokens: int) -> ReadPrompt | None:
    """Cut the cache that `generate` left back to its first tokens, under the name that the model takes it by.

    Return None if there is no cache, or if it has forgotten any token or keeps a recurrent state.
    """
    name = next((name for name, value in generated.items() if getattr(value, "layers", None)), None)
    if name is None or n_tokens == 0:
        return None
    cache = generated[name]
    n_read = cache.get_seq_length()
    for layer in cache.layers:
        if type(layer).__name__ not in _PLAIN_CACHE_LAYERS or layer.keys is None or layer.keys.shape[-2] != n_read:
            return None
    cache.crop(n_tokens - n_read)
    return ReadPrompt(n_tokens, {name: cache, "use_cache": True})
