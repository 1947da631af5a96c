"""Tokenize texts so that a row's result does not depend on its batch, and describe how as JSON."""

import copy
import inspect
import json
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import nn

_NO_LIMIT = 10**9  # A tokenizer that knows no limit states an enormous one.
_SAMPLE = "Émile's 2 CAFÉS aren't  bad!"  # Its tokens show how case, accents and spaces are treated.


@dataclass(frozen=True)
class Tokenize:
    """A tokenizer of transformers."""

    tokenizer: Any
    max_length: int | None
    arguments: tuple[str, ...] | None  # Those that the model takes, if it names them.

    @classmethod
    def suiting(cls, tokenizer: Any, model: nn.Module) -> "Tokenize":
        tokenizer = copy.deepcopy(tokenizer)
        config = getattr(model, "config", None)
        tokenizer.padding_side = _padding_side(config)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = _spare_token(tokenizer, config)
        arguments = tuple(inspect.signature(model.forward).parameters)
        return cls(tokenizer, _token_limit(tokenizer, model), arguments if "input_ids" in arguments else None)

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        batch = self.tokenizer(
            texts,
            pairs,
            padding=True,
            truncation=self.max_length is not None,
            max_length=self.max_length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {key: value for key, value in batch.items() if self.arguments is None or key in self.arguments}

    def describe(self) -> dict[str, Any]:
        behaviour = [sorted(self.tokenizer.get_vocab().items()), self([_SAMPLE])["input_ids"].tolist()]
        return {
            "kind": "tokenizer",
            "vocabulary": xxhash.xxh3_64_hexdigest(json.dumps(behaviour).encode()),
            "max_length": self.max_length,
            "truncation_side": self.tokenizer.truncation_side,
            **({"padding_side": "left"} if self.tokenizer.padding_side == "left" else {}),
        }


def _padding_side(config: Any) -> str:
    """On the left, padding shifts the real tokens' positions. XLNet's are relative, and it classifies the last."""
    return "left" if getattr(config, "model_type", None) == "xlnet" and config.summary_type != "first" else "right"


def _spare_token(tokenizer: Any, config: Any) -> str:
    known = getattr(config, "pad_token_id", None)
    in_vocabulary = known is not None and 0 <= known < len(tokenizer)
    token = tokenizer.convert_ids_to_tokens(known) if in_vocabulary else tokenizer.eos_token or tokenizer.unk_token
    if token is None:
        raise ValueError("The tokenizer has no token to pad with. Set its pad_token.")
    return str(token)


def _token_limit(tokenizer: Any, model: nn.Module) -> int | None:
    limits = [tokenizer.model_max_length, getattr(getattr(model, "config", None), "max_position_embeddings", None)]
    for name, table in model.named_modules():
        # RoBERTa and its kin count positions from after the padding id.
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return min((int(limit) for limit in limits if limit is not None and 0 < limit < _NO_LIMIT), default=None)
