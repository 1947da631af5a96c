"""Use a language model as a classifier. A verbalizer maps each class to a token, whose logit is the class's logit."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.copies import Weights, working_copy
from skprobe.network.inputs import Inputs
from skprobe.network.language_models import check_language_model, output_layer
from skprobe.network.pooling import TokenMask, full_precision
from skprobe.network.scorer import ResponseScorer
from skprobe.provenance import Provenance


class Verbalizer(nn.Module):
    """A classifier whose logits are a language model's next-token logits for `tokens`, one token for each class.

    It takes complete prompts, padded on the right. It runs a working copy of the language model, with those
    `weights`. `decoder_start` is the tokens that the decoder of an encoder-decoder model reads before the answer.
    """

    def __init__(
        self, model: nn.Module, tokens: list[int], decoder_start: list[int] | None, weights: Weights = "by size"
    ) -> None:
        super().__init__()
        check_language_model(model)
        self.tokens = tokens
        self.decoder_start = decoder_start
        lm = working_copy(model, weights)
        head = output_layer(lm)
        # The output layer is narrowed to the answers' rows where that is possible. BART and similar models add a bias
        # for the whole vocabulary afterwards, so they keep the whole layer, which sees only the decoder's few tokens.
        self._is_narrowed = type(head) is nn.Linear and not hasattr(lm, "final_logits_bias")
        if self._is_narrowed and cast(nn.Linear, head).weight.is_meta:  # It is offloaded, and loads only when called.
            self._is_narrowed = False
        if self._is_narrowed:
            _replace_output_layer(lm, _AnswerHead(cast(nn.Linear, head), tokens))
        self.lm = lm
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the answers' logits after the last token of each prompt, with the shape (n_rows, n_answers)."""
        every_position = self._run(self.lm, input_ids, attention_mask)
        logits = every_position[:, -1] if self.decoder_start else TokenMask(attention_mask != 0).last_of(every_position)
        return logits if self._is_narrowed else logits[:, self.tokens]

    def next_token(self, prompts: Inputs) -> Tensor:
        """Return the probability of every token after each prompt, with the shape (n_rows, vocabulary size).

        Each prompt runs alone and without padding, so that the output layer needs to see only the last position.
        """
        lm = working_copy(self.lm, "shared")
        head = output_layer(lm)
        if isinstance(head, _AnswerHead):
            _replace_output_layer(lm, head.whole)
        if not self.decoder_start:
            output_layer(lm).register_forward_pre_hook(lambda _, args: (args[0][:, -1:],))
        logits = []
        for ids, mask in zip(prompts.kwargs["input_ids"], prompts.kwargs["attention_mask"], strict=True):
            is_real = mask != 0
            with torch.no_grad():
                logits.append(self._run(lm, ids[None, is_real], mask[None, is_real])[0, -1])
        return torch.stack(logits).float().softmax(dim=1)

    def _run(self, lm: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        arguments = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.decoder_start:
            columns = [torch.full_like(input_ids[:, :1], token) for token in self.decoder_start]
            arguments["decoder_input_ids"] = torch.cat(columns, dim=1)
        return lm(**arguments, use_cache=False, return_dict=True).logits


class _AnswerHead(nn.Module):
    """The rows of the output layer `whole` that belong to `tokens`, computed in float32.

    It replaces that layer inside the model, so any scaling that the model applies to its logits still applies.
    """

    def __init__(self, whole: nn.Linear, tokens: list[int]) -> None:
        super().__init__()
        self.whole = whole
        self.tokens = tokens

    @property
    def weight(self) -> Tensor:
        """The whole layer's weight. Some models read the precision of their output layer from this attribute."""
        return self.whole.weight

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.whole.bias is None else self.whole.bias[self.tokens].float()
        with full_precision(hidden):
            return functional.linear(hidden.float(), self.weight[self.tokens].float(), bias)


def as_recorded(model: nn.Module, provenance: Provenance) -> nn.Module:
    """Return the classifier that `provenance` records: the model itself, or else its verbalizer or its scorer."""
    record = provenance.prompt
    if record is None:
        return model
    if provenance.task == "responses":
        return model if isinstance(model, ResponseScorer) else ResponseScorer(model, record["decoder_start"], "shared")
    if not isinstance(model, Verbalizer):
        return Verbalizer(model, record["answer_tokens"], record["decoder_start"], "shared")
    if model.tokens != record["answer_tokens"]:
        raise ValueError("The model has other answers than the ones that were calibrated. Give the same answers.")
    return model


def _replace_output_layer(lm: nn.Module, new: nn.Module) -> None:
    old = output_layer(lm)
    name = next(name for name, module in lm.named_modules() if module is old)
    lm.set_submodule(name, new)
