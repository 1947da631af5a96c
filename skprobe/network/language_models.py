"""What is needed of a language model, whether it answers a prompt with one word or with a response."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from skprobe.network.padding import rounding_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_language_model(model: nn.Module) -> None:
    """Refuse a model that is not a transformers model with a head that predicts the next token."""
    can_generate = getattr(model, "can_generate", None)
    if can_generate is None or not can_generate() or output_layer(model) is None:
        raise ValueError(
            f"A prompt needs a causal or encoder-decoder language model of transformers, and {type(model).__name__} "
            "is not one. Give the model with its language-modelling head, or drop the prompt."
        )


def predictions_differ(lm: nn.Module, logits: Tensor, other_logits: Tensor) -> bool:
    """Tell whether two of a language model's predictions of next tokens differ by more than its rounding can."""
    first, second = (each.float().log_softmax(dim=-1).nan_to_num(neginf=0) for each in (logits, other_logits))
    tolerance = rounding_of(lm) * first.abs().max()
    return bool((first - second).abs().max() > tolerance)


def output_layer(lm: nn.Module) -> nn.Module:
    """Return the layer that turns a language model's final hidden states into a logit for each token."""
    return cast("PreTrainedModel", lm).get_output_embeddings()
