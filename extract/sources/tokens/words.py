"""The source of texts that are lists of words, each with its tag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import xxhash
from numpy.typing import NDArray

from extract.options import BATCH_SIZE, Options
from extract.sources.base import Batch, Positions
from extract.sources.texts import TextSource
from extract.sources.tokens.tags import IGNORED, in_model_scheme, is_tagged, model_classes, tags_as_iob1
from extract.sources.workers import IndexedSource
from skprobe.labels.entities import split_tag
from skprobe.labels.matching import label_text, whole_number
from skprobe.labels.unknown import is_same_label
from skprobe.messages import counted, listing, option, warn
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.words import Window, WordTokenizer, word_spans
from skprobe.reading import Parts


@dataclass
class TaggedTexts:
    """Texts and their tags as the user gave them, before any check."""

    texts: Sequence[object]  # Each is a list of words, or a raw text.
    tags: Sequence[object] | None  # Each is a list with a tag for each word.
    tag_names: list[str] | None = None  # What the data calls its tags 0, 1, and so on.
    locate: Callable[[int], str] = "Text {}".format  # It returns what a message calls the text of that number.
    row_ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    used: dict[str, Parts] = field(default_factory=dict)
    left_out: Parts | None = None


class WordSource(IndexedSource):
    """Texts that give a row for each word that has a tag, or for every word if there are no tags."""

    has_positions = True
    passes_per_batch = TextSource.passes_per_batch

    def __init__(self, data: TaggedTexts, model: LoadedModel, options: Options) -> None:
        self._tokenizer = WordTokenizer(model.preprocessor)
        self._pass_size = options.batch_size or BATCH_SIZE
        self._workers = options.workers or 0
        self.n_rows = len(data.texts)
        self.row_ids = data.row_ids
        self.groups = data.groups
        self.used = data.used
        self.left_out = data.left_out
        self.preprocessing = self._tokenizer.record
        self.text_pairs = False

        tags = None if options.no_labels else data.tags
        words = [_words_of(data, number, tags is not None) for number in range(self.n_rows)]
        self._windows = self._tokenizer.windows(words)
        self._warn_of_unread_words(words)

        # These lists have an entry for each text: the indices of the words that become rows, and their tags.
        self._kept = [np.arange(len(of_text)) for of_text in words]
        self._tags: list[list[str]] | None = None
        if tags is not None:
            self._read_tags(data, tags, words, model, options)
        self.max_positions = sum(map(len, self._kept))
        if self.n_rows and not self.max_positions:
            raise ValueError(
                f"The data has no word with a tag, other than {IGNORED} and {option('ignore_label')}. Check the data."
            )
        self.identity = xxhash.xxh3_128_hexdigest(
            ascii([words, [kept.tolist() for kept in self._kept], self._tags]).encode()
        )

    def _read_tags(
        self, data: TaggedTexts, given: Sequence[object], words: list[list[str]], model: LoadedModel, options: Options
    ) -> None:
        """Check the tags, keep the words that have one, and set the source's labels."""
        if len(given) != len(words):
            raise ValueError(
                f"The data has {counted(len(words), 'text')}, but {counted(len(given), 'list')} of tags. Give one list "
                "of tags for each text."
            )
        if given and all(as_list(of_text) is None and len(str(of_text).split()) == 1 for of_text in given):
            raise ValueError(
                "The data has one label for each text, and a tagger needs a list with a tag for each word. Put a "
                "single text in a list, as in ([words], [tags]). If a table has one word a row, join the rows of each "
                "text, as in frame.groupby('sentence', sort=False).agg(list), or save them as a CoNLL file."
            )
        tags = []
        for number, of_text in enumerate(given):
            names = _tags_of(data, number, of_text, words[number], options)
            names = [_as_option_spells(name, options) for name in names]
            self._kept[number] = np.flatnonzero(is_tagged(np.array(names, object), options))
            tags.append([names[index] for index in self._kept[number]])

        if options.ignore_label is not None:
            self.used = {**self.used, "ignored tag": Parts(None, [repr(str(options.ignore_label))])}

        class_names = model_classes(model, options)
        distinct = set(chain.from_iterable(tags))
        name_of = {str(column): name for column, name in enumerate(class_names)}
        if distinct <= name_of.keys() and name_of.keys().isdisjoint(class_names) and options.unknown is None:
            tags = [[name_of[tag] for tag in of_text] for of_text in tags]
            self.used = {**self.used, "tag numbers": Parts(None, ["have no names, so they count as the classes below"])}
        examples = [
            (windows[0], of_text[: len(windows[0].words)])
            for windows, of_text, all_words in zip(self._windows, tags, words, strict=True)
            if windows and len(of_text) == len(all_words)
        ]
        is_model_iob1 = partial(tags_as_iob1, model, class_names, self._tokenizer, examples)
        self._tags, change = in_model_scheme(tags, class_names, is_model_iob1)
        if change is not None:
            self.used = {**self.used, "tag scheme": Parts(None, [change])}
            warn(f"The tags are {change}, which marks the same entities in another way.")

        self.labels = np.array(list(chain.from_iterable(self._tags)), str)
        if data.tag_names is not None:
            names = list(dict.fromkeys(_as_option_spells(name, options) for name in data.tag_names))
            self.label_names = [name for name in names if not is_same_label(name, options.ignore_label)]

    def _warn_of_unread_words(self, words: list[list[str]]) -> None:
        unread = [word for word, pieces in self._tokenizer.pieces(chain.from_iterable(words)).items() if not pieces]
        if unread:
            warn(
                f"The tokenizer gives no token for the words {listing(unread)}. Each keeps its row, and is read as the "
                "unknown token."
            )

    def _read(self, rows: Sequence[int]) -> Batch:
        windows = [window for row in rows if len(self._kept[row]) for window in self._windows[row]]
        passes, places = self._passes(windows)

        # The windows' words follow each other, so `places` has an entry for each word of each text that has rows.
        n_words = [self._windows[row][-1].words.stop if len(self._kept[row]) else 0 for row in rows]
        kept = [self._kept[row] for row in rows]
        input_indices = np.repeat(np.arange(len(rows)), list(map(len, kept)))
        word_indices = np.concatenate(kept)
        first_words = np.cumsum(n_words) - n_words
        pass_indices, token_indices, lengths = places[first_words[input_indices] + word_indices].T
        positions = Positions(
            len(rows), input_indices, word_indices[:, None], pass_indices, token_indices[:, None], lengths[:, None]
        )
        labels = None if self._tags is None else np.array([tag for row in rows for tag in self._tags[row]], str)
        return Batch(passes[0] if passes else None, labels, later=passes[1:], positions=positions)

    def _passes(self, windows: list[Window]) -> tuple[list[Inputs], NDArray[np.int64]]:
        """Return the forward passes of these windows, and for each word its sequence, token and sequence's length."""
        passes = []
        places: dict[int, list[tuple[int, int, int]]] = {}
        for indices in self._tokenizer.passes(windows, self._pass_size):
            arguments, token_indices = self._tokenizer.arguments([windows[index] for index in indices])
            passes.append(Inputs((), arguments))
            length = arguments["input_ids"].shape[1]
            for index, tokens in zip(indices, token_indices, strict=True):
                sequence = len(places)
                places[index] = [(sequence, token, length) for token in tokens]
        in_order = [place for index in range(len(windows)) for place in places[index]]
        return passes, np.array(in_order, np.int64).reshape(-1, 3)


