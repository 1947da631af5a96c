"""A language model as a classifier: its logits are the next token's, for each answer."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs
from skprobe.network.pooling import TokenMask, full_precision
from skprobe.provenance import Provenance


class Answering(nn.Module):
    """Takes finished prompts, padded on the right. It shares the language model's weights, and leaves it as it was.

    `decoder_start` is what the decoder of an encoder-decoder model reads before the answer.
    """

    def __init__(self, model: Any, tokens: list[int], decoder_start: list[int] | None) -> None:
        super().__init__()
        check_language_model(model)
        self.tokens = tokens
        self.decoder_start = decoder_start
        lm: Any = working_copy(model)
        head = lm.get_output_embeddings()
        # BART and its kin add a bias for the whole vocabulary afterwards, though only at the decoder's one place.
        self._is_narrowed = type(head) is nn.Linear and not hasattr(lm, "final_logits_bias")
        if self._is_narrowed:
            _replace(lm, head, _AnswerHead(head, tokens))
        self.lm: nn.Module = lm
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        logits = self._run(self.lm, input_ids, attention_mask)
        logits = logits[:, -1] if self.decoder_start else TokenMask(attention_mask != 0).last_of(logits)
        return logits if self._is_narrowed else logits[:, self.tokens]

    def next_token(self, prompts: Inputs) -> torch.Tensor:
        """Probabilities of shape (n_rows, vocabulary). Rows run alone, so that the head sees only their last place."""
        whole: Any = working_copy(self.lm)
        if self._is_narrowed:
            _replace(whole, whole.get_output_embeddings(), whole.get_output_embeddings().whole)
        if not self.decoder_start:
            whole.get_output_embeddings().register_forward_pre_hook(lambda _, args: (args[0][:, -1:],))
        rows = zip(prompts.kwargs["input_ids"], prompts.kwargs["attention_mask"], strict=True)
        with torch.no_grad():
            logits = [self._run(whole, ids[None, mask != 0], mask[None, mask != 0])[0, -1] for ids, mask in rows]
        return torch.stack(logits).float().softmax(dim=1)

    def _run(self, lm: nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        arguments = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.decoder_start:
            places = [torch.full_like(input_ids[:, :1], token) for token in self.decoder_start]
            arguments["decoder_input_ids"] = torch.cat(places, dim=1)
        return lm(**arguments, use_cache=False, return_dict=True).logits


class _AnswerHead(nn.Module):
    """Some rows of the output layer, in float32. It takes the layer's place, so any later scaling still applies."""

    def __init__(self, whole: nn.Linear, tokens: list[int]) -> None:
        super().__init__()
        self.whole = whole
        self.tokens = tokens

    @property
    def weight(self) -> torch.Tensor:
        """Some models read their head's precision from it."""
        return self.whole.weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        bias = None if self.whole.bias is None else self.whole.bias[self.tokens].float()
        with full_precision(hidden):
            return functional.linear(hidden.float(), self.weight[self.tokens].float(), bias)


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    name = next(name for name, module in model.named_modules() if module is old)
    model.set_submodule(name, new)


def check_language_model(model: Any) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate() and model.get_output_embeddings() is not None):
        raise ValueError(
            f"A prompt needs a causal or encoder-decoder language model of transformers, and {type(model).__name__} "
            "is not one. Give the model with its language-modelling head, or drop the prompt."
        )


def as_recorded(model: nn.Module, provenance: Provenance) -> nn.Module:
    """The classifier that was extracted from: the model itself, unless it was prompted."""
    record = provenance.prompt
    if record is None:
        return model
    if not isinstance(model, Answering):
        return Answering(model, record["answer_tokens"], record["decoder_start"])
    if model.tokens != record["answer_tokens"]:
        raise ValueError("The model has other answers than the ones that were calibrated. Give the same answers.")
    return model
