"""Load the models of sentence-transformers: a CrossEncoder, or a sentence encoder with its head.

The head is a torch module or a LogisticRegression.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from skprobe.common.extras import is_instance
from skprobe.messages import option
from skprobe.network.copies import working_copy
from skprobe.network.inputs import main_tensor
from skprobe.network.loading.hub import quietly
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.original import Original, private_copy
from skprobe.network.loading.preprocessors import from_tokenizer_option
from skprobe.preprocessing.object_tokenizer import TextRow, as_object_does, measure_limit
from skprobe.preprocessing.texts import TextPreprocessor, TransformersTokenizer

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer


class EncoderClassifier(nn.Module):
    """A module that applies `head` to the embeddings that `encoder.encode` gives by default."""

    def __init__(self, encoder: SentenceTransformer, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        embedding = self.encoder(_features(input_ids, attention_mask, token_type_ids))["sentence_embedding"]
        return self.head(embedding[:, : self.encoder.truncate_dim])


class CrossEncoderClassifier(nn.Module):
    """A module that gives the scores of a cross-encoder that has more modules after its transformer."""

    def __init__(self, encoder: CrossEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.reads_last_token = getattr(encoder[0], "transformer_task", None) in ("text-generation", "any-to-any")

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        features = _features(input_ids, attention_mask, token_type_ids)
        if self.reads_last_token:
            features["logits_to_keep"] = 1
        return self.encoder(features)["scores"]


def _features(input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None) -> dict[str, Any]:
    features = {"input_ids": input_ids, "attention_mask": attention_mask}
    if token_type_ids is not None:
        features["token_type_ids"] = token_type_ids
    return features


class _Prefixed(TextPreprocessor):
    """A tokenizer that first puts the encoder's default prompt before each text, as `encode` does."""

    takes_pairs = False

    def __init__(self, prefix: str, inner: TransformersTokenizer) -> None:
        self.prefix = prefix
        self.inner = inner
        self.tokenizer = inner.tokenizer
        self.max_length = inner.max_length
        self.max_positions = inner.max_positions
        self.record = inner.record | {"prefix": prefix or None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tokenize" in state:  # Version 0.2 kept the inner tokenizer under the name that the method has.
            inner = state["tokenize"]
            state = {"prefix": state["prefix"], "inner": inner, "tokenizer": inner.tokenizer, "record": None}
        vars(self).update({"max_length": state["inner"].max_length} | state)

    def limited_to(self, max_length: int | None) -> Self:
        return type(self)(self.prefix, self.inner.limited_to(max_length))

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        if pairs is not None:
            raise ValueError(
                f"A sentence encoder takes one text a row, not pairs. Choose one with {option('text_column')}."
            )
        return self.inner.tokenize([self.prefix + text for text in texts])


def is_encoder(model: object) -> bool:
    """Tell whether this is a SentenceTransformer, without importing that library."""
    return is_instance(model, "sentence_transformers", "SentenceTransformer")


def is_cross_encoder(model: object) -> bool:
    """Tell whether this is a CrossEncoder, without importing that library."""
    return is_instance(model, "sentence_transformers", "CrossEncoder")


def from_cross_encoder(encoder: CrossEncoder, inner: LoadedModel) -> LoadedModel:
    """Return the classifier of pairs that a cross-encoder is. `inner` describes the transformers model inside it."""
    tokenizer = encoder.tokenizer
    if isinstance(encoder, nn.Sequential) and len(encoder) > 1:
        classifier = CrossEncoderClassifier(encoder)
        loaded = LoadedModel(classifier)
        plain = TransformersTokenizer.for_model(tokenizer, classifier, "left" if classifier.reads_last_token else None)
    else:
        loaded = inner
        plain = cast(TransformersTokenizer, from_tokenizer_option(tokenizer, inner.module))
    duplicate = private_copy(encoder)
    preprocessor = _as_encoder_does(plain, duplicate)
    has_sigmoid = isinstance(getattr(encoder, "activation_fn", None), nn.Sigmoid)
    original = Original(
        "the cross-encoder",
        partial(_cross_encoder_scores, duplicate),
        preprocessor,
        needs_pairs=True,
        is_multi_label=has_sigmoid and encoder.num_labels > 1,
    )
    task = "multilabel" if original.is_multi_label else loaded.task
    return dataclasses.replace(loaded, preprocessor=preprocessor, original=original, task=task)


def from_encoder(encoder: SentenceTransformer, head: object) -> LoadedModel:
    """Return the classifier that applies `head` to the encoder's embeddings. Neither of them is changed."""
    class_names = None
    own_head = head
    if isinstance(head, LogisticRegression | LogisticRegressionCV):
        class_names = _class_names(head)
        head = _as_linear(head).to(encoder.device, next(encoder.parameters()).dtype)
    if not isinstance(head, nn.Module):
        raise TypeError(f"The head must be a torch module or a LogisticRegression, not {type(head).__name__}.")
    if not hasattr(encoder.tokenizer, "pad_token"):
        raise ValueError("The encoder has no transformer, and so no layers to probe. Use an encoder that has one.")
    prefix = _default_prompt(encoder)
    if prefix and not all(getattr(module, "include_prompt", True) for module in encoder):
        raise ValueError(
            "The encoder leaves its default prompt out of its pooling, which is not supported. Set its "
            "default_prompt_name to None, and fit the head on those embeddings."
        )
    classifier = EncoderClassifier(encoder, head)
    tokenizer = copy.deepcopy(encoder.tokenizer)
    tokenizer.model_max_length = encoder.max_seq_length or tokenizer.model_max_length
    duplicate = private_copy(encoder)
    preprocessor = _as_encoder_does(
        _Prefixed(prefix, TransformersTokenizer.for_model(tokenizer, classifier)), duplicate
    )
    original = Original("the encoder with its head", partial(_head_scores, duplicate, own_head), preprocessor)
    return LoadedModel(classifier, class_names=class_names, preprocessor=preprocessor, original=original)


def _default_prompt(encoder: Any) -> str:
    return getattr(encoder, "prompts", {}).get(getattr(encoder, "default_prompt_name", None)) or ""


def _as_encoder_does(plain: TextPreprocessor, encoder: Any) -> TextPreprocessor:
    """Return a preprocessor that gives the encoder's own tokens."""
    if not hasattr(encoder, "preprocess"):  # Older versions of the library do little more than call the tokenizer.
        return plain.limited_to(getattr(encoder, "max_length", None) or plain.max_length)
    tokenize_row = partial(_tokenize_row, encoder)
    return as_object_does(plain, tokenize_row, measure_limit(tokenize_row, plain.max_positions))


def _tokenize_row(encoder: Any, row: TextRow, max_length: int | None) -> Mapping[str, Any]:
    options = {}
    if max_length is not None:
        options["processing_kwargs"] = {"text": {"max_length": max_length}}
    with quietly():  # A tokenizer logs a warning if a text is longer than its model takes.
        return encoder.preprocess([row], prompt=_default_prompt(encoder) or None, **options)


def _cross_encoder_scores(encoder: CrossEncoder, pair: tuple[str, str]) -> Tensor:
    return encoder.predict([pair], convert_to_tensor=True, show_progress_bar=False)


def _head_scores(encoder: SentenceTransformer, head: Any, text: str) -> Tensor:
    embedding = encoder.encode([text], convert_to_tensor=True, show_progress_bar=False).clone()
    if not isinstance(head, nn.Module):
        return torch.as_tensor(head.decision_function(embedding.cpu().double().numpy()))
    scores = main_tensor(working_copy(head).to(embedding.device)(embedding))
    assert scores is not None
    return scores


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
