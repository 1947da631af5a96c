"""Keep padding from misleading a decoder's classification head, and say how far rounding may move a model's results."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from skprobe.common.modules import modules_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NO_TOKEN = -1  # This is the padding id of a model whose config has none.


def find_last_token_by_mask(module: nn.Module) -> None:
    """Make a decoder's classification head find each text's last token by the attention mask.

    In transformers, such a head takes the last token whose id is not the padding id of the model's config. But a
    tokenizer may pad with another id, a text may end in the token that is used for padding, and many configs have no
    padding id. So a hook writes the config's id wherever the mask marks padding.

    This changes `module`, which must be part of a working copy. It applies to such a classifier, and to a PEFT wrapper
    around one, which calls the classifier without running its hooks. Any other module is left as it is.
    """
    has_head = isinstance(getattr(module, "score", None), nn.Module)
    if not has_head or not hasattr(module, "get_input_embeddings") or "_marks_padding" in vars(module):
        return
    model = cast("PreTrainedModel", module)
    if getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        model.config = copy.deepcopy(model.config)
        model.config.get_text_config().pad_token_id = _NO_TOKEN
    model.register_forward_pre_hook(_mark_padding, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(_any_token_for_padding)
    vars(module)["_marks_padding"] = True  # A copy of this copy has the hooks already.


def _mark_padding(
    model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
    """Return the model's arguments, with the config's padding id at every position that the mask leaves out."""
    mask = kwargs.get("attention_mask")
    ids = args[0] if args else kwargs.get("input_ids")
    if mask is None or ids is None or mask.dim() != 2:
        return None
    config = cast("PreTrainedModel", model).config.get_text_config()
    marked = ids.masked_fill(mask == 0, config.pad_token_id)
    if args:
        return (marked, *args[1:]), kwargs
    return args, {**kwargs, "input_ids": marked}


def _any_token_for_padding(embedding: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Replace `_NO_TOKEN`, which has no embedding, by token 0. The mask hides those positions anyway."""
    return (args[0].clamp(min=0), *args[1:])


def rounding_of(model: nn.Module) -> float:
    """Return how far rounding alone may move a result of this model, as a fraction of the result's size."""
    is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    is_quantized = any(hasattr(module, "_packed_params") for module in modules_of(model))
    if is_half or is_quantized:
        return 0.1
    return 2e-3  # A GPU may multiply float32 numbers in fewer bits.
