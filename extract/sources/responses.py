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
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.messages import listing, option, warn
from skprobe.network.generation import ResponseWriter
from skprobe.network.loading import LoadedModel
from skprobe.network.scorer import ResponseScorer
from skprobe.preprocessing.responses import ResponsePreprocessor
from skprobe.provenance import ResponsesRecord
from skprobe.reading import Parts

_MIN_TEXT_BYTES = 64
_CHECKED_RESPONSES = 1000  # About this many given responses are searched for unknown tokens.
_MIN_TELLING_RESPONSES = 3  # Fewer written responses may well be mostly empty.


def generation_limit(options: Options) -> int | None:
    """Return the most tokens that the model is to write, as the options or `like` say. It is None if it writes none."""
    if options.generate is not None or options.response_column is not None or options.earlier is None:
        return options.generate
    recorded = options.earlier.schema.provenance.responses
    if recorded is None or recorded["column"] is not None:
        return None
    return recorded["generate"]


def warn_of_parsed_responses(table: Table, column: int) -> None:
    """Warn if a table holds responses as numbers or truth values, since their own spelling is then lost."""
    if not isinstance(table, TypedTable):
        return
    parsed = next((value for value in table.values(column) if isinstance(value, int | float)), None)
    if parsed is not None:
        warn(
            f"{table.path} holds responses that are not texts, such as {parsed}, in {table.header[column]!r}. They "
            "are scored as Python writes them, which may not be as the model did: '2' may have become '2.0', and "
            "'007' '7'. Read the column as text, as with pandas.read_csv(FILE, dtype=str, keep_default_na=False)."
        )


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
        self._earlier = None if options.earlier is None else options.earlier.schema.provenance.responses
        if responses:
            self._check_given(responses, cast(ResponsePreprocessor, model.preprocessor))
        if responses is not None and references is not None:
            self.labels = self._matches(range(self.n_rows))

    @property
    def record(self) -> ResponsesRecord:
        """Where the responses came from, as provenance stores it.

        A table of judged responses keeps the limit that they were written with, so that a pipeline writes alike.
        """
        parts = self.used.get("responses")
        if parts is None:
            return {"column": None, "generate": None}
        return {"column": parts.names[0], "generate": None if self._earlier is None else self._earlier["generate"]}

    def prompt(self, row: int) -> dict[str, str]:
        """Return the value of each field of a row's prompt."""
        return cast(dict[str, str], super()._raw_input(row))

    def _raw_input(self, row: int) -> object:
        return self.prompt(row), self._responses[row]

    def _check_given(self, responses: list[str], preprocessor: ResponsePreprocessor) -> None:
        """Refuse the longest response now if it does not fit, and warn of responses that the model cannot read."""
        longest = max(range(self.n_rows), key=lambda row: len(responses[row]))
        preprocessor.prepare([(self.prompt(longest), responses[longest])])
        sample = responses[:: max(1, self.n_rows // _CHECKED_RESPONSES)]
        unreadable = [response for response in sample if preprocessor.has_unknown_tokens(response)]
        if unreadable:
            warn(
                f"The model's tokenizer does not know some of the characters in {len(unreadable) / len(sample):.1%} of "
                f"the responses, such as {unreadable[0][:40]!r}. It reads them all as one unknown token, so such "
                "responses can get the same score though they differ. If that matters, score them with another model."
            )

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
        self._has_warned = False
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
        self._warn_of_empty_responses()
        batch = super()._read(rows)
        batch.columns = {"responses": _as_bytes([self._responses[row] for row in rows])}
        if self.references is not None:
            batch.labels = self._matches(rows)
        return batch

    def _warn_of_empty_responses(self) -> None:
        """Warn once if most of the responses so far are empty. A model may start its answer on a new line."""
        n_written = len(self._responses)
        n_empty = list(self._responses.values()).count("")
        if self._has_warned or n_empty < _MIN_TELLING_RESPONSES or 2 * n_empty <= n_written:
            return
        self._has_warned = True
        warn(
            f"{n_empty:,} of the first {n_written:,} responses are empty, because the model ends them at once. After a "
            f"plain prompt, a new line ends a response. End the prompt with a cue such as 'Answer:', show an example "
            f"in it, or pass {option('chat', True)}."
        )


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
