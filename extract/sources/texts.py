"""Texts and pairs of texts, tokenised by the model's own tokeniser."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash

from extract.options import BATCH_SIZE, Options
from extract.sources.base import Batch
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

Tokenize = Callable[[list[str], list[str] | None], dict[str, torch.Tensor]]


def tokenizer_of(model: LoadedModel) -> Tokenize:
    if model.tokenize is None:
        raise ValueError(
            "The data is texts, but the model has no tokeniser of its own. Name a text model (hf:), pass "
            "tokenizer=, or give a Dataset that makes its inputs, as FILE.py:FACTORY."
        )
    return model.tokenize


class TextSource(IndexedSource):
    """Texts of like length share a forward pass, so that little of its work is on padding."""

    passes_per_batch = 16  # More would save little padding, and a kill costs the batch in hand.

    def __init__(self, texts: list[str], pairs: list[str] | None, model: LoadedModel, options: Options) -> None:
        self._tokenize = tokenizer_of(model)
        self._texts = texts
        self._pairs = pairs
        self._pass_size = options.batch_size or BATCH_SIZE
        self._workers = count_workers(options)
        if options.workers is None:
            self._workers = min(self._workers, 2)  # Tokenising is far quicker than any network.
        self.n_rows = len(texts)
        self.preprocessing = model.preprocessing
        digest = xxhash.xxh3_128()
        for text in (*texts, *(pairs or ())):
            digest.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
        self.identity = digest.hexdigest()

    def row_key(self, row: int) -> bytes:
        return xxhash.xxh3_128_digest(ascii((self._texts[row], self._pairs and self._pairs[row])).encode())

    def _read(self, rows: Sequence[int]) -> Batch:
        if len(rows) <= self._pass_size:
            return Batch(self._inputs(rows))
        starts = range(0, len(rows), self._pass_size)
        lengths = [_lengths(self._inputs(rows[start : start + self._pass_size])) for start in starts]
        order = np.argsort(np.concatenate(lengths), kind="stable")
        by_length = [rows[place] for place in order]
        first, *later = (self._inputs(by_length[start : start + self._pass_size]) for start in starts)
        return Batch(first, later=later, order=order)

    def _inputs(self, rows: Sequence[int]) -> Inputs:
        pairs = None if self._pairs is None else [self._pairs[row] for row in rows]
        return Inputs((), dict(self._tokenize([self._texts[row] for row in rows], pairs)))


def _lengths(inputs: Inputs) -> np.ndarray:
    """In tokens. Without a mask, padding reaches the features, so such rows tie and keep their neighbours."""
    mask = inputs.kwargs.get("attention_mask")
    return np.zeros(len(inputs)) if mask is None else mask.flatten(1).count_nonzero(dim=1).numpy()
