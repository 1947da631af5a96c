"""Score a language model's responses in one teacher-forced pass, in which it reads each prompt and its response.

The model's own `forward` makes the logits, so any scaling, soft-capping or bias that it applies to them still applies.
A hook only chooses the hidden states that its output layer sees: those that predict a token of a response.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.copies import Weights, working_copy
from skprobe.network.language_models import check_language_model, output_layer
from skprobe.network.pooling import TokenMask, full_precision
from skprobe.network.scorer_hooks import LayerHook, hooked, output_layer_hook
from skprobe.network.token_scores import TokenScores, response_log_odds, response_statistics, score_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

STATISTICS = "statistics"  # The name of the block that `response_statistics` computes.
POOLINGS = ("mean", "last", "end")

_LOGITS_PER_CHUNK = 2**25  # That is 128 MB in float32, whatever the batch and the vocabulary.
_N_DEFAULT_LAYERS = 7  # From a quarter of the depth to the end, that is one layer at every eighth of the depth.


@dataclass(frozen=True)
class ReadPrompt:
    """What a model kept when it read one prompt, so that it need not read that prompt again. It serves only once.

    `arguments` are the model's cache of keys and values, or its encoder's output, for the first `n_tokens` tokens.
    """

    n_tokens: int
    arguments: dict[str, object]


class ResponseScorer(nn.Module):
    """A classifier with one logit: the log-odds of the probability that a language model gives to a response.

    It runs a working copy of the language model, with those `weights`. `decoder_start` is the tokens that the decoder
    of an encoder-decoder model reads before a response.

    Its blocks are submodules that pass their input on, so that they are tapped like those of any other network.
    "layers.3.mean", "layers.3.last" and "layers.3.end" are the third layer's output: the mean over the response's
    tokens, at the last of them, and at the token that ends the response. "statistics" describes their probabilities.
    """

    def __init__(self, model: nn.Module, decoder_start: list[int] | None, weights: Weights = "by size") -> None:
        super().__init__()
        check_language_model(model)
        self.decoder_start = decoder_start
        self.lm = cast("PreTrainedModel", working_copy(model, weights))
        vocabulary_size = self.lm.config.get_text_config(decoder=True).vocab_size
        self.tokens_per_chunk = max(1, _LOGITS_PER_CHUNK // vocabulary_size)
        self.layers = nn.ModuleDict()
        for number, layer in enumerate(_decoder_layers(self.lm), 1):
            self.layers[str(number)] = nn.ModuleDict({pooling: nn.Identity() for pooling in POOLINGS})
            layer.register_forward_hook(LayerHook(number))
        self.statistics = nn.Identity()
        output_layer(self.lm).register_forward_pre_hook(output_layer_hook)
        self.eval()

    @property
    def block_names(self) -> list[str]:
        """The names of all the blocks, in order of depth."""
        return _block_names(self.layers)

    @property
    def default_blocks(self) -> list[str]:
        """The blocks of a few evenly spaced layers from a quarter of the depth on, and the statistics.

        Neighbouring layers hold nearly the same, and the first ones hold little but the words themselves.
        """
        depth = len(self.layers)
        depths = torch.linspace(depth / 4, depth, _N_DEFAULT_LAYERS).ceil().int().unique().tolist()
        return _block_names(depths)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, response_mask: Tensor, read_prompt: ReadPrompt | None = None
    ) -> Tensor:
        """Return each response's log-odds, with the shape (n_rows, 1).

        Each row holds a prompt, its response, and the token that ends the response, and is padded on the right.
        `response_mask` is 1 on the response and its end.
        """
        is_response = _response_tokens(attention_mask, response_mask)
        if self.decoder_start:
            call = _encoder_decoder_call(input_ids, attention_mask, is_response, self.decoder_start, read_prompt)
        else:
            call = _causal_call(input_ids, attention_mask, is_response, read_prompt)
        scores = self._token_scores(call)
        with full_precision(input_ids):
            self.statistics(response_statistics(scores, TokenMask(call.is_response)))
            return response_log_odds(scores, call.is_response)

    def _token_scores(self, call: _Call) -> TokenScores:
        """Run the model, pool its layers, and return the scores of the responses' tokens. Other tokens get zeros."""
        positions = call.is_response.flatten().nonzero()[:, 0]
        tokens = call.tokens.flatten()[positions]
        # An exported graph cannot loop over a number of chunks that depends on its input.
        chunk_size = None if torch.compiler.is_compiling() else self.tokens_per_chunk
        states: list[Tensor] = []

        def first_chunk(hidden: Tensor) -> Tensor:
            # A token is predicted by the hidden state before it. The states beyond the first chunk are kept for later.
            predicting = hidden.flatten(0, 1)[positions.to(hidden.device) - 1][None]
            states.extend(_chunks(predicting, chunk_size))
            return states[0]

        with hooked(first_chunk, self._pooling_over(call.is_response)):
            logits = self._logits(call.arguments)
        if not states:
            raise ValueError(
                f"A {type(self.lm).__name__} does not make its logits by calling its output layer, so its responses "
                "cannot be scored. Score them with another model."
            )
        first_tokens, *later_tokens = _chunks(tokens[None], chunk_size)
        parts = [score_tokens(logits, first_tokens)]
        del logits
        for chunk_states, chunk_tokens in zip(states[1:], later_tokens, strict=True):
            parts.append(score_tokens(self._logits_of(chunk_states, call), chunk_tokens))

        # Row 0 of the table holds the zeros, and row n the scores of the nth token of a response in the batch.
        table = functional.pad(torch.cat(parts).to(tokens.device), (0, 0, 1, 0))
        is_response = call.is_response.long()
        numbers = is_response.flatten().cumsum(0).view_as(is_response) * is_response
        return TokenScores(*table[numbers].unbind(2))

    def _logits_of(self, states: Tensor, call: _Call) -> Tensor:
        """Return the logits for some hidden states, which take the place of those of a pass over a single token."""
        arguments: dict[str, object] = {"input_ids": call.tokens[:1, :1]}
        if self.decoder_start:
            arguments["decoder_input_ids"] = call.tokens[:1, :1]
        with hooked(lambda _: states):
            return self._logits(arguments)

    def _logits(self, arguments: dict[str, object]) -> Tensor:
        """Return the language model's logits for these keyword arguments."""
        return self.lm(**{"use_cache": False, "return_dict": True, **arguments}).logits

    def _pooling_over(self, is_response: Tensor) -> Callable[[int, Tensor], None]:
        """Return a function that pools a layer's output, given its number, and passes the results to its blocks."""
        n_left = is_response.sum(1, keepdim=True) - is_response.long().cumsum(1)
        is_only_token = is_response.sum(1, keepdim=True) == 1  # An empty response has only its end.
        is_text = is_response & ((n_left > 0) | is_only_token)

        def pool(number: int, hidden: Tensor) -> None:
            if hidden.shape[:-1] != is_response.shape:
                return  # This is not one vector a token, so the block does not run, which tapping it reports.
            text = TokenMask(is_text.to(hidden.device))
            blocks = cast(nn.ModuleDict, self.layers[str(number)])
            with full_precision(hidden):
                blocks["mean"](text.mean_of(hidden))
                blocks["last"](text.last_of(hidden))
                blocks["end"](TokenMask(is_response.to(hidden.device)).last_of(hidden))

        return pool


