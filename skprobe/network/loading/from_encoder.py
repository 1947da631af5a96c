"""A sentence-transformers encoder with a head: a torch module, or scikit-learn's LogisticRegression."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.utils.validation import check_is_fitted
from torch import nn

from skprobe.common.extras import is_instance
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.texts import Tokenize


class EncoderClassifier(nn.Module):
    """The head on what `encoder.encode` gives."""

    def __init__(self, encoder: Any, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        embedding = self.encoder(features)["sentence_embedding"]
        return self.head(embedding[:, : self.encoder.truncate_dim])


@dataclass(frozen=True)
class _Prefixed:
    """Puts the encoder's default prompt before each text, as `encode` does."""

    prefix: str
    tokenize: Tokenize

    @property
    def tokenizer(self) -> Any:
        return self.tokenize.tokenizer

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        if pairs is not None:
            raise ValueError("A sentence encoder takes one text a row, not pairs. Choose one with text_column=.")
        return self.tokenize([self.prefix + text for text in texts], None)


def is_encoder(model: Any) -> bool:
    return is_instance(model, "sentence_transformers", "SentenceTransformer")


def from_encoder(encoder: Any, head: Any) -> LoadedModel:
    names = None
    if isinstance(head, LogisticRegression | LogisticRegressionCV):
        names = _class_names(head)
        head = _as_linear(head).to(encoder.device, next(encoder.parameters()).dtype)
    if not isinstance(head, nn.Module):
        raise TypeError(f"The head must be a torch module or a LogisticRegression, not {type(head).__name__}.")
    if not hasattr(encoder.tokenizer, "pad_token"):
        raise ValueError("The encoder has no transformer, and so no layers to probe. Use one that has.")
    prefix = encoder.prompts.get(encoder.default_prompt_name) or ""
    if prefix and not all(getattr(module, "include_prompt", True) for module in encoder):
        raise ValueError(
            "The encoder leaves its default prompt out of its pooling, which is not supported. Set its "
            "default_prompt_name to None, and fit the head on those embeddings."
        )
    module = EncoderClassifier(encoder, head)
    tokenizer = copy.deepcopy(encoder.tokenizer)
    tokenizer.model_max_length = encoder.max_seq_length or tokenizer.model_max_length
    tokenize = Tokenize.suiting(tokenizer, module)
    preprocessing = tokenize.describe() | {"prefix": prefix or None}
    return LoadedModel(module, class_names=names, tokenize=_Prefixed(prefix, tokenize), preprocessing=preprocessing)


def _class_names(head: Any) -> list[str] | None:
    check_is_fitted(head)
    labels = head.classes_.tolist()
    return None if labels == list(range(len(labels))) else [str(label) for label in labels]


def _as_linear(head: Any) -> nn.Linear:
    """With two classes it has one row of weights, which is the one logit that skprobe also takes."""
    n_logits, width = head.coef_.shape
    linear = nn.utils.skip_init(nn.Linear, width, n_logits)
    bias = np.broadcast_to(head.intercept_, n_logits)
    linear.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(bias)})
    return linear
