"""Make one classifier of a sentence-transformers encoder and its head: a torch module, or a LogisticRegression."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from skprobe.common.extras import is_instance
from skprobe.messages import option
from skprobe.network.loading.loaded import LoadedModel
from skprobe.preprocessing.texts import TextPreprocessor, TransformersTokenizer

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


class EncoderClassifier(nn.Module):
    """A module that applies `head` to the embeddings that `encoder.encode` gives by default."""

    def __init__(self, encoder: SentenceTransformer, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        embedding = self.encoder(features)["sentence_embedding"]
        return self.head(embedding[:, : self.encoder.truncate_dim])


class _Prefixed(TextPreprocessor):
    """A tokenizer that first puts the encoder's default prompt before each text, as `encode` does."""

    def __init__(self, prefix: str, inner: TransformersTokenizer) -> None:
        self.prefix = prefix
        self.inner = inner
        self.tokenizer = inner.tokenizer
        self.record = inner.record | {"prefix": prefix or None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tokenize" in state:  # Version 0.2 kept the inner tokenizer under the name that the method has.
            inner = state["tokenize"]
            state = {"prefix": state["prefix"], "inner": inner, "tokenizer": inner.tokenizer, "record": None}
        vars(self).update(state)

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        if pairs is not None:
            raise ValueError(
                f"A sentence encoder takes one text a row, not pairs. Choose one with {option('text_column')}."
            )
        return self.inner.tokenize([self.prefix + text for text in texts])


def is_encoder(model: object) -> bool:
    """Tell whether this is a SentenceTransformer, without importing that library."""
    return is_instance(model, "sentence_transformers", "SentenceTransformer")


def from_encoder(encoder: SentenceTransformer, head: object) -> LoadedModel:
    """Return the classifier that applies `head` to the encoder's embeddings. Neither of them is changed."""
    class_names = None
    if isinstance(head, LogisticRegression | LogisticRegressionCV):
        class_names = _class_names(head)
        head = _as_linear(head).to(encoder.device, next(encoder.parameters()).dtype)
    if not isinstance(head, nn.Module):
        raise TypeError(f"The head must be a torch module or a LogisticRegression, not {type(head).__name__}.")
    if not hasattr(encoder.tokenizer, "pad_token"):
        raise ValueError("The encoder has no transformer, and so no layers to probe. Use an encoder that has one.")
    prefix = encoder.prompts.get(encoder.default_prompt_name or "") or ""
    if prefix and not all(getattr(module, "include_prompt", True) for module in encoder):
        raise ValueError(
            "The encoder leaves its default prompt out of its pooling, which is not supported. Set its "
            "default_prompt_name to None, and fit the head on those embeddings."
        )
    classifier = EncoderClassifier(encoder, head)
    tokenizer = copy.deepcopy(encoder.tokenizer)
    tokenizer.model_max_length = encoder.max_seq_length or tokenizer.model_max_length
    preprocessor = _Prefixed(prefix, TransformersTokenizer.for_model(tokenizer, classifier))
    return LoadedModel(classifier, class_names=class_names, preprocessor=preprocessor)


def _class_names(head: LogisticRegression) -> list[str] | None:
    """Return the regression's classes as texts, or None if they are just the numbers of its columns."""
    check_is_fitted(head)
    labels = head.classes_.tolist()
    if labels == list(range(len(labels))):
        return None
    return [str(label) for label in labels]


def _as_linear(head: LogisticRegression) -> nn.Linear:
    """Return a layer that gives the regression's logits. For two classes it gives one logit."""
    n_logits, n_features = head.coef_.shape
    linear = nn.utils.skip_init(nn.Linear, n_features, n_logits)
    bias = np.broadcast_to(head.intercept_, n_logits)
    linear.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(bias)})
    return linear
