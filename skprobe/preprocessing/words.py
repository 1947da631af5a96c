"""Turn lists of words into a tagger's inputs, and say which token stands for each word.

Extraction and `calibrated_pipeline` both go through `WordTokenizer`, so they give a word the same features.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor

from skprobe.messages import option
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.texts import require_text_preprocessor

_OVERLAP = 0.25  # Neighbouring windows share this much, so each word has about an eighth of a window on either side.
_SAMPLED_TOKENS = 16  # About this many words of the vocabulary show how the tokenizer treats a space.

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese characters.
_LETTERS = rf"[^\W{_UNSPACED}]+"
_CLITIC = r"['\u2019](?:s|d|m|re|ve|ll)\b"
_WORD = re.compile(
    rf"""
    (?:[^\W\d_{_UNSPACED}]\.){{2,}}(?!\w)  # An abbreviation, such as U.S.
    | (?<=\w){_CLITIC}  # The end of Ada's.
    | (?:[cdjlmnst]|qu)(?!{_CLITIC})['\u2019](?=\w)  # The start of l'Italie.
    | {_LETTERS}(?:(?:[-.@/:&+]|(?<=\d),(?=\d)|(?!{_CLITIC})['\u2019]){_LETTERS})*  # Also 1,000 and ada@example.org.
    | \S
    """,
    re.VERBOSE,
)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return where each word of a raw text starts and stops, in characters.

    Words are split as in tagged corpora: at spaces, and at the punctuation around a word but not inside it. Each
    Chinese or Japanese character is a word.

    >>> text = "Ada's in the U.S., now."
    >>> [text[start:stop] for start, stop in word_spans(text)]
    ['Ada', "'s", 'in', 'the', 'U.S.', ',', 'now', '.']
    """
    # Accents, vowel signs and joiners belong to their word, but a regular expression does not count them as letters.
    letters = "".join("a" if _belongs_to_word(character) else character for character in text)
    return [match.span() for match in _WORD.finditer(letters)]


def _belongs_to_word(character: str) -> bool:
    """Tell whether a character is a combining mark, a soft hyphen, or a zero-width joiner or non-joiner."""
    return unicodedata.category(character).startswith("M") or character in "\u00ad\u200c\u200d"


@dataclass(frozen=True)
class Window:
    """A part of one text that fits the model, as tokens without the special ones."""

    token_ids: list[int]
    words: range  # The words whose tags are read from this window. Any others in it are only context.
    first_pieces: list[int]  # For each of those words, the index of its first piece in `token_ids`.


class WordTokenizer:
    """Tokenizes texts that are lists of words, with any tokenizer of transformers, fast or slow.

    Each word gets the pieces that it has after a space, and its first piece stands for it. That piece may be only the
    mark of a word's start, such as SentencePiece's "▁", which is where transformers' training recipe puts the tag too.
    A word that gives no piece, such as an invisible character, becomes the unknown token.
    """

    def __init__(self, preprocessor: Preprocessor | None) -> None:
        plain = require_text_preprocessor(preprocessor)
        if plain.tokenizer is None:
            if plain.record is None:
                plain.tokenize([""])  # This raises the error that says why the model's tokenizer is missing.
            raise ValueError(
                "Only a tokenizer of transformers shows which tokens belong to a word, and the model has a function in "
                f"its place. Give one with {option('tokenizer')}, or give the tokens as tensors, with a tag for each."
            )
        self.record = plain.record
        self._tokenizer = plain.tokenizer
        self._prefix = " " if self._needs_space() else ""

        # One word between the special tokens shows what surrounds a text in each of the model's arguments.
        sample = self._sample_words()[0]
        arguments = plain.limited_to(None).tokenize([sample])
        self._sample = {name: values[0].tolist() for name, values in arguments.items()}
        (own_ids,) = self._encoded([sample])
        with_special = self._sample["input_ids"]
        starts = range(len(with_special))
        self._n_before = next(start for start in starts if with_special[start : start + len(own_ids)] == own_ids)
        self._n_through = self._n_before + len(own_ids)  # The special tokens after a text start at this index.
        n_special = len(with_special) - len(own_ids)
        self._room = None if plain.max_length is None else plain.max_length - n_special

    def pieces(self, words: Iterable[str]) -> dict[str, list[int]]:
        """Return the token ids of each distinct word. The list is empty for a word that the tokenizer removes."""
        distinct = list(dict.fromkeys(words))
        return dict(zip(distinct, self._encoded([self._prefix + word for word in distinct]), strict=True))

    def windows(self, texts: Sequence[Sequence[str]]) -> list[list[Window]]:
        """Return the windows of each text. Every word is read from exactly one, and a text that fits has only one."""
        pieces = self.pieces(chain.from_iterable(texts))
        unknown = self._tokenizer.unk_token_id
        stand_in = [self._tokenizer.pad_token_id if unknown is None else unknown]
        # A word that is longer than a whole window is cut.
        usable = {word: token_ids[: self._room] or stand_in for word, token_ids in pieces.items()}
        return [_windows([usable[word] for word in words], self._room) for words in texts]

    def passes(self, windows: Sequence[Window], size: int) -> list[list[int]]:
        """Divide the windows into forward passes of at most `size`, and return the indices of those in each.

        Windows of like length go together. If the model takes no mask, padding would reach its features, so only
        windows of equal length do.
        """
        groups = defaultdict(list)
        for index in sorted(range(len(windows)), key=lambda index: len(windows[index].token_ids)):
            key = None if "attention_mask" in self._sample else len(windows[index].token_ids)
            groups[key].append(index)
        return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]

    def arguments(self, windows: Sequence[Window]) -> tuple[dict[str, Tensor], list[list[int]]]:
        """Return the model's keyword arguments for one pass, and the token index of each word of each window."""
        longest = max(len(window.token_ids) for window in windows)
        pads_left = self._tokenizer.padding_side == "left"
        pad_values = {"input_ids": self._tokenizer.pad_token_id, "token_type_ids": self._tokenizer.pad_token_type_id}
        rows: dict[str, list[list[int]]] = {name: [] for name in self._sample}
        token_indices = []
        for window in windows:
            n_padding = longest - len(window.token_ids)
            for name, sample in self._sample.items():
                own = window.token_ids if name == "input_ids" else [sample[self._n_before]] * len(window.token_ids)
                row = sample[: self._n_before] + own + sample[self._n_through :]
                padding = [pad_values.get(name, 0)] * n_padding
                rows[name].append(padding + row if pads_left else row + padding)
            offset = self._n_before
            if pads_left:
                offset += n_padding
            token_indices.append([offset + index for index in window.first_pieces])
        return {name: torch.tensor(values) for name, values in rows.items()}, token_indices

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each text, without special tokens."""
        if not texts:
            return []
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _sample_words(self) -> list[str]:
        """Return a few words, most of them from the tokenizer's own vocabulary."""
        step = max(1, len(self._tokenizer) // _SAMPLED_TOKENS)
        token_ids = [[token_id] for token_id in range(0, len(self._tokenizer), step)]
        words = [word.strip() for word in self._tokenizer.batch_decode(token_ids, skip_special_tokens=True)]
        return [*(word for word in words if word.isascii() and word.isalpha()), "a", "the"]

    def _needs_space(self) -> bool:
        """Tell whether a word has other pieces after a space than alone, as it does for GPT-2 and RoBERTa."""
        words = self._sample_words()
        (together,) = self._encoded([" ".join(words)])
        return together != list(chain.from_iterable(self._encoded(words)))


def _windows(pieces: list[list[int]], room: int | None) -> list[Window]:
    """Return overlapping windows of whole words, each of at most `room` tokens. `pieces` has each word's token ids.

    Of the words that two windows share, the first half is read from the earlier window, and the rest from the later.
    """
    offsets = [0, *accumulate(map(len, pieces))]
    room = room or offsets[-1]
    windows = []
    start = 0
    n_read = 0
    while n_read < len(pieces):
        stop = bisect_right(offsets, offsets[start] + room) - 1
        next_start = stop
        if stop < len(pieces):  # The next window must have room for at least one new word.
            earliest = max(offsets[stop] - int(_OVERLAP * room), offsets[stop + 1] - room)
            next_start = bisect_left(offsets, earliest)
        middle_of_overlap = (next_start + stop + 1) // 2
        words = range(n_read, max(n_read, middle_of_overlap))
        if words:
            token_ids = list(chain.from_iterable(pieces[start:stop]))
            windows.append(Window(token_ids, words, [offsets[word] - offsets[start] for word in words]))
        start = next_start
        n_read = words.stop
    return windows
