"""Tokenize texts as the user's object does, where that is a pipeline or a model of sentence-transformers.

Such an object has many ways to change its tokens: parameters, prompts, chat templates, or a subclass's own code. None
of them is read here. The object tokenizes a few samples, and its tokens show its length limit and whether it does more
than its tokenizer would.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from skprobe.preprocessing import JSON
from skprobe.preprocessing.texts import TextPreprocessor

TextRow = str | tuple[str, str]
Tokens = dict[str, list[int]]  # One row's `input_ids`, and its `token_type_ids` if it has them, without padding.
# A function that returns the object's arguments for one row, cut to a given limit, or else to the object's own.
TokenizeRow = Callable[[TextRow, int | None], Mapping[str, Any]]

_LONGEST_SAMPLE = 2**14  # A sample of this many words is tokenized in a few hundredths of a second.
_SAMPLE = " Émile's 2 CAFÉS aren't  bad! <br/>\n@user #tag https://example.com/a_b \N{SLIGHTLY SMILING FACE} "
_SAMPLED_TOKENS = 32


@dataclass
class ObjectTokenizer(TextPreprocessor):
    """Lets the user's object tokenize each row, and pads the rows as `plain` does. Make it with `as_object_does`."""

    tokenize_row: TokenizeRow
    own_limit: int | None  # The object cuts texts to this many tokens.
    plain: TextPreprocessor  # The object's tokenizer alone, with the limit that is to be used.
    record: JSON = field(init=False)

    def __post_init__(self) -> None:
        assert self.plain.record is not None
        self.tokenizer = self.plain.tokenizer
        self.max_length = self.plain.max_length
        self.max_positions = self.plain.max_positions
        self._argument_names = list(self.plain.tokenize([_SAMPLE]))
        sample_tokens = [self._tokens(row) for row in samples_of(self.plain)]
        digest = xxhash.xxh3_64_hexdigest(json.dumps(sample_tokens, sort_keys=True).encode())
        self.record = self.plain.record | {"own_tokens": digest}

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        if pairs is not None and not self.plain.takes_pairs:
            return self.plain.tokenize(texts, pairs)  # This raises the error that says why.
        rows: list[TextRow] = list(texts if pairs is None else zip(texts, pairs, strict=True))
        tokens = [self._tokens(row) for row in rows]
        batch = self.tokenizer.pad(tokens, return_attention_mask=True, return_tensors="pt")
        return {name: batch[name] for name in self._argument_names if name in batch}

    def limited_to(self, max_length: int | None) -> Self:
        return replace(self, plain=self.plain.limited_to(max_length))

    def agrees_with_plain(self) -> bool:
        """Tell whether the object gives the samples the very tokens that its tokenizer alone gives them."""
        return all(self._tokens(row) == self._plain_tokens(row) for row in samples_of(self.plain))

    def _tokens(self, row: TextRow) -> Tokens:
        try:
            tokens = _unpadded(self.tokenize_row(row, None))
            if self._needs_our_limit(len(tokens["input_ids"])):
                tokens = _unpadded(self.tokenize_row(row, self.max_length))
        except Exception:  # The object cannot take this row, as when it may cut only the shorter text of a pair.
            return self._plain_tokens(row)
        return {name: values[: self.max_length] for name, values in tokens.items() if name in self._argument_names}

    def _needs_our_limit(self, n_tokens: int) -> bool:
        """Tell whether our limit would leave a row another length than the `n_tokens` that the object left it."""
        if self.max_length is None or self.max_length == self.own_limit:
            return False
        return n_tokens > self.max_length or n_tokens == self.own_limit

    def _plain_tokens(self, row: TextRow) -> Tokens:
        return _unpadded(self.plain.prepare([row]).kwargs)


def measure_limit(tokenize_row: TokenizeRow, most: int | None) -> int | None:
    """Return the number of tokens to which the object cuts a long text, or None if it leaves more than `most`."""
    n_words = min(most or _LONGEST_SAMPLE, _LONGEST_SAMPLE) + 1
    long_text = "a " * n_words
    for row in (long_text, ("a", long_text)):
        try:
            n_tokens = len(_unpadded(tokenize_row(row, None))["input_ids"])
            if n_tokens >= n_words:
                return None
            # A short result shows a limit only if a longer text gives no more, since words may merge into one token.
            longer_row = row * 2 if isinstance(row, str) else ("a", long_text * 2)
            is_cut = len(_unpadded(tokenize_row(longer_row, None))["input_ids"]) == n_tokens
        except Exception:  # The object may cut only the second text of a pair.
            continue
        return n_tokens if is_cut else None
    return None


def as_object_does(plain: TextPreprocessor, tokenize_row: TokenizeRow, own_limit: int | None) -> TextPreprocessor:
    """Return a preprocessor that gives the object's tokens. It is `plain`, which is quicker, wherever that does so."""
    if own_limit is not None:
        plain = plain.limited_to(own_limit)
    try:
        by_object = ObjectTokenizer(tokenize_row, own_limit, plain)
        return plain if by_object.agrees_with_plain() else by_object
    except Exception:  # An odd tokenizer may fail on the samples. The logits of real rows are still compared.
        return plain


def samples_of(plain: TextPreprocessor) -> list[TextRow]:
    """Return texts, and pairs if they are taken, that are short, odd, in the tokenizer's own words, and too long."""
    step = max(1, len(plain.tokenizer) // _SAMPLED_TOKENS)
    token_ids = list(range(0, len(plain.tokenizer), step))
    known_words = plain.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    long_text = known_words + " a" * min(plain.max_length or 0, _LONGEST_SAMPLE)
    special_tokens = " ".join(["a", *sorted(plain.tokenizer.all_special_tokens)[:2]])
    samples: list[TextRow] = [_SAMPLE, known_words, known_words.upper(), special_tokens, long_text]
    if plain.takes_pairs:
        samples += [(_SAMPLE, known_words), ("a", long_text), (long_text, "a")]
        # Each text of this pair fits alone, so its tokens show which of the two is cut.
        most_of_limit = "a " * (min(plain.max_length or 0, _LONGEST_SAMPLE) * 2 // 3)
        samples.append((most_of_limit + "b", most_of_limit + "c"))
    return samples


def _unpadded(arguments: Mapping[str, Any]) -> Tokens:
    """Return the tokens in the model's arguments for a batch of one row."""
    is_real = torch.ones_like(arguments["input_ids"][0], dtype=torch.bool)
    if "attention_mask" in arguments:
        is_real = arguments["attention_mask"][0] != 0
    names = [name for name in ("input_ids", "token_type_ids") if name in arguments]
    return {name: arguments[name][0][is_real].tolist() for name in names}
