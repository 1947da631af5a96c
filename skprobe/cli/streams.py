"""Predict for a cache or a score file one chunk at a time, so that memory does not grow with the number of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, network_order, policy_of
from skprobe.cli.inputs import check_options_apply, is_cache, open_for_calibrator, tell_reading
from skprobe.files.predictions import PredictedRows
from skprobe.files.scores import ScoreColumns, ScoreFile, ScoreOptions, stream_logits
from skprobe.files.scores.reading import schema_of
from skprobe.files.tables.chunks import rows_per_chunk
from skprobe.rows.traits import row_traits
from skprobe.storage.cache.reader import CacheStore

# A chunk of rows, and their ids if the file has any.
_Chunk = tuple[Activations, np.ndarray | None]

_POSITION_COLUMNS = {1: ("position",), 2: ("row", "column")}  # The keys are the widths of `Activations.positions`.


@dataclass(frozen=True)
class Stream:
    """The rows of a file, which can be gone through once."""

    path: Path
    n_rows: int
    chunks: Iterator[_Chunk]

    def predicted(self, calibrator: BaseEstimator, advance: Callable[[int], None]) -> Iterator[PredictedRows]:
        """Yield the results for each chunk, with the classes in the network's order. Rows without ids are numbered."""
        order = network_order(calibrator)
        policy = policy_of(calibrator)
        start = 0
        for X, ids in self.chunks:
            try:
                proba = calibrator.predict_proba(X)
                decisions = {} if policy is None else policy.decisions(X, proba)
            except ValueError as error:
                where = f", counting from row {start:,}" if start else ""
                raise ValueError(f"In {self.path}{where}: {error}") from None
            if ids is None:
                ids = np.arange(start, start + len(X))
            ordered = {name: values[:, order] if values.ndim == 2 else values for name, values in decisions.items()}
            proba = proba[:, order]
            yield PredictedRows(ids, proba, ordered, _recorded_columns(X) | _result_columns(proba, calibrator))
            start += len(X)
            advance(len(X))


def _recorded_columns(X: Activations) -> dict[str, np.ndarray]:
    """Return what a cache records of each row beside its id: the place of a word or a pixel, or a response's text."""
    columns: dict[str, np.ndarray] = {}
    if (positions := X.positions) is not None:
        columns |= zip(_POSITION_COLUMNS[positions.shape[1]], positions.T, strict=True)
    if (responses := X.responses) is not None:
        columns["response"] = responses
    return columns


def _result_columns(proba: np.ndarray, calibrator: BaseEstimator) -> dict[str, np.ndarray]:
    """Return each row's predicted class and its probability. A response has only its probability of being right.

    Of many labels, all those with a probability above one half are predicted.
    """
    if last_step(calibrator).schema_.task == "multilabel":
        names = np.array(class_names(calibrator), str)
        return {"predicted": np.array(["|".join(names[row > 0.5]) for row in proba])}
    if not row_traits(last_step(calibrator).schema_.task).predicts_class:
        return {"probability": proba[:, 1]}
    return {"predicted": np.array(class_names(calibrator))[proba.argmax(axis=1)], "confidence": proba.max(axis=1)}


def open_stream(path: Path, options: ScoreOptions, calibrator: BaseEstimator) -> Stream:
    """Open a cache or a score file for a fitted calibrator to predict."""
    check_options_apply([path], options)
    if is_cache(path):
        store = CacheStore(path)
        return Stream(path, store.n_rows, _cache_chunks(store))
    file, columns = open_for_calibrator(path, options, calibrator)
    tell_reading(path, schema_of(file, columns, options, is_labelled=False))
    return Stream(path, file.n_rows, _score_chunks(file, columns, options))


def _cache_chunks(store: CacheStore) -> Iterator[_Chunk]:
    step = rows_per_chunk(store.schema.n_logits or 1)
    for start in range(0, store.n_rows, step):
        rows = np.arange(start, min(start + step, store.n_rows))
        yield Activations.from_store(store, rows), store.column("row_ids", rows)


def _score_chunks(file: ScoreFile, columns: ScoreColumns, options: ScoreOptions) -> Iterator[_Chunk]:
    for logits, rows in stream_logits(file, columns, options):
        yield Activations(logits=logits), rows.ids
