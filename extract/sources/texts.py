"""Sources of texts, of pairs of texts, and of the fields of a prompt. The model's `TextPreprocessor` tokenizes them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from extract.options import BATCH_SIZE, Options
from extract.sources.base import Batch
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import require_text_preprocessor

_DEFAULT_MAX_WORKERS = 2  # Tokenizing is far quicker than any network.


class TextSource(IndexedSource):
    """Texts, with a second text for each row in `pairs` if that is not None.

    A batch is split into forward passes by the texts' length, so that little work is spent on padding.
    """

    passes_per_batch = 16  # More would save little padding, and a run that is killed loses its current batch.

    def __init__(self, texts: list[str], pairs: list[str] | None, model: LoadedModel, options: Options) -> None:
        self._preprocessor = require_text_preprocessor(model.preprocessor)
        self._texts = texts
        self._pairs = pairs
        self._pass_size = options.batch_size or BATCH_SIZE
        self._workers = count_workers(options)
        if options.workers is None:
            self._workers = min(self._workers, _DEFAULT_MAX_WORKERS)
        self.n_rows = len(texts)
        self.text_pairs = pairs is not None
        self.preprocessing = self._preprocessor.record
        digest = xxhash.xxh3_128()
        for text in (*texts, *(pairs or ())):
            digest.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
        self.identity = digest.hexdigest()

    def row_key(self, row: int) -> bytes:
        return xxhash.xxh3_128_digest(ascii(self._raw_input(row)).encode())

    def raw_inputs(self) -> Sequence[object]:
        return [self._raw_input(row) for row in range(self.n_rows)]

    def _raw_input(self, row: int) -> object:
        """Return a row in the form that the preprocessor takes."""
        if self._pairs is None:
            return self._texts[row]
        return self._texts[row], self._pairs[row]

    def _read(self, rows: Sequence[int]) -> Batch:
        passes = self._tokenize_in_passes(rows)
        if len(passes) == 1:
            return Batch(passes[0])
        lengths = np.concatenate([_token_counts(inputs) for inputs in passes])
        order = np.argsort(lengths, kind="stable")
        first, *later = self._tokenize_in_passes([rows[index] for index in order])
        return Batch(first, later=later, order=order)

    def _tokenize_in_passes(self, rows: Sequence[int]) -> list[Inputs]:
        """Return the inputs of these rows in their order, with one entry for each forward pass."""
        passes = []
        for start in range(0, len(rows), self._pass_size):
            raw_inputs = [self._raw_input(row) for row in rows[start : start + self._pass_size]]
            passes.append(Inputs(*self._preprocessor.prepare(raw_inputs)))
        return passes


class PromptFieldSource(TextSource):
    """The values that fill a prompt. `columns` holds the values of each field, for all rows."""

    def __init__(self, columns: Mapping[str, list[str]], model: LoadedModel, options: Options) -> None:
        self._fields = list(columns)
        # A row's values are kept as one JSON text, so that the digest of the texts covers all of them.
        texts = [json.dumps(values, ensure_ascii=False) for values in zip(*columns.values(), strict=True)]
        super().__init__(texts, None, model, options)

    def _raw_input(self, row: int) -> object:
        return dict(zip(self._fields, json.loads(self._texts[row]), strict=True))


def are_text_pairs(values: Any) -> bool:
    """Tell whether this is a sequence or an array with two texts in each row. Only its first row is looked at."""
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_sequence and getattr(values, "ndim", 0) not in (1, 2):
        return False
    return is_text_pair(next(iter(values), None))


def open_text_pairs(pairs: Iterable[Any], model: LoadedModel, options: Options) -> TextSource:
    """Return the source for rows that are each two texts."""
    texts = []
    second_texts = []
    for row, pair in enumerate(pairs):
        if not is_text_pair(pair):
            raise ValueError(f"Row {row} holds {pair!r:.40}, not two texts. Fill it in, or drop the row.")
        texts.append(str(pair[0]))
        second_texts.append(str(pair[1]))
    return TextSource(texts, second_texts, model, options)


def is_text_pair(row: Any) -> bool:
    """Tell whether a row is two texts."""
    is_sequence = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
    return is_sequence and len(row) == 2 and all(isinstance(text, str) for text in row)


def _token_counts(inputs: Inputs) -> NDArray[np.int64]:
    """Return the length of each row in tokens, or zeros if the model takes no attention mask.

    Without a mask, padding reaches the features. Equal lengths then keep each row with its neighbours in the data.
    """
    mask = inputs.kwargs.get("attention_mask")
    if mask is None:
        return np.zeros(len(inputs), np.int64)
    return mask.flatten(1).count_nonzero(dim=1).cpu().numpy()