def as_list(value: object) -> list[object] | None:
    """Return a list, a tuple, an array or a Series as a list, and None for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def _as_option_spells(tag: str, options: Options) -> str:
    """Return a tag as it is, or its type if `ignore_label` or `unknown` names that. So "MISC" covers "B-MISC"."""
    kind = split_tag(tag).type
    named = [label for label in (options.ignore_label, options.unknown) if label is not None]
    return kind if any(is_same_label(kind, label) for label in named) else tag


def _words_of(data: TaggedTexts, number: int, has_tags: bool) -> list[str]:
    """Return the words of one text. Tags fit a raw text only if its words are already set apart by spaces."""
    text = data.texts[number]
    if isinstance(text, str):
        return text.split() if has_tags else [text[start:stop] for start, stop in word_spans(text)]
    words = as_list(text)
    if words is None:
        raise ValueError(f"{data.locate(number)} is {text!r:.40}, not a list of words. Fill it in, or drop it.")
    for index, word in enumerate(words):
        if not isinstance(word, str):
            raise ValueError(
                f"{data.locate(number)} has {word!r:.40} as its word {index}. Give each word as a string. pandas reads "
                "words such as 'NA' and 'null' as missing, unless it is given keep_default_na=False."
            )
    return list(map(str, words))


def _tags_of(data: TaggedTexts, number: int, given: object, words: list[str], options: Options) -> list[str]:
    """Return the tag of each word of one text, by its name if the data has one for it."""
    tags = given.split() if isinstance(given, str) else as_list(given)
    text = f"{data.locate(number)} ({' '.join(words[:8])!r:.60})"
    if tags is None or not all(isinstance(tag, str | int | float | np.generic) and tag == tag for tag in tags):
        raise ValueError(
            f"{text} has {given!r:.60} as its tags. Give a list with a name or a number for each word, and {IGNORED} "
            "for a word that has no tag. Spans of characters must be turned into such a list first."
        )
    if len(tags) != len(words):
        raise ValueError(
            f"{text} has {counted(len(words), 'word')}, but {counted(len(tags), 'tag')}. Give one tag for each word, "
            f"and {IGNORED} for a word that has none."
        )
    names = [label_text(tag) for tag in tags]
    if data.tag_names is None:
        return names
    name_of = {str(index): name for index, name in enumerate(data.tag_names)}
    name_of |= {label_text(ignored): str(IGNORED) for ignored in (IGNORED, options.ignore_label)}
    unnamed = [name for name in names if name not in name_of and whole_number(name) is not None]
    if unnamed:
        raise ValueError(
            f"{text} has the tag {unnamed[0]}, but the data names only {counted(len(data.tag_names), 'tag')}. Correct "
            f"it, or pass {option('ignore_label', whole_number(unnamed[0]))} if it marks a word with no tag."
        )
    return [name_of.get(name, name) for name in names]
