"""Tokenize texts, in such a way that a row's result does not depend on the other rows of its batch."""

import copy
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
import xxhash
from torch import Tensor, nn

from skprobe.messages import advice, option
from skprobe.preprocessing import JSON, Arguments, Preprocessor

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_NO_LIMIT = 10**9  # A tokenizer that knows no length limit states an enormous one.
_SAMPLE = "Émile's 2 CAFÉS aren't  bad!"  # Its tokens show how case, accents and spaces are treated.


class TextPreprocessor(Preprocessor):
    """The base of all preprocessors of texts. A subclass defines `tokenize` and sets `record`.

    `tokenizer` is the tokenizer of transformers that does the work, or None if something else does it.
    """

    tokenizer: Any
    max_length: int | None  # Longer texts are cut to this many tokens. It is None if no limit is known.
    max_positions: int | None = None  # The model cannot take more tokens than this.
    takes_pairs = True

    @abstractmethod
    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        """Return the model's keyword arguments for a batch. If rows have two texts, `pairs` holds the second ones."""

    def prepare(self, rows: Sequence[Any]) -> Arguments:
        """Return the model's arguments for rows that are all texts, or all tuples of two texts."""
        if not isinstance(rows[0], tuple):
            return Arguments((), self.tokenize(list(rows)))
        texts = [text for text, _ in rows]
        pairs = [pair for _, pair in rows]
        return Arguments((), self.tokenize(texts, pairs))

    def limited_to(self, max_length: int | None) -> Self:
        """Return a copy that cuts texts to `max_length` tokens, or that cuts none if that is None."""
        raise ValueError(
            f"{option('max_length')} needs a tokenizer of transformers. Give one, or drop that option and cut the "
            "texts in your own function."
        )


def require_text_preprocessor(preprocessor: Preprocessor | None) -> TextPreprocessor:
    """Return a model's preprocessor, for data that is texts. Refuse a model that takes no texts."""
    if isinstance(preprocessor, TextPreprocessor):
        return preprocessor
    remedy = advice(shell="return its tokenizer beside it from a FILE.py:FACTORY", python=f"pass {option('tokenizer')}")
    raise ValueError(
        f"The data is texts, but the model has no tokenizer of its own. Name a text model (hf:NAME), {remedy}, or "
        "give a Dataset that makes the model's inputs."
    )


@dataclass
class TransformersTokenizer(TextPreprocessor):
    """A tokenizer of transformers, set up for one model. Make it with `for_model`."""

    tokenizer: "PreTrainedTokenizerBase"
    max_length: int | None
    arguments: tuple[str, ...] | None  # The names of the model's arguments, or None to pass all that it makes.
    max_positions: int | None = None
    record: JSON = field(init=False)

    def __post_init__(self) -> None:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        sample_tokens = self.tokenize([_SAMPLE])["input_ids"].tolist()
        self.record = {
            "kind": "tokenizer",
            "vocabulary": xxhash.xxh3_64_hexdigest(json.dumps([vocabulary, sample_tokens]).encode()),
            "max_length": self.max_length,
            "truncation_side": self.tokenizer.truncation_side,
        }
        if self.tokenizer.padding_side == "left":
            self.record["padding_side"] = "left"

    @classmethod
    def for_model(cls, tokenizer: "PreTrainedTokenizerBase", model: nn.Module, padding_side: str | None = None) -> Self:
        """Set up a copy of `tokenizer` with the padding, the length limit and the arguments that `model` needs."""
        tokenizer = copy.deepcopy(tokenizer)
        config = getattr(model, "config", None)
        tokenizer.padding_side = padding_side or _padding_side(config)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = _token_to_pad_with(tokenizer, config)
        arguments = tuple(inspect.signature(model.forward).parameters)
        max_positions = _position_limit(model)
        max_length = _smallest_limit([tokenizer.model_max_length, max_positions])
        return cls(tokenizer, max_length, arguments if "input_ids" in arguments else None, max_positions)

    def limited_to(self, max_length: int | None) -> Self:
        return replace(self, max_length=max_length)

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        batch = self.tokenizer(
            texts,
            pairs,
            padding=True,
            truncation=self.max_length is not None,
            max_length=self.max_length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {name: value for name, value in batch.items() if self.arguments is None or name in self.arguments}


@dataclass
class FunctionTokenizer(TextPreprocessor):
    """The user's own function of a list of texts, or of two lists if the rows are pairs.

    The function returns a mapping of the model's keyword arguments, or else the value of `first_argument`.
    """

    own: Callable[..., Any]
    record: JSON | None = None
    first_argument: str = "input"
    tokenizer = None
    max_length = None

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        batch = self.own(texts) if pairs is None else self.own(texts, pairs)
        if not isinstance(batch, Mapping):
            batch = {self.first_argument: batch}
        return {name: torch.as_tensor(value) for name, value in batch.items()}


@dataclass
class MissingTokenizer(TextPreprocessor):
    """Stands for a tokenizer that could not be loaded. It raises `message` if it is given texts."""

    message: str
    record = None
    tokenizer = None
    max_length = None

    def limited_to(self, max_length: int | None) -> Self:
        return self

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> NoReturn:
        raise ValueError(self.message)


def _padding_side(config: "PretrainedConfig | None") -> str:
    """Return "right" for nearly all models, because padding on the left shifts the positions of the real tokens.

    XLNet's positions are relative, and it classifies the last token, which therefore must not be padding.
    """
    if config is not None and getattr(config, "model_type", None) == "xlnet" and config.summary_type != "first":
        return "left"
    return "right"


def _token_to_pad_with(tokenizer: "PreTrainedTokenizerBase", config: "PretrainedConfig | None") -> str:
    """Return the config's padding token, or else a special token, for a tokenizer that has no padding token."""
    token_id = getattr(config, "pad_token_id", None)
    if token_id is not None and 0 <= token_id < len(tokenizer):
        token = tokenizer.convert_ids_to_tokens(token_id)
    else:
        token = tokenizer.eos_token or tokenizer.unk_token
    if token is None:
        raise ValueError("The tokenizer has no token to pad with. Set its pad_token.")
    return str(token)


def _position_limit(model: nn.Module) -> int | None:
    """Return the most tokens that the model has positions for, or None if it states no limit."""
    config = getattr(model, "config", None)
    # A model that also takes images or sound keeps the settings of its language model in a config of their own.
    configs = [config, getattr(config, "text_config", None)]
    limits = [getattr(part, "max_position_embeddings", None) for part in configs]
    for name, table in model.named_modules():
        # RoBERTa and related models count positions from after the padding id.
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return _smallest_limit(limits)


def _smallest_limit(limits: Sequence[int | None]) -> int | None:
    return min((int(limit) for limit in limits if limit is not None and 0 < limit < _NO_LIMIT), default=None)
