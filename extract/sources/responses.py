"""Sources of prompts with their responses, which are given or are written by the model as the rows are read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import xxhash

from extract.options import Options
from extract.references import matches_reference
from extract.sources.base import Batch
from extract.sources.texts import PromptFieldSource, are_text_pairs, is_text_pair
from skprobe.messages import listing, option
from skprobe.network.generation import ResponseWriter
from skprobe.network.loading import LoadedModel
from skprobe.network.scorer import ResponseScorer
from skprobe.preprocessing.responses import ResponsePreprocessor
from skprobe.provenance import ResponsesRecord
from skprobe.reading import Parts

_MIN_TEXT_BYTES = 64


def generation_limit(options: Options) -> int | None:
    """Return the most tokens that the model is to write, as the options or `like` say. It is None if it writes none."""
    if options.generate is not None or options.response_column is not None or options.earlier is None:
        return options.generate
    recorded = options.earlier.schema.provenance.responses
    return None if recorded is None else recorded["generate"]


class ResponseSource(PromptFieldSource):
    """Prompts with their given responses. `columns` holds the values of each field of the prompt, for all rows.

    The responses to one prompt form a group. Its name is a digest of the prompt, so it is the same in every cache.
    """

    PROMPT_GROUPS = Parts(None, ["the prompts"])

    def __init__(
        self,
        columns: Mapping[str, list[str]],
        responses: list[str] | None,
        references: list[str] | None,
        model: LoadedModel,
        options: Options,
    ) -> None:
        super().__init__(columns, model, options)
        self._responses = dict(enumerate(responses or ()))
        self.references = references
        self.identity = xxhash.xxh3_128_hexdigest(json.dumps([self.identity, responses, references]).encode())
        self.groups = np.array([xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass")) for text in self._texts])
        self.used = {"groups": self.PROMPT_GROUPS}
        if responses is not None and references is not None:
            self.labels = self._matches(range(self.n_rows))

    @property
    def record(self) -> ResponsesRecord:
        """Where the responses came from, as provenance stores it."""
        parts = self.used.get("responses")
        return {"column": None if parts is None else parts.names[0], "generate": None}

    def prompt(self, row: int) -> dict[str, str]:
        """Return the value of each field of a row's prompt."""
        return cast(dict[str, str], super()._raw_input(row))

    def _raw_input(self, row: int) -> object:
        return self.prompt(row), self._responses[row]

    def _matches(self, rows: Iterable[int]) -> np.ndarray:
        assert self.references is not None
        return np.array([matches_reference(self._responses[row], self.references[row]) for row in rows], np.int64)


class GeneratedResponseSource(ResponseSource):
    """Prompts whose responses the model writes when they are first read.

    Each batch brings its texts, so they are stored with their features, and a run that is resumed cannot mix them up.
    """

    passes_per_batch = 4  # Writing is slow, and a run that is resumed writes its first batch again to compare it.

    def __init__(
        self,
        columns: Mapping[str, list[str]],
        max_tokens: int,
        references: list[str] | None,
        model: LoadedModel,
        options: Options,
    ) -> None:
        super().__init__(columns, None, references, model, options)
        self._workers = 0  # The model is in this process.
        self._max_tokens = max_tokens
        self._writer = ResponseWriter(
            cast(ResponseScorer, model.module), cast(ResponsePreprocessor, model.preprocessor)
        )

    @property
    def record(self) -> ResponsesRecord:
        return {"column": None, "generate": self._max_tokens}

    def _read(self, rows: Sequence[int]) -> Batch:
        if self.labels is not None:
            raise ValueError(
                f"With {option('generate')}, the responses are not written yet, so given labels cannot be theirs. Use "
                f"{option('reference_column')}, or judge them afterwards and extract with {option('response_column')}."
            )
        unwritten = sorted(set(rows) - self._responses.keys(), key=lambda row: (len(self._texts[row]), row))
        for start in range(0, len(unwritten), self._pass_size):
            in_pass = unwritten[start : start + self._pass_size]
            written = self._writer.write([self.prompt(row) for row in in_pass], self._max_tokens)
            self._responses.update(zip(in_pass, written.texts, strict=True))
        batch = super()._read(rows)
        batch.columns = {"responses": _as_bytes([self._responses[row] for row in rows])}
        if self.references is not None:
            batch.labels = self._matches(rows)
        return batch


def response_source(
    columns: Mapping[str, list[str]],
    responses: list[str] | None,
    references: list[str] | None,
    model: LoadedModel,
    options: Options,
) -> ResponseSource:
    """Return the source for these prompts. Without `responses`, the model writes them."""
    if responses is not None:
        return ResponseSource(columns, responses, references, model, options)
    max_tokens = generation_limit(options)
    if max_tokens is None:
        raise ValueError(
            f"The prompts have no responses. Give a table with {option('response_column')}, or a (prompt, response) "
            f"pair for each row, or let the model write them with {option('generate')}."
        )
    return GeneratedResponseSource(columns, max_tokens, references, model, options)


def open_prompts(rows: Iterable[object], model: LoadedModel, options: Options) -> ResponseSource:
    """Return the source for rows that are each the text of the prompt's only field, or that and its response."""
    fields = cast(ResponsePreprocessor, model.preprocessor).template.fields
    if len(fields) > 1:
        raise ValueError(f"The prompt has the fields {listing(fields)}. Give a table with a column for each.")
    has_responses = are_text_pairs(rows)
    if has_responses and options.generate is not None:
        raise ValueError(f"Each row has its response already. Drop {option('generate')}, or give the prompts alone.")
    texts = []
    responses = []
    for number, row in enumerate(rows):
        if has_responses and is_text_pair(row):
            text, response = cast(Sequence[str], row)
            texts.append(str(text))
            responses.append(str(response))
        elif not has_responses and isinstance(row, str):
            texts.append(str(row))
        else:
            form = "a prompt and its response" if has_responses else "a text"
            raise ValueError(f"Row {number} holds {row!r:.40}, not {form}. Fill it in, or drop the row.")
    return response_source({fields[0]: texts}, responses if has_responses else None, None, model, options)


def _as_bytes(texts: list[str]) -> np.ndarray:
    """Return texts as UTF-8. Their width is a power of two, because a cache is copied whenever it must grow wider."""
    encoded = [text.encode(errors="replace") for text in texts]
    longest = max(_MIN_TEXT_BYTES, *map(len, encoded))
    return np.array(encoded, f"S{2 ** (longest - 1).bit_length()}")
