"""Turn each prompt and its response into the tokens that a `ResponseScorer` reads.

A response ends where the model's turn does. That is a token of its own in a chat and for an encoder-decoder model.
After a plain prompt it is a new line. The end is scored too, since a text may be a likely start and an unlikely whole.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from skprobe.messages import listing, option, warn
from skprobe.preprocessing import JSON, Arguments
from skprobe.preprocessing.prompts import (
    PromptPreprocessor,
    PromptTemplate,
    decoder_start,
    encode,
    separator_between,
    text_after_reply,
    tokens_after,
    tokens_around,
)
from skprobe.preprocessing.texts import TransformersTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Prompt = str | Mapping[str, object]  # The value of each field of the template, or the text of its only field.

# These endings of a prompt open what the response goes on with: a quotation mark, a currency sign, or a tag.
_OPENING = re.compile(r"""(?:(?:^|[\s:=,(\[{])["'`$€£¥]|<[^\s<>/]+>)\Z""")
_OPEN_THOUGHT = re.compile(r"(<(?:think|thinking|thought|reasoning)>)\s*\Z")


class ResponsePreprocessor(PromptPreprocessor):
    """Tokenizes rows that are each a tuple of a `Prompt` and its response. Make it with `for_responses`."""

    @classmethod
    def for_responses(
        cls, model: "PreTrainedModel", plain: TransformersTokenizer, prompt: str, chat: bool, earlier: JSON | None
    ) -> Self:
        """Set up a prompt for a language model whose own tokenizer is `plain`. `earlier` is as for `for_model`."""
        given = {"kind": "prompt", "prompt": prompt, "answers": {}, "chat": chat}
        return cls.recorded(plain, given, earlier, lambda: _record_tokens(model, plain.tokenizer, prompt, chat))

    @property
    def ends_at_new_line(self) -> bool:
        """Whether a new line ends a response. If not, a special token does."""
        return self.record["response_end_token"] is None

    def prepare(self, rows: Sequence[tuple[Prompt, str]]) -> Arguments:
        """Return the scorer's arguments. If a row is too long, the longest fields of its prompt lose their ends."""
        token_ids = []
        response_masks = []
        for row in rows:
            if not isinstance(row, tuple):
                raise TypeError("Give each row as a tuple of a prompt and its response.")
            response = self._response_tokens(row[1])
            prompt = self.prompt_tokens(row[0], len(response), f"the response that starts {row[1][:40]!r}")
            token_ids.append([*prompt, *response])
            response_masks.append([0] * len(prompt) + [1] * len(response))
        arguments = self.padded(token_ids)
        width = arguments["input_ids"].shape[1]
        arguments["response_mask"] = torch.tensor([mask + [0] * (width - len(mask)) for mask in response_masks])
        return Arguments((), arguments)

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        """Return the scorer's keyword arguments for texts that fill the prompt's only field, and their responses."""
        if pairs is None:
            raise ValueError(
                f"The texts have no responses. Give a table with {option('response_column')}, or let the model write "
                f"them with {option('generate')}."
            )
        return self.prepare(list(zip(texts, pairs, strict=True))).kwargs

    def prompt_tokens(self, prompt: Prompt, room: int, needed_by: str) -> list[int]:
        """Return the tokens of a prompt, cut so that `room` more tokens fit. `needed_by` names those in an error."""
        limit = None if self.max_length is None else self.max_length - room
        tokens = self.tokens_within(self.field_values(prompt), limit)
        if tokens is None:
            raise ValueError(
                f"The limit of {self.max_length:,} tokens has no room for both the prompt and {needed_by} ({room:,} "
                f"tokens with the end). A response is never cut. Shorten one of them, or raise {option('max_length')} "
                "if the model takes more."
            )
        return tokens

    def field_values(self, prompt: Prompt) -> Mapping[str, object]:
        """Return the value of each of the template's fields, and refuse a prompt that lacks one."""
        fields = self.template.fields
        if isinstance(prompt, str) and len(fields) == 1:
            return {fields[0]: prompt}
        if not isinstance(prompt, Mapping) or any(prompt.get(name) is None for name in fields):
            raise ValueError(
                f"The prompt needs a value for each of the fields {listing(fields)}, and got {prompt!r:.60}. Give a "
                "dict with those keys, or a table with those columns."
            )
        return prompt

    def has_unknown_tokens(self, response: str) -> bool:
        """Tell whether the tokenizer has no tokens for some of a response, which the model then cannot read."""
        unknown = self.tokenizer.unk_token_id
        return unknown is not None and unknown in encode(self.tokenizer, self.disarm_special_tokens(response))

    def _response_tokens(self, response: str) -> list[int]:
        """Return the tokens of a response and its end, as they are when they follow the prompt in one text.

        The prompt keeps its own tokens, which are what a model answers. So a response that would merge with the last
        of them is tokenized alone.
        """
        text = self.disarm_special_tokens(as_scored(response))
        if text:
            text = self.record["separator"] + text
        end = [self.record["response_end_token"]]
        if self.ends_at_new_line:  # It may share a token with the text, as in ".\n".
            text += "\n"
            end = []
        tokens = None
        if text and not self.record["decoder_start"]:
            tokens = tokens_after(self.tokenizer, self.template.example(), text, separator="")
        if tokens is None:
            tokens = encode(self.tokenizer, text)
        return [*tokens, *end]


def as_scored(response: str) -> str:
    """Return a response in the form that any table keeps: with one kind of line break, and no spaces around it."""
    return response.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip()


def _record_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", prompt: str, chat: bool) -> JSON:
    """Return the entries of the record that say which tokens surround a prompt, and which one ends its response."""
    template = PromptTemplate.parse(prompt)
    before_reply = None
    if chat:
        template, before_reply = template.in_chat(tokenizer)
    start = decoder_start(model, tokenizer)
    separator = ""
    if not start:
        if before_reply is None:
            before_reply = _separator_after(template.example())
        template = template.extended(before_reply)
        if template.example().endswith(" "):  # Many tokenizers make a space part of the word after it.
            template = template.without_final_spaces()
            separator = " "
    if chat:
        _warn_of_open_thought(template.example())

    end_token = None
    if start or chat or not _has_new_line(tokenizer):
        end_token = _end_token(tokenizer, chat and not start)
    return {
        **tokens_around(tokenizer, template, chat, is_causal=not start),
        "answer_tokens": [],
        "decoder_start": start,
        "separator": separator,
        "response_end": "\n" if end_token is None else str(tokenizer.convert_ids_to_tokens(end_token)),
        "response_end_token": end_token,
    }


def _warn_of_open_thought(chat_text: str) -> None:
    """Warn if a chat ends with the tag that opens a reasoning model's thought."""
    opened = _OPEN_THOUGHT.search(chat_text)
    if opened:
        warn(
            f"The model's chat template begins every reply with {opened[1]}, so a response is written and scored as "
            "the model's thought, and not as its answer. To score answers, write the whole chat out in the prompt, "
            f"with the thought closed, and drop {option('chat', True)}."
        )


def _separator_after(prompt: str) -> str:
    """Return the space that a writer would put between a prompt and its response, if any."""
    if _OPENING.search(prompt):
        return ""
    return separator_between(prompt, "a")


def _has_new_line(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the tokenizer keeps a new line. Some, such as T5's, turn it into a space."""
    return "\n" in tokenizer.decode(encode(tokenizer, "a\n"))


def _end_token(tokenizer: "PreTrainedTokenizerBase", chat: bool) -> int:
    """Return the special token that ends a reply in the chat template, or else the end-of-text token."""
    if chat:
        for token in encode(tokenizer, text_after_reply(tokenizer)):
            added = tokenizer.added_tokens_decoder.get(token)
            if added is not None and added.content.strip() and token != tokenizer.unk_token_id:
                return token
    if tokenizer.eos_token_id is None:
        raise ValueError("The tokenizer has no token that ends a response. Set its eos_token.")
    return int(tokenizer.eos_token_id)
