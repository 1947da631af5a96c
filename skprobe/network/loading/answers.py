"""The token that each answer starts with, where it follows the prompt."""

import unicodedata
from typing import Any

_OPENING = "([{<‘“«"


def following(tokenizer: Any, prompt: str, word: str) -> list[int] | None:
    """The word's tokens after this finished prompt. None if it would change the prompt's own last token."""
    before = _encoded(tokenizer, prompt)
    after = _encoded(tokenizer, prompt + _gap(prompt, word) + word)
    return after[len(before) :] if after[: len(before)] == before else None


def opening(tokenizer: Any, word: str) -> list[int]:
    """The word's tokens at the start of a decoder's output."""
    return _encoded(tokenizer, word)


def first_tokens(tokenizer: Any, words: list[str], spellings: list[list[int] | None]) -> list[int]:
    firsts: list[int] = []
    for word, tokens in zip(words, spellings, strict=True):
        if tokens is None:
            raise ValueError(
                f"The answer {word!r} merges with the end of the prompt into one token. End the prompt otherwise, "
                "as with a colon."
            )
        if not tokens or (tokens[0] == tokenizer.unk_token_id and word != tokenizer.unk_token):
            raise ValueError(f"The model's tokenizer does not know the answer {word!r}. Choose another word.")
        if tokens[0] in firsts:
            raise ValueError(
                f"The answers {words[firsts.index(tokens[0])]!r} and {word!r} share their first token, "
                f"{tokenizer.decode(tokens[:1])!r}, so the next token cannot tell them apart. Choose words that "
                "start differently, or letter the options in the prompt and give --answers CLASS=A,CLASS=B "
                "(answers={CLASS: 'A', ...}). If all share a space, end the prompt with it."
            )
        firsts.append(tokens[0])
    return firsts


def _gap(prompt: str, word: str) -> str:
    last = prompt[-1]
    is_unspaced_script = unicodedata.east_asian_width(last) in "WF"
    return "" if last.isspace() or word[0].isspace() or last in _OPENING or is_unspaced_script else " "


def _encoded(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
