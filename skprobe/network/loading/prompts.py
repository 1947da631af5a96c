"""Make a classifier of a language model, from a prompt and the words that may follow it."""

import dataclasses
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from skprobe.messages import listing
from skprobe.network.answering import Answering, check_language_model
from skprobe.network.loading.answers import first_tokens, following, opening
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.templates import Template
from skprobe.network.loading.texts import Tokenize


@dataclass(frozen=True)
class Prompter:
    """Turns rows into finished prompts, and those into the model's arguments."""

    tokenizer: Any
    template: Template
    start: list[int]  # The special tokens that come before the text,
    end: list[int]  # and after it.
    max_length: int | None

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        fields = self.template.fields
        if len(fields) > 1 or pairs is not None:
            raise ValueError(
                f"The prompt has the fields {listing(fields)}, and the data is {'pairs' if pairs else 'plain texts'}. "
                "Give a table with a column for each field."
            )
        return self.batch([{fields[0]: text} for text in texts])

    def batch(self, rows: Sequence[Mapping[str, str]]) -> dict[str, torch.Tensor]:
        ids = [torch.tensor(self._fitted(row), dtype=torch.int64) for row in rows]
        return {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=self.tokenizer.pad_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        }

    def _fitted(self, row: Mapping[str, str]) -> list[int]:
        """If the prompt is too long, its longest fields lose their ends."""
        values = {name: self._as_text(value) for name, value in row.items()}
        longest = max(map(len, values.values()))
        ids = self._ids(values, longest)
        if not ids:
            raise ValueError("A row's prompt is empty. Fill or remove that row, or put some words around the field.")
        if self.max_length is None or len(ids) <= self.max_length:
            return ids
        too_many = bisect_right(range(longest), self.max_length, key=lambda size: len(self._ids(values, size)))
        if too_many <= 1:
            raise ValueError(f"The prompt alone fills the model's limit of {self.max_length:,} tokens. Shorten it.")
        return self._ids(values, too_many - 1)

    def _ids(self, values: Mapping[str, str], most_characters: int) -> list[int]:
        text = self.template.fill({name: value[:most_characters] for name, value in values.items()})
        return [*self.start, *self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], *self.end]

    def _as_text(self, value: str) -> str:
        """A space after its first character keeps a special token in the data from acting as one."""
        return self._special_start.sub(r"\g<0> ", value)

    @cached_property
    def _special_start(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        special = {*added, *self.tokenizer.all_special_tokens}
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, special))})).")


def prompted(loaded: LoadedModel, prompt: str, answers: Mapping[str, str], chat: bool) -> LoadedModel:
    """`answers` gives each class's word."""
    check_language_model(loaded.module)
    plain = _tokenize_of(loaded)
    tokenizer = plain.tokenizer
    template = Template.parse(prompt).in_chat(tokenizer) if chat else Template.parse(prompt)
    start, end = _special_tokens(tokenizer)
    words = list(answers.values())
    decoder_start = _decoder_start(loaded.module, start)
    spellings: list[list[int] | None]
    if decoder_start:
        spellings = [opening(tokenizer, word) for word in words]
    else:
        template, spellings = _continued(tokenizer, template, words)
        end = []  # An end-of-text token would stand between the prompt and its answer.
    if chat:  # Its template holds the special tokens.
        start = []
        end = []
    tokens = first_tokens(tokenizer, words, spellings)
    record = {
        "kind": "prompt",
        "prompt": prompt,
        "answers": dict(answers),
        "chat": chat,
        "template": template.written(),
        "start_tokens": start,
        "end_tokens": end,
        "answer_tokens": tokens,
        "decoder_start": decoder_start,
        "max_length": plain.max_length,
        "vocabulary": (loaded.preprocessing or plain.describe())["vocabulary"],
    }
    return dataclasses.replace(
        loaded,
        module=Answering(loaded.module, tokens, decoder_start),
        class_names=list(answers),
        class_aliases=None,
        tokenize=Prompter(tokenizer, template, start, end, plain.max_length),
        preprocessing=record,
    )


def _tokenize_of(loaded: LoadedModel) -> Tokenize:
    if isinstance(loaded.tokenize, Tokenize):
        return loaded.tokenize
    raise ValueError(
        "A prompt needs the model's tokenizer from transformers. Pass it as tokenizer=, return it from the "
        "factory beside the model, or save it in the model's folder."
    )


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = list(encoded["input_ids"])
    own = [place for place, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    return ids[: own[0]], ids[own[-1] + 1 :]


def _decoder_start(model: Any, start: list[int]) -> list[int] | None:
    if not model.config.is_encoder_decoder:
        return None
    known = [getattr(config, "decoder_start_token_id", None) for config in (model.generation_config, model.config)]
    first = next((token for token in known if token is not None), None)
    if first is None:
        raise ValueError("The model's config has no decoder_start_token_id. Set it to the one it was trained with.")
    return start if start[:1] == [first] else [first, *start]


def _continued(tokenizer: Any, template: Template, words: list[str]) -> tuple[Template, list[list[int] | None]]:
    """The words' tokens. Where a space at the template's end belongs to the word after it, it is taken off."""
    example = template.fill(dict.fromkeys(template.fields, "a"))
    spellings = [following(tokenizer, example, word) for word in words]
    if None in spellings and example.endswith(" "):
        return _continued(tokenizer, template.without_final_spaces(), words)
    return template, spellings