class _Call(NamedTuple):
    """The arguments of a call of the language model, with the tokens that its decoder reads in that call."""

    arguments: dict[str, object]
    tokens: Tensor
    is_response: Tensor


def _block_names(layer_numbers: Iterable[object]) -> list[str]:
    """Return the names of these layers' blocks, and then that of the statistics."""
    pooled = [f"layers.{number}.{pooling}" for number in layer_numbers for pooling in POOLINGS]
    return [*pooled, STATISTICS]


def _response_tokens(attention_mask: Tensor, response_mask: Tensor) -> Tensor:
    """Return which tokens are scored: all from the first that is marked. They include a row's last, and not its first.

    So any masks give a result, including the made-up ones that a model is compared and exported with.
    """
    is_real = attention_mask != 0
    n_so_far = is_real.long().cumsum(1)
    has_mark_so_far = (response_mask != 0).long().cumsum(1) > 0
    has_reached_last = n_so_far == n_so_far[:, -1:]
    is_after_first = n_so_far > 1
    return is_real & (has_mark_so_far | has_reached_last) & is_after_first


def _causal_call(input_ids: Tensor, attention_mask: Tensor, is_response: Tensor, read: ReadPrompt | None) -> _Call:
    """Return the call in which a causal model reads each row, without any tokens that it has `read` already."""
    if read is None:
        return _Call({"input_ids": input_ids, "attention_mask": attention_mask}, input_ids, is_response)
    unread = input_ids[:, read.n_tokens :]
    arguments = {"input_ids": unread, "attention_mask": attention_mask, **read.arguments}
    return _Call(arguments, unread, is_response[:, read.n_tokens :])


def _encoder_decoder_call(
    input_ids: Tensor, attention_mask: Tensor, is_response: Tensor, decoder_start: list[int], read: ReadPrompt | None
) -> _Call:
    """Return the call in which the encoder sees only the prompt, and the decoder reads its start and the response."""
    is_prompt = (attention_mask != 0) & ~is_response
    n_response = is_response.sum(1, keepdim=True)
    offsets = torch.ones_like(input_ids).cumsum(1) - 1 - len(decoder_start)  # They are 0 at the response's first token.
    if not torch.compiler.is_compiling():  # The shapes of an exported graph cannot depend on its input's values.
        offsets = offsets[:, : len(decoder_start) + int(n_response.max())]
    in_response = (offsets >= 0) & (offsets < n_response)
    n_prompt = is_prompt.sum(1, keepdim=True)
    columns = (n_prompt + offsets) * in_response  # Outside the response any token serves, so that of column 0 is taken.
    tokens = input_ids.gather(1, columns)
    for offset, token in enumerate(decoder_start, -len(decoder_start)):
        tokens = tokens.masked_fill(offsets == offset, token)

    arguments: dict[str, object] = {"input_ids": input_ids, "attention_mask": is_prompt.long()}
    if read is not None:
        arguments = {"attention_mask": attention_mask[:, : read.n_tokens], **read.arguments}
    return _Call(arguments | {"decoder_input_ids": tokens}, tokens, in_response)


def _chunks(values: Tensor, size: int | None) -> tuple[Tensor, ...]:
    """Return chunks of `size` tokens, or all the tokens in one chunk if `size` is None."""
    return (values,) if size is None else values.split(size, dim=1)


def _decoder_layers(lm: PreTrainedModel) -> list[nn.Module]:
    """Return the decoder's stack of layers, which is its list of modules with the most weights."""
    decoder = lm.get_decoder() if hasattr(lm, "get_decoder") else lm
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()), default=[]))
