"""Put each row into a prompt for a language model, and find the token that stands for each class's answer."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from string import Formatter
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from skprobe.messages import advice, listing, option
from skprobe.preprocessing import JSON, Arguments
from skprobe.preprocessing.texts import TextPreprocessor, TransformersTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_BRACES_ADVICE = "Write a field as {column}, and a brace that is only text as {{ or }}."
_FIELD_MARK = "\ue000"  # This private-use character stands for a field while a chat template is applied.
_REPLY_MARK = "\ue001"  # This one stands for the assistant's reply.
_FIXED_DAY = datetime(2025, 1, 1)  # Some chat templates state today's date, which would change the prompt daily.
_OPENING_MARKS = "([{<‘“«"  # No space follows these.


@dataclass(frozen=True)
class PromptTemplate:
    """Fixed text around {fields}, as in "Review: {text} Sentiment:"."""

    pieces: tuple[str, ...]  # The text before, between and after the fields.
    slots: tuple[str, ...]  # The name of the field between each two pieces.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a template that is written as for `str.format`, with only a name inside each pair of braces."""
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise ValueError(f"The prompt has a brace without its partner. {_BRACES_ADVICE}") from error
        pieces = [""]
        slots = []
        for literal, name, format_spec, conversion in parts:
            pieces[-1] += literal
            if name is None:
                continue
            if not name or format_spec or conversion:
                raise ValueError(f"The prompt has braces that hold more or less than a column's name. {_BRACES_ADVICE}")
            slots.append(name)
            pieces.append("")
        if not slots:
            raise ValueError("The prompt has no field, so every row would read the same. Put {text} in it.")
        return cls(tuple(pieces), tuple(slots))

    @property
    def fields(self) -> list[str]:
        """The names of the fields, each once, in the order in which they first appear."""
        return list(dict.fromkeys(self.slots))

    def fill(self, values: Mapping[str, str]) -> str:
        """Return the text with each field replaced by its value."""
        text = self.pieces[0]
        for slot, piece in zip(self.slots, self.pieces[1:], strict=True):
            text += values[slot] + piece
        return text

    def to_text(self) -> str:
        """Return the template in the form that `parse` reads."""
        escaped = tuple(piece.replace("{", "{{").replace("}", "}}") for piece in self.pieces)
        return PromptTemplate(escaped, self.slots).fill({name: "{" + name + "}" for name in self.slots})

    def without_final_spaces(self) -> "PromptTemplate":
        """Return the template without the spaces at its end."""
        return PromptTemplate((*self.pieces[:-1], self.pieces[-1].rstrip(" ")), self.slots)

    def extended(self, text: str) -> "PromptTemplate":
        """Return the template with `text` added at its end."""
        return PromptTemplate((*self.pieces[:-1], self.pieces[-1] + text), self.slots)

    def example(self) -> str:
        """Return the text with one letter in each field."""
        return self.fill(dict.fromkeys(self.slots, "a"))

    def in_chat(self, tokenizer: "PreTrainedTokenizerBase") -> tuple["PromptTemplate", str | None]:
        """Return a chat that has this template as the user's message, and ends where the assistant's turn begins.

        Also return what the chat template puts between that end and the text of a reply, or None if it does not show.
        """
        if not tokenizer.chat_template:
            raise ValueError(f"The model's tokenizer has no chat template. Drop {option('chat', True)}.")
        message = _FIELD_MARK.join(self.pieces)
        text = _render_chat(tokenizer, [message])
        start = tokenizer.bos_token
        if start and message.startswith(start) and text.startswith(start):  # The prompt repeats the start token.
            message = message.removeprefix(start)
            text = _render_chat(tokenizer, [message])
        pieces = tuple(text.split(_FIELD_MARK))
        if len(pieces) != len(self.pieces):
            raise ValueError(
                "The model's chat template does not hold the user's message exactly once. Write the whole chat out "
                f"in the prompt, and drop {option('chat', True)}."
            )
        return PromptTemplate(pieces, self.slots), _text_before_reply(tokenizer, message, pieces[-1])


