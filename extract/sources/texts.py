"""Texts and pairs of texts, tokenised by the model's own tokeniser."""

from collections.abc import Callable

import torch
import xxhash

from extract.options import Options
from extract.sources.base import Batch
from extract.sources.workers import IndexedSource, count_workers
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

Tokenize = Callable[[list[str], list[str] | None], dict[str, torch.Tensor]]


def tokenizer_of(model: LoadedModel) -> Tokenize:
    if model.tokenize is None:
        raise ValueError(
            "The data is texts, but the model has no tokeniser of its own. Name a text model (hf:), or give a "
            "Dataset that makes its inputs, as FILE.py:FACTORY."
        )
    return model.tokenize


class TextSource(IndexedSource):
    def __init__(self, texts: list[str], pairs: list[str] | None, model: LoadedModel, options: Options) -> None:
        self._tokenize = tokenizer_of(model)
        self._texts = texts
        self._pairs = pairs
        self._workers = count_workers(options)
        if options.workers is None:
            self._workers = min(self._workers, 2)  # Tokenising is far quicker than any network.
        self.n_rows = len(texts)
        self.preprocessing = model.preprocessing
        digest = xxhash.xxh3_128()
        for text in (*texts, *(pairs or ())):
            digest.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
        self.identity = digest.hexdigest()

    def _read(self, rows: range) -> Batch:
        span = slice(rows.start, rows.stop)
        pairs = None if self._pairs is None else self._pairs[span]
        return Batch(Inputs((), dict(self._tokenize(self._texts[span], pairs))))
