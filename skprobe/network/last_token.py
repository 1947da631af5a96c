"""Make a decoder's classification head find each text's last token by the attention mask.

Such a head takes the last token whose id is not the padding id in the model's config. A tokenizer may pad with
another id, a text may end in the one that it pads with, and many configs have none.
"""

import copy
from typing import Any

import torch
from torch import nn

_NO_TOKEN = -1


def find_last_token_by_mask(model: Any) -> None:
    """Changes a working copy, if it is such a classifier, or a PEFT wrapper, which calls one without its hooks."""
    if not (hasattr(model, "get_input_embeddings") and isinstance(getattr(model, "score", None), nn.Module)):
        return
    if _mark_padding in model._forward_pre_hooks.values():
        return
    if getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        model.config = copy.deepcopy(model.config)
        model.config.get_text_config().pad_token_id = _NO_TOKEN
    model.register_forward_pre_hook(_mark_padding, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(_any_token_for_padding)


def _mark_padding(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mask = kwargs.get("attention_mask")
    ids = args[0] if args else kwargs.get("input_ids")
    if mask is None or ids is None or mask.dim() != 2:
        return None
    marked = ids.masked_fill(mask == 0, model.config.get_text_config().pad_token_id)
    return ((marked, *args[1:]), kwargs) if args else (args, {**kwargs, "input_ids": marked})


def _any_token_for_padding(embedding: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return (args[0].clamp(min=0), *args[1:])