@dataclass
class PromptPreprocessor(TextPreprocessor):
    """Fills a template with each row and tokenizes the result, with padding on the right. Make it with `for_model`."""

    tokenizer: "PreTrainedTokenizerBase"
    template: PromptTemplate
    start: list[int]  # The special tokens that come before the text.
    end: list[int]  # The special tokens that come after the text.
    max_length: int | None
    record: JSON  # It also holds each answer's token, and the tokens that a decoder reads before the answer.

    @classmethod
    def for_model(
        cls,
        model: "PreTrainedModel",
        plain: TransformersTokenizer,
        prompt: str,
        answers: Mapping[str, str],
        chat: bool,
        earlier: JSON | None = None,
    ) -> Self:
        """Set up a prompt for a language model whose own tokenizer is `plain`. `answers` maps each class to a word.

        If the `earlier` record is of the same prompt and tokenizer, its tokens are used, since they were calibrated.
        """
        given = {"kind": "prompt", "prompt": prompt, "answers": dict(answers), "chat": chat}
        words = list(answers.values())
        return cls.recorded(plain, given, earlier, lambda: _prompt_tokens(model, plain.tokenizer, prompt, words, chat))

    @classmethod
    def recorded(
        cls, plain: TransformersTokenizer, given: JSON, earlier: JSON | None, find_tokens: Callable[[], JSON]
    ) -> Self:
        """Return the preprocessor of the `earlier` record if that has what is `given`, or else of a new record."""
        of_tokenizer = {"max_length": plain.max_length, "vocabulary": plain.record["vocabulary"]}
        if earlier is not None and all(earlier.get(key) == value for key, value in (given | of_tokenizer).items()):
            record = dict(earlier)
        else:
            record = given | find_tokens() | of_tokenizer
        template = PromptTemplate.parse(record["template"])
        return cls(plain.tokenizer, template, record["start_tokens"], record["end_tokens"], plain.max_length, record)

    def prepare(self, rows: Sequence[Any]) -> Arguments:
        """Return the model's arguments for rows that map each field to its value, or for plain texts."""
        if not isinstance(rows[0], Mapping):
            return super().prepare(rows)
        token_ids = []
        for row in rows:
            tokens = self.tokens_within(row, self.max_length)
            if tokens is None:
                raise ValueError(f"The prompt alone fills the model's limit of {self.max_length:,} tokens. Shorten it.")
            token_ids.append(tokens)
        return Arguments((), self.padded(token_ids))

    def padded(self, token_ids: list[list[int]]) -> dict[str, Tensor]:
        """Return the ids and the attention mask of a batch."""
        rows = [torch.tensor(tokens, dtype=torch.int64) for tokens in token_ids]
        return {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        }

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        """Return the model's keyword arguments for plain texts, each of which fills the prompt's only field."""
        fields = self.template.fields
        if len(fields) > 1 or pairs is not None:
            given = "pairs" if pairs else "plain texts"
            raise ValueError(
                f"The prompt has the fields {listing(fields)}, and the data is {given}. Give a table with a column "
                "for each field."
            )
        return self.prepare([{fields[0]: text} for text in texts]).kwargs

    def tokens_within(self, row: Mapping[str, object], limit: int | None) -> list[int] | None:
        """Return the tokens of a row's prompt. If there are more than `limit`, the longest fields lose their ends.

        The result is None if nothing would be left of them.
        """
        values = {name: self.disarm_special_tokens(str(row[name])) for name in self.template.fields}
        longest = max(map(len, values.values()))
        tokens = self._tokens(values, longest)
        if not tokens:
            raise ValueError("A row's prompt is empty. Fill or remove that row, or put some words around the field.")
        if limit is None or len(tokens) <= limit:
            return tokens
        first_too_long = bisect_right(range(longest), limit, key=lambda size: len(self._tokens(values, size)))
        if first_too_long <= 1:
            return None
        return self._tokens(values, first_too_long - 1)

    def _tokens(self, values: Mapping[str, str], max_characters: int) -> list[int]:
        """Return the tokens of the prompt, with each field's value cut to `max_characters`."""
        text = self.template.fill({name: value[:max_characters] for name, value in values.items()})
        return [*self.start, *encode(self.tokenizer, text), *self.end]

    def disarm_special_tokens(self, value: str) -> str:
        """Put a space after the first character of each special token in the data, so that it is read as text."""
        return self._start_of_special_token.sub(r"\g<0> ", value)

    @cached_property
    def _start_of_special_token(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        any_special = "|".join(map(re.escape, {*added, *self.tokenizer.all_special_tokens}))
        return re.compile(f"(?=(?:{any_special})).")


def _prompt_tokens(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", prompt: str, words: list[str], chat: bool
) -> JSON:
    """Return the entries of a prompt's record that say which tokens the model reads, and which of them are scored."""
    template = PromptTemplate.parse(prompt)
    before_reply = None
    if chat:
        template, before_reply = template.in_chat(tokenizer)
    start = decoder_start(model, tokenizer)
    word_tokens: list[list[int] | None]
    if start:  # The answer is the start of the decoder's output.
        word_tokens = [encode(tokenizer, word) for word in words]
    else:
        template, word_tokens = _answers_after_template(tokenizer, template, words, before_reply)
    return {
        **tokens_around(tokenizer, template, chat, is_causal=not start),
        "answer_tokens": _first_tokens(tokenizer, words, word_tokens),
        "decoder_start": start,
    }


def tokens_around(tokenizer: "PreTrainedTokenizerBase", template: PromptTemplate, chat: bool, is_causal: bool) -> JSON:
    """Return the entries of a record that hold the template, and the special tokens that go before and after it."""
    start_tokens, end_tokens = _special_tokens(tokenizer)
    if is_causal:
        end_tokens = []  # An end-of-text token would stand between the prompt and its answer.
    # A chat template holds the special tokens itself, and a prompt may write them out.
    if chat or encode(tokenizer, template.pieces[0])[: len(start_tokens)] == start_tokens:
        start_tokens = []
    if chat or encode(tokenizer, template.pieces[-1])[-len(end_tokens) :] == end_tokens:
        end_tokens = []
    return {"template": template.to_text(), "start_tokens": start_tokens, "end_tokens": end_tokens}


def _render_chat(tokenizer: "PreTrainedTokenizerBase", messages: list[str]) -> str:
    """Return the text of a chat: the user's message, and then the assistant's reply or else the opening of its turn."""

    def render(contents: Sequence[Any]) -> str:
        turns = zip(("user", "assistant"), contents, strict=False)
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=len(contents) == 1,
            enable_thinking=False,  # Otherwise a reasoning model's next token opens its thoughts.
            strftime_now=_FIXED_DAY.strftime,
        )
        return str(text)

    text = render(messages)
    if _FIELD_MARK in text:
        return text
    # The template of a model that also reads images may take a message only as a list of parts.
    return render([[{"type": "text", "text": message}] for message in messages])


