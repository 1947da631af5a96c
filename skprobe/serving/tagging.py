"""The pipeline that `calibrated_pipeline` returns for a tagger. It gives entities, or the tag of each word."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch

from skprobe.labels.entities import Entity, are_entity_tags, find_entities, split_tag
from skprobe.messages import check_choice
from skprobe.network.inputs import Inputs
from skprobe.network.placement import device_of
from skprobe.preprocessing.words import Window, WordTokenizer, word_spans
from skprobe.serving.devices import move_to
from skprobe.serving.model import CalibratedModel, named_outputs

Text = str | Sequence[str]  # A raw text, or a list of words.
Entry = dict[str, Any]

_BATCH_SIZE = 16


@dataclass(frozen=True)
class _SplitText:
    """A text, and the characters at which each of its words starts and stops."""

    text: str
    spans: list[tuple[int, int]]

    @property
    def words(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self.spans]

    def location(self, start_word: int, end_word: int) -> Entry:
        """Return the entries that hold the text and the indices of the words from `start_word` up to `end_word`."""
        start = self.spans[start_word][0]
        end = self.spans[end_word - 1][1]
        return {
            "word": self.text[start:end],
            "start": start,
            "end": end,
            "start_word": start_word,
            "end_word": end_word,
        }


class TaggingPipeline:
    """Tags texts of any length, and gives calibrated probabilities under the keys that transformers uses.

    Each entry has its text as "word", its characters as "start" and "end", and its words as "start_word" and
    "end_word". Neither end is included. The characters of a list of words are counted as if spaces joined them.

    An entity has its type as "entity_group". Its words tend to be right or wrong together, so its "score" is the lowest
    of their probabilities, and not the product. With `aggregation_strategy="none"`, or if the classes mark no entities,
    each word is an entry, with its tag as "entity".

    A policy adds "flag" and "familiarity", and "prediction_set" to a word or "prediction_sets" to an entity.
    """

    def __init__(
        self,
        served: CalibratedModel,
        tokenizer: WordTokenizer,
        *,
        device: torch.device | str | int | None = None,
        batch_size: int = _BATCH_SIZE,
        aggregation_strategy: str = "first",
    ) -> None:
        move_to(served, device)
        self.model = served
        self._tokenizer = tokenizer
        self._tags = [str(name) for name in served.class_names]
        self._batch_size = batch_size
        self._aggregation_strategy = aggregation_strategy
        _check_strategy(aggregation_strategy)

    def __call__(
        self,
        inputs: Text | Iterable[Text],
        *,
        is_split_into_words: bool = False,
        batch_size: int | None = None,
        aggregation_strategy: str | None = None,
    ) -> list[Entry] | list[list[Entry]]:
        """Return the entries of one text, or a list of entries for each of several texts.

        A list of strings is several texts, unless `is_split_into_words` says that it is the words of one.
        """
        if isinstance(inputs, Mapping):
            raise TypeError("Give a text, a list of texts, or a list of lists of words, and not a dict.")
        given: list[Any] = [inputs] if isinstance(inputs, str) else list(inputs)
        is_one_text = isinstance(inputs, str)
        if not is_one_text and is_split_into_words and all(isinstance(word, str) for word in given):
            given = [given]
            is_one_text = True
        texts = [_split(number, text) for number, text in enumerate(given)]

        strategy = aggregation_strategy or self._aggregation_strategy
        _check_strategy(strategy)
        gives_entities = strategy != "none" and are_entity_tags(self._tags)
        entries_of = self._entity_entries if gives_entities else self._word_entries
        outputs = self._outputs(texts, batch_size or self._batch_size)
        results = [entries_of(text, own) if text.spans else [] for text, own in zip(texts, outputs, strict=True)]
        return results[0] if is_one_text else results

    def _outputs(self, texts: list[_SplitText], batch_size: int) -> list[dict[str, np.ndarray]]:
        """Return the probabilities and the decisions of each text by name, with a row for each of its words."""
        windows_by_text = self._tokenizer.windows([text.words for text in texts])
        windows = [window for of_text in windows_by_text for window in of_text]
        by_window: dict[int, dict[str, np.ndarray]] = {}
        for indices in self._tokenizer.passes(windows, batch_size):
            by_window.update(zip(indices, self._run([windows[index] for index in indices]), strict=True))
        outputs = []
        in_order = (by_window[index] for index in range(len(windows)))
        for of_text in windows_by_text:
            parts = list(islice(in_order, len(of_text)))
            names = parts[0] if parts else ()
            outputs.append({name: np.concatenate([part[name] for part in parts]) for name in names})
        return outputs

    def _run(self, windows: list[Window]) -> list[dict[str, np.ndarray]]:
        """Run one forward pass, and return each window's outputs at its words."""
        arguments, token_indices = self._tokenizer.arguments(windows)
        inputs = Inputs((), arguments).suited_to(self.model, device_of(self.model))
        with torch.no_grad():
            outputs = named_outputs(self.model(**inputs.kwargs))
        arrays = {name: values.cpu().numpy() for name, values in outputs.items() if name != "logits"}
        arrays["proba"] = outputs["logits"].cpu().double().softmax(dim=-1).numpy()
        return [
            {name: values[row, tokens] for name, values in arrays.items()} for row, tokens in enumerate(token_indices)
        ]

    def _word_entries(self, text: _SplitText, outputs: dict[str, np.ndarray]) -> list[Entry]:
        """Return an entry for each word, with its likeliest tag and any decisions."""
        entries = []
        for word, proba in enumerate(outputs["proba"]):
            entry = {"entity": self._tags[proba.argmax()], "score": float(proba.max()), **text.location(word, word + 1)}
            entry |= {name: values[word].item() for name, values in outputs.items() if values.ndim == 1}
            if "prediction_set" in outputs:
                entry["prediction_set"] = self._prediction_set(outputs, word)
            entries.append(entry)
        return entries

    def _entity_entries(self, text: _SplitText, outputs: dict[str, np.ndarray]) -> list[Entry]:
        """Return the predicted entities, and each other word that a policy flags, as an entity of its likeliest type.

        An entity is flagged if any of its words is, and has the lowest familiarity among them.
        """
        proba = outputs["proba"]
        columns = proba.argmax(axis=1)
        entities = find_entities(self._tags[column] for column in columns)
        if "flag" in outputs:
            is_inside = np.array([split_tag(tag).mark != "O" for tag in self._tags])
            for word in np.flatnonzero(outputs["flag"] & ~is_inside[columns]).tolist():
                columns[word] = np.where(is_inside, proba[word], -1).argmax()
                entities.append(Entity(split_tag(self._tags[columns[word]]).type, word, word + 1))
        confidences = proba[np.arange(len(proba)), columns]

        entries = []
        for kind, start, stop in sorted(entities, key=lambda entity: entity.start):
            entry = {"entity_group": kind, "score": float(confidences[start:stop].min()), **text.location(start, stop)}
            if "flag" in outputs:
                entry["flag"] = bool(outputs["flag"][start:stop].any())
            if "familiarity" in outputs:
                entry["familiarity"] = float(outputs["familiarity"][start:stop].min())
            if "prediction_set" in outputs:
                entry["prediction_sets"] = [self._prediction_set(outputs, word) for word in range(start, stop)]
            entries.append(entry)
        return entries

    def _prediction_set(self, outputs: dict[str, np.ndarray], word: int) -> list[str]:
        """Return the tags in one word's prediction set, from the likeliest."""
        ranked = np.argsort(-outputs["proba"][word], kind="stable")
        return [self._tags[column] for column in ranked if outputs["prediction_set"][word, column]]


def _check_strategy(aggregation_strategy: str) -> None:
    """Refuse transformers' "average" and "max". They have no meaning where only a word's first piece is calibrated."""
    check_choice("aggregation_strategy", aggregation_strategy, ("first", "simple", "none"))


def _split(number: int, text: object) -> _SplitText:
    """Return a raw text, or a list of words, with the place of each word."""
    if isinstance(text, str):
        return _SplitText(text, word_spans(text))
    is_list = isinstance(text, Iterable) and not isinstance(text, Mapping)
    words: list[Any] = list(text) if is_list else [text]  # type: ignore[call-overload]
    if not all(isinstance(word, str) for word in words):
        raise TypeError(f"Input {number} is {text!r:.40}. Give each input as a text, or as a list of words.")
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return _SplitText(" ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)])