def _finished_chat(tokenizer: "PreTrainedTokenizerBase", message: str) -> str:
    """Return the text of a chat in which a mark stands for the reply, or "" if the template refuses that chat."""
    try:
        return _render_chat(tokenizer, [message, _REPLY_MARK])
    except Exception:  # A template is a program, and may refuse a chat that ends with a reply.
        return ""


def text_after_reply(tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return what follows the assistant's reply in a finished chat."""
    return _finished_chat(tokenizer, _FIELD_MARK).partition(_REPLY_MARK)[2]


def _text_before_reply(tokenizer: "PreTrainedTokenizerBase", message: str, prompt_end: str) -> str | None:
    """Return what stands between `prompt_end` and the reply in a finished chat, or None if it holds no reply."""
    before_reply, mark, _ = _finished_chat(tokenizer, message).rpartition(_FIELD_MARK)[2].partition(_REPLY_MARK)
    if not mark:
        return None
    if before_reply.startswith(prompt_end):
        return before_reply.removeprefix(prompt_end)
    # The template opens a new turn otherwise than a finished one, which still shows whether a reply follows a space.
    return " " if before_reply.endswith(" ") and not prompt_end[-1].isspace() else ""


def encode(tokenizer: "PreTrainedTokenizerBase", text: str) -> list[int]:
    """Return the tokens of a text, with no special tokens around them."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _special_tokens(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before a text, and those that it puts after."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens = list(encoded["input_ids"])
    text_indices = [index for index, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
    return tokens[: text_indices[0]], tokens[text_indices[-1] + 1 :]


def decoder_start(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int] | None:
    """Return the tokens that the decoder reads before the answer, or None if the model is not an encoder-decoder."""
    if not model.config.is_encoder_decoder:
        return None
    first = getattr(model.generation_config, "decoder_start_token_id", None)
    if first is None:
        first = getattr(model.config, "decoder_start_token_id", None)
    if first is None:
        raise ValueError("The model's config has no decoder_start_token_id. Set it to the one it was trained with.")
    start_tokens, _ = _special_tokens(tokenizer)
    if start_tokens[:1] == [first]:
        return start_tokens
    return [first, *start_tokens]


def _answers_after_template(
    tokenizer: "PreTrainedTokenizerBase", template: PromptTemplate, words: list[str], separator: str | None
) -> tuple[PromptTemplate, list[list[int] | None]]:
    """Return the template to use, and the tokens of each word when it follows that template.

    `separator` is the text between the two. If it is None, each word follows as a writer would put it.
    """
    example = template.example()
    word_tokens = [tokens_after(tokenizer, example, word, separator) for word in words]
    if separator and not _start_differently(word_tokens):
        # The separator has tokens of its own, which the model must read before it answers.
        return _answers_after_template(tokenizer, template.extended(separator), words, "")
    if None in word_tokens and example.endswith(" "):
        # Many tokenizers make a space part of the word after it. The template then loses the spaces at its end.
        shorter = template.without_final_spaces()
        space = None if separator is None else " "
        return shorter, [tokens_after(tokenizer, shorter.example(), word, space) for word in words]
    return template, word_tokens


def _start_differently(word_tokens: list[list[int] | None]) -> bool:
    first_tokens = {tokens[0] for tokens in word_tokens if tokens}
    return len(first_tokens) == len(word_tokens)


def tokens_after(
    tokenizer: "PreTrainedTokenizerBase", prompt: str, word: str, separator: str | None
) -> list[int] | None:
    """Return the tokens that the word adds to the prompt, or None if it changes the prompt's own tokens."""
    if separator is None:
        separator = separator_between(prompt, word)
    elif word[0].isspace():  # The user wrote the word's space out.
        separator = separator.rstrip(" ")
    before = encode(tokenizer, prompt)
    after = encode(tokenizer, prompt + separator + word)
    if after[: len(before)] != before:
        return None
    return after[len(before) :]


def separator_between(prompt: str, word: str) -> str:
    """Return the space that a writer would put between the prompt and the word, if any."""
    last = prompt[-1]
    is_script_without_spaces = unicodedata.east_asian_width(last) in ("W", "F")
    if last.isspace() or word[0].isspace() or last in _OPENING_MARKS or is_script_without_spaces:
        return ""
    return " "


def _first_tokens(
    tokenizer: "PreTrainedTokenizerBase", words: list[str], word_tokens: list[list[int] | None]
) -> list[int]:
    """Return the first token of each answer. Refuse answers that the model's next token cannot tell apart."""
    firsts: list[int] = []
    for word, tokens in zip(words, word_tokens, strict=True):
        if tokens is None:
            raise ValueError(
                f"The answer {word!r} merges with the end of the prompt into one token. End the prompt in another "
                "way, such as with a colon."
            )
        if not tokens or (tokens[0] == tokenizer.unk_token_id and word != tokenizer.unk_token):
            raise ValueError(f"The model's tokenizer does not know the answer {word!r}. Choose another word.")
        if tokens[0] in firsts:
            other_word = words[firsts.index(tokens[0])]
            lettered = advice(shell="--answers CLASS=A,CLASS=B", python="answers={CLASS: 'A', ...}")
            raise ValueError(
                f"The answers {other_word!r} and {word!r} share their first token, {tokenizer.decode(tokens[:1])!r}, "
                "so the next token cannot tell them apart. Choose words that start differently, or give each choice "
                f"a letter in the prompt and pass {lettered}. If the shared token is a space, end the prompt with it."
            )
        firsts.append(tokens[0])
    return firsts
